"""Times programs written with other people's libraries, stock beside accelerate.

pip install '.[libraries]'
python -m benchmarks.libraries > libraries.csv
python -m benchmarks.libraries dynamax_kalman fmmax_mirror/grad --profile
python -m benchmarks.libraries jaxlie_pose_graph --explain sm_90

The programs compile side by side, and are then timed one at a time. The cold and the warm compile
differ in whether this library's disk cache has the kernels; JAX's persistent cache is off.
"""

import argparse
import contextlib
import csv
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax

import jax_sbgemm as sb

from . import measure, ours, theirs
from .worker import Worker

PROGRAMS = theirs.PROGRAMS | ours.PROGRAMS
COLUMNS = (
    *("program", "library", "stock_ms", "accelerate_ms", "gain", "difference", "right"),
    *("stock_compile_s", "cold_compile_s", "warm_compile_s"),
)


def compile_program(name, options, cleanup):
    """Its compile times, and the worker that waits to time it.

    Each of the three has a fresh process, since a process's second compile is the quicker.
    """
    task = PROGRAMS[name], options.scale, cleanup.enter_context(tempfile.TemporaryDirectory())
    with (
        Worker(measure.compile_accelerated, task, options.timeout) as cold,
        Worker(measure.compile_accelerated, task, options.timeout) as warm,
        contextlib.ExitStack() as on_failure,
    ):
        timer = on_failure.enter_context(Worker(measure.compile_and_time, task, options.timeout))
        cold.result()
        row = {"cold_compile_s": cold.resume().result(), "stock_compile_s": timer.result()}
        timer.resume()
        warm.result()
        row["warm_compile_s"] = warm.resume().result()
        timer.result()
        cleanup.push(on_failure.pop_all())
    return row, timer


def run(names, options):
    """Returns whether all ran and agreed. One that fails has a row with no figures."""
    writer, all_right = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n"), True
    writer.writeheader()
    with contextlib.ExitStack() as cleanup:
        with ThreadPoolExecutor(options.jobs) as pool:
            jobs = {name: pool.submit(compile_program, name, options, cleanup) for name in names}
        for name, job in jobs.items():
            library = "theirs" if name in theirs.PROGRAMS else "ours"
            row = {"program": name, "library": library, "right": False}
            try:
                compile_times, timer = job.result()
                with timer:
                    row |= compile_times | timer.resume().result()
                    if options.profile:
                        print(f"\n{name}, under accelerate", file=sys.stderr, flush=True)
                        timer.resume().result()
            except OSError as error:
                print(f"{name}: {error}", file=sys.stderr)
            writer.writerow(row)
            sys.stdout.flush()
            all_right &= row["right"]
    return all_right


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(PROGRAMS)}")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="of the batches; try 1e-3 on a CPU"
    )
    parser.add_argument("--profile", action="store_true", help="list the kernels on stderr")
    parser.add_argument(
        "--jobs",
        type=int,
        default=max(1, os.cpu_count() // 2),
        help="programs that compile at once, in three processes each",
    )
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds for one compile, or one timing"
    )
    parser.add_argument("--explain", metavar="TARGET", help="print the plans, and time nothing")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in PROGRAMS]:
        parser.error(f"no program is called {unknown[0]!r}; there are {', '.join(PROGRAMS)}")
    names = dict.fromkeys(options.names or PROGRAMS)
    if not options.explain:
        return 0 if run(names, options) else 1
    for name in names:
        with jax.enable_x64(PROGRAMS[name].x64):
            f, inputs = PROGRAMS[name].build(options.scale)
            print(name, sb.explain(sb.accelerate(f), options.explain)(*inputs), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
