"""Lists the sensible tilings of an oriented product, and takes the one estimated fastest."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import jax
import jax.numpy as jnp

from jax_sbgemm import _cache
from jax_sbgemm._ir import ArrayType, Formula, Gpu, Operand
from jax_sbgemm._ir.geometry import Geometry, find_geometry, orient
from jax_sbgemm._kernels.common.problem import Problem, TileShape
from jax_sbgemm._kernels.common.tiling import limit_passed
from jax_sbgemm._kernels.plan import Family, Plan
from jax_sbgemm._kernels.product import split_k
from jax_sbgemm._kernels.product.bank_conflicts import avoid_conflicts
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling
from jax_sbgemm._kernels.product.plan import AnyPlan, ProductPlan
from jax_sbgemm._kernels.product.ranking import fastest_first
from jax_sbgemm._kernels.product.small import SmallTiling
from jax_sbgemm._kernels.product.splitting import SplittingTiling
from jax_sbgemm._kernels.product.tile_shapes import has_small_matrices

# Those whose costs are fitted to benchmarks/h100/tilings.csv.
KERNELS: tuple[type[ProductPlan], ...] = (SmallTiling, PipelinedTiling)

_MOST_SCRATCH_BYTES = 32 << 20
# Counting bank conflicts is slow, so only the best few by the rough estimate get it.
FINALISTS, _FINALISTS_PER_TILE = 10, 5
_LARGE_BATCH = 1 << 24


@lru_cache(maxsize=1024)
def best_tiling(formula: Formula, gpu: Gpu, may_split: bool = True) -> ProductPlan:
    problem = next(problems(formula))
    if (large := with_large_batch(problem)) != formula:
        return replace(_search(large, gpu, True), problem=problem)
    return _search(formula, gpu, may_split)


@_cache.remembered
def _search(formula: Formula, gpu: Gpu, may_split: bool) -> ProductPlan:
    best_few = finalists(candidates(formula, gpu, may_split), gpu)
    return min(best_few, key=lambda each: each.seconds(gpu))


def run_oriented(
    plan: Plan, split: bool, formulas: Sequence[Formula], gpu: Gpu
) -> Sequence[jax.Array]:
    """If the first product's K is `split`, a second launch adds up its partial sums."""
    first, *others = formulas
    if not split:
        return plan.call(formulas, gpu)
    partial_sums, *results = plan.call([split_k.partial_sums(first), *others], gpu)
    total = split_k.total_of_splits(first, partial_sums, jnp.ones((), first.accumulator))
    # A pair may have so many that their total is a long sum again.
    adding = best_tiling(total.with_types(), gpu, may_split=bool(others))
    return [*run_oriented(adding, adding.problem.split, [total], gpu), *results]


def with_large_batch(problem: Problem) -> Formula:
    """Small matrices are planned for one batch size, so that one kernel serves them all."""
    geometry, formula = problem.geometry, problem.geometry.formula
    if len(geometry.batch) != 1 or not has_small_matrices(problem):
        return formula
    (batch,) = geometry.batch
    first, inner = batch[0], batch[1:]
    arrays = (each for each in (formula.result, *formula.operands) if first in each.labels)
    if any(math.prod(each.value.shape[: each.labels.index(first)]) > 1 for each in arrays):
        return formula
    # Whether a slice's labels merge depends on their sizes.
    is_sliced = any(each.slices for each in formula.operands)
    sizes = {first: _LARGE_BATCH} | dict.fromkeys(() if is_sliced else inner, 2)
    return formula.with_operands(_resized(each, sizes) for each in formula.operands)


def _resized(operand: Operand, sizes: dict[str, int]) -> Operand:
    slices = tuple(each._replace(size=sizes.get(each.label, each.size)) for each in operand.slices)
    wholes = sizes | {x.label: x.start + x.step * x.size for x in slices if x.label in sizes}
    own = zip(operand.labels, operand.value.shape, strict=True)
    shape = tuple(wholes.get(label, size) for label, size in own)
    return replace(operand, value=ArrayType(shape, operand.value.dtype), slices=slices)


def finalists(tilings: Iterable[AnyPlan], gpu: Gpu, count: int = FINALISTS) -> list[AnyPlan]:
    taken: Counter[object] = Counter()
    chosen: list[AnyPlan] = []
    for tiling in fastest_first(tilings, gpu):
        taken[kind := (type(tiling), tiling.tile)] += 1
        if taken[kind] <= _FINALISTS_PER_TILE:
            padded = avoid_conflicts(tiling).with_occupancy(gpu)
            chosen.append(padded if padded.blocks_per_sm else tiling)
        if len(chosen) == count:
            break
    return chosen


def candidates(formula: Formula, gpu: Gpu, may_split: bool = True) -> Iterator[ProductPlan]:
    kernels: tuple[type[ProductPlan], ...] = (*KERNELS, SplittingTiling)
    for problem in problems(formula, may_split):
        for kernel in kernels:
            for tile in dict.fromkeys(kernel.tile_shapes(problem)):
                for tiling in tilings_of(kernel, problem, tile, gpu):
                    if not problem.split:
                        yield tiling
                    elif (splits := count_splits(tiling, gpu)) > 1:
                        yield tiling.variant(splits=splits)


def problems(formula: Formula, may_split: bool = True) -> Iterator[Problem]:
    yield from _groupings(find_geometry(formula), split=False)
    if may_split and split_k.is_worth_splitting(formula):
        yield from _groupings(find_geometry(split_k.partial_sums(formula)), split=True)


def _groupings(geometry: Geometry, split: bool) -> Iterator[Problem]:
    """A block groups along the innermost batch axis, the longest, or the longest summed one."""
    longest = sorted(geometry.batch, key=geometry.extent)[-1:]
    groups = dict.fromkeys((*geometry.batch[:1], *longest, *geometry.summed[:1]))
    return (Problem(geometry, group, split) for group in groups or [""])


def tilings_of(
    kernel: type[AnyPlan], problem: Problem, tile: TileShape, gpu: Gpu
) -> Iterator[AnyPlan]:
    for tiling in kernel.with_engines(problem, tile, gpu):
        for threaded in tiling.with_threads():
            if (sized := threaded.with_occupancy(gpu)).blocks_per_sm:
                yield sized


def count_splits(tiling: ProductPlan, gpu: Gpu, waves: int = 1) -> int:
    """As many as fill the GPU `waves` times, while each keeps enough k-tiles to fill its stages."""
    formula, whole = tiling.formula, tiling.variant(splits=1)
    return min(
        waves * whole.blocks_per_sm * gpu.sm_count // whole.blocks,
        whole.all_k_tiles // whole.stages,
        _MOST_SCRATCH_BYTES // (formula.extent(formula.labels) * formula.dtype.itemsize),
    )


def _refusal(formulas: Sequence[Formula], gpu: Gpu) -> str:
    return limit_passed(find_geometry(formulas[0]), lambda: best_tiling(orient(*formulas), gpu))


PRODUCT = Family(
    takes=lambda formulas: [each.is_product for each in formulas] == [True],
    best_plan=lambda formulas, gpu: best_tiling(orient(formulas[0]), gpu),
    run=lambda plan, each, gpu: run_oriented(plan, plan.problem.split, [orient(*each)], gpu),
    refusal=_refusal,
)
