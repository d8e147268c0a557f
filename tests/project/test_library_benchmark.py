"""The command that times libraries' programs, at a size that a CPU takes."""

import csv
import io
import os
import time

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from reader import default_settings

from benchmarks.libraries import __main__ as command
from benchmarks.libraries import measure, ours, plot
from benchmarks.libraries.program import Program
from benchmarks.libraries.worker import Worker

SCALE = 1e-4


def crashing(_):
    os._exit(1)


def disagreeing(_):
    print("Chatter, which is no row.", flush=True)
    factors = iter([1.0, 1.1])
    return lambda x: x * next(factors), (jnp.ones(2),)


def hanging():
    time.sleep(600)
    yield


@pytest.mark.slow
def test_each_program_has_its_row_whatever_the_others_do(capfd, monkeypatch):
    monkeypatch.setitem(command.PROGRAMS, "crashing", Program(crashing))
    monkeypatch.setitem(command.PROGRAMS, "disagreeing", Program(disagreeing))
    assert command.main(["crashing", "disagreeing", "peak_fits", "--scale", str(SCALE)]) == 1
    output = capfd.readouterr()
    crashed, wrong, right = csv.DictReader(io.StringIO(output.out))
    assert "crashing: its process failed" in output.err
    assert (crashed["right"], crashed["gain"]) == ("False", "")
    assert (wrong["right"], float(wrong["difference"])) == ("False", 0.1)
    assert (right["right"], right["library"]) == ("True", "ours")
    assert all(float(right[each]) > 0 for each in command.COLUMNS if each.endswith(("_ms", "_s")))


def test_a_hang_is_given_up():
    with Worker(hanging, (), timeout=0.1) as worker, pytest.raises(TimeoutError):
        worker.result()


def test_a_nan_in_any_result_is_seen():
    ones, nans = np.ones(2), np.full(2, np.nan)
    assert np.isnan(measure.relative_difference([ones, nans, ones], [ones] * 3))


@pytest.mark.slow
def test_plans_need_no_gpu(capsys):
    with default_settings():
        assert command.main(["peak_fits", "--explain", "sm_90"]) == 0
    assert "f64[65536," in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ours.PROGRAMS)
def test_our_programs_trace(name):
    program = ours.PROGRAMS[name]
    with default_settings(), jax.enable_x64(program.x64):
        f, arguments = program.build(SCALE)
        results = jax.tree.leaves(jax.eval_shape(f, *arguments))
    assert {each.dtype.name for each in results} == {"float64" if program.x64 else "float32"}


def test_the_plot_keeps_ties_and_losses_and_refuses_a_wrong_result(tmp_path):
    image, table = tmp_path / "gains.png", tmp_path / "gains.csv"
    rows = "win,theirs,8,1,8,0,True", "tie,theirs,1,1,1,0,True", "loss/grad,theirs,1,2,0.5,0,True"
    table.write_text("\n".join([",".join(command.COLUMNS), *rows, "own,ours,9,1,9,0,True"]))
    plt.switch_backend("agg")
    plot.main([str(image), str(table)])
    axes = plt.gca()
    plt.close("all")
    assert [each.get_text() for each in axes.get_yticklabels()] == ["loss, gradient", "tie", "win"]
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [0.5, 1, 8]
    assert image.exists()

    table.write_text(table.read_text().replace("True", "False", 1))
    with pytest.raises(SystemExit):
        plot.main([str(image), str(table)])
