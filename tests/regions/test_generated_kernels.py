"""Generated kernels: run under the sanitizers where they are emulated, and compiled by NVRTC."""

import re

import emulation
import pytest
from region_variants import REGION_VARIANTS

from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", REGION_VARIANTS, ids=str)]


def test_values(variant, planned_for_gpu, fresh_caches):
    variant.check()


@pytest.mark.no_gpu
def test_buffers_off_their_alignment(variant, planned_for_gpu, fresh_caches, monkeypatch):
    monkeypatch.setenv("EMULATION_MISALIGNS", "1")
    variant.check()


@pytest.mark.no_gpu
def test_no_races(variant, planned_for_gpu, fresh_caches, emulator, monkeypatch):
    monkeypatch.setattr(emulator, "sanitizer", emulation.RACES)
    variant.check()


@pytest.mark.parametrize(
    ("cuda", "capability"), [pytest.param(12, 80, marks=pytest.mark.no_gpu), (13, 90), (13, 100)]
)
def test_compiles_with_few_spills(variant, cuda, capability):
    stub = variant.rewritten(KNOWN_GPUS[f"sm_{capability}"])[1].stub
    cubin, log = compiler.compile_stub(Nvrtc([cuda]), stub, capability)
    assert cubin.startswith(b"\x7fELF")
    assert int(re.findall(r"(\d+) bytes spill stores", log)[0]) <= compiler.FEW_SPILLED_BYTES
