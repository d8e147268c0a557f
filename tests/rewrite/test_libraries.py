"""Libraries that we did not write give the same results under `accelerate`."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from flax import linen
from forcing import force_route
from oracle import random

import jax_sbgemm as sb

MATRICES, VECTORS = random((5, 3, 3), "float64"), random((5, 3), "float64", 1)


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    force_route(monkeypatch, "fused")


def assert_same(accelerated, stock, *arguments):
    """Values and gradients, with none of the dots left."""
    lowered = [jax.jit(jax.value_and_grad(f)).lower(*arguments) for f in (accelerated, stock)]
    ours, theirs = (each.as_text().count("stablehlo.dot_general") for each in lowered)
    assert ours == 0 < theirs
    results = (each.compile()(*arguments) for each in lowered)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-9, atol=1e-12), *results)


def test_lineax():
    def solve(a, b):
        tag = lineax.positive_semidefinite_tag
        operator = lineax.MatrixLinearOperator(a.T @ a + jnp.eye(3), tag)
        return lineax.linear_solve(operator, b, lineax.CG(1e-12, 1e-12)).value

    def loss(a, b):
        return jnp.square(jax.vmap(solve)(a, b)).sum()

    assert_same(sb.accelerate(loss), loss, MATRICES, VECTORS)


def test_diffrax():
    def solve(a, y):
        term = diffrax.ODETerm(lambda t, y, a: jnp.tanh(a @ y))
        steps = diffrax.PIDController(1e-2, 1e-2)
        options = {"args": a, "stepsize_controller": steps, "max_steps": 32}
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0.0, 1.0, 0.1, y, **options).ys

    def loss(a, y):
        return jnp.square(jax.vmap(solve)(a, y)).sum()

    assert_same(sb.accelerate(loss), loss, MATRICES, VECTORS)


def test_an_equinox_module_stays_a_pytree():
    model = eqx.nn.MLP(3, 2, 4, 1, jnp.tanh, key=jax.random.key(0))
    weights, rest = eqx.partition(model, eqx.is_array)

    def loss(wrap):
        return lambda weights, x: jax.vmap(wrap(eqx.combine(weights, rest)))(x).sum()

    assert_same(loss(sb.accelerate), loss(lambda model: model), weights, VECTORS)
    gradient = eqx.filter_grad(lambda model: model(VECTORS[0]).sum())
    ours, theirs = (jax.tree.leaves(gradient(each)) for each in (sb.accelerate(model), model))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-12), ours, theirs)
    assert len(sb.explain(sb.accelerate(model))(VECTORS[0])) == 2


def test_a_flax_linen_module():
    class Accelerated(linen.Module):
        @linen.compact
        @sb.accelerate
        def __call__(self, x):
            return linen.Dense(2, param_dtype=x.dtype, name="layer")(x)

    model, stock = Accelerated(), linen.Dense(2)
    variables = model.init(jax.random.key(0), VECTORS)
    assert_same(
        lambda variables, x: jnp.sin(model.apply(variables, x)).sum(),
        lambda variables, x: jnp.sin(
            stock.apply({"params": variables["params"]["layer"]}, x)
        ).sum(),
        variables,
        VECTORS,
    )


@pytest.mark.xfail(
    jax.__version_info__ >= (0, 12, 2),
    raises=ImportError,
    reason="Flax 0.12.12's NNX cannot be imported with this JAX",
)
def test_a_flax_nnx_module_keeps_its_state():
    from flax import nnx

    class Counting(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(3, 2, param_dtype=jnp.float64, rngs=nnx.Rngs(0))
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return jnp.sin(self.layer(x)).sum()

    model = Counting()
    np.testing.assert_allclose(sb.accelerate(model)(VECTORS), model(VECTORS), rtol=1e-12)
    nnx.jit(lambda model, x: sb.accelerate(model)(x))(model, VECTORS)
    assert len(sb.explain(sb.accelerate(model))(VECTORS)) == 1
    assert sb.compare(model)(VECTORS).largest_difference < 1e-12
    assert model.calls[...] == 3

    graph, state = nnx.split(model)

    def loss(wrap):
        return lambda state, x: wrap(nnx.merge(graph, state))(x)

    assert_same(loss(sb.accelerate), loss(lambda model: model), state, VECTORS)
