"""Programs written with dynamax and jaxlie give stock JAX's values when they run as regions."""

import functools

import jax
import pytest
from region_forcing import assert_close, on_cpu, run

from benchmarks.libraries import theirs
from benchmarks.libraries.program import Program

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
SMOOTHER = Program(functools.partial(theirs.kalman_smoother, steps=4))


def check(program, scale, holds):
    # Both libraries leave it to JAX to promote ranks.
    with jax.numpy_rank_promotion("allow"):
        f, arguments = program.build(scale)
        assert_close(run(f, *arguments, holds=holds), on_cpu(f, *arguments))


@pytest.mark.parametrize("program", [SMOOTHER, SMOOTHER.gradient()], ids=["values", "gradient"])
def test_dynamax_kalman_smoother(program):
    pytest.importorskip("dynamax")
    check(program, 2e-3, holds=["cholesky", "triangular_solve"])


def test_jaxlie_pose_graph_jacobians():
    pytest.importorskip("jaxlie")
    check(Program(theirs.pose_graph), 2e-4, holds=[])
