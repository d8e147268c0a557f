"""Times three small computations on a CPU: under `accelerate`, and in JAX, NumPy, torch and Numba.

It needs torch and Numba. Each peer may use all cores.

JAX_PLATFORMS=cpu python benchmarks/cpu_peers.py > cpu-peers.csv
"""

import csv
import functools
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np
import torch

import jax_sbgemm as sb
from jax_sbgemm._api.timing import Timed, time_in_turns

BATCH, STATES, OBSERVED, CHUNK = 1 << 17, 4, 2, 256
TOLERANCE = 1e-4
by_hand = numba.njit(parallel=True, fastmath={"contract"}, error_model="numpy")


def kalman(library, mean, p, f, q, h, r, y):
    mean, p = f @ mean, f @ p @ f.mT + q
    hp = h @ p
    gain = library.linalg.solve(hp @ h.mT + r, hp).mT
    return mean + gain @ (y - h @ mean), p - gain @ hp


@numba.njit(fastmath={"contract"}, inline="always")
def multiply(a, b, result, m, n, k):
    for i in range(m):
        for j in range(n):
            total = np.float32(0)
            for term in range(k):
                total += a[i, term] * b[term, j]
            result[i, j] = total


@by_hand
def kalman_by_hand(mean, p, f, q, h, r, y):
    new_mean, new_p = np.empty_like(mean), np.empty_like(p)
    n, o = STATES, OBSERVED
    for chunk in numba.prange(len(p) // CHUNK):
        work, hp = np.empty((n, n), np.float32), np.empty((o, n), np.float32)
        for b in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            multiply(f[b], mean[b], new_mean[b], n, 1, n)
            multiply(f[b], p[b], work, n, n, n)
            multiply(work, f[b].T, new_p[b], n, n, n)
            for i in range(n):
                for j in range(n):
                    new_p[b, i, j] += q[b, i, j]
            multiply(h[b], new_p[b], hp, o, n, n)
            multiply(hp, h[b].T, work, o, o, n)
            s00, s01 = work[0, 0] + r[b, 0, 0], work[0, 1] + r[b, 0, 1]
            s11 = work[1, 1] + r[b, 1, 1]
            scale = np.float32(1) / (s00 * s11 - s01 * s01)
            multiply(h[b], new_mean[b], work, o, 1, n)
            e0, e1 = y[b, 0, 0] - work[0, 0], y[b, 1, 0] - work[1, 0]
            for i in range(n):
                k0 = (s11 * hp[0, i] - s01 * hp[1, i]) * scale
                k1 = (s00 * hp[1, i] - s01 * hp[0, i]) * scale
                new_mean[b, i, 0] += k0 * e0 + k1 * e1
                for j in range(n):
                    new_p[b, i, j] -= k0 * hp[0, j] + k1 * hp[1, j]
    return new_mean, new_p


@by_hand
def solve_by_hand(a, b):
    """Gaussian elimination with partial pivoting, on rows that stay in registers."""
    x = np.empty_like(b)
    for nth in numba.prange(len(a)):
        u = a[nth, 0, 0], a[nth, 0, 1], a[nth, 0, 2], b[nth, 0, 0]
        v = a[nth, 1, 0], a[nth, 1, 1], a[nth, 1, 2], b[nth, 1, 0]
        w = a[nth, 2, 0], a[nth, 2, 1], a[nth, 2, 2], b[nth, 2, 0]
        if abs(v[0]) > abs(u[0]):
            u, v = v, u
        if abs(w[0]) > abs(u[0]):
            u, w = w, u
        of_v, of_w = v[0] / u[0], w[0] / u[0]
        p = v[1] - of_v * u[1], v[2] - of_v * u[2], v[3] - of_v * u[3]
        q = w[1] - of_w * u[1], w[2] - of_w * u[2], w[3] - of_w * u[3]
        if abs(q[0]) > abs(p[0]):
            p, q = q, p
        of_q = q[0] / p[0]
        last = (q[2] - of_q * p[2]) / (q[1] - of_q * p[1])
        middle = (p[2] - p[1] * last) / p[0]
        x[nth, 0, 0] = (u[3] - u[1] * middle - u[2] * last) / u[0]
        x[nth, 1, 0], x[nth, 2, 0] = middle, last
    return x


@by_hand
def eigh_by_hand(a):
    """Cyclic Jacobi, to convergence."""
    values, vectors, one = np.empty(a.shape[:2], a.dtype), np.empty_like(a), np.float32(1)
    for chunk in numba.prange(len(a) // CHUNK):
        off = np.empty(3, a.dtype)  # The entry that has neither index r.
        for nth in range(chunk * CHUNK, (chunk + 1) * CHUNK):
            w, v = values[nth], vectors[nth]
            for i in range(3):
                w[i], off[i] = a[nth, i, i], a[nth, (i + 1) % 3, (i + 2) % 3]
                for j in range(3):
                    v[i, j] = i == j
            least = np.float32(1e-7) * (abs(w[0]) + abs(w[1]) + abs(w[2]))
            while abs(off[0]) + abs(off[1]) + abs(off[2]) > least:
                for r in range(3):
                    p, q, g = (r + 1) % 3, (r + 2) % 3, off[r]
                    if g != 0:
                        theta = (w[q] - w[p]) / (g + g)
                        t = np.copysign(one, theta) / (abs(theta) + np.sqrt(theta * theta + one))
                        c = one / np.sqrt(t * t + one)
                        s, w[p], w[q], off[r] = t * c, w[p] - t * g, w[q] + t * g, 0
                        off[q], off[p] = c * off[q] - s * off[p], s * off[q] + c * off[p]
                        for i in range(3):
                            v[i, p], v[i, q] = c * v[i, p] - s * v[i, q], s * v[i, p] + c * v[i, q]
            for p in 0, 1, 0:
                if w[p] > w[p + 1]:
                    w[p], w[p + 1] = w[p + 1], w[p]
                    for i in range(3):
                        v[i, p], v[i, p + 1] = v[i, p + 1], v[i, p]
    return values, vectors


def cases():
    """Yields each one's name, function, loop by hand, operands, and what to compare."""
    rng = np.random.default_rng(0)

    def normal(m, n):
        return rng.standard_normal((BATCH, m, n), np.float32) / 2

    def positive(n):
        return (x := normal(n, n)) @ x.mT + np.eye(n, dtype=np.float32)

    n, o = STATES, OBSERVED
    model = normal(n, 1), positive(n), normal(n, n), positive(n), normal(o, n), positive(o)
    yield "Kalman step", kalman, kalman_by_hand, (*model, normal(o, 1)), lambda *xs: xs
    solve, eigh = (lambda own, *xs: [own.linalg.solve(*xs)]), (lambda own, a: own.linalg.eigh(a))
    yield "3x3 solve", solve, solve_by_hand, (positive(3), normal(3, 1)), lambda *xs: xs
    longer = [np.tile(each, (8, 1, 1)) for each in (positive(3), normal(3, 1))]
    yield "3x3 solve, 8 times as many", solve, solve_by_hand, longer, lambda *xs: xs
    yield "3x3 eigh", eigh, eigh_by_hand, (positive(3),), lambda w, v: (w, v * w[:, None] @ v.mT)


def main():
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["case", "accelerate_ms", "jax_ms", "numpy_ms", "torch_ms", "numba_ms", "right"]
    )
    for name, f, loop, operands, invariants in cases():
        stock, arrays = functools.partial(f, jnp), jax.device_put(operands)
        calls = {
            "accelerate": functools.partial(jax.jit(sb.accelerate(stock)), *arrays),
            "jax": functools.partial(jax.jit(stock), *arrays),
            "numpy": functools.partial(f, np, *operands),
            "torch": functools.partial(f, torch, *map(torch.from_numpy, operands)),
            "numba": functools.partial(loop, *operands),
        }
        results = [each() for each in calls.values()]
        results = [[each] if isinstance(each, np.ndarray) else each for each in results]
        wanted = invariants(*f(np, *(each.astype(float) for each in operands)))
        is_right = all(
            abs(x - y).max() < TOLERANCE * abs(y).max()
            for each in results
            for x, y in zip(invariants(*map(np.asarray, each)), wanted, strict=True)
        )
        seconds = time_in_turns({peer: Timed(call) for peer, call in calls.items()})
        writer.writerow([name, *(round(seconds[peer] * 1e3, 3) for peer in calls), is_right])


if __name__ == "__main__":
    main()
