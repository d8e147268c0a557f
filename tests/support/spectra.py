"""LAPACK's kinds of test matrix, and the bounds that docs/decompositions.md states."""

import numpy as np
import oracle


def adjoint(x):
    return x.conj().mT


def matrices(dtype, m, n, hermitian=False):
    """Returns them by name."""
    limits, k = np.finfo(dtype), min(m, n)
    x = oracle.widen(oracle.random((m, n), dtype, 0))
    u, _, vt = np.linalg.svd(x, full_matrices=False)
    vt, steps = adjoint(u) if hermitian else vt, np.linspace(0, 1, k)
    spectra = {
        "geometric": limits.eps**steps,
        "arithmetic": 1 - steps,
        "clustered": 1 + 20 * limits.eps * steps,
        "repeated": 1 + np.round(2 * steps),
        "all equal": 1 + 0 * steps,
        "one large": np.where(steps > 0, limits.eps, 1),
        "rank one": steps == 0,
        "half the rank": (1 + steps) * (steps < 0.5),
    }
    rows, columns = np.geomspace(1, 1e-9, m)[:, None], np.geomspace(1e-9, 1, n)
    found = {name: u * values @ vt for name, values in spectra.items()} | {
        "random": x,
        "zero": 0 * x,
        "ones": 0 * x + 1,
        "identity": np.eye(m, n),
        "diagonal": np.eye(m, n) * np.cos(np.arange(n)),
        "nearly diagonal": np.eye(m, n) * np.linspace(1, 2, n) + limits.eps**0.5,
        "nearly orthogonal": u @ vt + limits.eps**0.5 * x,
        "Jordan block": np.eye(m, n, 1),
        "zero rows": x * (np.arange(m) % 3 == 0)[:, None],
        "graded rows": rows * x,
        "graded columns": x * columns,
        "near overflow": x * (float(limits.max) / 8 / (m + n)),
        "near underflow": x * (float(limits.tiny) / float(limits.eps)),
    }
    pairs = found.items()
    return {name: (a / 2 + adjoint(a) / 2 if hermitian else a).astype(dtype) for name, a in pairs}


def errors(a, left, middle, right=None):
    """Returns the residual's 2-norm over that of `a`, and the loss of orthogonality, in eps.

    `middle` is R, or else the values. `right` is the adjoint of the right vectors.
    """
    scale = abs(a).max((1, 2), keepdims=True).clip(np.finfo(a.dtype).tiny).astype(float)
    eps, a, left = np.finfo(a.dtype).eps, oracle.widen(a) / scale, oracle.widen(left)
    if right is None:
        product, factors = left @ (middle / scale), [left]
    else:
        k, factors = middle.shape[1], [left, adjoint(right := oracle.widen(right))]
        product = left[..., :k] * (middle[:, None] / scale) @ right[:, :k]
    losses = [_norm(adjoint(x) @ x - np.eye(x.shape[2])) for x in factors]
    return _norm(product - a) / _norm(a).clip(1) / eps, np.max(losses, 0) / eps


def assert_stable(a, *factors):
    for error in errors(a, *factors):
        np.testing.assert_array_less(error, 6 + 2 * max(a.shape[1:]), strict=False)


def _norm(x):
    assert np.isfinite(x).all()
    return np.linalg.matrix_norm(x, ord=2)
