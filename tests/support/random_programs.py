"""Random whole programs, each with a reference. A seed and a number fix a program.

Its values are batches of square matrices, all of one shape. Each step makes one more from earlier
ones, most often from the last, so that intermediates are shared and arrays updated from themselves.
The reference is the same program with JAX's own product, in 64 bits on the CPU. It runs one
operation at a time, since XLA itself compiles some of these programs wrongly.
"""

import functools
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from jax import lax
from ragged_variants import uneven_sizes

import jax_sbgemm as sb

# XLA hands a call a slice as it lies only if its size is a multiple of 256 bytes.
BATCHES_OF_SIZE = {3: [256, 65536], 8: [8, 20000], 16: [4, 4000], 33: [256], 96: [8, 120]}
DTYPES = ["float32", "float32", "float64", "complex64", "int32"]
TRANSFORMATIONS = ["jit", "jit", "donate", "donate", "grad", "checkpoint", "vmap"]
TOLERANCES = {"float32": 2e-4, "complex64": 2e-4, "float64": 1e-11, "int32": 0}
FIRST_WITH_SLICES = 100


class Arithmetic:
    """How a program spells its products: with `@`, `sb.matmul` or `sb.gemm`."""

    def __init__(self, style, route):
        self.style, self.route = style, route

    def product(self, a, b, c=None):
        if self.style == "gemm":
            return sb.gemm(a, b, c, route=self.route)
        if self.style == "matmul":
            d = sb.matmul(a, b, route=self.route)
        else:
            d = jnp.matmul(a, b if b.ndim > 2 else b[None], precision="highest")
        return d if c is None else d + c

    def by_group(self, a, matrices, sizes):
        """Each of `a` times its group's matrix."""
        if self.style == "@":
            return self.product(a, matrices[np.repeat(np.arange(len(sizes)), sizes)])
        side, route = a.shape[-1], "xla" if self.route == "fused" else self.route
        return sb.ragged_dot(a.reshape(-1, side), matrices, sizes * side, route=route).reshape(
            a.shape
        )

    def transposed_sum(self, a, b):
        if self.style == "gemm":
            return sb.geam(a, b, transpose="TN", route=self.route)
        return a.mT + b


def parts(rng, x):
    """Slices of one length, at random places of the batch."""
    length = len(x) // 4 * rng.randint(1, 3)
    while True:
        start = rng.choice([0, len(x) - length, rng.randint(0, len(x) - length)])
        yield slice(start, start + length)


def maybe(rng, value):
    return value if rng.random() < 0.4 else None


def product(math, rng, x, y, z):
    return math.product(x.mT if rng.random() < 0.3 else x, y, maybe(rng, z))


def shared_factor(math, rng, x, y, z):
    return math.product(x, y[rng.randrange(len(y))], maybe(rng, z))


def update(math, rng, x, y, z):
    at = parts(rng, x)
    return x.at[next(at)].set(math.product(x[next(at)], y[next(at)], maybe(rng, z[next(at)])))


def update_by_geam(math, rng, x, y, z):
    at = parts(rng, x)
    return x.at[next(at)].set(math.transposed_sum(x[next(at)], y[next(at)]))


def update_in_a_loop(math, rng, x, y, z):
    length = len(x) // 4
    shift, with_c = rng.choice([0, 1, length]), rng.random() < 0.4

    def step(nth, x):
        a, b = (lax.dynamic_slice_in_dim(each, nth * length, length) for each in (x, y))
        d = math.product(a, b, a if with_c else None)
        return lax.dynamic_update_slice_in_dim(x, d, nth * length + shift, 0)

    return lax.fori_loop(0, 3, step, x)


def mapped(math, rng, x, y, z):
    steps = rng.choice([1, 2, 4])
    call = jax.jit(math.product) if rng.random() < 0.3 else math.product
    chunks = jax.tree.map(lambda v: v.reshape(steps, -1, *v.shape[1:]), (x, y, maybe(rng, z)))
    return lax.map(lambda each: call(*each), chunks).reshape(x.shape)


def scanned(math, rng, x, y, z):
    stacks_carry, unroll = rng.random() < 0.5, rng.choice([1, 1, 2])

    def step(carry, factor):
        new = math.product(carry, factor)
        return new, new if stacks_carry else math.product(factor, carry)

    chunks = y.reshape(4, -1, *y.shape[1:])
    return lax.scan(step, x[: len(x) // 4], chunks, unroll=unroll)[1].reshape(x.shape)


def branched(math, rng, x, y, z):
    seed, taken = rng.random(), lax.optimization_barrier(jnp.bool_(rng.random() < 0.5))
    branches = (functools.partial(f, math) for f in (update, product))
    return lax.cond(
        taken, *(lambda *xs, f=f: f(random.Random(seed), *xs) for f in branches), x, y, z
    )


def scaled_by_a_product(math, rng, x, y, z):
    """Two products meet in one multiplication."""
    return math.product(x, y) * math.product(y[:, :1], z[:, :, :1])


def batch_sum(math, rng, x, y, z):
    total = math.product(x, y).sum(0, x.dtype)[None]
    return z + (total if x.dtype.kind == "i" else total / len(x))


def elementwise(math, rng, x, y, z):
    return rng.choice([x - y, -x.mT, x + y * z, jnp.roll(x, 1, 0), x.conj()])


def neighbours(math, rng, x, y, z):
    """A level of an associative scan, along the batch or along a second axis cut from it."""
    start, width = rng.randint(0, 1), rng.choice([1, 2, len(x) // 4])
    rows, others = (each.reshape(width, -1, *x.shape[1:]) for each in (x, y))
    pairs = math.product(rows[:, start::2], others[:, 1 - start :: 2])
    return jnp.concatenate([pairs, pairs], 1).reshape(x.shape)


def update_by_groups(math, rng, x, y, z):
    at = parts(rng, x)
    rows, matrices = x[next(at)], y[: rng.choice([1, 3, 4])]
    sizes = uneven_sizes(len(matrices), len(rows), rng.randrange(100))
    return x.at[next(at)].set(math.by_group(rows, matrices, sizes))


STEPS = [
    *(product, shared_factor, update, update, update_by_geam, update_in_a_loop),
    *(mapped, scanned, branched, scaled_by_a_product, batch_sum, elementwise),
]


@dataclass
class Program:
    name: str  # Seeds the steps.
    shape: tuple
    dtype: str
    style: str
    route: str
    accelerated: bool
    transformation: str
    has_slices: bool  # Whether `neighbours` follows some steps.
    has_groups: bool  # Whether `update_by_groups` follows the first.

    @property
    def donated(self):
        return (0,) if self.transformation == "donate" else ()

    def function(self):
        f = functools.partial(self._steps, Arithmetic(self.style, self.route))
        return self._transformed(sb.accelerate(f) if self.accelerated else f)

    def arguments(self):
        shape = (2,) * (self.transformation == "vmap") + self.shape
        arrays = [oracle.random(shape, self.dtype, seed) for seed in range(2)]
        if self.dtype == "int32":
            return arrays
        # The spectral norm is then about 1, so that long chains neither vanish nor overflow.
        return [x / (2 * self.shape[-1]) ** 0.5 for x in arrays]

    def check(self):
        arguments = self.arguments()
        results = jax.jit(self.function(), donate_argnums=self.donated)(*map(jnp.array, arguments))
        wide = [x if self.dtype == "int32" else oracle.widen(x) for x in arguments]
        reference = self._transformed(functools.partial(self._steps, Arithmetic("@", None)))
        with jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
            expected = reference(*map(jnp.array, wide))
        for result, wanted in zip(results, map(np.asarray, expected), strict=True):
            assert result.dtype == self.dtype
            tolerance = TOLERANCES[self.dtype] * max(np.abs(wanted).max(), 0.01)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance, equal_nan=False)

    def _steps(self, math, *arguments):
        rng, values = random.Random(self.name), [*arguments[::-1]]
        extra = random.Random(f"slices of {self.name}")
        for _ in range(rng.randint(1, 4)):
            chosen = [values[-1] if rng.random() < 0.6 else rng.choice(values) for _ in "xyz"]
            values.append(rng.choice(STEPS)(math, rng, *chosen))
            if self.has_slices and extra.random() < 0.5:
                values[-1] = neighbours(math, extra, values[-1], *chosen[1:])
            if self.has_groups and len(values) == len(arguments) + 1:
                values[-1] = update_by_groups(math, extra, values[-1], *chosen[1:])
        return [values[-1], rng.choice(values)][: rng.choice([1, 1, 2])]

    def _transformed(self, f):
        if self.transformation == "vmap":
            return jax.vmap(f)
        if self.transformation not in ("grad", "checkpoint"):
            return f
        f = jax.checkpoint(f) if self.transformation == "checkpoint" else f
        return jax.grad(lambda *xs: sum((y * y.conj()).real.sum() for y in f(*xs)), (0, 1))


def draw(seed, number, batches_of_size=BATCHES_OF_SIZE, dtypes=DTYPES):
    name = f"program {seed} {number}"
    rng = random.Random(f"settings of {name}")
    size, dtype = rng.choice(list(batches_of_size)), rng.choice(dtypes)
    shape = (rng.choice(batches_of_size[size]), size, size)
    style = rng.choice(["gemm", "gemm", "matmul", "@", "@"])
    routes = ["auto", "kernel", "kernel", "xla", "fused", *["cublas"] * 2 * (dtype != "int32")]
    route = "auto" if style == "@" else rng.choice(routes)
    transformation = rng.choice(TRANSFORMATIONS)
    if dtype == "int32" and transformation in ("grad", "checkpoint"):
        transformation = "donate"
    accelerated = style == "@" or rng.random() < 0.3
    has_slices = number >= FIRST_WITH_SLICES and number % 2 == 0
    has_groups = number >= FIRST_WITH_SLICES and not has_slices
    settings = style, route, accelerated, transformation, has_slices, has_groups
    return Program(name, shape, dtype, *settings)
