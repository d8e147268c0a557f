"""A sum over numbered devices, for a shard's program. `lax.psum` would need a mesh."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_DEVICE_TO_DEVICE = 1


def all_reduce(value: jax.Array, groups: np.ndarray) -> jax.Array:
    """Each row of `groups` lists devices whose values add up."""
    return _all_reduce_p.bind(value, groups=tuple(map(tuple, groups.tolist())))


def _lower(_: mlir.LoweringRuleContext, value: Any, *, groups: tuple) -> Sequence[Any]:
    devices: Any = np.array(groups, np.int64)  # Typed as a buffer only from Python 3.12.
    operation = stablehlo.AllReduceOp(
        [value.type],
        [value],
        replica_groups=ir.DenseIntElementsAttr.get(devices),
        # XLA renumbers the channel when it takes the shard's program in.
        channel_handle=stablehlo.ChannelHandle.get(1, _DEVICE_TO_DEVICE),
        use_global_device_ids=True,
    )
    number = ir.RankedTensorType.get([], value.type.element_type)
    body = operation.regions[0].blocks.append(number, number)
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.add(*body.arguments)])
    return operation.results


_all_reduce_p = Primitive("sbgemm_all_reduce")
_all_reduce_p.def_abstract_eval(lambda aval, groups: aval)
mlir.register_lowering(_all_reduce_p, _lower)
