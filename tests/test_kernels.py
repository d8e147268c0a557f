"""The kernels' real source: run, under sanitizers where it is emulated, and compiled by NVRTC."""

import re

import emulation
import pytest
from variants import VARIANTS

from jax_sbgemm._cuda import compiler, source
from jax_sbgemm._cuda.nvrtc import Nvrtc

each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=str)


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
    stub = source.stub(variant.tiling(f"sm_{capability}"))
    options = [*compiler.options(capability), "--ptxas-options=--verbose"]
    cubin, log = Nvrtc([cuda]).compile(stub, source.headers(), options)
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log) == ["0", "0"]
