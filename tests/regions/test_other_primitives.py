"""Other libraries' primitives: a region sees through those that JAX lowers by tracing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import oracle
import pytest
import region_forcing
from jax.extend import core
from jax.interpreters import mlir
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
X = oracle.random((70, 3, 3), "float64")


def primitive(*rules):
    """Each rule is a function and a platform."""
    made = core.Primitive("other")
    made.def_abstract_eval(lambda x, **_: x)
    for function, platform in rules:
        mlir.register_lowering(made, mlir.lower_fun(function, False), platform=platform)
    return made


def count_regions(f, *arguments):
    with region_forcing.forced() as regions:
        results = jax.jit(sb.accelerate(f))(*arguments)
    assert_close(results, on_cpu(f, *arguments))
    return len(regions)


def test_one_with_parameters_and_constants():
    table = jnp.arange(3.0)
    other = primitive((lambda x, power: x**power + table[None, None], None))
    assert count_regions(lambda x: other.bind(x @ x, power=2) @ x, X) == 1


def test_one_whose_function_has_a_high_level_primitive():
    other = primitive((lambda x: x * jnp.searchsorted(jnp.arange(3.0), x), None))
    assert count_regions(lambda x: other.bind(x @ x) @ x, X)


def test_one_with_a_rule_of_its_own_for_cuda_ends_a_region():
    other = primitive((jnp.sin, None), (jnp.sin, "cuda"))
    assert count_regions(lambda x: other.bind(x @ x) @ x, X) == 2


def solve(a, b, throw):
    operator = lineax.MatrixLinearOperator(a @ a)
    return a @ lineax.linear_solve(operator, b, lineax.LU(), throw=throw).value


def test_a_mapped_lineax_solve_is_one_region():
    assert count_regions(jax.vmap(lambda a, b: solve(a, b, False)), X + 4 * np.eye(3), X[:, 0]) == 1


def test_its_check_still_raises():
    singular = X + 4 * np.eye(3)
    singular[5] = 0
    f = eqx.filter_jit(sb.accelerate(jax.vmap(lambda a, b: solve(a, b, True))))
    with region_forcing.forced() as regions, pytest.raises(RuntimeError, match="linear solver"):
        jax.block_until_ready(f(singular, X[:, 0]))
    assert regions
