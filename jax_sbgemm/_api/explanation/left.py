"""What `explain` says of an equation that is left to XLA, and of what keeps it out."""

import functools
from typing import Any

from jax import lax

from jax_sbgemm._api.explanation.entries import Entry, Row, with_shapes
from jax_sbgemm._compat import jaxprs, sources, tags
from jax_sbgemm._ir import Device
from jax_sbgemm._jaxprs.baseline import Cost
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes
from jax_sbgemm._regions.form import control_flow, finding, starts
from jax_sbgemm._regions.form.axes import LONGEST_SIDE
from jax_sbgemm._regions.form.bodies import for_kernel
from jax_sbgemm._regions.ops import PRIMITIVES, is_decomposition, is_heavy, operation_of
from jax_sbgemm._rewrite.pipeline import Decisions

_FUSED = "XLA fuses it with its neighbours"
_CONTROL_FLOW = lax.scan_p, lax.while_p, lax.cond_p


def entry(equation: Any, cost: Cost, reason: str) -> Entry:
    row = Row(with_shapes(equation), sources.source_of(equation), "xla", reason)
    row = row._replace(is_loop=equation.primitive in (lax.scan_p, lax.while_p))
    return Entry(row, cost, cost, products=0, is_left=True, is_fused=reason == _FUSED)


class Reasons:
    def __init__(self, decisions: Decisions, device: Device) -> None:
        self._decisions, self._device = decisions, device
        self._has_regions = bool(finding.usable_processor(device))

    @functools.cached_property
    def _dataflow(self) -> Dataflow:
        return Dataflow(self._decisions.jaxpr)

    def of(self, equation: Any) -> str:
        name = equation.primitive.name
        has_blocks = equation.primitive in _CONTROL_FLOW
        if (
            not has_blocks
            and not is_heavy(name)
            and name not in ("dot_general", sources.RAGGED_DOT)
        ):
            return _FUSED if name in PRIMITIVES else "this library has no kernel for it"
        if not tags.is_tagged(equation):
            return "it is not under accelerate"
        if self._decisions.obstacle:
            return self._decisions.obstacle
        if name == sources.RAGGED_DOT:
            if not (self._has_regions and self._device.gpu):
                return "our kernels need an NVIDIA GPU of sm_80 or later"
            return "our kernels do not take its form, types or mesh, or are estimated no faster"
        if not tags.allows_regions(equation):
            return "regions are off for it"
        if not self._has_regions:
            return "regions need a CPU or an NVIDIA GPU of sm_80 or later, and our kernels"
        sides = () if has_blocks else equation.invars[0].aval.shape[-2:]
        longest = LONGEST_SIDE
        if name == "dot_general":
            dtype = equation.outvars[0].aval.dtype
            longest = starts.longest_side_of_a_product(dtype, on_gpu=bool(self._device.gpu))
        if any(isinstance(each, int) and each > longest for each in sides):
            return f"regions take matrices of up to {longest}x{longest}"
        if is_decomposition(name) and not operation_of(equation):
            return "regions do not take its size or its parameters"
        refusals = (self._decisions.refusals.get(each) for each in equation.outvars[:1])
        reason = next(refusals, None) or (has_blocks and _keeps_out(equation, self._dataflow))
        return reason or finding.UNPAID


def _keeps_out(owner: Any, outside: Dataflow) -> str:
    """Names the largest operation in a loop or a branch that regions do not take, if any."""
    bodies = [Dataflow(for_kernel(x)) for x in jaxprs.inner_jaxprs(owner)]
    operations = (
        (x, own, control_flow.operation_of(x, own)) for own in bodies for x in own.equations
    )
    refused = [(x, own) for x, own, operation in operations if not operation or operation.stacks]
    if not refused:
        is_coupled = owner.primitive is lax.while_p and not control_flow.operation_of(
            owner, outside
        )
        return "a problem's result may depend on how long the others run" if is_coupled else ""
    equation, within = max(refused, key=lambda x: sum(map(count_bytes, x[0].outvars)))
    if equation.primitive in _CONTROL_FLOW and (reason := _keeps_out(equation, within)):
        return reason
    source = sources.source_of(equation)
    is_named = source.function not in ("", equation.primitive.name)
    called = f" from JAX's {source.function}" if is_named else ""
    place = f", at {source}" if str(source) else ""
    return f"regions do not take the {equation.primitive} in it{called}{place}"
