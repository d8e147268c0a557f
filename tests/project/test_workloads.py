"""The whole-program command, at a size that a CPU takes."""

import csv
import io

import jax
import numpy as np
import pytest
from oracle import random

from benchmarks.workloads import __main__ as command

SCALE = 1e-5


def test_the_command_compares_and_times(capsys):
    assert command.main(["stiffness-f64", "--scale", str(SCALE), "--also", "fused"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["pass"], row["variant"]) for row in rows] == [
        (which, variant)
        for which in ("forward", "gradient")
        for variant in ("stock", "accelerate", "hand", "fused")
    ]
    assert all(float(row["error"]) < 1e-12 and float(row["ms"]) > 0 for row in rows)


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_wrong_result_is_seen(wrong):
    assert (
        not command.relative_error([1.0 * np.ones(2), wrong * np.ones(2)], [np.ones(2)] * 2) < 1e-4
    )


@pytest.mark.parametrize(
    "name", ["wilson-c128", "lindblad-16-c128", "kalman-12-f64", "beaver-64-u64", "transformer-f32"]
)
def test_the_variants_agree(name):
    types = command.input_types(name, SCALE)
    inputs = jax.tree.map(lambda x: random(x.shape, x.dtype), types)
    programs = command.variants(command.WORKLOADS[name], ["fused"])
    with jax.default_matmul_precision("highest"):
        if "beaver" not in name:
            inputs = jax.tree.map(lambda x: x / 4, inputs)
        expected, *others = (jax.jit(program)(*inputs) for program in programs.values())
    assert command.relative_error(others, [expected] * len(others)) < (
        1e-5 if "f32" in name else 1e-12
    )
