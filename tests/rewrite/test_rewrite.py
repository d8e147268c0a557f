"""`accelerate` never makes a program fail, and leaves a dot alone where XLA would do as well."""

import functools
import operator
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force_route, skip_compilation
from jax import lax
from numpy.testing import assert_allclose
from oracle import random

import jax_sbgemm as sb
from jax_sbgemm._api import accelerate
from jax_sbgemm._cli.main import main
from jax_sbgemm._jaxprs import faults, flattening
from jax_sbgemm._rewrite import folding, pipeline, rerouting, stacking
from jax_sbgemm._routes import dispatch

A, B = (random((4, 3, 3), "float64", seed) for seed in (0, 1))


@pytest.fixture
def fused(monkeypatch):
    force_route(monkeypatch, "fused")


def text(f, *arguments):
    return jax.jit(lambda *arguments: f(*arguments)).lower(*arguments).as_text()


def cosine(xp, a, b):
    def dot(p, q):
        return xp.einsum("bi,bi->b", p[:, 0], q[:, 0])

    return dot(a, b) / xp.sqrt(dot(a, a) * dot(b, b))


def scale_is_read_through_a_view(xp, a, b):
    product, scales = a @ b, xp.einsum("bij,cij->bc", a, b[:1])
    return product * scales.T.T[:, None]


MEETING = {
    "cosine": cosine,
    "times": lambda xp, a, b: (a @ b) * (b[:, :1] @ a[..., :1]),
    "times, then more": lambda xp, a, b: -((a[:, :1] @ b[..., :1]) * (b[:, :1] @ a[..., :1])).mT,
    "plus": lambda xp, a, b: 2 * (a @ b) + (b @ a).mT,
    "through a view": scale_is_read_through_a_view,
}


@pytest.mark.parametrize("name", MEETING)
def test_products_that_meet_in_one_reader(fused, name):
    f = sb.accelerate(functools.partial(MEETING[name], jnp))
    assert "dot_general" not in text(f, A, B)
    assert_allclose(jax.jit(f)(A, B), MEETING[name](np, A, B), rtol=1e-12)


def test_mapped_cosine_similarity():
    p, q = random((2, 100, 3), "float32")
    f = jax.vmap(lambda p, q: p @ q / jnp.sqrt((p @ p) * (q @ q)))
    expected = (p * q).sum(1) / np.sqrt((p * p).sum(1) * (q * q).sum(1))
    assert_allclose(jax.jit(sb.accelerate(f))(p, q), expected, atol=1e-5)


def from_a_ref(a):
    ref = jax.new_ref(a)
    before = ref[...]
    ref[...] = 2 * a
    return before


MAKERS = {
    "token": lambda a: jax.jit(lambda _: jnp.asarray(A))(lax.create_token()),
    "token and array": lambda a: jax.jit(lambda _, a: a)(lax.create_token(), a),
    "key": lambda a: (
        a + 0 * jax.jit(lambda key: jax.random.normal(key, a.shape))(jax.random.key(0))
    ),
    "ref": from_a_ref,
    "callback": lambda a: jax.pure_callback(np.asarray, jax.typeof(a), a),
}


@pytest.mark.parametrize("name", MAKERS)
def test_an_operand_may_come_from_anything(fused, name):
    assert_allclose(jax.jit(sb.accelerate(lambda a: MAKERS[name](a) @ B))(A), A @ B, rtol=1e-12)


def failing(*_, **__):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("home", "name"),
    [
        (folding.Neighbours, "fold"),
        (pipeline, "flatten"),
        (rerouting, "_call"),
        (stacking, "_marked"),
        (dispatch, "compute"),
    ],
)
def test_a_failure_of_ours_costs_one_warning(fused, fresh_caches, monkeypatch, home, name):
    def f(a, b):
        return lax.map(
            lambda x: x @ b[0], lax.cond(a[0, 0, 0] > 0, jnp.matmul, jnp.matmul, a @ b, b)
        )

    stock = text(f, A, B)
    rerouting._rehearse.cache_clear()
    monkeypatch.setattr(home, name, failing)
    with pytest.warns(RuntimeWarning, match="failed to rewrite.*planted.*as it was") as caught:
        lowered = jax.jit(sb.accelerate(f, regions=False)).lower(A, B)
    assert len(caught) == 1
    assert lowered.as_text().count("dot_general") == stock.count("dot_general")
    assert_allclose(lowered.compile()(A, B), A @ B @ B @ B[0], rtol=1e-12)


def test_explain_says_that_the_rewrite_failed(monkeypatch):
    monkeypatch.setattr(folding.Neighbours, "fold", failing)
    with pytest.warns(RuntimeWarning, match="failed to rewrite"):
        (plan,) = plans = sb.explain(sb.accelerate(jnp.matmul))(A, B)
    assert plan.route == "xla" and "planted" in plan.reason
    assert "the rewrite failed" in str(plans).splitlines()[0] and "sped up" not in str(plans)


def test_these_tests_take_that_warning_for_an_error():
    with pytest.raises(RuntimeWarning):
        faults.warn_of_failure(KeyError())


def test_a_named_route_still_refuses_without_a_warning():
    with pytest.raises(NotImplementedError, match="only XLA multiplies bool"):
        text(sb.accelerate(lambda a: sb.matmul(a.mT, a, route="fused")), A > 0)


def test_a_jax_that_passes_the_hook_by_is_found_out(monkeypatch, fresh_caches, capsys):
    from jax._src.interpreters import mlir

    f = sb.accelerate(jnp.matmul)
    monkeypatch.setattr(mlir, "jaxpr_subcomp", mlir.jaxpr_subcomp.__wrapped__)
    monkeypatch.setattr(
        accelerate, "_check_once", functools.cache(accelerate._check_once.__wrapped__)
    )
    with pytest.warns(RuntimeWarning, match="accelerate does not work with jax") as caught:
        for _ in range(2):
            assert_allclose(f(A, B), A @ B, rtol=1e-12)
    assert len(caught) == 1
    x = jax.ShapeDtypeStruct((100_000, 3, 3), "complex64")
    (plan,) = sb.explain(f, "sm_90")(x, x)
    assert plan.route == "xla" and "does not work with jax" in plan.reason
    assert main(["doctor"]) == 1
    assert "accelerate does not work" in capsys.readouterr().out
    assert_allclose(lax.map(lambda t: sb.gemm(*t), (A, B)), A @ B, rtol=1e-12)


def routes(f, dtype, *shapes):
    types = [jax.ShapeDtypeStruct((200_000, *shape), dtype) for shape in shapes]
    return [plan.route for plan in sb.explain(sb.accelerate(f), "sm_90")(*types)]


def pose(T, p):
    return jnp.matvec(T[:, :-1, :-1], p[:, :-1]) + T[:, :-1, -1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64", "int32"])
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (pose, [(4, 4), (4,)]),
        (lambda a, b: jnp.einsum("bi,bj->bij", a * a, b).sum(2), [(48,), (4,)]),
        (lambda a, b: jnp.vecdot(a - b, a - b), [(64,), (64,)]),
        (lambda a, b: jnp.einsum("bi,bj->bij", a, b)[:, 0], [(4,), (4,)]),
        (jnp.matvec, [(16, 16), (16,)]),
    ],
)
def test_a_product_with_a_vector_is_left_to_xlas_loop(f, shapes, dtype):
    assert routes(f, dtype, *shapes) == ["xla"]


NEIGHBOURS = {
    "none": lambda a, b, c: a @ b,
    "folded": lambda a, b, c: c - 2 * (a.mT @ b),
    "slices": lambda a, b, c: a[..., 1:] @ b[:, 1:],
    "slices along the batch": lambda a, b, c: a[::2] @ b[1::2],
    "before": lambda a, b, c: (a + c) @ b,
    "after": lambda a, b, c: jax.nn.relu(a @ b),
    "needed anyway": lambda a, b, c: ((d := a + c) @ b, d),
    "summed anyway": lambda a, b, c: ((a @ b) * c).sum(-1),
    "scattered anyway": lambda a, b, c: c.at[jnp.zeros(len(c), int)].add(a @ b),
}


@pytest.mark.parametrize(
    ("dtype", "size", "left_alone"),
    [
        ("bfloat16", 32, {"slices", "before", "after"}),
        ("float64", 16, {"slices"}),
        # XLA is so slow at these, or fuses so little, that writing out costs nothing.
        ("complex64", 3, set()),
        ("float32", 4, set()),
    ],
)
def test_what_xla_would_have_fused_counts_against_the_kernel(dtype, size, left_alone):
    taken = {name: routes(f, dtype, *[(size, size)] * 3) for name, f in NEIGHBOURS.items()}
    assert taken == {name: ["xla" if name in left_alone else "kernel"] for name in NEIGHBOURS}


def test_dots_that_meet_share_the_cost_of_one_epilogue():
    def three_dots(*xs):
        return lax.clamp(*map(jnp.matmul, xs, xs[1:] + xs[:1]))

    def one_dot(a, b, c):
        return lax.clamp(a, a @ b, c)

    assert routes(three_dots, "float32", *[(12, 12)] * 3) == ["kernel"] * 3
    assert routes(one_dot, "float32", *[(12, 12)] * 3) == ["xla"]


@pytest.mark.parametrize(
    "loop",
    [
        # The roll keeps the scan out of a region.
        lambda step, x: lax.scan(lambda x, _: (step(x), jnp.roll(x, 1, 0)), x, length=9)[1],
        lambda step, x: lax.while_loop(lambda x: x[0, 0, 0] < 9, step, x),
    ],
    ids=["scan", "while"],
)
@pytest.mark.parametrize(
    ("batch", "products", "stays"), [(1000, 1, True), (1000, 12, False), (10**6, 1, False)]
)
def test_a_loop_that_waits_for_its_launches_keeps_its_dots(
    native, monkeypatch, loop, batch, products, stays
):
    def step(x):
        return functools.reduce(jnp.matmul, [x] * (products + 1))

    skip_compilation(monkeypatch)
    f, x = sb.accelerate(lambda x: loop(step, x)), jax.ShapeDtypeStruct((batch, 8, 8), "float64")
    assert "xla" not in {plan.route for plan in sb.explain(sb.accelerate(step), "sm_90")(x)}
    assert {plan.route == "xla" for plan in sb.explain(f, "sm_90")(x)} == {stays}
    lowered = jax.jit(f).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert ("dot_general" in lowered) == stays


def test_a_dot_left_alone_within_calls_is_lowered_as_it_was(native):
    types = [jax.ShapeDtypeStruct((200_000, *shape), "float32") for shape in ((4, 4), (4,))]

    def lowered(f):
        twice = jax.jit(lambda T, p: f(T, p) + f(T, p * p))
        return twice.trace(*types).lower(lowering_platforms=("cuda",)).as_text()

    assert lowered(sb.accelerate(jax.jit(pose))) == lowered(jax.jit(pose))


def test_folding_sees_through_calls(native, monkeypatch):
    force_route(monkeypatch, "kernel")
    skip_compilation(monkeypatch)
    transposed = jax.custom_jvp(jax.jit(lambda x: x.mT))
    transposed.defjvps(lambda tangent, *_: tangent.mT)
    lowered = text(sb.accelerate(lambda a, b: jax.jit(jnp.matmul)(transposed(a), b).mT), A, B)
    assert "custom_call" in lowered and "transpose" not in lowered


def test_a_call_that_asks_for_more_than_its_body_stays_a_call(fused):
    sharding = jnp.asarray(A).sharding
    product = jax.jit(lambda a, b: a @ b, out_shardings=sharding)
    lowered = text(sb.accelerate(lambda a, b: product(a, b) @ b), A, B)
    assert "call @" in lowered and "dot_general" not in lowered


@pytest.mark.no_gpu
def test_on_a_cpu_a_chain_of_products_is_one_call():
    x = jax.ShapeDtypeStruct((1000, 3, 3), "complex64")
    lowered = text(sb.accelerate(lambda a: a @ a @ a @ a), x)
    assert (lowered.count("dot_general"), lowered.count("custom_call")) == (0, 1)


def nested(depth, f):
    inner = jax.jit(f if depth == 0 else nested(depth - 1, f))
    return lambda x: inner(inner(x))


def test_nested_calls_are_visited_once_each(fused):
    """Written out, this program has 2^41 equations."""
    assert len(sb.explain(sb.accelerate(lambda x: nested(40, jnp.sin)(x) @ x))(A)) == 1


def test_calls_too_long_to_inline_have_their_dots_planned_too(fused, monkeypatch):
    monkeypatch.setattr(flattening, "_LONGEST_BODY", 4)
    f = sb.accelerate(nested(4, lambda x: x @ jnp.eye(3)[None, ::-1]))
    assert len(sb.explain(f)(A)) == 2**5
    assert "dot_general" not in text(f, A)
    assert_allclose(jax.jit(f)(A), A, rtol=1e-12)


def test_the_work_on_a_chain_of_views_grows_with_its_length_alone(fused, monkeypatch):
    def f(length, x):
        return [(x := -x.mT) @ x for _ in range(length)]

    steps, as_view = [], folding._as_view
    monkeypatch.setattr(folding, "_as_view", lambda *given: steps.append(1) or as_view(*given))
    results = jax.jit(sb.accelerate(functools.partial(f, 40)))(A)
    assert_allclose(results, f(40, A), rtol=1e-12)
    assert len(steps) <= 40 * 2 * 8


@pytest.mark.parametrize("scale", [1e-3, 0.125, np.float32([1e-3])])
@pytest.mark.parametrize("product", [sb.matmul, jnp.matmul])
def test_a_small_scale_stays_inside_a_batch_sum(fused, product, scale):
    a = np.full((8, 1, 1), 1e19, np.float32)
    traced = isinstance(scale, np.ndarray)
    f = sb.accelerate(lambda a, w: ((w[0] if traced else scale) * product(a, a)).sum(0))
    assert_allclose(jax.jit(f)(a, np.ravel(scale)), 8e38 * np.mean(scale, dtype=float), rtol=1e-5)


@pytest.mark.parametrize("product", [sb.matmul, jnp.matmul])
@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_an_empty_sum_does_not_hide_its_scale(fused, product, scale):
    f = sb.accelerate(lambda a, w: w[:, None, None] * product(a, a.mT))
    assert np.isnan(jax.jit(f)(np.ones((2, 3, 0)), np.full(2, scale))).all()


def square(a):
    return a @ a


@sb.accelerate
def decorated(a):
    return a @ a


class Model(eqx.Module):
    weight: jax.Array

    def __call__(self, a):
        return self.weight @ a

    def twice(self, a):
        return self(self(a))


@pytest.mark.parametrize(
    "make",
    [
        lambda: sb.accelerate(square),
        lambda: decorated,
        lambda: sb.accelerate(sb.accelerate(square)),
        lambda: sb.accelerate(functools.partial(operator.matmul, jnp.asarray(A))),
        lambda: sb.accelerate(Model(A)),
    ],
)
def test_it_can_be_pickled(fused, make):
    f = pickle.loads(pickle.dumps(make()))
    assert "dot_general" not in text(f, A)
    assert_allclose(f(A), A @ A, rtol=1e-12)


def test_a_jitted_function_keeps_its_stages(fused):
    stock = jax.jit(lambda a, times: times * (a @ a), static_argnums=1)
    f = sb.accelerate(stock)
    for lowered in f.lower(A, 2), f.trace(A, 2).lower():
        assert "dot_general" not in lowered.as_text()
        assert_allclose(lowered.compile()(A), 2 * A @ A, rtol=1e-12)
    assert f.eval_shape(A, 2).shape == A.shape
    assert "dot_general" in stock.lower(A, 2).as_text()
    assert not hasattr(sb.accelerate(square), "lower")


def test_a_module_keeps_its_attributes_and_its_methods_are_accelerated(fused):
    model = sb.accelerate(Model(A))
    assert model.weight is A
    assert "dot_general" not in text(model.twice, B)
    changed = eqx.tree_at(lambda model: model.weight, model, B)
    assert_allclose(changed.twice(A), B @ B @ A, rtol=1e-12)
    with pytest.raises(AttributeError, match="bias"):
        _ = model.bias


def test_a_modules_leaves_keep_the_paths_that_checkpoints_know():
    def paths(tree):
        return [path for path, _ in jax.tree.leaves_with_path(tree)]

    assert paths(sb.accelerate(Model(A))) == paths(jax.tree_util.Partial(abs, Model(A)))
