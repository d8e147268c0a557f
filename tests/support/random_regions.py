"""Random small-matrix programs that run as regions. A seed and a number fix a program.

A program is written for one problem, and mapped over one or two batch axes that lie anywhere in
its arguments, or that some lack. The reference is the same program in 64 bits on the CPU.
"""

import functools
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import oracle
import random_moves
import region_forcing
from jax import lax

import jax_sbgemm as sb

TOLERANCES = {"float32": 3e-4, "complex64": 3e-4, "float64": 1e-11, "complex128": 1e-11}
SIZES, BATCHES = [1, 2, 3, 3, 4, 5, 6, 7, 8, 11, 12, 16], [1, 3, 33, 70, 257]


def eye(x):
    return jnp.eye(len(x), dtype=x.dtype)


def bounded(x):
    """With a spectral norm under 1."""
    return x / jnp.sqrt(1 + (x * x.conj()).real.sum())


def regular(x):
    """Well conditioned, and in need of pivoting."""
    return bounded(x) + 2 * eye(x)[::-1]


def positive(x):
    return x @ x.T.conj() + eye(x)


def triangular(rng, x, y, at):
    names = ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal")
    flags = {name: rng.random() < 0.5 for name in names}
    return lax.linalg.triangular_solve(bounded(x) + 2 * eye(x), y, **flags)


def thin(rng, x, y, at):
    k = rng.randint(1, len(x))
    return x[:, :k] @ jsl.solve(positive(y[:k]), x[-k:], assume_a="pos")


def repeated(rng, x, y, at):
    """As often as each problem asks. JAX cannot take such a loop's gradient."""
    start, factor = lax.stop_gradient((x, bounded(y)))

    def step(carry):
        return carry[0] + 1, carry[1] @ factor, carry[1]

    ends = lax.while_loop(lambda carry: carry[0] < at[0] % 3, step, (0, start, start))
    return x + rng.choice(ends[1:])


def padded(rng, x, y, at):
    """Some problems are zero matrices, whose logarithms a mask hides."""
    is_valid = at[0] + 0 * x[0, 0].real > 0  # With all of x's batch axes, or XLA would not select.
    a = lax.stop_gradient(jnp.where(is_valid, positive(x), 0))
    return y + is_valid * jnp.linalg.slogdet(a)[1] / len(x)


def cancelling(rng, x, y, at):
    """An FMA would leave the rounding of one square, which the factor makes large in f32."""
    x, same = lax.stop_gradient((x.real, jnp.where(at[0] > len(x), y, x).real))
    return y + (x * x - same * same) * (2.0**24 if x.itemsize == 4 else 1)


def far_scales(rng, x, y, at):
    """In f32, the product would overflow if a factor applied after it."""
    if not region_forcing.is_for_gpu():  # A CPU would flush the cotangent to zero.
        x, y = lax.stop_gradient((x, y))
    large = bounded(x) * 2.0**65, bounded(y) * 2.0**65
    return jnp.matmul(*(jnp.where(at[0] > len(x), 0, each) / 8 for each in large)) * 2.0**-124


def recurrent(rng, x, y, at):
    """What surrounds the scan may use its carry, its stacks or both."""
    rows = rng.choice([y, bounded(y) @ x])
    last, stack = lax.scan(lambda v, row: (jnp.tanh(bounded(x) @ v + row), v), x @ y[0], rows)
    return jnp.where(at[0] > 0, jnp.outer(last, x[0]), rng.choice([y, stack]))


def iterated(rng, x, y, at):
    """It has no product of matrices."""
    v = y[0]
    for _ in range(rng.randint(2, 3)):
        v = bounded(x @ v)
    return y * v[None]


def nested(rng, x, y, at):
    """Two while loops, with a record that each step updates in one place."""
    start, factor = lax.stop_gradient((x, bounded(y)))
    takes_rows = rng.random() < 0.5

    def inner(carry):
        count, z, record = carry
        updated = record.at[count].set(z[0]) if takes_rows else record.at[at[0], count].set(z.sum())
        return count + 1, bounded(z @ factor + record[count - 1][None]), updated

    def outer(carry):
        _, z, record = lax.while_loop(lambda x: x[0] < (at[-1] + carry[0]) % 4, inner, carry)
        return carry[0] + 1, z, record

    return x + rng.choice(lax.while_loop(lambda x: x[0] < at[0] % 3, outer, (0, start, factor))[1:])


def staged(rng, x, y, at):
    """All problems take the same branch, and read a table by the step's number."""
    weights = np.linspace(0.1, 1, 3 * len(x)).reshape(3, -1).astype(x.real.dtype)
    cases = [lambda z: bounded(z @ y), lambda z: z, lambda z: z - jnp.trace(z) * y / len(x)]

    def stage(nth, z):
        return lax.switch(nth, cases, z) * jnp.asarray(weights)[nth][None].astype(x.dtype)

    return lax.fori_loop(rng.randrange(2), 3, stage, x)


def noisy(rng, x, y, at):
    """Uniform numbers in f32 are exact, so the reference draws the same."""
    key = rng.choice([jax.random.key, jax.random.PRNGKey])(at[0])

    def step(z, key):
        return bounded(z @ y) + jax.random.uniform(key, x.shape, "float32").astype(x.dtype), None

    return bounded(lax.scan(step, x, jax.random.split(jax.random.fold_in(key, at[-1]), 3))[0])


def decomposed(rng, x, y, at):
    """No result depends on a vector's sign. The values lie apart, as their gradients need."""
    apart = bounded(x) / 2 + jnp.diag(jnp.arange(1, 2 * len(x), 2).astype(x.dtype))[::-1]
    match rng.choice(["eigh", "svd", "qr"]):
        case "eigh":
            values, vectors = jnp.linalg.eigh(apart[::-1])
            return vectors * jnp.log(values).astype(x.dtype)[None] @ vectors.T.conj() - y
        case "svd":
            u, _, vt = jnp.linalg.svd(apart, full_matrices=False)
            return u @ vt @ y
    return jnp.linalg.qr(apart[::-1])[0] @ y


FIRST_STEPS = [
    lambda rng, x, y, at: x @ y,
    lambda rng, x, y, at: x.T.conj() @ y - y,
    lambda rng, x, y, at: sb.matmul(x, y.T),
    lambda rng, x, y, at: sb.gemm(x, y, y[0], alpha=y[0, 0], beta=0.5, transpose="NC"),
    lambda rng, x, y, at: jnp.linalg.solve(regular(x), y),
    lambda rng, x, y, at: jnp.outer(jnp.linalg.solve(regular(x), y[0]), x @ y[:, -1]),
    lambda rng, x, y, at: jnp.linalg.inv(regular(x)),
    lambda rng, x, y, at: jnp.linalg.cholesky(positive(x)),
    lambda rng, x, y, at: y * jnp.linalg.slogdet(positive(x))[1] / len(x),
    lambda rng, x, y, at: y * jnp.linalg.det(regular(x) / 2),
    lambda rng, x, y, at: jsl.lu_solve(jsl.lu_factor(regular(x)), y, trans=rng.randrange(3)),
    triangular,
    thin,
    lambda rng, x, y, at: rng.choice([jnp.exp, jnp.square, jnp.tanh])(bounded(x)) / len(x) - y,
    lambda rng, x, y, at: jnp.tril(x) + jnp.diag(y.sum(0)) - jnp.trace(x) * eye(x) / len(x),
    lambda rng, x, y, at: jnp.roll(x, 1, rng.randrange(2)) * y[::-1],
    lambda rng, x, y, at: jnp.concatenate([x, y], 1).reshape(-1, len(x))[::2],
    lambda rng, x, y, at: x[at] + y[:, at[0], None],
    lambda rng, x, y, at: x.at[at].add(y),
    lambda rng, x, y, at: lax.dynamic_update_slice(x, y[:1, :2], (at[0], at[-1])),
    lambda rng, x, y, at: jnp.where((at % 2 == 0)[None], x, jnp.cumsum(y, 0) / len(x)),
    lambda rng, x, y, at: lax.fori_loop(0, 2, lambda _, z: z @ bounded(y), x),
    lambda rng, x, y, at: lax.scan(
        lambda z, v: (bounded(z) @ y, z @ v), x, y, reverse=rng.random() < 0.5
    )[1],
    lambda rng, x, y, at: lax.switch(at[0], [jnp.matmul, jnp.add, lambda x, y: y @ x.T @ x], x, y),
    lambda rng, x, y, at: lax.cond(at[-1] == 0, lambda: jnp.linalg.inv(regular(y)), lambda: x),
    # These end a region.
    lambda rng, x, y, at: lax.optimization_barrier(x) + y,
    lambda rng, x, y, at: jax.checkpoint(jnp.matmul)(x, y),
]
# Add new ones here: tests name programs by the numbers that draw them from the first.
STEPS = [
    *FIRST_STEPS,
    repeated,
    padded,
    cancelling,
    far_scales,
    recurrent,
    iterated,
    nested,
    staged,
    noisy,
    decomposed,
]


@dataclass
class Program:
    name: str  # Seeds the steps.
    size: int
    dtype: str
    batch: list  # Of each vmap, from the innermost: its extent, in_axes and out_axes.
    lanes: int | None
    gradient: bool
    setting: str = (
        ""  # What surrounds the mapped program: "slices", "moves", a "scan" or a "while".
    )
    compact: bool = False
    route = "regions"

    def function(self):
        f = self._steps
        for _, in_axes, out_axes in self.batch:
            f = jax.vmap(f, in_axes, out_axes)
        if self.setting:
            f = functools.partial(getattr(self, f"_in_{self.setting}"), f)
        if not self.gradient:
            return f
        return jax.grad(lambda *xs: sum((y * y.conj()).real.sum() for y in f(*xs)), (0, 1))

    def arguments(self):
        shapes = [[self.size] * 2, [self.size] * 2, [self.size]]
        for extent, in_axes, _ in self.batch:
            for shape, axis in zip(shapes, in_axes, strict=True):
                if axis is not None:
                    shape.insert(axis, extent)
        x, y = (
            oracle.random(shapes[nth], self.dtype, nth) / (2 * self.size) ** 0.5 for nth in (0, 1)
        )
        return x, y, np.random.default_rng(0).integers(-self.size, self.size, shapes[2], "int32")

    def check(self):
        x, y, at = self.arguments()
        options = {"compact": self.compact, "prefetches": self.size % 2, "nests": not self.lanes}
        forced = region_forcing.forced(self.lanes, **options)
        with forced, jax.default_matmul_precision("highest"):
            results = jax.jit(sb.accelerate(self.function()))(x, y, at)
        expected = region_forcing.on_cpu(self.function(), oracle.widen(x), oracle.widen(y), at)
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == self.dtype
            tolerance = TOLERANCES[self.dtype] * max(np.abs(wanted).max(), 0.1)
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance, equal_nan=False)

    def _in_slices(self, f, *arguments):
        """Of the outermost batch axis, with a start and a step for each argument."""
        (extent, in_axes, _), rng = self.batch[-1], random.Random(f"slices of {self.name}")
        count = (extent + 2) // 3

        def sliced(x, axis):
            step = rng.choice([1, 2, 3])
            start = rng.randint(0, extent - 1 - (count - 1) * step)
            end = start + (count - 1) * step + 1
            return x if axis is None else lax.slice_in_dim(x, start, end, step, axis)

        return f(*map(sliced, arguments, in_axes))

    def _in_moves(self, f, *arguments):
        """Along the outermost batch axis. A first result, once moved, is taken in again."""
        (_, in_axes, out_axis), rng = self.batch[-1], random.Random(f"moves of {self.name}")

        def moved(x, axis):
            for move in rng.choices(random_moves.BEFORE, k=2 * (axis is not None)):
                x = move(rng, x, axis)
            return x

        x, y, at = map(moved, arguments, in_axes)
        if rng.random() < 0.3:
            x = moved(self._step(f, x, y, at)[0], out_axis)
        return [rng.choice(random_moves.AFTER)(rng, each, out_axis) for each in f(x, y, at)]

    def _step(self, f, x, y, at):
        """The barrier keeps the loop out of the kernel."""
        first, *others = f(x, y, lax.optimization_barrier(at))
        return x / 2 + first / (1 + (first * first.conj()).real) / self.size, others

    def _in_scan(self, f, x, y, at):
        return jax.tree.leaves(
            lax.scan(lambda x, y: self._step(f, x, y, at), x, jnp.stack([y, -y]))
        )

    def _in_while(self, f, x, y, at):
        def step(carry):
            return carry[0] + 1, self._step(f, carry[1], y, at)[0]

        return lax.while_loop(lambda carry: carry[0] < 2, step, (0, x))[1:]

    def _steps(self, x, y, at):
        rng, values = random.Random(self.name), [y, x]
        for _ in range(rng.randint(1, 3)):
            chosen = values[-1], rng.choice(values)
            values.append(rng.choice(STEPS)(rng, *rng.sample(chosen, 2), at))
        return [values[-1] @ rng.choice(values), rng.choice(values)][: rng.choice([1, 2])]


def draw(seed, number, sizes=SIZES):
    name = f"regions {seed} {number}"
    rng = random.Random(f"settings of {name}")
    size, places = rng.choice(sizes), [0, 0, 0, 0, 1]

    def axis(extents):
        in_axes = [rng.choice(places), *(rng.choice([*places, None, None]) for _ in "ya")]
        return rng.choice(extents), tuple(in_axes), rng.choice(places)

    batch = [axis(BATCHES), *[axis([2, 3, 9])] * (rng.random() < 0.3)]
    rng.shuffle(batch)
    lanes = rng.choice([None, *(x for x in (1, 2, 4, 8, 16, 32, 64) if size**2 <= 40 * x)])
    dtype, gradient = rng.choice(list(TOLERANCES)), rng.random() < 0.4
    setting = {0: "slices", 1: "scan", 4: "scan" if gradient else "while"}.get(number % 5, "")
    setting = "moves" if number % 10 in (3, 7) else setting
    if setting in ("scan", "while", "moves"):  # The first result is the next step's first argument.
        batch = [(extent, in_axes, in_axes[0]) for extent, in_axes, _ in batch]
    return Program(name, size, dtype, batch, lanes, gradient, setting, compact=number % 2 == 1)
