"""The microseconds that each contender's kernels take, in the small calls of a sweep.

Timed alone, such a call shows only the host's dispatch. This is what it costs in a busy program.

python benchmarks/gpu_time.py --sweep 100 --seed 7 > gpu-time.csv
"""

import argparse
import csv
import functools
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from kernel_times import kernels_of

from jax_sbgemm._api.timing import Timed
from jax_sbgemm._cli import bench, contenders, suites
from jax_sbgemm._cli.contenders import OURS, PEERS

MOST_BYTES, TURNS, CALLS = 200_000_000, 5, 4


def microseconds(functions):
    """Each one's median turn. A cube root, which no product runs, parts the calls in the trace."""
    marker = Timed(functools.partial(jax.jit(jnp.cbrt), jnp.ones(1)))

    def in_turns():
        for each in [*functions.values()] * TURNS:
            marker.mean_seconds(1)
            each.mean_seconds(CALLS)

    in_turns()
    calls = []
    for kernel in kernels_of(in_turns):
        if "cbrt" in kernel.name:
            calls.append(0)
        else:
            calls[-1] += kernel.seconds * 1e6 / CALLS
    medians = np.median(np.reshape(calls, (TURNS, len(functions))), 0)
    return dict(zip(functions, medians.round(2), strict=True))


def run(swept, file):
    small = [case for case in swept if case.moved_bytes <= MOST_BYTES]
    writer = csv.DictWriter(file, ("case", "batch", *OURS, *PEERS), lineterminator="\n")
    writer.writeheader()
    for case, compiled in zip(small, contenders.compile_all(small, OURS + PEERS), strict=True):
        operands = case.operands()
        functions = contenders.bind(case, compiled, operands, with_torch=True)
        assert bench.is_right(case, operands, functions["auto"].call())
        writer.writerow({"case": case, "batch": case.batch, **microseconds(functions)})
        file.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sweep", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    run(suites.sweep(options.sweep, options.seed, bench.default_bytes()), sys.stdout)
