"""Checks random calls, or whole programs: on the GPU if there is one, else in emulation.

python tests/fuzz.py --cases 2000 --seed 0
python tests/fuzz.py --programs --cases 400
python tests/fuzz.py --regions --cases 400
python tests/fuzz.py --ragged --cases 400
python tests/fuzz.py --expressions --cases 200    # Without a GPU, it needs XLA's GPU compiler.
python tests/fuzz.py --regions --cpu    # On the CPU's own kernels.
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

FEW_CASES = 3  # The last ones are reported one by one, so that one that hangs is named.
WORKER_SETTINGS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "1",
    # Tuning one of XLA's dots takes longer than three whole cases.
    "XLA_FLAGS": f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}",
}


def start_worker(folder, kind, on_cpu):
    """JAX is imported only in the workers, after their settings."""
    import conftest
    import pytest

    warnings.filterwarnings("error", module="jax_sbgemm")
    os.environ["SBGEMM_CACHE_DIR"] = f"{folder}/kernels"
    if not (conftest.HAS_GPU or on_cpu):
        emulator = conftest.start_emulator(Path(tempfile.mkdtemp(dir=folder)))
        emulator.plug_in(
            pytest.MonkeyPatch(), "cuda" if kind in ("regions", "expressions") else None
        )


def run_case(kind, on_cpu, seed, number):
    """The route, and what went wrong if anything did."""
    drawing = importlib.import_module(f"random_{kind}")
    case = drawing.draw(seed, number)
    try:
        case.check()
    except Exception as error:
        if on_cpu and isinstance(error, NotImplementedError) and "cannot run" in str(error):
            return "refused", None
        again = f"python {sys.argv[0]} --seed {seed} --first {number} --cases 1"
        again += f" --{kind}" * (kind != "cases") + " --cpu" * on_cpu
        return case.route, f"MISMATCH: {again}\n{case}\n{traceback.format_exception_only(error)[0]}"
    return case.route, None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.set_defaults(kind="cases")
    for kind in ("programs", "regions", "ragged", "expressions"):
        parser.add_argument(
            f"--{kind}",
            action="store_const",
            dest="kind",
            const=kind,
            help="in place of single calls",
        )
    parser.add_argument("--cpu", action="store_true", help="in place of a GPU or its emulation")
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    options = parser.parse_args()
    if min(options.cases, options.workers) < 1:
        parser.error("--cases and --workers must be at least 1")

    os.environ.update(WORKER_SETTINGS | ({"JAX_PLATFORMS": "cpu"} if options.cpu else {}))
    if options.cpu and options.kind == "expressions":
        # XLA would make FMAs of some sums and not of others.
        os.environ["XLA_FLAGS"] += " --xla_cpu_max_isa=AVX"
    numbers = range(options.first, options.first + options.cases)
    say = functools.partial(print, flush=True)
    routes, mismatches, start = Counter(), 0, time.monotonic()
    spawn = multiprocessing.get_context("spawn")
    task = options.kind, options.cpu
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(options.workers, spawn, start_worker, (folder, *task)) as pool,
    ):
        run = functools.partial(run_case, *task, options.seed)
        waiting = {pool.submit(run, number): number for number in numbers}
        for done in as_completed([*waiting]):
            route, mismatch = done.result()
            del waiting[done]
            routes[route] += 1
            if mismatch:
                mismatches += 1
                say(mismatch)
            if routes.total() % 100 == 0 or len(waiting) < FEW_CASES:
                seconds = time.monotonic() - start
                oldest = f", waiting for {min(waiting.values())}" if waiting else ""
                say(f"{routes.total()} cases, {mismatches} mismatches, {seconds:.0f} s{oldest}")
    say("by route:", ", ".join(f"{route} {count}" for route, count in routes.most_common()))
    return int(mismatches > 0)


if __name__ == "__main__":
    sys.exit(main())
