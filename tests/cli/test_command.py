"""The `sbgemm` command."""

import csv
import itertools
import os
import re
import subprocess
import sys
import threading
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from oracle import operands
from reader import ROOT

import jax_sbgemm as sb
from jax_sbgemm._api import timing
from jax_sbgemm._cli import bench, cases, contenders, demo, reference, suites
from jax_sbgemm._cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(bench, "default_bytes", lambda: 300_000)


def test_demo(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "jnp.matmul ms" in output and "accelerate ms" in output and "WRONG" not in output


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    gemm = demo.gemm
    monkeypatch.setattr(demo, "gemm", lambda *x, **options: gemm(*x, **options) * 1.001)
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_demo_sees_a_wrong_expression(monkeypatch):
    monkeypatch.setattr(demo, "accelerate", lambda f: lambda *x: f(*x) * 1.001)
    assert demo._race_expression(20_000)[-1] == "WRONG"


def test_doctor_passes_with_or_without_a_gpu(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in ("JAX", "driver", "cuBLAS", "NVRTC", "kernel cache"))
    assert output.count("agrees with NumPy") == (3 if "sees no NVIDIA GPU" in output else 4)


def test_bench_writes_every_contender(tmp_path, capsys):
    path = tmp_path / "results.csv"
    assert main(["bench", "c64:2x3x4:NC:axpy", "u8:5:sharedA:batch=7", "--csv", str(path)]) == 0
    first, second = csv.DictReader(path.read_text().splitlines())
    assert (first["case"], second["case"], second["batch"]) == (
        "c64:2x3x4:NC:axpy",
        "u8:5x5x5:sharedA",
        "7",
    )
    for row in (first, second):
        assert all(float(row[name]) > 0 for name in ("auto", "xla", "jnp.matmul", "multiply_sum"))
        assert not row["wrong"]
    output = capsys.readouterr().out
    assert "Time over the memory floor" in output
    assert re.search(r"the best peer in JAX +2 +[012] +\d", output)


def test_bench_fails_on_a_wrong_result(monkeypatch, capsys):
    gemm = contenders.gemm
    monkeypatch.setattr(contenders, "gemm", lambda *x, **options: gemm(*x, **options).at[-1].add(1))
    assert main(["bench", "i32:3"]) == 1
    assert "Wrong results at i32:3x3x3" in capsys.readouterr().err


def test_bench_leaves_out_a_sum_that_does_not_compile(monkeypatch, tmp_path, capsys):
    released, path = threading.Event(), tmp_path / "results.csv"
    monkeypatch.setattr(contenders, "_multiply_sum", lambda a, b: released.wait())
    monkeypatch.setattr(contenders, "_PATIENCE_SECONDS", 0.1)
    try:
        assert main(["bench", "f32:3", "--csv", str(path)]) == 0
    finally:
        released.set()
    (row,) = csv.DictReader(path.read_text().splitlines())
    assert row["auto"] and row["jnp.matmul"] and not row["multiply_sum"]
    assert "Left out multiply_sum at f32:3x3x3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["f33:4"], "must start with one of f16"),
        (["f32:4x4"], "needs sizes above 0"),
        (["f32:0"], "needs sizes above 0"),
        (["f32:4:XY"], "unknown option 'XY'"),
        (["--megabytes", "0"], "whole number above 0"),
        (["--sweep", "9" * 30], "1,000,000 at most"),
        (["--csv", "/no/such/folder/x.csv"], "cannot write a file"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_a_sweep_is_seeded_and_its_cases_can_be_named():
    drawn, again, other = (suites.sweep(50, seed, 10**9) for seed in (3, 3, 4))
    assert drawn == again != other
    assert [cases.parse(f"{case}:batch={case.batch}") for case in drawn] == drawn


def test_a_sweep_moves_up_to_the_megabytes_asked_for(monkeypatch):
    swept = []
    monkeypatch.setattr(bench, "run", lambda chosen, *_: swept.extend(chosen))
    main(["bench", "--sweep", "200", "--megabytes", "20"])
    assert 10e6 < max(case.moved_bytes for case in swept) < 21e6


def test_the_check_tells_tf32_from_full_precision():
    a, b = operands("float32", 16, 16, 16)
    rounded = (a.view(np.uint32) & 0xFFFFE000).view(np.float32)
    assert reference.agrees(a @ b, a, b)
    assert not reference.agrees(rounded @ b, a, b)


def test_a_lucky_turn_decides_a_long_call_but_not_a_quick_one():
    def scripted(usual):
        seconds = itertools.chain([usual] * 4, [usual / 2], itertools.repeat(usual))
        return SimpleNamespace(mean_seconds=lambda calls: next(seconds))

    times = timing.time_in_turns({"a": scripted(4e-5), "b": scripted(5e-5), "long": scripted(1e-3)})
    assert times == pytest.approx({"a": 4e-5, "b": 5e-5, "long": 5e-4})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["f32:3", "--csv", "/dev/full"], "No space left on device"),
        (["f32:3", "--csv", "/proc/version"], "Errno"),
        (["f32:99999999"], "f32:99999999x99999999x99999999 needs"),
        ([f"f32:3:batch={10**400}"], "Ask for smaller matrices"),
        (["f32:3", "--megabytes", "1000000"], "timing the memory floor needs"),
    ],
)
def test_what_cannot_be_done_is_one_line_and_no_traceback(arguments, message, capsys):
    try:
        status = main(["bench", *arguments])
    except SystemExit as refusal:  # Only root gets as far as opening that file.
        status, message = refusal.code, "cannot write a file"
    assert status and message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("argument", ["doctor", "--version"])
def test_a_closed_pipe_ends_it_quietly(argument):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-P", "-m", "jax_sbgemm", argument]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert "BrokenPipe" not in done.stderr and "Traceback" not in done.stderr


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"sbgemm {sb.__version__}\n"
    assert (
        sb.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    )
