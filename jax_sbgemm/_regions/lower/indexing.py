"""Lowers the ops whose indices may be known only at run time: gathers, scatters and sorts."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.elementwise import apply, widened
from jax_sbgemm._regions.lower.team import Store, Team, Value, computed
from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Buffer, Scalar, TooLong
from jax_sbgemm._regions.scalar.opcodes import Opcode

SCATTERS = {"scatter": "", **{f"scatter-{x}": x for x in ("add", "sub", "mul", "min", "max")}}
_MOST_PAIRS = 1 << 22  # Of an element and an update, which are all compared when compiling.
_LARGEST_TABLE = 256  # Of constants that the code holds. A larger one is copied to a buffer.


class Start(NamedTuple):
    """Where windows start along one axis of the operand."""

    axis: int
    indices: Value  # With an element for each element of the windows.
    most: int  # The last start at which a window fits.

    def read(self, team: Team, at: np.ndarray) -> tuple[Scalar, Scalar]:
        """Returns the clamped start, and whether it fitted as it was."""
        index, code = team.read(self.indices, at), team.code
        clamped = code.apply(Opcode.CLAMP_INDEX, INDEX, index, immediates=(self.most,))
        return clamped, code.apply(Opcode.IS_WITHIN, BOOL, index, immediates=(self.most,))


class Windows(NamedTuple):
    """What a gather reads of its operand, or a scatter writes. Its arrays are flat."""

    place: np.ndarray  # For each axis of the operand: where each element lies, less `starts`.
    starts: list[Start]
    fits: np.ndarray  # Whether the starts that are constants did.

    def first(self, operand: Value) -> np.ndarray:
        """Numbers the operand's elements at `place`."""
        return np.ravel_multi_index(tuple(self.place), operand.shape).astype(INDEX)

    def locate(self, team: Team, at: np.ndarray, strides: Sequence[int]) -> tuple[Scalar, Scalar]:
        """Returns what the starts add to an address, and whether they all fitted."""
        shift, fits = team.code.constant(0, INDEX), team.per_lane(self.fits[at])
        for start, stride in zip(self.starts, strides, strict=True):
            clamped, it_fits = start.read(team, at)
            shift = shift.plus_product(clamped, team.code.constant(stride, INDEX))
            fits &= it_fits
        return shift, fits


def _windows(
    operand: Value,
    shape: Sequence[int],
    axes: dict[int, int],
    starts: dict[int, Value],
    sizes: Sequence[int],
) -> Windows:
    """`axes` gives the operand's axis for some of `shape`, and `starts` broadcast to `shape`."""
    count = math.prod(shape)
    place, fits = np.zeros((len(operand.shape), count), INDEX), np.ones(count, bool)
    for own, axis in axes.items():
        place[axis] = np.indices(shape)[own].ravel()
    unknown = []
    for axis, start in starts.items():
        index = start.moved(lambda table: np.broadcast_to(table, shape).ravel())
        most = operand.shape[axis] - min(sizes[axis], operand.shape[axis])
        if (known := index.known) is None:
            unknown.append(Start(axis, index, most))
        else:
            clamped = [min(max(each, 0), most) for each in known.tolist()]
            place[axis] += np.array(clamped, INDEX)
            fits &= np.equal(clamped, known.tolist())
    return Windows(place, unknown, fits)


def _indexed_windows(
    team: Team,
    operand: Value,
    indices: Value,
    shape: Sequence[int],
    numbers: Sequence[tuple[int, ...]],
) -> Windows:
    """`numbers` are a gather's or a scatter's dimension numbers, which mean the same."""
    window_axes, collapsed, indexed, operand_batch, index_batch = numbers
    sliced = [x for x in range(len(operand.shape)) if x not in (*collapsed, *operand_batch)]
    other_axes = [x for x in range(len(shape)) if x not in window_axes]
    axes = dict(zip(window_axes, sliced, strict=True))
    sizes = [1] * len(operand.shape)
    for own, axis in axes.items():
        sizes[axis] = shape[own]
    axes |= {other_axes[x]: axis for x, axis in zip(index_batch, operand_batch, strict=True)}
    indices = team.materialized(indices)
    starts = {
        axis: indices.moved(lambda x, nth=nth: np.expand_dims(x[..., nth], window_axes))  # type: ignore[misc]
        for nth, axis in enumerate(indexed)
    }
    return _windows(operand, shape, axes, starts, sizes)


def _one_window(
    team: Team, operand: Value, shape: Sequence[int], starts: Sequence[Value]
) -> Windows:
    axes = {axis: axis for axis in range(len(shape))}
    partial = {x: team.materialized(starts[x]) for x in axes if shape[x] < operand.shape[x]}
    return _windows(operand, shape, axes, partial, shape)


def _read_windows(
    team: Team, result: ArrayType, operand: Value, windows: Windows, filling: Value | None
) -> Value:
    """Without a filling, windows that do not fit are moved until they do."""
    first = windows.first(operand)
    if not windows.starts and (not filling or windows.fits.all()):
        return team.materialized(operand).moved(
            lambda table: table.ravel()[first].reshape(result.shape)
        )
    axes, known = [start.axis for start in windows.starts], operand.known
    if known is not None and known.size <= _LARGEST_TABLE:
        strides = [math.prod(operand.shape[axis + 1 :]) for axis in axes]

        def load(at: np.ndarray, shift: Scalar) -> Scalar:
            return team.code.look_up(known, team.per_lane(first[at]) + shift)
    else:
        if _strides(operand, axes) is None:
            operand = team.copied(operand)
        buffer, strides = operand.buffer, _strides(operand, axes) or []
        addresses = buffer.address(operand.table.ravel()[first])

        def load(at: np.ndarray, shift: Scalar) -> Scalar:
            return team.load(buffer, addresses[at], shift)

    def element(at: np.ndarray) -> Scalar:
        shift, fits = windows.locate(team, at, strides)
        found = load(at, shift)
        return fits.select(found, team.read(filling, 0 * at)) if filling else found

    return computed(result, element)


def _strides(value: Value, axes: Sequence[int]) -> list[int] | None:
    """Returns the value's strides along these axes, if it lies evenly in a buffer."""
    if not isinstance(value.source, Buffer):
        return None
    steps = [np.unique(np.diff(value.source.address(value.table), axis=axis)) for axis in axes]
    return [int(each.sum()) for each in steps] if all(len(each) <= 1 for each in steps) else None


def _write_windows(
    team: Team, name: str, operand: Value, updates: Value, windows: Windows, clips: bool
) -> Value:
    """Each element goes through the updates that might land on it, in their order."""
    if operand.table.size * updates.table.size > _MOST_PAIRS:
        raise TooLong
    updates = team.materialized(updates)
    place = np.indices(operand.shape, INDEX).reshape(len(operand.shape), operand.table.size)
    may_land = np.repeat([windows.fits | clips], place.shape[1], axis=0)
    latitude = {start.axis: start.most for start in windows.starts}
    for axis, (own, of_updates) in enumerate(zip(place, windows.place, strict=True)):
        distance = np.subtract.outer(own, of_updates)
        may_land &= (distance >= 0) & (distance <= latitude.get(axis, 0))
    counts = may_land.sum(axis=1)
    candidates = np.argsort(~may_land, axis=1, kind="stable").astype(INDEX)

    def element(at: np.ndarray) -> Scalar:
        scalar = team.read(operand, at)
        for nth in range(counts[at].max()):
            update, lands = candidates[at, nth], team.per_lane(nth < counts[at])
            for start in windows.starts:
                clamped, fits = start.read(team, update)
                wanted = team.per_lane(place[start.axis, at] - windows.place[start.axis, update])
                lands &= clamped.equals(wanted) & (team.always if clips else fits)
            new = team.read(updates, update)
            scalar = lands.select(apply(name, new.dtype, scalar, new) if name else new, scalar)
        return scalar

    def stores(target: Value) -> list[Store]:
        buffer, found = target.buffer, []
        strides = _strides(target, [start.axis for start in windows.starts]) or []
        for at, owned in team.shares_like(updates):
            shift, fits = windows.locate(team, at, strides)
            when = team.per_lane(owned) & (team.always if clips else fits)
            found.append(
                Store(buffer, buffer.address(first[at]), team.read(updates, at), when, shift)
            )
        return found

    result, first = computed(operand.type, element), windows.first(operand)
    is_one_window = all(len(np.unique(each.indices.table)) == 1 for each in windows.starts)
    if not name and is_one_window and len(np.unique(first)) == first.size:
        result.update = operand, stores
    return result


def lower_gather(
    team: Team, op: Op, operand: Value, indices: Value, *filling: Value, numbers: Any
) -> Value:
    windows = _indexed_windows(team, operand, indices, op.type.shape, numbers)
    return _read_windows(team, op.type, operand, windows, next(iter(filling), None))


def lower_scatter(
    team: Team,
    op: Op,
    operand: Value,
    indices: Value,
    updates: Value,
    *,
    numbers: Any,
    clips: bool,
) -> Value:
    windows = _indexed_windows(team, operand, indices, updates.shape, numbers)
    return _write_windows(team, SCATTERS[op.kind], operand, updates, windows, clips)


def lower_dynamic_slice(team: Team, op: Op, operand: Value, *starts: Value) -> Value:
    windows = _one_window(team, operand, op.type.shape, starts)
    return _read_windows(team, op.type, operand, windows, None)


def lower_dynamic_update_slice(
    team: Team, _: Op, operand: Value, update: Value, *starts: Value
) -> Value:
    windows = _one_window(team, operand, update.shape, starts)
    return _write_windows(team, "", operand, update, windows, clips=True)


def lower_sort(team: Team, _: Op, *operands: Value, dimension: int, num_keys: int) -> list[Value]:
    """Each element counts those that go before it, and is stored at that place. It is stable."""
    operands = tuple(map(team.materialized, operands))
    shape, code = operands[0].shape, team.code
    stride, places = math.prod(shape[dimension + 1 :]), np.indices(shape, INDEX)[dimension].ravel()
    entries = []
    for share in team.share_out(operands[0].type):
        first, rank = share.at - places[share.at] * stride, code.constant(0, INDEX)
        own = [team.read(each, share.at) for each in operands]
        for other in range(shape[dimension]):
            is_before = team.per_lane(other < places[share.at])
            for key, mine in [*zip(operands, own, strict=True)][num_keys - 1 :: -1]:
                pair = widened(team.read(key, first + other * stride)), widened(mine)
                is_before = code.apply(Opcode.SORTS_BEFORE, BOOL, *pair, is_before)
            rank += is_before.converted(INDEX)
        entries.append((first, rank, own, team.per_lane(share.owned)))
    team.barrier()
    results = [team.allocate(each.type) for each in operands]
    for nth, result in enumerate(results):
        step = sum(_strides(result, [dimension]) or ())
        for first, rank, own, is_owned in entries:
            team.write(result, first, own[nth], is_owned, rank * code.constant(step, INDEX))
    team.barrier()
    return results


def lower_permutation(team: Team, op: Op, pivots: Value) -> Value:
    """Follows each row back through the swaps. One that is out of range is skipped."""
    pivots, result = team.materialized(pivots), op.type
    rows, swaps = result.shape[-1], pivots.shape[-1]

    def element(at: np.ndarray) -> Scalar:
        row = team.per_lane(at % rows)
        for nth in reversed(range(swaps)):
            pivot = team.read(pivots, at // rows * swaps + nth)
            row = team.code.apply(Opcode.SWAPPED, INDEX, row, pivot, immediates=(nth, rows))
        return row

    return computed(result, element)
