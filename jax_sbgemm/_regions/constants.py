"""Works out indices that depend on no argument, such as those of `jnp.tril_indices`.

Left to run time, each update of a scatter would be compared with each element.
"""

import functools
from collections.abc import Collection

import numpy as np

from jax_sbgemm._regions.ir import Access, Block, Op, Region, Var
from jax_sbgemm._regions.lower.blocks import lower
from jax_sbgemm._regions.lower.team import Style
from jax_sbgemm._regions.scalar.code import TooLong
from jax_sbgemm._regions.scalar.evaluator import evaluate

_EXACT_ON_FLOATS = ("constant", "broadcast_in_dim", "reshape", "select_n", "convert_element_type")


def value_of(result: Var, ops: Collection[Op]) -> np.ndarray | None:
    """Returns None unless exact ops make it from constants alone."""
    needed, own = {result}, list[Op]()
    for op in (x for x in reversed([*ops]) if not needed.isdisjoint(x.results)):
        is_exact = op.type.dtype.kind in "biu" or op.kind in _EXACT_ON_FLOATS
        if op.blocks or op.kind in ("load", "problem", "fetch") or not is_exact:
            return None
        needed = needed.difference(op.results).union(op.operands)
        own.append(op)
    if needed:
        return None
    # With numbers of their own, the same ops in another region find the cache.
    made = (each for op in own for each in op.results)
    names = {each: Var(nth, each.type) for nth, each in enumerate(made)}
    renamed = (
        x._replace(operands=(*map(names.get, x.operands),), results=(*map(names.get, x.results),))
        for x in reversed(own)
    )
    return _evaluated((*renamed, Op("store", (names[result],), (), (("array", 0),))))


@functools.lru_cache(maxsize=256)
def _evaluated(ops: tuple[Op, ...]) -> np.ndarray | None:
    result = ops[-1].operands[0].type
    try:
        program = lower(
            Region(Block((), ops, ()), (), (Access(result),)), 1, Style(np.inf, False, 0)
        )
    except TooLong:
        return None
    return evaluate(program, 1, [])[0].reshape(result.shape)
