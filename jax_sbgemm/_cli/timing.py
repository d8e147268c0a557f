"""Times functions in turns, since a function's place in a run can change its time by a tenth."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

_ROUNDS = 3
_SECONDS_PER_TURN = 0.02
_MOST_CALLS_PER_TURN = 200


@dataclass(frozen=True)
class Timed:
    call: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready

    def mean_seconds(self, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            self.call()
        self.wait(self.call())
        return (time.perf_counter() - start) / calls


def time_in_turns(functions: Mapping[str, Timed]) -> dict[str, float]:
    """Each function's best mean over back-to-back calls."""
    calls = {}
    for name, timed in functions.items():
        timed.mean_seconds(1)
        fitting = int(_SECONDS_PER_TURN / timed.mean_seconds(1))
        calls[name] = max(1, min(fitting, _MOST_CALLS_PER_TURN))
    best = dict.fromkeys(functions, math.inf)
    for round_ in range(_ROUNDS):
        # Each follows a different one in turn, since a hot GPU slows whatever comes next.
        for name in random.Random(round_).sample(list(functions), len(functions)):
            best[name] = min(best[name], functions[name].mean_seconds(calls[name]))
    return best
