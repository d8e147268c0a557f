"""Times `geam` on each route and as plain `jnp`, over the memory floor. Arguments name cases."""

import functools
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jax_sbgemm as sb
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._cli import cases, reference
from jax_sbgemm._ir import dtypes

MOVED_BYTES = 768_000_000
# DTYPE:SIZE:OPS, then the batch size unless it is to move MOVED_BYTES.
CASES = [
    *(f"{dtype}:20000:{ops}:1" for dtype in ("f32", "f64") for ops in ("NN", "NT", "TN", "TT")),
    *(f"f32:{size}:{ops}" for size in (3, 8, 21, 47, 64) for ops in ("NN", "NT", "TT")),
    *("f32:3:NN:7000000", "f64:3:TT", "f64:63:NT", "c64:16:NC", "bf16:5:NT", "bf16:64:TT"),
    *("i8:32:NT", "i8:33:TT", "f32:19999:TT:1"),
]
CONTENDERS = ("auto", "kernel", "cublas", "jnp")
DTYPES = {short: jnp.dtype(name) for name, short in dtypes.SHORT_NAMES.items()}


class Case(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, int, int]
    ops: str

    @property
    def scalars(self):
        return (3, 5) if dtypes.is_integer(self.dtype) else (cases.ALPHA, cases.BETA)


def parse(text):
    name, size, ops, *batch = text.split(":")
    dtype, size = DTYPES[name], int(size)
    count = int(batch[0]) if batch else MOVED_BYTES // (3 * size**2 * dtype.itemsize)
    return Case(dtype, (count, size, size), ops)


def add(case, contender, a, b):
    alpha, beta = case.scalars
    if contender != "jnp":
        return sb.geam(a, b, alpha=alpha, beta=beta, transpose=case.ops, route=contender)
    a, b = map(reference.apply_op, (a, b), case.ops)
    return alpha * a + beta * b


def compile_for(case, function):
    operand = jax.ShapeDtypeStruct(case.shape, case.dtype)
    return jax.jit(function).lower(operand, operand).compile()


@functools.cache
def noise():
    return cases.random((1 << 22,), np.dtype("float32"), 0)


def operands(case, noise):
    """Repeats a prime number of random values, since drawing them all takes long."""
    period = 4194301
    index = jnp.arange(math.prod(case.shape), dtype=np.uint32).reshape(case.shape)
    a, b = 30 * noise[index % period], 30 * noise[(index + period // 2) % period]
    if dtypes.is_complex(case.dtype):
        a, b = a + 1j * b, b - 0.5j * a
    return a.astype(case.dtype), b.astype(case.dtype)


def sample(case, a, b, d):
    """The elements at random places and at both ends, and those that they were made from."""
    rng = np.random.default_rng(0)
    x, i, j = (np.array([0, size - 1, *rng.integers(size, size=20_000)]) for size in case.shape)
    a, b = (
        each[(x, i, j) if op == "N" else (x, j, i)]
        for each, op in zip((a, b), case.ops, strict=True)
    )
    return a, b, d[x, i, j]


def check(case, name, samples):
    wide = np.int64 if dtypes.is_integer(case.dtype) else np.complex128
    *pair, d = (np.asarray(each).astype(wide) for each in samples)
    x, y = (
        scalar * (each.conj() if op == "C" else each)
        for scalar, each, op in zip(case.scalars, pair, case.ops, strict=True)
    )
    if dtypes.is_integer(case.dtype):
        agrees = np.array_equal(d, (x + y).astype(case.dtype))
    else:
        agrees = (
            abs(d - (x + y)) <= 2 * float(jnp.finfo(case.dtype).eps) * (abs(x) + abs(y))
        ).all()
    assert agrees, f"{name} disagrees with NumPy on {case}"


def prepare(case, functions):
    """Compiles what makes the operands, what samples a result, and the functions."""
    operand = jax.ShapeDtypeStruct(case.shape, case.dtype)
    make = jax.jit(functools.partial(operands, case)).lower(noise()).compile()
    take = jax.jit(functools.partial(sample, case)).lower(operand, operand, operand).compile()
    return make, take, {name: compile_for(case, f) for name, f in functions.items()}


@functools.cache
def floor():
    x = jnp.resize(noise(), MOVED_BYTES // 12 // 4 * 4)
    return Timed(functools.partial(jax.jit(jnp.add), x, -x)), 3 * x.nbytes


def over_floor(case, make, take, compiled):
    """Checks each function, then gives its time over that of a plain add of as many bytes."""
    a, b = make(noise())
    for name, function in compiled.items():
        check(case, name, take(a, b, function(a, b)))
    plain_add, moved = floor()
    timed = {name: Timed(functools.partial(f, a, b)) for name, f in compiled.items()}
    seconds = time_in_turns(timed | {"floor": plain_add})
    least = seconds.pop("floor") * 3 * a.nbytes / moved
    return {name: each / least for name, each in seconds.items()}


def contenders(case):
    suits_cublas = case.shape[0] == 1 and not dtypes.is_integer(case.dtype)
    names = (name for name in CONTENDERS if name != "cublas" or suits_cublas)
    return {name: functools.partial(add, case, name) for name in names}


def main(texts):
    jax.config.update("jax_enable_x64", True)
    chosen = list(map(parse, texts))
    floor()
    # This also loads the native routes, before the threads would race to.
    routes = [
        sb.explain(contenders(case)["auto"])(*[jax.ShapeDtypeStruct(case.shape, case.dtype)] * 2)[
            0
        ].route
        for case in chosen
    ]
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(prepare, chosen, map(contenders, chosen)))
    print(f"{'case':18}{'auto takes':>11}" + "".join(f"{name:>8}" for name in CONTENDERS))
    for text, case, route, programs in zip(texts, chosen, routes, prepared, strict=True):
        ratios = over_floor(case, *programs)
        cells = (f"{ratios[name]:8.2f}" if name in ratios else " " * 8 for name in CONTENDERS)
        print(f"{text:18}{route:>11}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
