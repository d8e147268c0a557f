"""The tilings that the planner takes for large batches on an H100, and how they use its caches."""

from dataclasses import replace

import jax
import pytest
from variants import Gradients, Variant

from jax_sbgemm import _compat
from jax_sbgemm._cli import cases, contenders
from jax_sbgemm._cuda import compiler, source
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._plan.device import KNOWN_GPUS, Device
from jax_sbgemm._plan.geometry import orient
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.occupancy import blocks_that_fit, with_parts_that_fit
from jax_sbgemm._plan.tile_search import best_tiling, candidates
from jax_sbgemm._plan.tiling import DEPTH
from jax_sbgemm._primitive import gemm_p
from jax_sbgemm._routes import machine

H100 = KNOWN_GPUS["sm_90"]


def formula_of(name):
    case = cases.parse(name).sized(768_000_000)
    operands = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    jaxpr = jax.make_jaxpr(contenders.product(case, "kernel"))(*operands)
    (equation,) = (each for each in _compat.live_equations(jaxpr) if each.primitive is gemm_p)
    return orient(equation.params["formula"].with_types(each.aval for each in equation.invars))


def tiling_of(name):
    return best_tiling(formula_of(name), H100)[0]


@pytest.mark.parametrize("name", ["f32:73x41x370:NT", "f32:144x62x498:NT:sharedB:axpy"])
def test_narrow_copies_keep_room_in_the_l1_cache(name):
    tiling = tiling_of(name)
    narrow = all(tiling.layouts[role].copy_bytes < 16 for role in "AB")
    assert not narrow or tiling.resident * tiling.shared_bytes <= 196 << 10


@pytest.mark.parametrize(
    ("name", "cached"),
    [
        ("f32:64:sharedB", "B"),
        ("bf16:128:sharedA", "A"),
        ("c64:27x149x93:TN:sharedB", ""),
        ("f32:64", ""),
    ],
)
def test_either_kernel_keeps_only_a_small_shared_factor_in_the_l1_cache(name, cached):
    tilings = list(candidates(formula_of(name), H100))
    assert {each.block.kernel for each in tilings} == {"small", "deep"}
    assert {"".join(filter(each.is_common, "AB")) for each in tilings} == {cached}


@pytest.mark.parametrize(
    "name", ["f32:16x16x264:sharedB", "f32:160x16x144:axpy", "f32:128x24x312:NT"]
)
def test_rows_off_the_cache_lines_are_read_in_long_pieces(name):
    assert tiling_of(name).tile_size(DEPTH) >= 64


@pytest.mark.parametrize("name", ["f32:64x64x1500000:TN", "f32:90x44x477608:NT:batch=3"])
def test_the_parts_of_a_sum_fill_the_gpu_once_as_compiled(name):
    planned = tiling_of(name)
    registers = compiler.compiled(Nvrtc([13]), source.stub(planned), 90).registers
    tiling = with_parts_that_fit(Launch((planned,)), registers, H100).leader
    resident = blocks_that_fit(tiling.threads, registers, tiling.shared_bytes, H100)
    assert 0.95 < tiling.blocks / (resident * H100.multiprocessors) <= 1


@pytest.mark.parametrize(
    "variant",
    [
        Variant("float32", "km,kn->mn", "m8 n8 k20001"),
        Gradients("float32", "mk,xkn->xmn", "x8000 m3 n3 k3"),
    ],
    ids=str,
)
def test_a_sum_is_right_in_fewer_parts_than_planned(variant, native, monkeypatch):
    gpu = replace(machine.describe("cuda").gpu, multiprocessors=2)
    compiled, shapes = compiler.compiled, []
    monkeypatch.setattr(machine, "describe", lambda name: Device(name, gpu))
    monkeypatch.setattr(compiler, "compiled", lambda *given: (compiled(*given)[0], 255))
    ffi_call = jax.ffi.ffi_call

    def recording(target, results):
        shapes.append(results[0].shape)
        return ffi_call(target, results)

    monkeypatch.setattr(jax.ffi, "ffi_call", recording)
    variant.check()
    assert 1 < shapes[0][0] < variant.launch(gpu).leader.parts
