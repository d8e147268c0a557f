"""How well the planner chooses among tilings, by their committed times on an H100."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from variants import Gradients, Variant

from benchmarks.calibration import fit, measure, timings
from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._ir.device import Device
from jax_sbgemm._kernels import compiler, family_of
from jax_sbgemm._kernels.calibration import COSTS, H100
from jax_sbgemm._kernels.common.hardware import occupancy
from jax_sbgemm._kernels.product.ranking import fastest_first
from jax_sbgemm._kernels.product.search import KERNELS, best_tiling, candidates
from jax_sbgemm._routes import machine

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def timed():
    return timings.read()


def assert_little_regret(regrets):
    assert np.exp(np.log(regrets).mean()) < 1.014
    assert np.mean(regrets > 1.05) < 0.1
    assert regrets.max() < 1.25


def test_the_estimates_rank_the_timed_tilings_and_a_fit_from_nothing_does_too(timed):
    arrays = fit.Timed(timed)
    assert_little_regret(arrays.regrets(COSTS))
    assert_little_regret(arrays.regrets(fit.fit(arrays)))
    with pytest.raises(AssertionError):
        assert_little_regret(arrays.regrets(fit.FIRST_GUESS))


def test_the_search_finds_a_tiling_that_was_timed_and_is_nearly_the_best(timed):
    """If a change leads it to untimed ones, `benchmarks.calibration.measure` times them."""
    lasting = [case for case in timed if timed[case][0][1] > fit.SHORTEST_RANKED_MICROSECONDS]
    regrets = []
    for case in lasting[::8]:
        formulas, (expected,) = timings.formulas_of(case), measure.best_plans(case, 1)
        assert family_of(formulas).best_plan(formulas, H100).stub() == expected.stub()
        times = {timings.rows_of(plan): time for plan, time in timed[case]}
        regrets.append(times.get(timings.rows_of(expected), np.nan) / min(times.values()))
    assert np.isnan(regrets).mean() < 0.1
    assert np.exp(np.nanmean(np.log(regrets))) < 1.025


@pytest.mark.parametrize(
    "case",
    [
        "f32 xmk,xkn->xmn x7000000 m3 n3 k3",
        "bf16 mk,xkn->xmn x10000 m37 n50 k99 axpy",
        "c64 xmk,xmn->kn x30000 m9 n20 k14",
    ],
)
def test_the_lazy_ranking_is_that_of_a_sort_which_shares_nothing_between_tilings(case):
    tilings = list(candidates(*timings.formulas_of(case), H100))
    expected = sorted(tilings, key=lambda each: replace(each).seconds(H100, rough=True))
    assert list(fastest_first(tilings, H100)) == expected


def test_the_timings_are_written_as_they_were_read(timed, tmp_path):
    timings.write(timed, tmp_path / "copy.csv")
    assert (tmp_path / "copy.csv").read_text() == timings.FILE.read_text()


@pytest.mark.parametrize(
    ("case", "cached"),
    [
        ("f32 xmk,kn->xmn x20000 m64 n64 k64", "B"),
        ("bf16 mk,xkn->xmn x10000 m128 n128 k128", "A"),
        ("c64 xkm,kn->xmn x10000 m27 n149 k93", ""),
        ("f32 xmk,xkn->xmn x15000 m64 n64 k64", ""),
    ],
)
def test_either_kernel_keeps_only_a_small_shared_factor_in_the_l1_cache(case, cached):
    tilings = list(candidates(*timings.formulas_of(case), H100))
    assert {*map(type, tilings)} >= {*KERNELS}
    assert {"".join(filter(each.stays_in_l1, "AB")) for each in tilings} == {cached}


@pytest.mark.parametrize(
    "case", ["f32 km,kn->mn m64 n64 k1500000", "f32 xmk,xnk->xmn x3 m90 n44 k477608"]
)
def test_the_splits_of_k_fill_the_gpu_once_as_compiled(case):
    planned = best_tiling(*timings.formulas_of(case), H100)
    registers = compiler.compiled(Nvrtc([13]), planned.stub(), 90).registers
    tiling = planned.as_compiled(registers, planned.shared_bytes, H100)
    room = occupancy(tiling.threads, registers, tiling.shared_bytes, H100) * H100.sm_count
    assert 0.95 < tiling.blocks / room <= 1


@pytest.mark.parametrize(
    "variant",
    [
        Variant("float32", "km,kn->mn", "m8 n8 k20001"),
        Gradients("float32", "mk,xkn->xmn", "x8000 m3 n3 k3"),
    ],
    ids=str,
)
def test_a_sum_is_right_in_fewer_splits_than_planned(variant, native, monkeypatch):
    gpu = replace(machine.describe("cuda").gpu, sm_count=2)
    compiled, shapes = compiler.compiled, []
    monkeypatch.setattr(machine, "describe", lambda name: Device(name, gpu))
    monkeypatch.setattr(compiler, "compiled", lambda *given: (compiled(*given)[0], 255))
    ffi_call = jax.ffi.ffi_call

    def recording(target, results, **options):
        shapes.append(results[0].shape)
        return ffi_call(target, results, **options)

    monkeypatch.setattr(jax.ffi, "ffi_call", recording)
    variant.check()
    assert 1 < shapes[0][0] < variant.plan(gpu).launch(0, gpu).results[0].shape[0]
