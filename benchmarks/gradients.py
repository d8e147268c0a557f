"""Times both gradients of named products, then of random ones with sizes up to 32.

The floor reads the operands and the cotangent once, and writes both gradients.

python benchmarks/gradients.py f32:3 f32:16:sharedA --random 40 --seed 7 > gradients.csv
"""

import argparse
import csv
import functools
import os
import random
import sys
from multiprocessing.pool import ThreadPool

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
from overheads import floors

import jax_sbgemm as sb
from jax_sbgemm._cli import bench, cases
from jax_sbgemm._cli.reference import apply_op


def drawn(count, seed):
    """Any floating-point dtype and ops, half with a shared operand."""
    rng = random.Random(seed)
    for _ in range(count):
        dtype = rng.choice(["f16", "bf16", "f32", "f64", "c64", "c128"])
        sizes = "x".join(str(rng.randint(1, 32)) for _ in "mnk")
        ops = "".join(rng.choices("NTC" if dtype[0] == "c" else "NT", k=2))
        yield cases.parse(f"{dtype}:{sizes}:{ops}" + rng.choice(["", "", ":sharedA", ":sharedB"]))


def together(f, a, b, cotangent):
    return jax.vjp(f, a, b)[1](cotangent)


def apart(f, a, b, cotangent):
    by_a, by_b = jax.vjp(lambda a: f(a, b), a)[1], jax.vjp(lambda b: f(a, b), b)[1]
    return *by_a(cotangent), *by_b(cotangent)


def shapes(case):
    return *case.shapes[:2], (case.batch, case.m, case.n)


def compile_contenders(case):
    def stock(a, b):
        return jnp.matmul(apply_op(a, case.ops[0]), apply_op(b, case.ops[1]), precision="highest")

    ours = functools.partial(sb.gemm, transpose=case.ops)
    functions = {"auto": (together, ours), "apart": (apart, ours), "jnp.matmul": (together, stock)}
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes(case)]
    return {
        name: jax.jit(functools.partial(*each)).lower(*types).compile()
        for name, each in functions.items()
    }


@jax.jit
def agree(ours, stock):
    """In every element, to half the digits of the largest. Sums have up to 100 million terms."""
    close = (
        abs(x - y).max() <= jnp.finfo(y.dtype).eps ** 0.5 * abs(y).max()
        for x, y in zip(ours, stock, strict=True)
    )
    return functools.reduce(jnp.logical_and, close)


def measure(case, functions):
    a, b, cotangent = arrays = [
        cases.random(shape, case.dtype, seed) for seed, shape in enumerate(shapes(case))
    ]
    right = agree(functions["auto"](*arrays), functions["jnp.matmul"](*arrays))
    ratios = floors(functions, 2 * a.nbytes + 2 * b.nbytes + cotangent.nbytes, *arrays)
    return [case, case.batch, *(round(each, 3) for each in ratios), bool(right)]


def run(chosen, file):
    sized = [case.sized(bench.default_bytes()) for case in chosen]
    with ThreadPool() as pool:
        compiled = pool.map(compile_contenders, sized, 1)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["case", "batch", *compiled[0], "agrees"])
    for case, functions in zip(sized, compiled, strict=True):
        writer.writerow(measure(case, functions))
        file.flush()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", type=cases.parse)
    parser.add_argument("--random", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    run([*options.cases, *drawn(options.random, options.seed)], sys.stdout)
