"""Keeps the outcome of a search for a tiling on disk, since a search takes up to half a second."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import astuple
from importlib import resources
from typing import Any

from jax_sbgemm import _cache
from jax_sbgemm._plan.device import Gpu
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.geometry import find_geometry
from jax_sbgemm._plan.splitting import partial_sums
from jax_sbgemm._plan.tiling import Block, Call, Deal, Dimension, Engine, Layout, Tiling

_NOTHING = b"null"


def recall(
    formula: Formula, gpu: Gpu, purpose: object, search: Callable[[], Tiling | None]
) -> Tiling | None:
    """`purpose` tells apart the searches for one formula."""
    key = _cache.key(planner_digest(), astuple(formula), gpu, purpose)
    return _decode(formula, _cache.recall(key, lambda: _encode(search())))


@functools.cache
def planner_digest() -> str:
    files = (each for each in resources.files(__package__).iterdir() if each.is_file())
    return _cache.key(*sorted(file.read_bytes() for file in files))


def _encode(tiling: Tiling | None) -> bytes:
    if tiling is None:
        return _NOTHING
    call = tiling.call.group, tiling.call.group_is_summed, tiling.call.split
    counts = tiling.threads, tiling.slices, tiling.stages, tiling.parts, tiling.resident
    return json.dumps([call, tiling.block, tiling.engine, tiling.layouts, counts]).encode()


def _decode(formula: Formula, stored: bytes) -> Tiling | None:
    if stored == _NOTHING:
        return None
    (group, group_is_summed, split), block, (name, *deals), layouts, counts = json.loads(stored)
    geometry = find_geometry(partial_sums(formula) if split else formula)
    return Tiling(
        Call(geometry, group, group_is_summed, split),
        Block(*_tuples(block)),
        Engine(name, *map(Deal._make, deals)),
        {
            role: Layout(tuple(map(Dimension._make, dimensions)), *_tuples(rest))  # type: ignore[arg-type]
            for role, (dimensions, *rest) in layouts.items()
        },
        *counts,
    )


def _tuples(fields: list[Any]) -> list[Any]:
    return [tuple(field) if isinstance(field, list) else field for field in fields]
