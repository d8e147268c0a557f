"""Reads and writes arrays where they lie in global memory, at places that a problem works out.

A roll, a pad or a concatenation along the batch is never made. Its places are followed back to
those of its operands. Each step keeps them within its array, so no address lies outside one.
"""

import collections
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend import core

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import count_bytes, rank
from jax_sbgemm._regions.form.accesses import Placed, units
from jax_sbgemm._regions.form.builder import Builder
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.indices import BOOL, SCATTERED, Index, Indices
from jax_sbgemm._regions.form.member import Member
from jax_sbgemm._regions.ir import Access, Var

Place = list[Index]  # One for each of an array's axes.
Touched = dict[Any, dict[Var, int]]  # For each table of a region, the size of each read.

_MOST_SOURCES = 4  # Of one read. It loads from each, and then selects.
_MOVES = (*views.ALL, "dynamic_slice", "concatenate", "stack", "pad")


def is_moved_along_batch(graph: Graph, member: Member, array: Placed) -> bool:
    """Says whether reading it in place would spare XLA a copy."""
    producer = graph.producer(array[0])
    if not producer or producer.primitive.name not in _MOVES:
        return False
    (trial := Tables(graph, Builder({}), touched := Touched())).read(member, array)
    # XLA would fuse the move with a source that it computes only for that.
    stored = sum(count_bytes(each) for each in touched if _is_stored(graph, each))
    is_copied = 2 * stored >= sum(map(count_bytes, touched))
    return trial.has_crossed and trial.sources <= _MOST_SOURCES and is_copied


def _is_stored(graph: Graph, array: core.Var) -> bool:
    producer, consumers = (
        graph.producer(views.source(array, graph, views.RESHAPES)),
        graph.consumers(array),
    )
    is_one_roll = len(consumers) == 2 and all(x and views.window(x) for x in consumers)
    return not producer or is_apart(producer) or (len(consumers) > 1 and not is_one_roll)


def accesses_of(touched: Touched) -> dict[core.Var, Access]:
    """A type has the elements that a problem reads."""
    return {
        x: Access(ArrayType((sum(own.values()),), x.aval.dtype), total=x.aval.size)
        for x, own in touched.items()
    }


class Tables:
    def __init__(self, graph: Graph, body: Builder, touched: Touched) -> None:
        self._graph, self._body, self._indices = graph, body, Indices(body, graph.index_dtype)
        self._touched, self.has_crossed, self.sources = touched, False, 0

    def read(self, member: Member, array: Placed) -> Var:
        result, self.sources = member.type_of(*array), 0
        return self._read(array[0], self._own_place(member, array), result)

    def gather(self, member: Member) -> Var:
        result, operation = member.type_of(*member.results[0]), member.operation
        if operation.kind == "gather":
            place, fits = self._window(member, member.results[0])
        else:
            starts = [self._body.value_of(*each) for each in member.operands]
            own, fits = self._own_place(member, member.results[0]), None
            place = self._before_slice(member.equation, own, starts)
        self.sources = 0
        found = self._read(member.tables[0], place, result)
        if not (operation.constants and fits):
            return found
        return self._indices.apply(
            "select_n", fits, self._body.constant(*operation.constants), found
        )

    def scatter(self, member: Member, array: int) -> None:
        """Stores the updates with their places, which are negative for those that are dropped."""
        updates, indices = member.operands[1], self._indices
        place, fits = self._window(member, updates)
        flat = self._flat(member.equation.invars[0], place, updates[0].aval.ndim)
        first = indices.whole(flat)
        if fits and not member.operation.params["clips"]:
            first = indices.apply("select_n", fits, -1, first)
        operands = self._body.value_of(*updates), first
        self._body.append("store", operands, array=array, steps=flat.steps)

    def _own_place(self, member: Member, array: Placed) -> Place:
        shape, extents = member.type_of(*array).shape, member.extents
        steps = np.diag(np.greater(shape, 1)).astype(int).tolist()
        place = [Index(tuple(each)) for each in steps]
        for axis, unit, extent in zip(array[1], units(extents), extents, strict=True):
            if axis is not None and extent > 1:
                digit = self._indices.digit(unit, extent, unit * extent == math.prod(extents))
                own = Index((0,) * len(shape), variable=digit, slope=int(unit == 1))
                own = self._indices.scaled(own, shape[axis])
                place[axis] = self._indices.total(place[axis], [own])
        return place

    def _window(self, member: Member, windows: Placed) -> tuple[Place, Var | None]:
        """Returns where they lie in a gather's or a scatter's operand, and whether they fit."""
        window_axes, collapsed, indexed, operand_batch, index_batch = member.operation.params[
            "numbers"
        ]
        shape, sizes = member.equation.invars[0].aval.shape, windows[0].aval.shape
        own, none = self._own_place(member, windows), Index((0,) * len(sizes))
        sliced = [x for x in range(len(shape)) if x not in (*collapsed, *operand_batch)]
        others = [x for x in range(len(sizes)) if x not in window_axes]
        axes = dict(zip(sliced, window_axes, strict=True))
        lengths = {axis: sizes[x] for axis, x in axes.items()}
        axes |= {axis: others[x] for axis, x in zip(operand_batch, index_batch, strict=True)}
        place = [own[axes[x]] if x in axes else none for x in range(len(shape))]
        starts, all_fit = self._body.value_of(*member.operands[0]), []
        for nth, axis in enumerate(indexed):
            start = self._component(starts, nth, window_axes)
            start, fits = self._indices.clamped(start, shape[axis] - lengths.get(axis, 1))
            moved = replace(none, variable=start, slope=SCATTERED)
            place[axis] = self._indices.total(place[axis], [moved])
            all_fit.append(fits)
        both = functools.partial(self._indices.apply, "and")
        return place, functools.reduce(both, all_fit) if all_fit else None

    def _component(self, starts: Var, nth: int, window_axes: tuple[int, ...]) -> Var:
        (*shape, _), dtype = starts.type
        bounds = {"start_indices": (*[0] * len(shape), nth), "limit_indices": (*shape, nth + 1)}
        part = self._body.append("slice", [starts], [ArrayType((*shape, 1), dtype)], **bounds)
        expanded = np.expand_dims(np.empty(shape, bool), window_axes).shape
        return self._body.append("reshape", part, [ArrayType(expanded, dtype)])[0]

    def _read(self, atom: Any, place: Place, result: ArrayType) -> Var:
        for _ in range(views.MOST_IN_A_ROW):
            equation = self._move_behind(atom)
            if not equation or self.sources >= _MOST_SOURCES:
                break
            if equation.primitive.name in ("concatenate", "stack", "pad"):
                join = self._padded if equation.primitive.name == "pad" else self._joined
                return join(equation, place, result) or self._fetch(atom, place, result)
            if (before := self._before_view(equation, place, len(result.shape))) is None:
                break
            atom, place = equation.invars[0], before
        return self._fetch(atom, place, result)

    def _move_behind(self, atom: Any) -> Any:
        producer: Any = self._graph.producer(atom)
        if not producer or producer.primitive.name not in _MOVES:
            return None
        is_literal = any(
            isinstance(x, core.Literal) and (rank(x) or producer.primitive.name == "stack")
            for x in producer.invars
        )
        is_known = self._graph.operation(self._graph.defined_at[atom]) and not is_literal
        is_wasteful = producer.primitive.name == "slice" and not self._graph.slice_behind(atom)
        return producer if is_known and not is_wasteful else None

    def _fetch(self, atom: Any, place: Place, result: ArrayType) -> Var:
        if isinstance(atom, core.Literal):
            scalar = [self._body.value_of(atom, ())]
            return self._body.append("broadcast_in_dim", scalar, [result], broadcast_dimensions=())[
                0
            ]
        flat, touched = (
            self._flat(atom, place, len(result.shape)),
            self._touched.setdefault(atom, {}),
        )
        (value,) = self._body.append(
            "fetch",
            [flat.variable or self._indices.constant(0)],
            [result],
            table=[*self._touched].index(atom),
            start=flat.start,
            steps=flat.steps,
            slope=min(abs(flat.slope), SCATTERED),
        )
        touched[value] = math.prod(result.shape)
        self.sources += bool(place)
        return value

    def _flat(self, atom: Any, place: Place, ndim: int) -> Index:
        terms = map(self._indices.scaled, place, units(atom.aval.shape))
        return self._indices.total(Index((0,) * ndim), [*terms])

    def _before_view(self, view: Any, place: Place, ndim: int) -> Place | None:
        """Returns the same elements' place in its operand."""
        name, shape, indices = view.primitive.name, view.invars[0].aval.shape, self._indices
        if name in ("slice", "dynamic_slice"):
            sliced = zip(place, shape, view.outvars[0].aval.shape, strict=True)
            self.has_crossed |= name != "slice" and any(x.variable and m > n for x, m, n in sliced)
            starts = [self._fetch(x, [], ArrayType((), x.aval.dtype)) for x in view.invars[1:]]
            return self._before_slice(view, place, starts)
        if name == "rev":
            place = list(place)
            for axis in view.params["dimensions"]:
                self.has_crossed |= bool(place[axis].variable)
                place[axis] = indices.scaled(place[axis], -1).shifted(shape[axis] - 1)
            return place
        if (axes := views.result_axes(view)) is None:
            return None
        return [place[axes[x]] if x in axes else Index((0,) * ndim) for x in range(len(shape))]

    def _before_slice(self, view: Any, place: Place, starts: Sequence[Var]) -> Place:
        """`starts` are those of a dynamic one."""
        indices, shapes = self._indices, (x.aval.shape for x in (view.invars[0], *view.outvars))
        if window := views.window(view):
            pairs = zip(place, window, strict=True)
            return [indices.scaled(x, step).shifted(start) for x, (start, step) in pairs]
        return [
            indices.total(
                x, [Index((0,) * len(x.steps), variable=indices.clamped(start, m - n)[0])]
            )
            if m > n
            else x
            for x, start, m, n in zip(place, starts, *shapes, strict=True)
        ]

    def _joined(self, join: Any, place: Place, result: ArrayType) -> Var | None:
        """The parts of a roll are slices of one array, and share their load."""
        is_stack, indices = join.primitive.name == "stack", self._indices
        axis = join.params["axis" if is_stack else "dimension"]
        varies = place[axis].variable or any(place[axis].steps)
        sizes = [1 if is_stack else each.aval.shape[axis] for each in join.invars]
        parts = collections.defaultdict[Any, list[tuple[int, int]]](list)
        for part, size, end in zip(join.invars, sizes, itertools.accumulate(sizes), strict=True):
            if size and (varies or end - size <= place[axis].start < end):
                source, start = (part, 0) if is_stack else self._unsliced(part, axis)
                parts[source].append((end - size, start - (end - size)))
        if len(parts) > _MOST_SOURCES:
            return None
        self.has_crossed |= bool(place[axis].variable)
        at, values = indices.whole(place[axis], result.shape), dict[int, Var]()
        for source, shifts in parts.items():
            own = place[axis].shifted(shifts[0][1])
            if varies and not is_stack:
                moved = indices.apply("add", at, self._by_part(at, dict(shifts)))
                if len(parts) > 1:
                    moved, _ = indices.clamped(moved, source.aval.shape[axis] - 1)
                own = own.replaced_by(moved)
            within = [*place[:axis], *[own] * (not is_stack), *place[axis + 1 :]]
            values |= dict.fromkeys(dict(shifts), self._read(source, within, result))
        return self._by_part(at, values)

    def _by_part(self, at: Var, values: dict[int, Any]) -> Var:
        """Picks the value of the last part that starts no later."""
        indices, (first, *starts) = self._indices, sorted(values)
        as_variable = {
            n: x if isinstance(x, Var) else indices.constant(x) for n, x in values.items()
        }
        picked = as_variable[first]
        for start in (x for x in starts if len({*values.values()}) > 1):
            is_later = indices.apply("ge", at, start, dtype=BOOL)
            picked = indices.apply("select_n", is_later, picked, as_variable[start])
        return picked

    def _unsliced(self, part: Any, axis: int) -> tuple[Any, int]:
        """Returns the array of which it is a stretch along that axis, and where that starts."""
        equation = self._move_behind(part)
        if equation and (window := views.window(equation)) and window[axis][1] == 1:
            pairs = enumerate(zip(part.aval.shape, equation.invars[0].aval.shape, strict=True))
            if all(size == whole for nth, (size, whole) in pairs if nth != axis):
                return equation.invars[0], window[axis][0]
        return part, 0

    def _padded(self, pad: Any, place: Place, result: ArrayType) -> Var:
        (operand, filling), indices = pad.invars, self._indices
        padded = {x: own for x, own in enumerate(pad.params["padding_config"]) if any(own)}
        place, inside = list(place), []
        for axis, (low, _, interior) in padded.items():
            self.has_crossed |= bool(place[axis].variable)
            at = indices.whole(place[axis].shifted(-int(low)), result.shape)
            spacing = int(interior) + 1
            own = indices.apply("div", at, spacing) if interior else at
            own, _ = indices.clamped(own, operand.aval.shape[axis] - 1)
            inside.append(indices.apply("eq", indices.apply("mul", own, spacing), at, dtype=BOOL))
            place[axis] = place[axis].replaced_by(own)
        value = self._read(operand, place, result)
        for each in inside:
            outside = self._fetch(filling, [], ArrayType((), result.dtype))
            value = indices.apply("select_n", each, outside, value)
        return value
