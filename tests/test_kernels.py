"""The kernels' real source: run, under sanitizers where it is emulated, and compiled by NVRTC."""

import itertools
import re
from dataclasses import replace

import emulation
import jax
import numpy as np
import pytest
from variants import PAIRS, VARIANTS, Variant, assert_formula

from jax_sbgemm._cuda import compiler, source
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._plan.device import KNOWN_GPUS
from jax_sbgemm._plan.occupancy import blocks_that_fit
from jax_sbgemm._plan.tile_search import calls_of, candidates, tilings_of
from jax_sbgemm._plan.tiling import NONE, Block
from jax_sbgemm._routes import kernel, machine

each_variant = pytest.mark.parametrize("variant", VARIANTS + PAIRS, ids=str)


def run_tiled(formula, tiling, gpu):
    values = [each.value for each in formula.operands]
    return jax.jit(lambda values: kernel.run(formula.with_values(values), tiling, gpu))(values)


@each_variant
def test_values(variant, native):
    variant.check()


@pytest.mark.no_gpu
@each_variant
def test_buffers_off_their_planned_alignment(variant, native, monkeypatch):
    monkeypatch.setenv("EMULATION_MISALIGNS", "1")
    variant.check()


@pytest.mark.no_gpu
@each_variant
def test_no_races(variant, native, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "sanitizer", emulation.RACES)
    variant.check()


@pytest.mark.parametrize(
    ("cuda", "capability"), [pytest.param(12, 80, marks=pytest.mark.no_gpu), (13, 90), (13, 100)]
)
@each_variant
def test_compiles_without_spills(variant, cuda, capability):
    stub = source.stub(*variant.launch(KNOWN_GPUS[f"sm_{capability}"]).tilings)
    cubin, log = compiler.compile_stub(Nvrtc([cuda]), stub, capability)
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log) == ["0", "0"]


@pytest.mark.parametrize(
    "variant",
    [
        Variant("uint64", "mk,xkn->xmn", "x9 m5 n32 k28"),
        Variant("int32", "xkm,nk,->xmn", "x9 m20 n3 k30", c="xmn"),
        Variant("float64", "xkm,kn->xmn", "x9 m3 n3 k12"),
    ],
    ids=str,
)
def test_a_shared_factor_does_not_spill_with_one_task_a_thread(variant):
    test_compiles_without_spills(variant, cuda=13, capability=90)


def test_a_deep_block_that_widens_fits_as_often_as_planned():
    gpu, variant = KNOWN_GPUS["sm_90"], Variant("float32", "xmk,xkn->xmn", "x2 m73 n133 k242")
    call = next(calls_of(variant.formula().with_types(), may_split=False))
    block = Block("deep", (64, 112, 32, 1), whole=(False,) * 4)
    tiling = next(
        each
        for each in tilings_of(call, block, gpu)
        if each.engine.name == "double" and (each.threads, each.engine.sums) == (128, 56)
    )
    used = compiler.compiled(Nvrtc([13]), source.stub(tiling), 90).registers
    assert blocks_that_fit(tiling.threads, used, tiling.shared_bytes, gpu) == tiling.resident == 3


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("tail", [1, 16, 17, 41])
def test_the_last_stage_ends_with_its_depth(slices, tail, native):
    """Each tail ends within the unrolled loop, which a whole stage must run through."""
    gpu = machine.describe("cuda").gpu
    formula = Variant("float32", "xmk,xkn->xmn", f"x2 m32 n32 k{128 + tail}").formula()
    call = next(calls_of(formula.with_types(), may_split=False))
    block = Block("deep", (32, 32, 64, 1), whole=(True, True, False, False))
    tiling = next(each for each in tilings_of(call, block, gpu) if each.slices == slices)
    assert_formula(run_tiled(formula, tiling, gpu), formula)


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_one_warp_sums_limbs_past_32_bits(dtype, native):
    """Left to itself, the planner would split so long a sum."""
    gpu, a = machine.describe("cuda").gpu, np.full((16, 9000), -1).astype(dtype)
    formula = Variant(dtype, "mk,nk->mn", "m16 n16 k9000").formula().with_values([a, a])
    tiling = next(
        replace(each, slices=1)
        for each in candidates(formula.with_types(), gpu, may_split=False)
        if (each.block.kernel, each.engine.name) == ("deep", "limb")
    )
    np.testing.assert_array_equal(run_tiled(formula, tiling, gpu), np.full((16, 16), 9000))


def test_the_variants_reach_every_path():
    sums = [variant.tiling() for variant in VARIANTS if variant.kernel == "geam"]
    assert {each.slope > 0 for each in sums} == {True, False}
    assert len({each.threads for each in sums}) == 2
    tilings = [variant.tiling() for variant in VARIANTS if variant.kernel != "geam"]
    kernels = {(each.block.kernel, each.engine.name) for each in tilings}
    assert kernels == set(itertools.product(("small", "deep"), ("fma", "float", "double", "limb")))
    for fetched in (True, False):
        layouts = [each.layouts[role] for each in tilings for role in ("AB" if fetched else "D")]
        assert len({(layout.flat, layout.skewed) for layout in layouts}) == 4
    for name in ("small", "deep"):
        assert any(each.block.folded != NONE for each in tilings if each.block.kernel == name)
        assert any(each.members_interleave for each in tilings if each.block.kernel == name)
    assert any(each.engine.name == "fma" and each.engine.depths.threads > 1 for each in tilings)
    assert any(each.holds("A") or each.holds("B") for each in tilings)
    assert {each.engine.depths.held for each in tilings if each.engine.name == "limb"} == {4, 8}
    assert any(each.slices > 1 and each.parts > 1 and each.call.group_is_summed for each in tilings)
    assert any("Weight" in each.layouts for each in tilings)
    assert any(each.holds("A") and not each.keeps_seat for each in tilings)
    assert any(each.holds("B") and not each.keeps_seat for each in tilings)


def test_the_pairs_reach_every_way_of_lending():
    launches = [variant.launch() for variant in PAIRS]
    lenders = {(each.leader.block.kernel, each.lent_role) for each in launches}
    assert lenders == set(itertools.product(("small", "deep"), "AB"))
    lent = [each.leader.layouts[each.lent_role] for each in launches]
    assert {each.skewed for each in lent} == {each.flat for each in lent} == {True, False}
    assert any(each.pitch(each.dimensions[1].axis) > each.dimensions[2].size for each in lent)
    followers = [each.tilings[1] for each in launches if each.leader.block.kernel == "deep"]
    scaled = [each for each in followers if "Alpha" in each.layouts]
    assert {each.is_common("Alpha") for each in scaled} == {True, False}
