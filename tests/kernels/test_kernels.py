"""The kernels' real source: run, under sanitizers where it is emulated, and compiled by NVRTC."""

import itertools
import re
import subprocess
from dataclasses import replace

import emulation
import jax
import numpy as np
import pytest
from ragged_variants import RAGGED, WARPGROUP
from variants import PAIRS, SLICED, SPLITTING, VARIANTS, Variant, check_plan, run_plan

from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler
from jax_sbgemm._kernels.common.hardware import occupancy
from jax_sbgemm._kernels.common.problem import GROUP, NONE, TileShape
from jax_sbgemm._kernels.engines import ENGINES, DoubleEngine, FmaEngine, LimbEngine
from jax_sbgemm._kernels.product.pipelined import PipelinedTiling
from jax_sbgemm._kernels.product.search import KERNELS, candidates, problems, tilings_of
from jax_sbgemm._routes import machine

pytestmark = pytest.mark.slow

each_variant = pytest.mark.parametrize(
    "variant", VARIANTS + SPLITTING + PAIRS + SLICED + RAGGED, ids=str
)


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


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        (emulation.RACES, "synchronize_block()", "data race"),
        (emulation.MEMORY, "shared_memory() (shared_memory() + 128)", "heap-buffer-overflow"),
        (emulation.MEMORY, "shared_memory() (1 << plan::threads ? shared_memory() : 0)", "ILL"),
    ],
)
def test_the_sanitizers_see_a_fault(sanitizer, fault, report, native, emulator, monkeypatch, capfd):
    def with_fault(_, stub, capability):
        return emulator.cubin(stub.replace("\n", f"\n#define {fault}\n", 1)), 0

    monkeypatch.setattr(emulator, "sanitizer", sanitizer)
    monkeypatch.setattr(compiler, "compiled", with_fault)
    with pytest.raises(jax.errors.JaxRuntimeError):
        VARIANTS[0].check()
    assert report in capfd.readouterr().err


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("publish_to_wgmma()", "not published"),
        ("await_wgmmas late", "changed under a wgmma"),
    ],
)
def test_the_emulation_sees_a_wgmma_out_of_turn(
    fault, report, native, emulator, monkeypatch, capfd
):
    engine = '#include "warpgroup_engine.cuh"'
    late = "template <int Pending> void late() { await_wgmmas<2 * Pending>(); }"
    faulty = f"#include <wgmma.cuh>\n{late}\n#define {fault}\n{engine}"
    monkeypatch.setattr(
        compiler, "compiled", lambda _, stub, __: (emulator.cubin(stub.replace(engine, faulty)), 0)
    )
    with pytest.raises(jax.errors.JaxRuntimeError):
        WARPGROUP[0].check()
    assert report in capfd.readouterr().err


@pytest.mark.parametrize("cuda", [pytest.param(12, marks=pytest.mark.no_gpu), 13])
@pytest.mark.parametrize("variant", WARPGROUP + SPLITTING, ids=str)
def test_the_compiler_leaves_wgmmas_asynchronous(variant, cuda):
    """It says so whenever it has to wait for one, or to fence it."""
    _, log = compiler.compile_stub(Nvrtc([cuda]), variant.plan().stub(), 90)
    assert "sm_90a" in log
    assert not re.search("gmma|setmaxnreg|warning", log, re.IGNORECASE)


@pytest.mark.parametrize(
    ("cuda", "capability"), [pytest.param(12, 80, marks=pytest.mark.no_gpu), (13, 90), (13, 100)]
)
@each_variant
def test_compiles_without_spills(variant, cuda, capability):
    stub = variant.plan(KNOWN_GPUS[f"sm_{capability}"]).stub()
    cubin, log = compiler.compile_stub(Nvrtc([cuda]), stub, capability)
    assert cubin.startswith(b"\x7fELF")
    frame, spilled = map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log))
    assert max(frame, spilled) <= compiler.FEW_SPILLED_BYTES * (variant in RAGGED)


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


def test_a_pipelined_block_that_widens_fits_as_often_as_planned():
    gpu, variant = KNOWN_GPUS["sm_90"], Variant("float32", "xmk,xkn->xmn", "x2 m73 n133 k242")
    problem = next(problems(variant.formula().with_types(), may_split=False))
    tile = TileShape((64, 112, 32, 1), whole=(False,) * 4)
    tiling = next(
        each
        for each in tilings_of(PipelinedTiling, problem, tile, gpu)
        if type(each.engine) is DoubleEngine and (each.threads, each.engine.sums) == (128, 56)
    )
    used = compiler.compiled(Nvrtc([13]), tiling.stub(), 90).registers
    assert occupancy(tiling.threads, used, tiling.shared_bytes, gpu) == tiling.blocks_per_sm == 3


@pytest.mark.parametrize("k_slices", [1, 2])
@pytest.mark.parametrize("tail", [1, 16, 17, 41])
def test_the_last_stage_ends_with_its_k(k_slices, tail, native):
    """Each tail ends within the unrolled loop, which a whole stage must run through."""
    gpu = machine.describe("cuda").gpu
    formula = Variant("float32", "xmk,xkn->xmn", f"x2 m32 n32 k{128 + tail}").formula()
    problem = next(problems(formula.with_types(), may_split=False))
    tile = TileShape((32, 32, 64, 1), whole=(True, True, False, False))
    tiling = next(
        each
        for each in tilings_of(PipelinedTiling, problem, tile, gpu)
        if each.k_slices == k_slices
    )
    check_plan(tiling, [formula], gpu)


@pytest.mark.parametrize("dtype", ["int32", "uint64"])
def test_one_warp_sums_limbs_past_32_bits(dtype, native):
    """Left to itself, the planner would split so long a sum."""
    gpu, a = machine.describe("cuda").gpu, np.full((16, 9000), -1).astype(dtype)
    formula = Variant(dtype, "mk,nk->mn", "m16 n16 k9000").formula().with_values([a, a])
    tiling = next(
        replace(each, k_slices=1)
        for each in candidates(formula.with_types(), gpu, may_split=False)
        if each.is_pipelined and type(each.engine) is LimbEngine
    )
    np.testing.assert_array_equal(run_plan(tiling, [formula], gpu)[0], np.full((16, 16), 9000))


def test_members_past_the_batch_leave_a_shared_inf_alone(native):
    """They are filled with zeros, and 0 times Inf is NaN."""
    gpu, variant = machine.describe("cuda").gpu, Variant("float32", "xmn,kn->mk", "x5 m4 n3 k2")
    a, b = np.ones((5, 4, 3), np.float32), np.full((2, 3), np.inf, np.float32)
    formula = variant.formula().with_values([a, b])
    tilings = candidates(formula.with_types(), gpu)
    tiling = next(x for x in tilings if x.problem.group_is_summed and x.tile_size(GROUP) == 8)
    np.testing.assert_array_equal(run_plan(tiling, [formula], gpu)[0], np.full((4, 2), np.inf))


@pytest.mark.parametrize("scaled", ["alpha", "beta"])
@pytest.mark.parametrize("spec", ["mk,xkn", "xkm,kn"])
def test_each_of_a_threads_merged_members_has_its_own_scalar(native, spec, scaled):
    gpu, alpha, beta = (
        machine.describe("cuda").gpu,
        *(("x", "") if scaled == "alpha" else ("", "x")),
    )
    formula = Variant(
        "float32", f"{spec},{alpha}->xmn", "x70 m2 n2 k3", c="xmn", beta=beta
    ).formula()
    tiling = next(x for x in candidates(formula.with_types(), gpu) if x.merged_lines > 2)
    check_plan(tiling, [formula], gpu)


FAR_TILE = """
#include <cstdio>
int main() {
  Arguments arguments = {};
  Position position;
  position.tile[GROUP] = 1 << 30;
  std::printf("%lld", (long long)Tile<plan::A>::origin<0>(arguments, position));
}
"""


@pytest.mark.no_gpu
def test_a_tile_can_start_past_32_bits(tmp_path):
    """No buffer that large can be emulated, so this asks for the place alone."""
    plan, program = Variant("float32", "xmk,xkn->xmn", "x301 m3 n3 k3").plan(), tmp_path / "far"
    # Only the entry point needs the emulated block.
    source = plan.stub().replace('#include "single.cuh"', FAR_TILE)
    emulation.compile_host(
        *emulation.INCLUDES, "-fno-access-control", "-xc++", "-", "-o", program, text=source
    )
    assert int(subprocess.check_output(program)) == 2**30 * plan.tile_size(GROUP) * 9


def keeps(tiling, role):
    return tiling.steps == 1 and tiling.reuses_fragments(role)


def test_the_variants_reach_every_path():
    sums = [variant.plan() for variant in VARIANTS if variant.kernel == "geam"]
    assert {each.slope > 0 for each in sums} == {True, False}
    assert len({each.threads for each in sums}) == 2
    tilings = [variant.plan() for variant in VARIANTS if variant.kernel != "geam"]
    assert {(type(x), type(x.engine)) for x in tilings} == set(itertools.product(KERNELS, ENGINES))
    for fetched in (True, False):
        layouts = [each.layouts[role] for each in tilings for role in ("AB" if fetched else "D")]
        assert len({(layout.flat, layout.skewed) for layout in layouts}) == 4
    for kernel in KERNELS:
        assert any(each.tile.merged_axis != NONE for each in tilings if type(each) is kernel)
        assert any(each.members_interleave for each in tilings if type(each) is kernel)
    assert any(type(each.engine) is FmaEngine and each.engine.k.threads > 1 for each in tilings)
    assert {each.engine.k.share for each in tilings if type(each.engine) is LimbEngine} == {4, 8}
    assert any(x.k_slices > 1 and x.splits > 1 and x.problem.group_is_summed for x in tilings)
    assert any("Weight" in each.layouts for each in tilings)
    for role in "AB":
        assert any(keeps(x, role) and x.threads % x.engine.threads_per_matrix for x in tilings)


def test_the_pairs_reach_every_way_of_sharing_a_tile():
    pairs = [variant.plan() for variant in PAIRS]
    shared = [
        (x.leader, role) for x in pairs for role in "AB" if x.leader.layouts[role].for_follower
    ]
    assert {(type(leader), role) for leader, role in shared} == set(
        itertools.product(KERNELS, "AB")
    )
    layouts = [leader.layouts[role] for leader, role in shared]
    assert {each.skewed for each in layouts} == {each.flat for each in layouts} == {True, False}
    assert any(each.pitch(each.dimensions[1].axis) > each.dimensions[2].size for each in layouts)
    followers = [each.follower for each in pairs if each.leader.is_pipelined]
    scaled = [each for each in followers if "Alpha" in each.layouts]
    assert {each.stays_in_l1("Alpha") for each in scaled} == {True, False}
