"""The route through our own kernels. Each call carries its cubin."""

import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_sbgemm._cuda import compiler, runtime, source
from jax_sbgemm._plan.device import Device, Gpu
from jax_sbgemm._plan.formula import Formula
from jax_sbgemm._plan.geometry import axis_of_dimension, orient
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.occupancy import with_parts_that_fit
from jax_sbgemm._plan.splitting import partial_sums, total_of_parts
from jax_sbgemm._plan.tile_search import best_tiling
from jax_sbgemm._plan.tiling import PART, Tiling
from jax_sbgemm._routes.aliasing import guard_result


def apply(formula: Formula, device: Device) -> jax.Array:
    assert device.gpu
    formula = orient(formula)
    tiling, _ = best_tiling(formula.with_types(), device.gpu)
    return guard_result(run(formula, tiling, device.gpu), device)


def run(formula: Formula, tiling: Tiling, gpu: Gpu) -> jax.Array:
    return run_together([formula], Launch((tiling,)), gpu)[0]


def run_together(formulas: Sequence[Formula], launch: Launch, gpu: Gpu) -> list[jax.Array]:
    """For oriented formulas, the leader's first. Only its sum can be split."""
    leader, *followers = formulas
    if not launch.leader.call.split:
        return _launch(formulas, launch, gpu)
    parts, *results = _launch([partial_sums(leader), *followers], launch, gpu)
    total = total_of_parts(leader, parts, jnp.ones((), leader.accumulator))
    # A pair may have so many parts that their total is a long sum again.
    tiling, _ = best_tiling(total.with_types(), gpu, may_split=bool(followers))
    return [run(total, tiling, gpu), *results]


def _launch(formulas: Sequence[Formula], launch: Launch, gpu: Gpu) -> list[jax.Array]:
    stub = source.stub(*launch.tilings)
    cubin, registers = compiler.compiled(runtime.nvrtc(), stub, gpu.capability)
    launch = with_parts_that_fit(launch, registers, gpu)
    results, of_operands, of_results = [], [], []
    for nth, (formula, tiling) in enumerate(zip(formulas, launch.tilings, strict=True)):
        axes, split = ("",) * launch.first_axis(nth) + tiling.call.axes, tiling.call.split
        shape = (tiling.parts,) * split + formula.shape(formula.labels)
        results.append(jax.ShapeDtypeStruct(shape, formula.dtype))
        of_operands += axis_of_dimension(axes, formula.operands)
        of_results += [PART] * split + axis_of_dimension(axes, [formula.result])
    item_sizes = [buffer.dtype.itemsize for buffer in launch.buffers.values()]
    fixed_extents = [max(tiling.known_extent(axis), 0) for tiling, axis in launch.axes]
    block_extents = [
        launch.leader.tile_size(axis) * (axis in launch.leader.grid_axes)
        for axis in range(len(launch.axes))
    ]
    call = jax.ffi.ffi_call(runtime.KERNEL_TARGET, results)
    return list(
        call(
            *(operand.value for formula in formulas for operand in formula.operands),
            cubin=cubin,
            digest=hashlib.sha256(cubin).hexdigest(),
            threads=np.int32(launch.leader.threads),
            shared_bytes=np.int32(launch.shared_bytes),
            axis_of_dimension=np.array(of_operands + of_results, np.int32),
            item_sizes=np.array(item_sizes, np.int32),
            fixed_extents=np.array(fixed_extents, np.int64),
            block_extents=np.array(block_extents, np.int64),
        )
    )
