"""Says how the axes of each primitive line up. ops.py lists these rules.

Axes with one label are independent: the equation does the same at every place along them, so they
can be a batch. A label that the results lack is summed over. None marks any other axis.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sbgemm._compat import determinism, platforms
from jax_sbgemm._ir import ArrayType, Formula, dtypes, precision
from jax_sbgemm._jaxprs.dots import formula_of, types
from jax_sbgemm._regions.decompose.expansion import expansion
from jax_sbgemm._regions.ir import Role
from jax_sbgemm._regions.lower.elementwise import FUNCTIONS, kind_of, takes
from jax_sbgemm._regions.lower.indexing import SCATTERS
from jax_sbgemm._regions.lower.reductions import REDUCTIONS, RUNNING
from jax_sbgemm._regions.lower.spectral.svd import stays_with_cusolver

Labels = Sequence[Hashable | None]
Shape = tuple[int, ...]

LONGEST_SIDE, LONGEST_SIDE_OF_A_PRODUCT = 64, 128  # The second is on the tensor cores.
# Of a decomposition's matrix. Up to here, a vector of them takes about what LAPACK takes for one.
_MOST_NUMBERS_ON_A_CPU = 512


class Operation(NamedTuple):
    """An equation as a region sees it."""

    kind: str
    labels: Sequence[Labels]  # Of each operand, and then of each result.
    params: dict[str, Any]
    constants: Sequence[np.ndarray] = ()  # Further operands.
    body: Any = None  # A loop's or a branch's: see control_flow.py.

    @property
    def stacks(self) -> set[Any]:
        return self.body.stacks if self.body else set()

    @property
    def skipped(self) -> set[int]:
        return self.body.skipped if self.body else set()


Rule = Callable[..., Operation | None]


def _shapes(equation: Any) -> list[Shape]:
    return [each.aval.shape for each in (*equation.invars, *equation.outvars)]


def aligned(equation: Any, tied: Sequence[int] = (), name: str = "", **params: Any) -> Operation:
    """Labels arrays of one rank, or scalars, axis by axis. An axis of size 1 may broadcast."""
    result = equation.outvars[0].aval.shape
    labels = [
        [axis if size == result[axis] and axis not in tied else None for axis, size in enumerate(x)]
        for x in _shapes(equation)
    ]
    return Operation(name or equation.primitive.name, labels, params)


def elementwise(equation: Any, name: str = "") -> Operation | None:
    name = name or equation.primitive.name
    if takes(name, [each.aval.dtype for each in equation.invars]):
        return aligned(equation, name=name)
    return expanded(equation)


def expanded(equation: Any, **params: Any) -> Operation | None:
    """Labels an elementwise primitive that has a decomposition."""
    name, types = equation.primitive.name, tuple(each.aval.dtype for each in equation.invars)
    if not expansion(name, types, **params):
        return None
    return aligned(equation, name="expanded", primitive=name, **params)


def bitcast(equation: Any) -> Operation:
    rank = min(map(len, shapes := _shapes(equation)))
    labels = [[*range(rank), None][: len(shape)] for shape in shapes]
    return Operation(equation.primitive.name, labels, {})


def convert(equation: Any) -> Operation | None:
    drops_part = (
        equation.invars[0].aval.dtype.kind == "c" and equation.outvars[0].aval.dtype == bool
    )
    return None if drops_part else aligned(equation)


def resizing(equation: Any, **params: Any) -> Operation:
    """The axes that stay whole are independent."""
    shapes = [each for each in _shapes(equation) if each]
    tied = [axis for axis, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    tied += [axis for axis, each in enumerate(params.get("padding_config", ())) if any(each)]
    return aligned(equation, tied, **params)


def along(key: str) -> Rule:
    """The parameter `key` names the axis, or the axes, along which elements meet."""
    return lambda equation, **params: aligned(equation, np.ravel(params[key]).tolist(), **params)


def running(equation: Any, **params: Any) -> Operation | None:
    fits = kind_of(equation.invars[0].aval.dtype) in FUNCTIONS[RUNNING[equation.primitive.name]]
    return along("axis")(equation, **params) if fits else None


def sort(equation: Any, *, dimension: int, num_keys: int) -> Operation | None:
    keys = [each.aval for each in equation.invars[:num_keys]]
    if keys[0].shape[dimension] > LONGEST_SIDE or any(each.dtype.kind == "c" for each in keys):
        return None
    return aligned(equation, [dimension], dimension=dimension, num_keys=num_keys)


def reshape(equation: Any, **_: Any) -> Operation:
    """Two axes line up if they have as many elements before them, and both or neither is of size 1.

    So a batch may lead an axis that has more than its own length, as in a flattened array.
    """

    def labels(shape: Shape) -> list[Hashable]:
        places = [(math.prod(shape[:axis]), size > 1) for axis, size in enumerate(shape)]
        return [(place, places[:axis].count(place)) for axis, place in enumerate(places)]

    before, after = map(labels, _shapes(equation))
    both = [[x if x in before and x in after else None for x in own] for own in (before, after)]
    return Operation("reshape", both, {})


def squeeze(equation: Any, *, dimensions: Shape) -> Operation:
    labels = [None if x in dimensions else x for x in range(equation.invars[0].aval.ndim)]
    return Operation("reshape", [labels, [x for x in labels if x is not None]], {})


def transpose(_: Any, *, permutation: Shape) -> Operation:
    labels = [range(len(permutation)), permutation]
    return Operation("transpose", labels, {"permutation": permutation})


def broadcast(equation: Any, **params: Shape) -> Operation | None:
    if len(equation.invars) > 1:
        return None
    operand, result = _shapes(equation)
    axes = zip(params["broadcast_dimensions"], operand, strict=True)
    labels = [axis if size == result[axis] else None for axis, size in axes]
    return Operation("broadcast_in_dim", [labels, range(len(result))], params)


def stacking(equation: Any, *, axis: int) -> Operation:
    """Labels `stack` and `unstack`."""
    rank = max(map(len, _shapes(equation)))
    part = [*range(rank - 1)]
    labels = [
        [*part[:axis], None, *part[axis:]] if len(x) == rank else part for x in _shapes(equation)
    ]
    return Operation(equation.primitive.name, labels, {"axis": axis})


def reduction(equation: Any, *, axes: Shape) -> Operation | None:
    name, operand = equation.primitive.name, equation.invars[0].aval
    if kind_of(operand.dtype) not in FUNCTIONS[REDUCTIONS.get(name, "max")]:
        return None
    kept = [axis for axis in range(operand.ndim) if axis not in axes]
    labels = [x if x in kept or name == "reduce_sum" else None for x in range(operand.ndim)]
    return Operation(name, [labels, kept], {"axes": axes})


def roles_of(formula: Formula) -> tuple[Role, ...]:
    return tuple(
        Role(each.labels, each.conjugate, each is term.scale, each.real)
        for term in formula.terms
        for each in term.operands
    )


def product(equation: Any, **_: Any) -> Operation | None:
    formula = formula_of(equation)
    if not formula.is_product or types(formula).is_weighted or formula.route != "auto":
        return None
    kinds = {kind_of(each.aval.dtype) for each in equation.invars}
    fits = kinds <= set({"i": "i", "f": "if", "c": "ifc"}.get(kind_of(formula.dtype), ""))
    if not fits or precision.needs_xla(types(formula)):
        return None
    roles = roles_of(formula)
    # An addend joins a sum once, so that sum cannot be one over the batch.
    tied = formula.summed * bool(formula.addend)
    labels = [[None if x in tied else x for x in each.labels] for each in roles]
    params: dict[str, Any] = {"roles": roles, "kept": formula.labels}
    if precision.permits_tf32(types(formula)):
        params["tf32"] = True
    return Operation("product", [*labels, formula.labels], params)


def on_matrices(equation: Any, **params: Any) -> Operation | None:
    """The axes before a matrix's own are independent, and so are right-hand sides."""
    name, first = equation.primitive.name, equation.invars[0].aval
    own = 1 if name == "lu_pivots_to_permutation" else 2
    if dtypes.is_half(first.dtype) or max(first.shape[-own:]) > LONGEST_SIDE:
        return None
    labels: list[list[int | None]] = [
        [axis if axis < first.ndim - own else None for axis in range(len(shape))]
        for shape in _shapes(equation)
    ]
    for each in labels[1:] if name == "triangular_solve" else ():
        each[-1 if params["left_side"] else -2] = first.ndim
    return Operation(name, labels, params)


def decomposition(
    count_lanes: Callable[..., int], equation: Any, **params: Any
) -> Operation | None:
    """Its results' shapes say what its other parameters ask for. Any algorithm will do."""
    types = [ArrayType(x.aval.shape, x.aval.dtype) for x in (*equation.invars, *equation.outvars)]
    whole = 0, min(types[0].shape[-2:])
    if params.get("pivoting") or params.get("subset_by_index", whole) != whole:
        return None
    matrices = (each.shape[-2:] for each in types if len(each.shape) == len(types[0].shape))
    numbers = max(map(math.prod, matrices)) * dtypes.count_parts(types[0].dtype)
    if platforms.planned() == "cpu" and numbers > _MOST_NUMBERS_ON_A_CPU:
        return None
    if equation.primitive.name == "svd" and stays_with_cusolver(types[0], params["compute_uv"]):
        return None
    operation = on_matrices(equation, **{x: params[x] for x in params.keys() & {"lower"}})
    return operation if operation and count_lanes(*types) else None


def _windowed(operand: Shape, windows: Shape, numbers: Sequence[Shape]) -> list[list[int | None]]:
    """Labels the operand, the indices, and the windows that are gathered or scattered."""
    window_axes, collapsed, _, operand_batch, index_batch = numbers
    sliced = [axis for axis in range(len(operand)) if axis not in (*collapsed, *operand_batch)]
    of_indices = [axis for axis in range(len(windows)) if axis not in window_axes]
    pairs = zip(sliced, window_axes, strict=True)
    whole = {axis: own for axis, own in pairs if operand[axis] == windows[own]}
    whole |= {axis: of_indices[x] for axis, x in zip(operand_batch, index_batch, strict=True)}
    independent = {*whole.values(), *of_indices}
    return [
        [whole.get(axis) for axis in range(len(operand))],
        [*of_indices, None],
        [axis if axis in independent else None for axis in range(len(windows))],
    ]


def gather(
    equation: Any, *, dimension_numbers: Any, mode: Any, fill_value: Any = None
) -> Operation | None:
    operand, _, result = _shapes(equation)
    labels, params = _windowed(operand, result, dimension_numbers), {"numbers": dimension_numbers}
    if mode.name == "FILL_OR_DROP":
        filling = np.asarray(fill_value).astype(equation.outvars[0].aval.dtype)
        return Operation("gather", labels, params, [filling])
    return (
        Operation("gather", labels, params) if mode.name in ("CLIP", "PROMISE_IN_BOUNDS") else None
    )


def _may_be_atomic(scatter: Any) -> bool:
    """Says whether stock adds with atomics, each update by itself, in a type that has them."""
    is_wide = scatter.invars[0].aval.dtype.itemsize >= 4
    is_plain = is_wide and not scatter.params["indices_are_sorted"]
    return is_plain and platforms.planned() != "cpu" and not determinism.is_asked_for()


def scatter(
    equation: Any, *, dimension_numbers: Any, mode: Any, update_jaxpr: Any = None, **_: Any
) -> Operation | None:
    name, (operand, updates) = equation.primitive.name, _shapes(equation)[::2]
    if SCATTERS[name]:
        fits = kind_of(equation.invars[0].aval.dtype) in FUNCTIONS[SCATTERS[name]]
    else:
        fits = update_jaxpr is None
    if not fits or mode.name not in ("CLIP", "PROMISE_IN_BOUNDS", "FILL_OR_DROP"):
        return None
    kept, *others = _windowed(operand, updates, dimension_numbers)
    if not (name == "scatter-add" and _may_be_atomic(equation)):
        others = [[x if x in kept else None for x in each] for each in others]
    return Operation(
        name, [kept, *others, kept], {"numbers": dimension_numbers, "clips": mode.name == "CLIP"}
    )
