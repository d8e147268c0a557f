"""Where the search for regions starts: at each equation that can end one of XLA's kernels.

What holds none of them is a plain elementwise chain, which XLA runs at its floor.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from jax_sbgemm._compat import platforms
from jax_sbgemm._ir import dtypes
from jax_sbgemm._jaxprs.baseline.kernels import is_reduction
from jax_sbgemm._regions.form.alternative import library_calls
from jax_sbgemm._regions.form.axes import LONGEST_SIDE, LONGEST_SIDE_OF_A_PRODUCT
from jax_sbgemm._regions.form.graph import Graph


def in_order(graph: Graph) -> list[int]:
    """Lists them. A scan over stacks comes first, as no other region can take it in.

    While loops come next, so that no neighbour takes one in and slows its many steps.
    """

    def rank(nth: int) -> int:
        operation: Any = graph.operation(nth)
        return 0 if operation.stacks else 1 if operation.kind == "while" else 2

    calls = sorted(library_calls(graph), key=rank)
    others = (
        nth
        for nth, x in enumerate(graph.equations)
        if is_reduction(x) or x.primitive.name == "sort"
    )
    taken = (nth for nth in others if graph.operation(nth) and not graph.is_constant(nth))
    return [*dict.fromkeys([*calls, *taken])]


def batches(graph: Graph, start: int) -> list[list[Hashable]]:
    """Lists its possible batches: its long axes, alone or with those that all its arrays have."""
    found = _batches(graph, start, LONGEST_SIDE)
    operation: Any = graph.operation(start)
    if found or operation.kind != "product":
        return found
    dtype = graph.equations[start].outvars[0].aval.dtype
    longest = longest_side_of_a_product(dtype, on_gpu=platforms.planned() != "cpu")
    return [*filter(None, _batches(graph, start, longest))]


def longest_side_of_a_product(dtype: np.dtype, on_gpu: bool) -> int:
    is_narrow = not dtypes.is_integer(dtype) and not dtypes.is_double(dtype)
    return LONGEST_SIDE_OF_A_PRODUCT if is_narrow and on_gpu else LONGEST_SIDE


def _batches(graph: Graph, start: int, longest: int) -> list[list[Hashable]]:
    equation, operation = graph.equations[start], graph.operation(start)
    assert operation
    sizes = graph.sizes(start)
    long = [x for x in sizes if x is not None and sizes[x] > longest]
    if body := operation.body:
        of_calls = [
            [*map(block.lines[x].get, each)]
            for block, inner in zip(body.blocks, graph.blocks(start), strict=True)
            for x in (() if body.flags else library_calls(inner))
            for each in batches(inner, x)
        ]
        long = [*dict.fromkeys([*body.flags, *long])]
        fits = math.prod(sizes[x] for x in long) < 1 << 31
        return [*{frozenset(each): each for each in of_calls}.values()] or [long] * fits
    operands, kept = operation.labels[: len(equation.invars)], operation.labels[-1]
    # Without a batch, XLA's kernels are as brief as a region.
    if not set(long) <= set(kept) or not (long or library_calls(graph, [start])):
        return []
    wide = [
        x for x in kept if x is not None and (x in long or all(x in own for own in operands[:2]))
    ]
    narrow = [x for x in wide if x in long]
    choices = [wide, narrow] if narrow and narrow != wide else [wide]
    return [
        batch
        for batch in choices
        if any(set(batch) <= set(own) for own in operands)
        and math.prod(sizes[x] for x in batch) < 1 << 31
    ]
