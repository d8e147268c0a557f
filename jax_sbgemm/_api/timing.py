"""Times functions in turns, since a function's place in a run can change its time by a tenth."""

import itertools
import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_SECONDS_EACH, _FEWEST_TURNS = 0.06, 4
_CALLS_PER_TURN, _LONGEST_TURN = 64, 0.02
# A call this quick waits for the host, so its best turn is mostly luck. It gets many short turns,
# with no long call between them to send the host to sleep.
_QUICK_SECONDS, _QUICK_TURNS, _QUICK_CALLS_PER_TURN = 1e-4, 100, 24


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
    """Each function's best mean over back-to-back calls, or its typical one if it is quick."""
    best = _best_turns(functions)
    quick = {name: functions[name] for name in functions if best[name] < _QUICK_SECONDS}
    return best | _typical_turns(quick) if quick else best


def _best_turns(functions: Mapping[str, Timed]) -> dict[str, float]:
    best = {name: min(each.mean_seconds(1) for _ in "12") for name, each in functions.items()}
    spent = dict.fromkeys(functions, 0.0)
    for round_ in itertools.count():
        unfinished = [x for x in best if spent[x] < _SECONDS_EACH and best[x] >= _QUICK_SECONDS]
        due = list(functions) if round_ < _FEWEST_TURNS else unfinished
        if not due:
            break
        # Turns of equal length, so that starting and waiting weigh the same on all.
        turn = min(_CALLS_PER_TURN * min(best.values()), _LONGEST_TURN)
        for name in _shuffled(due, round_):
            calls = math.ceil(turn / best[name])
            seconds = functions[name].mean_seconds(calls)
            best[name], spent[name] = min(best[name], seconds), spent[name] + calls * seconds
    return best


def _typical_turns(functions: Mapping[str, Timed]) -> dict[str, float]:
    """Medians, once each round is scaled to the host's usual speed, which drifts by half."""
    means: dict[str, list[float]] = {name: [] for name in functions}
    for round_ in range(_QUICK_TURNS):
        for name in _shuffled(list(functions), round_):
            means[name].append(functions[name].mean_seconds(_QUICK_CALLS_PER_TURN))
    rounds = np.array(list(means.values())).T
    slowness = np.median(rounds / np.median(rounds, 0), 1, keepdims=True)
    return dict(zip(means, np.median(rounds / slowness, 0).tolist(), strict=True))


def _shuffled(names: list[str], round_: int) -> list[str]:
    """Each follows a different one in turn, since a hot GPU slows whatever comes next."""
    return random.Random(round_).sample(names, len(names))
