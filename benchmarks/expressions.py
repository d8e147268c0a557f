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
from multiprocessing.pool import ThreadPool

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from gradients import agree

import jax_sbgemm as sb
from jax_sbgemm._cli import cases
from jax_sbgemm._cli.timing import Timed, time_in_turns
from jax_sbgemm._ir.dtypes import SHORT_NAMES

MOVED_BYTES = 400_000_000
DISTINCT_PROBLEMS = 997


def adjoint(x):
    return x.conj().mT


def sandwich(f, p, q):
    return f @ p @ f.mT + q


def kalman(mean, covariance, f, q, h, r, seen):
    mean, covariance = jnp.matvec(f, mean), sandwich(f, covariance, q)
    cross = h @ covariance
    spread = cross @ h.mT + r
    gain = jsl.cho_solve((jnp.linalg.cholesky(spread), True), cross).mT
    surprise = seen - jnp.matvec(h, mean)
    return mean + jnp.matvec(gain, surprise), covariance - gain @ spread @ gain.mT


def gaussian(covariance, x):
    root = jnp.linalg.cholesky(covariance)
    white = jsl.solve_triangular(root, x[..., None], lower=True)
    return jnp.log(jnp.linalg.diagonal(root)).sum(-1) + (white**2).sum((-2, -1)) / 2


def gradient(f):
    def loss(*xs):
        return sum(jnp.vdot(y, y).real for y in jax.tree.leaves(f(*xs)))

    return lambda *xs: jax.grad(loss, range(len(xs)))(*xs)


# An operand's shape has n for the size and h for half of it. + makes it positive definite.
_KALMAN = "n nn+ nn nn+ hn hh+ h"
EXPRESSIONS = {
    "sandwich": (sandwich, "nn nn nn"),
    "plaquette": (lambda a, b, c, d: jnp.linalg.trace(a @ b @ adjoint(d @ c)).real, "nn nn nn nn"),
    "kalman": (kalman, _KALMAN),
    "kalman-gradient": (gradient(kalman), _KALMAN),
    "gaussian": (gaussian, "nn+ n"),
    "cholesky": (jnp.linalg.cholesky, "nn+"),
    "solve": (jnp.linalg.solve, "nn+ nn"),
    "inv": (jnp.linalg.inv, "nn+"),
    "slogdet": (lambda a: jnp.linalg.slogdet(a)[1], "nn+"),
    "expm": (jsl.expm, "nn"),
}
STANDARD = [
    *("sandwich:f32:6", "sandwich:f32:32", "plaquette:c64:3", "kalman:f32:6", "kalman:f32:12"),
    *("kalman:f32:32", "kalman-gradient:f32:6", "gaussian:f32:16", "cholesky:f32:3"),
    *("cholesky:f32:32", "cholesky:f32:64", "solve:f32:8", "solve:f32:32", "solve:f64:12"),
    *("inv:f32:3", "inv:c64:8", "slogdet:f32:16", "expm:c64:3"),
]


def distinct_problems(name):
    expression, short, size = name.split(":")
    dtype = next(long for long, each in SHORT_NAMES.items() if each == short)
    sizes, rng, arrays = {"n": int(size), "h": int(size) // 2}, np.random.default_rng(0), []
    for word in EXPRESSIONS[expression][1].split():
        shape = DISTINCT_PROBLEMS, *(sizes[letter] for letter in word.rstrip("+"))
        x = rng.normal(size=shape) + 1j * rng.normal(size=shape)
        x = (x if "complex" in dtype else x.real) / (2 * shape[-1] ** 0.5)
        arrays.append((x @ adjoint(x) + np.eye(shape[-1]) if "+" in word else x).astype(dtype))
    return EXPRESSIONS[expression][0], arrays


def compile_contenders(name, batch):
    f, arrays = distinct_problems(name)
    everything = jax.tree.leaves((arrays, jax.eval_shape(f, *arrays)))
    each_moves = sum(x.size * x.dtype.itemsize for x in everything) // DISTINCT_PROBLEMS
    batch = batch or MOVED_BYTES // each_moves // (5 if name.startswith("expm") else 1)
    types = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), x.dtype) for x in arrays]
    variants = {
        "stock": f,
        "products": sb.accelerate(f, regions=False),
        "regions": sb.accelerate(f),
    }
    return (
        batch,
        batch * each_moves,
        {x: jax.jit(g).lower(*types).compile() for x, g in variants.items()},
    )


def measure(name, batch, moved, compiled, add):
    arrays = [jnp.asarray(x)[np.arange(batch) % len(x)] for x in distinct_problems(name)[1]]
    calls = {key: Timed(functools.partial(f, *arrays)) for key, f in compiled.items()}
    right = agree(*(jax.tree.leaves(calls[key].call()) for key in ("regions", "stock")))
    seconds = time_in_turns({"floor": add} | calls)
    floor = seconds.pop("floor") * moved / (3 * MOVED_BYTES)
    return (
        name,
        batch,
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
