"""Expressions on batches of small matrices. A case is named EXPRESSION:DTYPE:SIZE."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
from jax import lax

from jax_sbgemm._ir.dtypes import SHORT_NAMES

MOVED_BYTES = 400_000_000
DISTINCT_PROBLEMS = 997
STEPS = 20
TABLE_ROWS, NODES, DISTINCT_INDICES = 64, 500_000, 1 << 22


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


def lindblad(rho, hamiltonian, jump):
    half = (jump @ rho @ adjoint(jump) - adjoint(jump) @ (jump @ rho)) / 2 - 1j * hamiltonian @ rho
    return half + adjoint(half)


def newton_schulz(x):
    for _ in range(3):
        x = (3 * x - x @ (x.mT @ x)) / 2
    return x


def riccati(covariance, f, q):
    def step(covariance, _):
        return sandwich(f, jnp.linalg.inv(covariance), q), covariance

    return lax.scan(step, covariance, length=STEPS)[1]


def filtered(covariance, f, q):
    """A scan over stacks, with solves before and after it."""

    def step(covariance, _):
        return sandwich(f, covariance, q), jnp.linalg.trace(covariance)

    last, traces = lax.scan(step, jnp.linalg.inv(covariance), length=STEPS)
    return jnp.linalg.cholesky(last), traces


def conjugate_gradients(a, b):
    x, residual, direction = jnp.zeros_like(b), b, b
    for _ in range(4):
        image, before = jnp.matvec(a, direction), jnp.vecdot(residual, residual)[:, None]
        step = before / jnp.vecdot(direction, image)[:, None]
        x, residual = x + step * direction, residual - step * image
        direction = residual + jnp.vecdot(residual, residual)[:, None] / before * direction
    return x


def sinkhorn(scores):
    plan = jnp.exp(scores)
    for _ in range(4):
        plan /= plan.sum(-1, keepdims=True)
        plan /= plan.sum(-2, keepdims=True)
    return plan


def gradient_by_shared(f, p):
    return jax.grad(lambda f: ((f @ p @ f.T) ** 2).sum())(f)


def gathered_vector(table, x, indices):
    return jnp.matvec(table[indices], x)


def gathered_gradient(table, x, indices):
    return gradient(lambda table, x: gathered_vector(table, x, indices))(table, x)


def stencil(links):
    return links @ jnp.roll(links, -1, 0) @ adjoint(jnp.roll(links, 1000, 0))


def springs(positions, stiffness, first, second):
    pulls = jnp.matvec(stiffness @ stiffness.mT, positions[second] - positions[first])
    return jax.ops.segment_sum(pulls, first, len(positions))


def ragged(x, table):
    return lax.ragged_dot(x, table, jnp.full(len(table), len(x) // len(table)))


# An operand's shape has n for the size, h for half of it, d for 32, and t for a table's rows.
# + makes it positive definite, and = the same for all problems. i is an index into the table.
# v counts a graph's nodes, and j is one of them.
_KALMAN = "n nn+ nn nn+ hn hh+ h"
EXPRESSIONS = {
    "sandwich": (sandwich, "nn nn nn"),
    "sandwich-shared": (sandwich, "nn= nn nn="),
    "sandwich-gradient": (gradient(sandwich), "nn nn nn"),
    "attention": (lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, "nd nd nd"),
    "shared-gradient": (gradient_by_shared, "nn= nn"),
    "perceptron": (lambda x, a, b: jnp.tanh(x @ a) @ b, "n nn= nn="),
    "plaquette": (lambda a, b, c, d: jnp.linalg.trace(a @ b @ adjoint(d @ c)).real, "nn nn nn nn"),
    "lindblad": (lindblad, "nn nn nn="),
    "newton-schulz": (newton_schulz, "nn"),
    "kalman": (kalman, _KALMAN),
    "kalman-gradient": (gradient(kalman), _KALMAN),
    "riccati": (riccati, "nn+ nn nn+"),
    "filtered": (filtered, "nn+ nn nn+"),
    "conjugate-gradients": (conjugate_gradients, "nn+ n"),
    "sinkhorn": (sinkhorn, "nn"),
    "gaussian": (gaussian, "nn+ n"),
    "cholesky": (jnp.linalg.cholesky, "nn+"),
    "solve": (jnp.linalg.solve, "nn+ nn"),
    "solve-vector": (lambda a, b: jnp.linalg.solve(a, b[..., None]), "nn+ n"),
    "triangular": (lambda a, b: jsl.solve_triangular(a, b, lower=True), "nn+ nn"),
    "inv": (jnp.linalg.inv, "nn+"),
    "slogdet": (lambda a: jnp.linalg.slogdet(a)[1], "nn+"),
    "expm": (jsl.expm, "nn"),
    "gathered": (lambda table, x, indices: table[indices] @ x, "tnn= n3 i"),
    "gathered-vector": (gathered_vector, "tnn= n i"),
    "gathered-gradient": (gathered_gradient, "tnn= n i"),
    "stencil": (stencil, "nn"),
    "springs": (springs, "vn= nn j j"),
    "ragged": (ragged, "n tnn="),
}


class Case(NamedTuple):
    function: object
    distinct: list  # Each operand's problems, which repeat through the batch.
    types: list
    batch: int
    moved: int  # In bytes.

    def arguments(self):
        return [
            x.reshape(it.shape) if len(x) == 1 else x[np.arange(self.batch) % len(x)]
            for x, it in zip(map(jnp.asarray, self.distinct), self.types, strict=True)
        ]


def distinct_operands(word, size, dtype, rng):
    if rows := {"i": TABLE_ROWS, "j": NODES}.get(word):
        return rng.integers(rows, size=DISTINCT_INDICES, dtype=np.int32)
    sizes = {"n": size, "h": size // 2, "t": TABLE_ROWS, "v": NODES, "3": 3, "d": 32}
    shape = 1 if "=" in word else DISTINCT_PROBLEMS, *map(sizes.get, word.rstrip("+="))
    x = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    x = (x if "complex" in dtype else x.real) / (2 * shape[-1] ** 0.5)
    return (x @ adjoint(x) + np.eye(shape[-1]) if "+" in word else x).astype(dtype)


def make_case(name, batch=0):
    """By default, the batch moves MOVED_BYTES, or a fifth of that for an exponential."""
    expression, short, size = name.split(":")
    function, words = EXPRESSIONS[expression][0], EXPRESSIONS[expression][1].split()
    dtype = next(long for long, each in SHORT_NAMES.items() if each == short)
    rng = np.random.default_rng(0)
    distinct = [distinct_operands(word, int(size), dtype, rng) for word in words]

    def types(batch):
        return [
            jax.ShapeDtypeStruct((batch,) * (len(x) > 1) + x.shape[1:], x.dtype) for x in distinct
        ]

    def moved(batch):
        arrays = jax.tree.leaves((types(batch), jax.eval_shape(function, *types(batch))))
        return sum(x.size * x.dtype.itemsize for x in arrays)

    batch = batch or MOVED_BYTES // (moved(3) - moved(2)) // (5 if expression == "expm" else 1)
    return Case(function, distinct, types(batch), batch, moved(batch))
