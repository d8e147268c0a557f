"""Regions that between them use every kind of access to memory, for the sanitizers and NVRTC."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import region_forcing

import jax_sbgemm as sb
from jax_sbgemm._rewrite.pipeline import plan_for


def problem(a, shared, strided, at):
    lower = jnp.linalg.cholesky(a @ a.T.conj() + jnp.eye(len(a), dtype=a.dtype))
    x = jnp.linalg.solve(lower[::-1], shared @ strided)
    v = jax.scipy.linalg.solve_triangular(lower, x[0], lower=True)
    turn = jax.lax.cond(at[0] == 0, lambda: x @ x / 64, lambda: x)
    x = jax.lax.fori_loop(0, 2, lambda _, y: y + turn @ y / 64, x)
    return x[at], jnp.argsort(at).astype("int8"), v.real.max() > 0, abs(x).sum(), jnp.exp(x / 64)


def program(*arguments):
    *results, terms = jax.vmap(problem, (0, None, 2, 0), (0, 0, 0, 0, 1))(*arguments)
    return *results, terms, terms.sum(1)


def loop(a, shared, strided, at):
    """Its stacks are packed, shared and strided, and of single bytes too."""

    def step(carry, slices):
        (x, total), (packed, common, columns) = carry, slices
        x = jnp.sin(x @ a + packed[:, None] * columns.T[..., None])
        return (x, total + common), (x, x[..., 0] > 0.5, total * common)

    stacks = a.swapaxes(0, 1), shared, strided
    return jax.tree.leaves(jax.lax.scan(step, (a, shared[0]), stacks))


def joined(a, shared, strided, at):
    """The buffers of the steps before and after the loop may lie over those of its stacks."""
    start = jnp.linalg.solve(a @ a.mT + jnp.eye(len(shared), dtype=a.dtype)[None], a)
    last, stack = jax.lax.scan(lambda x, y: (jnp.sin(x @ a + y.T[..., None]), x), start, strided)
    return [stack, last.mT @ last @ start, (last @ a).sum(0)]


def whiles(a, shared, strided, at):
    """Nested, with branches, tables, and a record in which some steps' updates do not fit."""
    weights = jax.lax.iota(a.dtype, 3)

    def problem(a, at):
        def inner(carry):
            nth, x, record = carry
            x = jnp.sin(x @ shared + record[at[0], 0][None] * weights[nth] / 2)
            return nth + 1, x / (1 + abs(x).sum()), record.at[nth + at[2]].set(x)

        def stage(nth, carry):
            x, record = jax.lax.while_loop(lambda x: x[0] < at[1], inner, (0, *carry))[1:]
            return jax.lax.cond(nth == 1, lambda: x @ a, lambda: x), record

        def outer(carry):
            return carry[0] + 1, *jax.lax.fori_loop(0, 2, stage, carry[1:])

        start = 0, a, jnp.zeros((len(a) + 3, *a.shape), a.dtype)
        return jax.lax.while_loop(lambda carry: carry[0] < at[0], outer, start)

    return jax.vmap(problem)(a, at)


def slices(a, shared, strided, at):
    """The last slice ends where its array does."""
    return [jnp.sin(a[0:-2:2] @ a[1:-1:2] @ shared) + a[2::2]]


def solves(a, shared, strided, at):
    return [jnp.linalg.solve(a @ a.mT.conj() + jnp.eye(len(shared), dtype=a.dtype)[None], a)]


def decompositions(a, shared, strided, at):
    """Some matrices are graded, so both of eigh's methods run. No result depends on a sign."""
    a = a * jnp.where(at[:, :1, None] == 0, at[:, None] + 1, 1).astype(a.dtype)
    values, vectors = jnp.linalg.eigh(a.mT @ a / 8)
    q, r = jnp.linalg.qr(
        vectors * values[:, None] @ vectors.mT + jnp.eye(len(shared), dtype=a.dtype)[None]
    )
    u, s, vt = jnp.linalg.svd(q @ r)
    return [values, r, s, u @ vt]


def large_eigh(a, shared, strided, at):
    """Its vectors wait in shared memory."""
    a = a * jnp.where(at[:, :1, None] < 5, at[:, None] + 1, 1).astype(a.dtype) / len(shared)
    vectors, values = jax.lax.linalg.eigh(a.mT @ a, symmetrize_input=False)
    return [values, abs(vectors[..., -1])]


def large_svd(a, shared, strided, at):
    """Some matrices have a column of zeros, so that U needs a QR."""
    u, s, vt = jnp.linalg.svd(jnp.where(at[:, None] + at[:, :1, None] < 2, 0, a))
    return [s, u * s[:, None] @ vt, u.mT @ u]


def tables(a, shared, strided, at):
    """Its indices reach past both ends of the array that it gathers from and scatters into."""
    at, b = (at[:, :2] - 1) * (len(a) - 1), jnp.roll(a, 1, 0) @ a[::-1]
    rows = a.reshape(-1, len(shared)).at[at * len(shared)].get(mode="fill", fill_value=1)
    return [a.at[at, 0].add(rows @ b), b @ shared]


def assembled(a, shared, strided, at):
    b = a[1:] @ a[:-1]
    return [jnp.concatenate([b @ a[1:], a[:1], b @ shared])]


def tensor_cores(a, shared, strided, at):
    """Small whole numbers, so that bf16 and TF32 are exact."""
    x = jnp.sign(a).astype("bfloat16")
    scores = x @ x.mT
    weights = jnp.maximum(scores - scores.max(-1, keepdims=True) + len(shared), 0) > 0
    weights = weights.astype(x.dtype)
    mixed = (weights @ x - weights.sum(-1, keepdims=True)).astype(a.dtype)
    return [jnp.matmul(mixed @ jnp.sign(a), shared, precision="highest") / 4096, mixed.max(1)]


class RegionVariant(NamedTuple):
    dtype: str
    size: int
    lanes: int
    batch: int  # No multiple of a block's problems.
    program: object = program
    compact: bool = False
    prefetches: bool = False

    def __str__(self):
        return f"{self.program.__name__}-{self.dtype}-{self.size}-lanes{self.lanes}"

    def arguments(self):
        n, batch = self.size, self.batch
        shapes = enumerate([(batch, n, n), (n, n), (n, n, batch)])
        at = np.random.default_rng(0).integers(0, n, (batch, n), "int32")
        return *(oracle.random(shape, self.dtype, seed) for seed, shape in shapes), at

    def rewritten(self, gpu):
        """The program's jaxpr, and the plan of its one region."""
        jaxpr = jax.make_jaxpr(sb.accelerate(self.program))(*self.arguments()).jaxpr
        with region_forcing.forced(self.lanes, compact=self.compact, prefetches=self.prefetches):
            decisions = plan_for(gpu, jaxpr)
            jaxpr, regions = decisions.jaxpr, decisions.regions
        (found,) = regions.values()
        return jaxpr, found.plan

    def assert_right(self, results):
        expected = region_forcing.on_cpu(self.program, *self.arguments())
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-3, atol=1e-3, equal_nan=False)

    def check(self):
        options = {"lanes": self.lanes, "compact": self.compact, "prefetches": self.prefetches}
        self.assert_right(region_forcing.run(self.program, *self.arguments(), **options))


REGION_VARIANTS = [
    RegionVariant("float32", 3, 1, 71),
    RegionVariant("complex64", 4, 2, 67),
    RegionVariant("float64", 6, 8, 601),
    RegionVariant("float32", 8, 32, 65),
    RegionVariant("float64", 7, 64, 65),
    RegionVariant("float32", 3, 4, 69, loop),
    RegionVariant("float64", 2, 1, 69, loop, prefetches=True),
    RegionVariant("float32", 5, 8, 133, joined),
    RegionVariant("float64", 4, 4, 133, joined, prefetches=True),
    RegionVariant("float32", 8, 4, 257, slices),
    RegionVariant("float32", 3, 1, 101, tables),
    RegionVariant("complex128", 4, 8, 69, tables),
    RegionVariant("float32", 4, 2, 131, assembled),
    RegionVariant("complex64", 14, 16, 19, solves, compact=True),
    RegionVariant("float32", 3, 1, 71, whiles),
    RegionVariant("float64", 6, 4, 69, whiles),
    RegionVariant("float32", 3, 1, 71, decompositions),
    RegionVariant("float64", 8, 4, 35, decompositions),
    RegionVariant("float32", 17, 8, 19, large_eigh),
    RegionVariant("float32", 18, 8, 51, large_svd),
    RegionVariant("float32", 37, 128, 3, tensor_cores),
]
