"""Times functions in turns, since a function's place in a run can change its time by a tenth."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

_ROUNDS = 4  # The first one warms up, and finds how many calls fill a turn.
_SECONDS_PER_TURN = 0.02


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
    best = {name: timed.mean_seconds(1) for name, timed in functions.items()}
    for round_ in range(_ROUNDS):
        # Each follows a different one in turn, since a hot GPU slows whatever comes next.
        for name in random.Random(round_).sample(list(functions), len(functions)):
            # Turns of equal length, so that starting and waiting weigh the same on all.
            calls = math.ceil(_SECONDS_PER_TURN / best[name])
            best[name] = min(best[name], functions[name].mean_seconds(calls))
    return best
