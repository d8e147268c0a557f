"""Recognizes `x.at[i].set(x[i])`, which is what a masked update does to a problem that is done."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

_INDICES = ("int32", "int64")
_WRAPPING = ("select_n", "lt", "add")  # How JAX counts a negative index from the end.


class Window(NamedTuple):
    """One for each problem, with its elements in their order."""

    batch: tuple[int, ...]
    extents: tuple[tuple[int, Hashable], ...]  # For each axis, the size and the start.
    clamps: bool  # Whether a window that does not fit is moved until it does.


def read_by(equation: Any, operands: Sequence[Any]) -> Window | None:
    """`operands` are terms."""
    name, params = equation.primitive.name, equation.params
    if name == "dynamic_slice":
        return _slice(params["slice_sizes"], operands[1:])
    if name == "gather":
        return _indexed(equation, operands[1], equation.outvars[0].aval.shape)
    return None


def writes_back(equation: Any, operands: Sequence[Any]) -> bool:
    """Says whether an update stores what its window holds already."""
    name = equation.primitive.name
    if name == "dynamic_update_slice":
        update, window = operands[1], _slice(equation.invars[1].aval.shape, operands[2:])
    elif name == "scatter" and equation.params["update_jaxpr"] is None:
        update, window = operands[2], _indexed(equation, operands[1], equation.invars[2].aval.shape)
    else:
        return False
    source = _without_views(update)
    if not window or not isinstance(read := source.detail, Window):
        return False
    is_same = source.operands[0] is operands[0] and read[:2] == window[:2]
    return is_same and (read.clamps or not window.clamps)


def _slice(sizes: Sequence[int], starts: Sequence[Any]) -> Window | None:
    return Window((), tuple(zip(sizes, map(_index, starts), strict=True)), clamps=True)


def _indexed(equation: Any, indices: Any, shape: Sequence[int]) -> Window | None:
    """`shape` is that of all the windows."""
    window_axes, collapsed, indexed, batch, index_batch = equation.params["dimension_numbers"]
    leading, rank = tuple(range(equation.invars[1].aval.ndim - 1)), equation.invars[0].aval.ndim
    parts = indices.operands if indices.name == "concatenate" else [indices]
    parts = parts * len(indexed) if indices.is_uniform else parts
    is_in_order = tuple(window_axes) == tuple(range(len(leading), len(shape)))
    if not (batch == index_batch == leading and is_in_order and len(parts) == len(indexed)):
        return None
    sliced = (axis for axis in range(rank) if axis not in (*collapsed, *batch))
    sizes = dict(zip(sliced, shape[len(leading) :], strict=True))
    starts = dict(zip(indexed, map(_index, parts), strict=True))
    extents = tuple((sizes.get(axis, 1), starts.get(axis, 0)) for axis in range(rank))
    return Window(batch, extents, equation.params["mode"].name == "CLIP")


def _index(term: Any, depth: int = 3) -> Hashable:
    """A read and a write narrow the same index to 32 bits at different points. It fits in them."""
    term = _without_views(term)
    if term.name == "convert_element_type" and all(x.name in _INDICES for x in term.detail):
        return _index(term.operands[0], depth)
    if term.name in _WRAPPING and depth:
        return term.name, *(_index(each, depth - 1) for each in term.operands)
    return term.detail.item() if term.name == "constant" else term


def _without_views(term: Any) -> Any:
    while term.name == "view":
        term = term.operands[0]
    return term
