"""One record for each kind of op: the primitives that it stands for, its axes and its lowering."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_sbgemm._compat import jaxprs, tags
from jax_sbgemm._compat.elementwise import has_usual_accuracy
from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs import views
from jax_sbgemm._regions.decompose import expansion, functions, threefry
from jax_sbgemm._regions.form import axes
from jax_sbgemm._regions.form.axes import Operation, Rule
from jax_sbgemm._regions.ir import CONTROL_FLOW, Block, Op, Var
from jax_sbgemm._regions.lower import (
    cholesky,
    elementwise,
    indexing,
    lu,
    moves,
    product,
    reductions,
    tables,
    triangular,
)
from jax_sbgemm._regions.lower.spectral import eigh, qr, svd


class Record(NamedTuple):
    # `lower(team, op, *operands, **attributes)` gives its results.
    lower: Callable[..., Any]
    # `axes(equation, **parameters)` labels the axes of the primitive of that name, or refuses it.
    axes: Rule | None = None
    parameters: Sequence[str] = ()
    aliases: Mapping[str, tuple[Rule, Sequence[str]]] = {}  # Further primitives that become it.
    # Counts the multiply-adds of a heavy op: one that XLA would give to a library.
    terms: Callable[[Op], float] | None = None
    # Counts the lanes that a decomposition needs, from the types of its operand and results.
    lanes: Callable[..., int] | None = None


def _terms_of_product(op: Op) -> float:
    factors = zip(op.attribute("roles")[:2], op.operands, strict=False)
    sizes = {
        x: n for role, each in factors for x, n in zip(role.labels, each.type.shape, strict=True)
    }
    return math.prod(sizes.values())


def _factorization(lower: Callable[..., Any], *parameters: str) -> Record:
    def terms(op: Op) -> float:
        return math.prod(op.type.shape) * op.operands[0].type.shape[-1] / 2

    return Record(lower, axes.on_matrices, parameters, terms=terms)


def _decomposition(
    lower: Callable[..., Any], lanes: Callable[..., int], *parameters: str
) -> Record:
    """Its code has loops, so its length grows only with the matrix's size."""

    def terms(op: Op) -> float:
        return math.prod(op.operands[0].type.shape)

    return Record(lower, functools.partial(axes.decomposition, lanes), parameters, {}, terms, lanes)


def _move(rule: Rule, *parameters: str, **fields: Any) -> Record:
    return Record(moves.lower_move, rule, parameters, **fields)


def _round(equation: Any, *, rounding_method: int) -> Operation | None:
    return axes.elementwise(equation, ("round", "rint")[rounding_method])


_FUNCTION = Record(elementwise.lower_function, axes.elementwise)
_SCATTERING = "dimension_numbers", "mode", "update_jaxpr", "update_consts"
_OF_SPECTRA = "subset_by_index", "algorithm"
_RESHAPES: Any = dict.fromkeys(("copy", "stop_gradient"), (axes.reshape, ()))
_RESHAPES["pvary"] = axes.reshape, ["axes"]  # It changes only a type, within `shard_map`.
_RESHAPES["layout_constraint"] = axes.reshape, ["layout"]  # It is about global memory.

OPS: dict[str, Record] = {
    **dict.fromkeys(elementwise.FUNCTIONS, _FUNCTION),
    "add": _FUNCTION._replace(aliases={"add_any": (lambda x: axes.elementwise(x, "add"), ())}),
    "round": Record(elementwise.lower_function, _round, ["rounding_method"]),
    "convert_element_type": Record(elementwise.lower_convert, axes.convert),
    "bitcast_convert_type": Record(elementwise.lower_bitcast, axes.bitcast),
    "threefry2x32": Record(threefry.lower_threefry, axes.aligned),
    "expanded": Record(
        expansion.lower_expanded,
        aliases={
            name: (axes.expanded, functions.PARAMETERS.get(name, ()))
            for name in functions.DECOMPOSITIONS
            if name not in elementwise.FUNCTIONS
        },
    ),
    "select_n": Record(elementwise.lower_select, axes.aligned),
    "integer_pow": Record(elementwise.lower_power, axes.aligned, ["y"]),
    "constant": Record(moves.lower_constant),
    "problem": Record(tables.lower_problem),
    "fetch": Record(tables.lower_fetch),
    "empty": Record(moves.lower_empty, axes.aligned),
    "iota": Record(moves.lower_iota, axes.along("dimension"), ["dimension"]),
    "reshape": _move(
        axes.reshape, aliases={**_RESHAPES, "squeeze": (axes.squeeze, ["dimensions"])}
    ),
    "transpose": _move(axes.transpose, "permutation"),
    "broadcast_in_dim": _move(axes.broadcast, "broadcast_dimensions"),
    "slice": _move(axes.resizing, "start_indices", "limit_indices", "strides"),
    "rev": _move(axes.along("dimensions"), "dimensions"),
    "pad": _move(axes.resizing, "padding_config"),
    "tile": _move(axes.resizing, "reps"),
    "concatenate": _move(axes.along("dimension"), "dimension"),
    "split": _move(axes.along("axis"), "sizes", "axis"),
    **dict.fromkeys(("stack", "unstack"), _move(axes.stacking, "axis")),
    "dynamic_slice": Record(indexing.lower_dynamic_slice, axes.resizing),
    "dynamic_update_slice": Record(indexing.lower_dynamic_update_slice, axes.resizing),
    "gather": Record(
        indexing.lower_gather, axes.gather, ["dimension_numbers", "mode", "fill_value"]
    ),
    **dict.fromkeys(indexing.SCATTERS, Record(indexing.lower_scatter, axes.scatter, _SCATTERING)),
    "sort": Record(indexing.lower_sort, axes.sort, ["dimension", "num_keys"]),
    "lu_pivots_to_permutation": Record(indexing.lower_permutation, axes.on_matrices),
    **dict.fromkeys(
        reductions.REDUCTIONS, Record(reductions.lower_reduce, axes.reduction, ["axes"])
    ),
    **dict.fromkeys(
        ("argmax", "argmin"), Record(reductions.lower_place_of_extreme, axes.reduction, ["axes"])
    ),
    **dict.fromkeys(
        reductions.RUNNING, Record(reductions.lower_running, axes.running, ["axis", "reverse"])
    ),
    "product": Record(
        product.lower_product,
        aliases={
            "dot_general": (
                axes.product,
                ["dimension_numbers", "precision", "preferred_element_type"],
            ),
            "sbgemm": (axes.product, ["formula"]),
        },
        terms=_terms_of_product,
    ),
    "geam": Record(product.lower_geam),
    "cholesky": _factorization(cholesky.lower_cholesky),
    "lu": _factorization(lu.lower_lu),
    "triangular_solve": _factorization(
        triangular.lower_triangular_solve,
        *("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"),
    ),
    "eigh": _decomposition(
        eigh.lower_eigh, eigh.count_lanes, "lower", "sort_eigenvalues", *_OF_SPECTRA
    ),
    "svd": _decomposition(
        svd.lower_svd, svd.count_lanes, "full_matrices", "compute_uv", *_OF_SPECTRA
    ),
    "qr": _decomposition(qr.lower_qr, qr.count_lanes, "full_matrices", "pivoting", "use_magma"),
}
# By the name of each primitive that regions take: its rule for axes, and that rule's parameters.
PRIMITIVES = {kind: (each.axes, each.parameters) for kind, each in OPS.items() if each.axes}
PRIMITIVES |= {name: rule for each in OPS.values() for name, rule in each.aliases.items()}
# These say how to run an equation, or repeat what its types say.
_HINTS = {
    *(
        "accuracy",
        "sharding",
        "weak_type",
        "new_dtype",
        "dtype",
        "index_dtype",
        "shape",
        "new_sizes",
    ),
    *(
        "input_dtype",
        "permutation_size",
        "slice_sizes",
        "is_stable",
        "indices_are_sorted",
        "unique_indices",
    ),
}


def is_view(kind: str) -> bool:
    return kind in views.ALL


def is_heavy(kind: str) -> bool:
    """Says whether XLA would run it apart from its neighbours: products, solves, control flow."""
    return kind in CONTROL_FLOW or (kind in OPS and bool(OPS[kind].terms))


def is_factorization(kind: str) -> bool:
    return is_heavy(kind) and kind not in (*CONTROL_FLOW, "product")


def is_decomposition(kind: str) -> bool:
    return kind in OPS and bool(OPS[kind].lanes)


def fewest_lanes(block: Block) -> int:
    """Counts the lanes that its decompositions need."""
    counts = (
        lanes(*(each.type for each in op.operands + op.results))
        for op in block.walk()
        if op.kind in OPS and (lanes := OPS[op.kind].lanes)
    )
    return max(counts, default=1)


def count_terms(block: Block, constants: set[Var] | None = None) -> float:
    """Counts the real multiply-adds of the heavy ops, roughly.

    Those in a loop count once, and those of constants not at all.
    """
    total, constants = 0.0, set() if constants is None else constants
    for op in block.ops:
        total += sum(count_terms(x, constants if op.kind == "switch" else None) for x in op.blocks)
        cases = (each for x in op.blocks if op.kind == "switch" for each in x.results)
        if op.kind != "load" and constants.issuperset([*op.operands, *cases]):
            constants.update(op.results)
        elif op.kind in OPS and (terms := OPS[op.kind].terms):
            total += terms(op) * (4 if dtypes.is_complex(op.type.dtype) else 1)
    return total


def count_elements(block: Block) -> int:
    """Counts the real numbers that its ops work out, or reduce.

    What comes of an array of constants does not count, as it may well be mostly zeros.
    """
    total, sparse = 0, set[Var]()
    for op in (each for each in block.walk() if each.results and not each.blocks):
        size = max(math.prod(each.type.shape) for each in op.results)
        are_sparse = [each in sparse for each in op.operands]
        if op.kind in ("constant", "iota"):
            sparse.update(op.results if size > 1 else ())
        elif (all if op.kind == "add" else any)(are_sparse):
            sparse.update(op.results)
        elif op.kind != "load" and op.kind not in moves.MOVES:
            counted = op.operands[0].type if op.kind in reductions.REDUCTIONS else op.type
            total += math.prod(counted.shape) * dtypes.count_parts(counted.dtype)
    return total


def operation_of(equation: Any) -> Operation | None:
    """Labels an equation. Returns None for an unknown primitive, parameter or type."""
    rule, known = PRIMITIVES.get(equation.primitive.name, (None, ()))
    if not rule or not is_ordinary(equation, [*equation.invars, *equation.outvars]):
        return None
    if not jaxprs.is_plain(equation, [*known, *_HINTS]) or not has_usual_accuracy(equation):
        return None
    given = {name: equation.params.get(name) for name in known}
    return rule(equation, **{x: _plain(value) for x, value in given.items() if value is not None})


def is_ordinary(equation: Any, atoms: Sequence[Any]) -> bool:
    """Says whether it may be in a region, has no effects, and the atoms are plain arrays."""
    is_allowed = tags.allows_regions(equation) and not equation.effects
    return is_allowed and all(_is_plain_array(each.aval) for each in atoms)


def _is_plain_array(aval: Any) -> bool:
    is_known = all(
        isinstance(size, int | np.integer) and size for size in getattr(aval, "shape", [0])
    )
    return (
        is_known
        and isinstance(aval.dtype, np.dtype)
        and (dtypes.is_standard(aval.dtype) or aval.dtype == bool)
    )


def _plain(value: Any) -> Any:
    """Converts to Python's integers and tuples, so that equal ops compare and print alike."""
    if isinstance(value, tuple | list | range):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.integer) else value
