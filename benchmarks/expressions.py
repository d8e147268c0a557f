"""Times small-matrix expressions: stock, under `accelerate` without regions, and with them.

The floor reads an expression's arguments and writes its results once.

python benchmarks/expressions.py > expressions.csv
python benchmarks/expressions.py kalman:f32:6 solve:c64:4 --batch 1 100 10000
"""

import argparse
import csv
import functools
import itertools
import os
import sys
import warnings
from multiprocessing.pool import ThreadPool

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from gradients import agree
from small_expressions import MOVED_BYTES, make_case

import jax_sbgemm as sb
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._cli import cases

STANDARD = [
    *("sandwich:f32:6", "sandwich:f32:32", "plaquette:c64:3", "kalman:f32:6", "kalman:f32:12"),
    *("kalman:f32:32", "kalman-gradient:f32:6", "gaussian:f32:16", "cholesky:f32:3"),
    *("cholesky:f32:32", "cholesky:f32:64", "solve:f32:8", "solve:f32:32", "solve:f64:12"),
    *("inv:f32:3", "inv:c64:8", "slogdet:f32:16", "expm:c64:3"),
    *("lindblad:c128:16", "solve-vector:f64:53", "riccati:f32:4", "filtered:f32:4"),
    *("conjugate-gradients:f32:8", "sinkhorn:f32:4", "stencil:c64:3", "springs:f32:3"),
    *("sandwich:bf16:32", "sandwich:bf16:64", "sandwich:f32:64"),
    *("attention:bf16:49", "attention:bf16:128"),
    *("gathered:f32:32", "gathered-vector:f32:8", "gathered-vector:f32:64"),
    *("gathered-gradient:f32:16", "gathered-gradient:f32:64", "ragged:f32:64", "ragged:bf16:256"),
]


def compile_contenders(name, batch):
    case = make_case(name, batch)
    f = case.function
    variants = {
        "stock": f,
        "products": sb.accelerate(f, regions=False),
        "regions": sb.accelerate(f),
    }
    return case, {x: jax.jit(g).lower(*case.types).compile() for x, g in variants.items()}


def measure(name, case, compiled, add):
    arrays = case.arguments()
    calls = {key: Timed(functools.partial(f, *arrays)) for key, f in compiled.items()}
    right = agree(*(jax.tree.leaves(calls[key].call()) for key in ("regions", "stock")))
    seconds = time_in_turns({"floor": add} | calls)
    floor = seconds.pop("floor") * case.moved / (3 * MOVED_BYTES)
    return (
        name,
        case.batch,
        round(floor * 1e6, 4),
        *(round(x / floor, 3) for x in seconds.values()),
        right,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=STANDARD, help="each EXPRESSION:DTYPE:SIZE")
    parser.add_argument("--batch", nargs="+", type=int, default=[0], help="by default, 400 MB")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("error", module="jax_sbgemm")  # A lost kernel must not be timed.
    jax.config.update("jax_default_matmul_precision", "highest")
    chosen = [*itertools.product(options.names, options.batch)]
    with ThreadPool() as pool:
        compiled = pool.starmap(compile_contenders, chosen, 1)
    terms = (cases.random((MOVED_BYTES // 4,), np.dtype("float32"), seed) for seed in (0, 1))
    add = Timed(functools.partial(jax.jit(jnp.add), *terms))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["expression", "batch", "floor_us", "stock", "products", "regions", "agrees"])
    for (name, _), each in zip(chosen, compiled, strict=True):
        writer.writerow(measure(name, *each, add))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
