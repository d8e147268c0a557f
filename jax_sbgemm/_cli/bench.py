"""`sbgemm bench`: every route beside every peer and the memory floor, in one run."""

import csv
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from tabulate import tabulate
from tqdm import tqdm

from jax_sbgemm._api.explain import explain
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._cli import cases, contenders, reference
from jax_sbgemm._cli.cases import Case
from jax_sbgemm._cli.contenders import JAX_PEERS, OURS, PEERS

_COLUMNS = ("case", "batch", "floor_us", "route", *OURS, *PEERS, "wrong")
_COMPILED_TOGETHER = 32
_FLOOR_BYTES_PER_MOVED = 4


@dataclass(frozen=True)
class Measurement:
    case: Case
    route: str  # What `auto` took.
    floor_seconds: float
    seconds: dict[str, float]
    wrong: list[str]

    def auto_over_best(self, names: Sequence[str]) -> float:
        best = min(seconds for name, seconds in self.seconds.items() if name in names)
        return self.seconds["auto"] / best

    def row(self) -> dict[str, Any]:
        ratios = {name: seconds / self.floor_seconds for name, seconds in self.seconds.items()}
        return {
            "case": str(self.case),
            "batch": self.case.batch,
            "floor_us": round(self.floor_seconds * 1e6, 4),
            "route": self.route,
            **{name: round(ratios[name], 3) if name in ratios else None for name in OURS + PEERS},
            "wrong": " ".join(self.wrong) or None,
        }


def default_bytes() -> int:
    return 768_000_000 if jax.default_backend() == "gpu" else 24_000_000


def run(chosen: Sequence[Case], moved_bytes: int, csv_path: Path | None) -> int:
    sized = [case.sized(moved_bytes) for case in chosen]
    _check_room(sized, moved_bytes)
    measurements = []
    # Row by row, so that an interrupted run keeps what it has measured.
    with open(csv_path or os.devnull, "w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        progress = tqdm(measure(sized, OURS + PEERS, moved_bytes), total=len(sized), disable=None)
        for measurement in progress:
            measurements.append(measurement)
            writer.writerow(measurement.row())

    rows = [each.row() for each in measurements]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    print(f"Time over the memory floor on {jax.devices()[0].device_kind}, JAX {jax.__version__}:")
    print(tabulate([[row[name] for name in columns] for row in rows], columns, floatfmt=".2f"))
    print("", _summary(measurements), sep="\n")
    failed = [str(each.case) for each in measurements if set(each.wrong) & set(OURS)]
    if failed:
        print(f"Wrong results at {', '.join(failed)}. Please report this.", file=sys.stderr)
    return int(bool(failed))


def _check_room(sized: Sequence[Case], moved_bytes: int) -> None:
    """XLA may abort on an array far too large, where it should raise."""
    on_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", on_host)
    needs = {"timing the memory floor": _FLOOR_BYTES_PER_MOVED * moved_bytes}
    for name, needed in (needs | {str(case): case.moved_bytes for case in sized}).items():
        if needed > room:
            raise MemoryError(
                f"{name} needs {needed // 10**6:,} MB, and the device has {room // 10**6:,}. "
                "Ask for smaller matrices, a smaller batch or fewer --megabytes."
            )


def _summary(measurements: Sequence[Measurement]) -> str:
    """torch starts a call sooner than JAX can, whatever JAX then runs."""
    one = jnp.ones(1)
    (dispatch,) = time_in_turns({"": Timed(functools.partial(jax.jit(jnp.add), one, one))}).values()
    lasting = [each for each in measurements if each.seconds["auto"] > 2 * dispatch]
    in_lasting = f"the same, in calls of over twice JAX's {dispatch * 1e6:.0f} us dispatch"
    comparisons = {
        "the best route": (measurements, OURS),
        "the best peer in JAX": (measurements, JAX_PEERS),
        "the best peer": (measurements, PEERS),
        in_lasting: (lasting, PEERS),
    }
    rows = []
    for title, (chosen, names) in comparisons.items():
        ratios = np.array([each.auto_over_best(names) for each in chosen])
        rows.append((title, len(ratios), np.sum(ratios <= 1.05), max(ratios, default=None)))
    return tabulate(rows, ("auto against", "cases", "within 1.05x", "worst"), floatfmt=".2f")


def measure(
    chosen: Sequence[Case], names: Sequence[str], moved_bytes: int
) -> Iterator[Measurement]:
    """The floor is a case's bytes at the rate of an add, so large that its launch is nothing."""
    x, y = (cases.random((moved_bytes // 3,), np.dtype(np.float32), seed) for seed in (0, 1))
    add = Timed(functools.partial(jax.jit(jnp.add), x, y))
    for first in range(0, len(chosen), _COMPILED_TOGETHER):
        group = chosen[first : first + _COMPILED_TOGETHER]
        for case, functions in zip(group, contenders.compile_all(group, names), strict=True):
            yield _measure(case, functions, "torch" in names, add, 3 * x.nbytes)


def _measure(
    case: Case, compiled: dict[str, Compiled], torch: bool, add: Timed, add_bytes: int
) -> Measurement:
    operands = case.operands()
    timed = contenders.bind(case, compiled, operands, with_torch=torch)
    wrong = [name for name, each in timed.items() if not is_right(case, operands, each.call())]
    seconds = time_in_turns({"floor": add, **timed})
    floor = seconds.pop("floor") * case.moved_bytes / add_bytes
    (plan,) = explain(contenders.product(case, "auto"))(*operands)
    return Measurement(case, plan.route, floor, seconds, wrong)


def is_right(case: Case, operands: Sequence[jax.Array], result: Any) -> bool:
    if not isinstance(result, jax.Array):
        result = jnp.from_dlpack(result.contiguous())
    sampled = [each if each.ndim == 2 else _sample(each) for each in (result, *operands)]
    return reference.agrees(*sampled, transpose=case.ops, tf32=case.tf32, **case.scalars)


@jax.jit
def _sample(matrices: jax.Array) -> jax.Array:
    """The first, a middle and the last matrix: enough to catch a wrong stride or a ragged end."""
    return jnp.stack([matrices[index] for index in (0, len(matrices) * 3 // 7, -1)])
