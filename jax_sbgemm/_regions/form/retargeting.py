"""Moves some of a region's inputs and outputs into larger arrays, which become its targets."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from jax_sbgemm._ir import ArrayType
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.views import Window
from jax_sbgemm._regions.form.accesses import access_by_window
from jax_sbgemm._regions.form.description import Description
from jax_sbgemm._regions.ir import Access, Block, Op, Var


class Spot(NamedTuple):
    """Where an array lies in a larger one."""

    root: Any
    window: Window
    adds_zero: bool


def may_retarget(description: Description, array: core.Var) -> bool:
    """It has to reach the array as whole problems, and have no target yet."""
    region, ports = description.region, _ports(description)
    own = [access for access, each in ports if each is array]
    is_only_so = len(own) == sum(x is array for x in description.operands + description.results)
    are_plain = all(not x.steps and (not x.total or x.is_sliced) for x in own)
    return bool(own) and is_only_so and are_plain and not region.targets


def retargeted(
    description: Description,
    spots: Mapping[core.Var, Spot],
    targets: Mapping[Any, tuple[core.Var, core.Var]],
) -> Description:
    """`targets` has the operand and the result for each root."""
    region, operands, results, placements, windows, extents = description
    accesses, count = list[Access](), len(region.inputs)
    for (access, array), placement, own in zip(
        _ports(description), placements, windows, strict=False
    ):
        if spot := spots.get(array):
            window = views.within(spot.window, own)
            access = access_by_window(access, placement, extents, spot.root.aval.shape, window)
            access = access._replace(target=[*targets].index(spot.root))
        accesses.append(access)
    outputs, sums = results[: len(region.outputs)], results[len(region.outputs) :]
    region = region._replace(
        body=_with_zeros_added(region.body, [x in spots and spots[x].adds_zero for x in outputs]),
        inputs=(*accesses[:count],),
        outputs=(*accesses[count:],),
        targets=tuple(Access(ArrayType((), x.aval.dtype), total=x.aval.size) for x in targets),
    )
    before, after = zip(*targets.values(), strict=True)
    return description._replace(
        region=region,
        operands=[*(each for each in operands if each not in spots), *before],
        results=[*(each for each in outputs if each not in spots), *after, *sums],
    )


def _ports(description: Description) -> list[tuple[Access, core.Var]]:
    region, operands, results, *_ = description
    return [
        *zip(region.inputs, operands, strict=False),
        *zip(region.outputs, results, strict=False),
    ]


def _with_zeros_added(body: Block, to_outputs: Sequence[bool]) -> Block:
    numbers = itertools.count(1 + max(x.number for op in body.ops for x in op.results))
    ops = list[Op]()
    for op in body.ops:
        if op.kind == "store" and not op.attribute("adds") and to_outputs[op.attribute("array")]:
            (value,), dtype = op.operands, op.operands[0].type.dtype
            zero, total = Var(next(numbers), ArrayType((), dtype)), Var(next(numbers), value.type)
            content = ("content", np.zeros((), dtype).tobytes())
            ops += Op("constant", (), (zero,), (content,)), Op("add", (value, zero), (total,))
            op = op._replace(operands=(total,))
        ops.append(op)
    return body._replace(ops=(*ops,))
