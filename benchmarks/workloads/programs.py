"""Whole programs in plain jnp. Each takes the function that stands for `@`, and gives a scalar."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax, random


@dataclass(frozen=True)
class Workload:
    program: Callable
    make_inputs: Callable  # Takes an endless run of random keys, a dtype and a scale.
    dtype: str
    has_hand_rewrite: bool = True

    @property
    def has_gradient(self):
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def inputs(self, scale):
        keys = map(functools.partial(random.fold_in, random.key(0)), itertools.count())
        return self.make_inputs(keys, self.dtype, scale)


def multiply_and_sum(a, b):
    """The rewrite of `a @ b` that experts make by hand."""
    rank = max(a.ndim, b.ndim)
    a, b = (lax.broadcast_to_rank(x, rank) for x in (a, b))
    return (a[..., None] * b[..., None, :, :]).sum(-2, dtype=a.dtype)


def scaled(size, scale):
    return max(2, round(size * scale))


def adjoint(x):
    return x.conj().mT


def energy(x):
    return jnp.sum((x * x.conj()).real)


def kalman(matmul, E, g, L):
    def combine(first, second):
        (E1, g1, L1), (E2, g2, L2) = first, second
        g = matmul(E2, g1[..., None])[..., 0] + g2
        return matmul(E2, E1), g, matmul(matmul(E2, L1), E2.mT) + L2

    smoothed = jax.vmap(lambda *series: lax.associative_scan(combine, series))(E, g, L)
    return sum(map(energy, smoothed))


def kalman_inputs(d, keys, dtype, scale):
    shape = (scaled(8192, scale), scaled(32, scale**0.25), d)
    E, L = (random.normal(next(keys), (*shape, d), dtype) * 0.8 / d**0.5 for _ in "EL")
    return E, random.normal(next(keys), shape, dtype), L + L.mT


def lindblad(matmul, H, L, rho):
    def evolve(H):
        @jax.checkpoint
        def step(rho, _):
            jump, decay = matmul(matmul(L, rho), adjoint(L)), matmul(matmul(adjoint(L), L), rho)
            X = matmul(-1j * H, rho) + (jump - decay) / 2
            return rho + 0.01 * (X + adjoint(X)), None

        return lax.scan(step, rho, length=100)[0]

    return energy(jax.vmap(evolve)(H)[:, 0])


def lindblad_inputs(n, keys, dtype, scale):
    H = random.normal(next(keys), (scaled(10_000, scale), n, n), dtype) / n**0.5
    L = random.normal(next(keys), (n, n), dtype) / n**0.5
    return H + adjoint(H), L, jnp.zeros((n, n), dtype).at[0, 0].set(1)


def wilson(matmul, U):
    def plaquettes(mu, nu):
        path = U[mu], jnp.roll(U[nu], -1, mu), adjoint(jnp.roll(U[mu], -1, nu)), adjoint(U[nu])
        return jnp.trace(functools.reduce(matmul, path), axis1=-2, axis2=-1).real.sum()

    return sum(itertools.starmap(plaquettes, itertools.combinations(range(4), 2)))


def wilson_inputs(keys, dtype, scale):
    """Near the identity, so that the traces do not cancel. The time does not depend on it."""
    shape = (4, *[scaled(24, scale**0.25)] * 4, 3, 3)
    noise = 0.2 * random.normal(next(keys), shape, dtype)
    return (jnp.broadcast_to(jnp.eye(3, dtype=dtype), shape) + noise,)


def stiffness(matmul, B, D, w):
    return energy(matmul(matmul(w[..., None, None] * B.mT, D), B).sum(1))


def stiffness_weighted_last(matmul, B, D, w):
    """The same sum, with a multiplication between the product and it."""
    return energy((w[..., None, None] * matmul(matmul(B.mT, D), B)).sum(1))


def stiffness_inputs(keys, dtype, scale):
    points = (scaled(100_000, scale), 8)
    B, D = (random.normal(next(keys), shape, dtype) for shape in ((*points, 6, 24), (6, 6)))
    return B, D + D.T, random.uniform(next(keys), points, dtype)


def beaver(matmul, x, y, a, b, c):
    """Each argument holds two parties' shares. If c = a @ b, the shares z add up to x @ y."""
    e, f = (x[0] - a[0]) + (x[1] - a[1]), (y[0] - b[0]) + (y[1] - b[1])
    z = [c[party] + matmul(e, b[party]) + matmul(a[party], f) for party in (0, 1)]
    return jnp.sum((z[0] + matmul(e, f)) ^ z[1], dtype=x.dtype)


def beaver_inputs(n, keys, dtype, scale):
    shape = (2, scaled(2**23 // n**2, scale), n, n)
    return tuple(random.bits(next(keys), shape, dtype) for _ in "xyabc")


def transformer(matmul, weights, x):
    """Large aligned products, where there is nothing to gain and nothing must be lost."""
    normal = functools.partial(jax.nn.standardize, axis=-1)
    heads = matmul(normal(x), weights["qkv"]).reshape(*x.shape[:2], 3, -1, 64)
    q, k, v = heads.transpose(2, 0, 3, 1, 4)
    mixed = matmul(jax.nn.softmax(matmul(q, k.mT) / 8), v).swapaxes(1, 2).reshape(x.shape)
    x += matmul(mixed, weights["out"])
    x += matmul(jax.nn.gelu(matmul(normal(x), weights["up"])), weights["down"])
    return energy(x.astype(jnp.float32))


def transformer_inputs(keys, dtype, scale):
    d = 64 * scaled(8, scale**0.25)
    shapes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}
    weights = {
        name: random.normal(next(keys), shape, dtype) / shape[0] ** 0.5
        for name, shape in shapes.items()
    }
    return weights, random.normal(
        next(keys), (scaled(32, scale), scaled(256, scale**0.25), d), dtype
    )


WORKLOADS = {
    "wilson-c64": Workload(wilson, wilson_inputs, "complex64"),
    "wilson-c128": Workload(wilson, wilson_inputs, "complex128"),
    "lindblad-8-c64": Workload(lindblad, functools.partial(lindblad_inputs, 8), "complex64"),
    "lindblad-16-c128": Workload(lindblad, functools.partial(lindblad_inputs, 16), "complex128"),
    "stiffness-f64": Workload(stiffness, stiffness_inputs, "float64"),
    "stiffness-weighted-last-f64": Workload(stiffness_weighted_last, stiffness_inputs, "float64"),
    "kalman-6-f32": Workload(kalman, functools.partial(kalman_inputs, 6), "float32"),
    "kalman-12-f64": Workload(kalman, functools.partial(kalman_inputs, 12), "float64"),
    **{
        f"beaver-{n}-u{bits}": Workload(beaver, functools.partial(beaver_inputs, n), f"uint{bits}")
        for n in (64, 256)
        for bits in (32, 64)
    },
    "transformer-bf16": Workload(transformer, transformer_inputs, "bfloat16", False),
    "transformer-f32": Workload(transformer, transformer_inputs, "float32", False),
}
