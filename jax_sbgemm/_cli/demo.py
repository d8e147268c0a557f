"""`sbgemm demo`: the reference examples against NumPy, then some races."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

from jax_sbgemm._api.accelerate import accelerate
from jax_sbgemm._api.explain import explain
from jax_sbgemm._api.gemm import gemm
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._cli import bench, cases, reference

_RACES = ("f32:4", "f64:3", "c64:3", "i32:16")


def run() -> int:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    rows: list[tuple[Any, ...]] = []
    for name, operands, options in _examples():
        right = reference.agrees(gemm(*operands, **options), *operands, **options)
        (plan,) = explain(gemm)(*operands, **options)
        rows.append((name, plan.route, "ok" if right else "WRONG"))
    print(tabulate(rows, ("example", "route", "against NumPy")), end="\n\n")

    moved_bytes = bench.default_bytes()
    chosen = [cases.parse(text).sized(moved_bytes) for text in _RACES]
    races = list(bench.measure(chosen, ("auto", "jnp.matmul"), moved_bytes))
    headers: tuple[str, ...] = (
        "race",
        "batch",
        "route",
        "sb.gemm ms",
        "jnp.matmul ms",
        "speed-up",
        "against NumPy",
    )
    print(tabulate(map(_race_row, races), headers, floatfmt=".2f", intfmt=","))
    rows.append(last := _race_expression(moved_bytes // 2))
    headers = ("expression", "batch", "accelerate ms", "stock ms", "speed-up", "against NumPy")
    print("", tabulate([last], headers, floatfmt=".2f", intfmt=","), sep="\n")
    return int(any(row[-1] != "ok" for row in rows) or any("auto" in race.wrong for race in races))


def _expression(numpy: Any, f: Any, p: Any) -> Any:
    return numpy.linalg.solve(p, f @ p @ f.swapaxes(1, 2))


def _race_expression(moved_bytes: int) -> tuple[Any, ...]:
    """It runs as one region."""
    size, dtype = 4, np.dtype(np.float32)
    batch = moved_bytes // (3 * size**2 * dtype.itemsize)
    f, p = (cases.random((batch, size, size), dtype, seed) for seed in (0, 1))
    p = jnp.tanh(p) + 2 * size * jnp.eye(size, dtype=dtype)[None]
    stock = functools.partial(_expression, jnp)
    with jax.default_matmul_precision("highest"):
        programs = {
            name: jax.jit(each).lower(f, p).compile()
            for name, each in (("ours", accelerate(stock)), ("stock", stock))
        }
    calls = {name: Timed(functools.partial(each, f, p)) for name, each in programs.items()}
    expected = _expression(np, *(np.asarray(each[-100:], np.float64) for each in (f, p)))
    error = abs(np.asarray(calls["ours"].call()[-100:]) - expected).max()
    verdict = "ok" if error <= 1e-5 * abs(expected).max() else "WRONG"
    seconds = time_in_turns(calls)
    ours, theirs = seconds["ours"] * 1e3, seconds["stock"] * 1e3
    return "solve(P, F @ P @ F.mT), f32 4", batch, ours, theirs, theirs / ours, verdict


def _race_row(race: bench.Measurement) -> tuple[Any, ...]:
    ours, theirs = race.seconds["auto"] * 1e3, race.seconds["jnp.matmul"] * 1e3
    verdict = "WRONG" if "auto" in race.wrong else "ok"
    return race.case, race.case.batch, race.route, ours, theirs, theirs / ours, verdict


def _examples() -> Iterator[tuple[str, list[np.ndarray], dict[str, Any]]]:
    rng = np.random.default_rng(0)

    def real(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape)

    def complex_(*shape: int) -> np.ndarray:
        return real(*shape) + 1j * real(*shape)

    scalars = {"alpha": cases.ALPHA, "beta": cases.BETA}
    pages = [real(10, 12, 14), real(10, 14, 16), real(10, 12, 16)]
    yield "10 pages of 0.3 A B + 0.6 C, f64", pages, scalars
    pages = [complex_(10, 14, 12), complex_(10, 16, 14), complex_(10, 12, 16)]
    yield "the same with both conjugate-transposed", pages, {**scalars, "transpose": "CC"}

    left = np.array([[0.866, -0.5, 0], [0.5, 0.866, 0], [0, 0, 1], [0, 0, 1]])
    right = np.array([[0.5, -0.866, 0, 0], [0.866, 0.5, 0, 0], [0, 0, 1, 1]])
    yield "two rotations, 4x3 by 3x4", [left, right], {}

    roots = np.full((32, 30), np.sqrt(2), np.float32)
    yield "32x30 by 30x32 of sqrt(2), f32", [roots, roots.T], {}

    for m, k, n in ((120, 35, 140), (373, 242, 533)):
        pair = [real(m, k).astype(np.float32), real(k, n).astype(np.float32)]
        yield f"{m}x{k} by {k}x{n}, f32", pair, {}
        yield "the same in Fortran order", [np.asfortranarray(each) for each in pair], {}
