"""Finds the tiling of a ragged formula that is estimated fastest, and runs it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import jax

from jax_sbgemm import _cache
from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir import ArrayType, Gpu, floor_power_of_two
from jax_sbgemm._ir.geometry import orient
from jax_sbgemm._ir.ragged import ROWS, RaggedFormula
from jax_sbgemm._kernels import compiler
from jax_sbgemm._kernels.plan import call_kernel
from jax_sbgemm._kernels.product.search import finalists, tilings_of
from jax_sbgemm._kernels.ragged import total
from jax_sbgemm._kernels.ragged.problem import labelled, problem_of
from jax_sbgemm._kernels.ragged.tiling import (
    RaggedPipelinedTiling,
    RaggedSmallTiling,
    RaggedSplittingTiling,
    RaggedTiling,
    RaggedWarpgroupTiling,
)

KERNELS: tuple[type[RaggedTiling], ...] = (
    RaggedSmallTiling,
    RaggedPipelinedTiling,
    RaggedWarpgroupTiling,
    RaggedSplittingTiling,
)
_Guard = Callable[[jax.Array], jax.Array]


def oriented(ragged: RaggedFormula) -> RaggedFormula:
    formula = labelled(ragged)
    return ragged if orient(formula) is formula else ragged.swapped()


@lru_cache(maxsize=1024)
def best_tiling(ragged: RaggedFormula, gpu: Gpu) -> RaggedTiling:
    """For an oriented formula of types. One kernel serves about as many rows."""
    found = _search(_with_rounded_rows(ragged), gpu)
    problem = replace(found.problem, ragged=ragged)
    return replace(found, problem=problem).sized_for(found.blocks_per_sm, gpu)


@_cache.remembered
def _search(ragged: RaggedFormula, gpu: Gpu) -> RaggedTiling:
    return min(finalists(candidates(ragged, gpu), gpu), key=lambda each: each.seconds(gpu))


def candidates(ragged: RaggedFormula, gpu: Gpu) -> Iterator[RaggedTiling]:
    problem = problem_of(ragged)
    for kernel in KERNELS:
        for tile in dict.fromkeys(kernel.tile_shapes(problem)):
            yield from tilings_of(kernel, problem, tile, gpu)


def _with_rounded_rows(ragged: RaggedFormula) -> RaggedFormula:
    """To the nearest power of two."""

    def rounded(labels: str, array: ArrayType) -> ArrayType:
        sizes = zip(labels, array.shape, strict=True)
        shape = (floor_power_of_two(2**0.5 * y) if x == ROWS else y for x, y in sizes)
        return ArrayType(tuple(shape), array.dtype)

    ragged = ragged.with_values(rounded(each.labels, each.value) for each in ragged.operands)
    of_a, of_b, of_result = (each and rounded(ROWS, each) for each in ragged.lookups)
    return replace(ragged, lookups=(of_a, of_b, of_result), route="auto")


def stubs(ragged: RaggedFormula, gpu: Gpu) -> list[str]:
    """Of the kernels that `run` will want for a formula of types."""
    tiling = best_tiling(oriented(ragged), gpu)
    return [tiling.stub(), *([total.source(ragged)] if tiling.problem.has_partials else [])]


def run(ragged: RaggedFormula, ends: jax.Array, gpu: Gpu, guard: _Guard) -> jax.Array:
    """`ends` takes the sizes' place. `guard` gives an array a buffer of its own."""
    ragged = oriented(ragged)
    return run_tiling(best_tiling(ragged.with_types(), gpu), ragged, ends, gpu, guard)


def run_tiling(
    tiling: RaggedTiling, ragged: RaggedFormula, ends: jax.Array, gpu: Gpu, guard: _Guard
) -> jax.Array:
    stub = tiling.stub()
    _, registers = compiler.compiled(runtime.nvrtc(), stub, gpu.capability)
    tiling = tiling.as_compiled(registers, tiling.shared_bytes, gpu)
    lookups = (each for each in ragged.lookups if each is not None)
    operands = [ragged.a.value, ragged.b.value, ends, *lookups]
    result, *partials = call_kernel(stub, lambda x: tiling.launch(x, gpu), operands, gpu)
    if partials and tiling.cut.stretches:
        unfinished = [guard(result), *partials, ends]
        return total.add_partials(ragged.with_types(), tiling.cut, unfinished, gpu)
    return result
