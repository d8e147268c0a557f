"""Regions that gather, scatter, and read moves along the batch in place."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from conftest import HAS_GPU
from jax import lax
from region_forcing import assert_close, forced, on_cpu

import jax_sbgemm as sb
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions.form import opening, rolls
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._rewrite.pipeline import plan_for

BATCH, ROWS = 70, 300


@pytest.fixture(params=["gpu", *["cpu"] * (not HAS_GPU)])
def target(request):
    if request.param == "gpu":
        request.getfixturevalue("planned_for_gpu")
    return request.param


def checked(f, *arguments, lanes=None):
    """Compares with stock, and returns the regions."""
    with forced(lanes) as regions:
        results = jax.jit(sb.accelerate(f))(*arguments)
    for ours, stock in zip(*map(jax.tree.leaves, (results, on_cpu(f, *arguments))), strict=True):
        np.testing.assert_allclose(ours, stock, rtol=1e-11, atol=1e-11)
    return [each.plan.region for each in regions]


def left_to_xla(f, *arguments):
    with forced():
        jaxpr = jax.make_jaxpr(sb.accelerate(f))(*arguments).jaxpr
        return {each.primitive.name for each in plan_for(KNOWN_GPUS["sm_90"], jaxpr).jaxpr.eqns}


def regions_for_h100(f, *types):
    jaxpr = jax.make_jaxpr(sb.accelerate(f))(*types).jaxpr
    return [*plan_for(KNOWN_GPUS["sm_90"], jaxpr).all_regions()]


def hard_indices(dtype, *shape):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = [0, 1, -1, ROWS - 1, ROWS, -ROWS, -ROWS - 1, 2**31, 2**32 + 1, limits.min, limits.max]
    edges = np.array([each for each in edges if limits.min <= each <= limits.max], dtype)
    usual = rng.integers(0, min(ROWS, limits.max), shape).astype(dtype)
    return np.where(rng.random(shape) < 0.4, rng.choice(edges, shape), usual)


def pad(x, *config):
    return lax.pad(x, x.dtype.type(0.5), [*config, *[(0, 0, 0)] * (x.ndim - len(config))])


MOVES = {
    "roll": lambda x: jnp.roll(x, 3, 0),
    "rolls on two axes": lambda x: jnp.roll(jnp.roll(x, (-1, 2), (0, 1)), 5, 0).mT,
    "a roll by a traced amount": lambda x: jnp.roll(x, (x[0, 0, 0, 0] * 99).astype(int), 0),
    "reversal": lambda x: x[::-1, :, ::-1],
    "shift": lambda x: pad(x, (2, -2, 0), (-1, 1, 0)),
    "interior padding": lambda x: pad(x[:24], (1, -1, 2)),
    "edges": lambda x: jnp.concatenate([x[:1], x[:-1]]),
    "two arrays": lambda x: jnp.concatenate([jnp.sin(x[:9]), jnp.zeros_like(x[:1]), x[69:9:-1]]),
    "a stack": lambda x: jnp.stack([x[:, 0], jnp.cos(x[:, 2]), x[::-1, 1]], 1),
    "strides": lambda x: jnp.concatenate([x[::2], x[1::2]])[::-1],
}


@pytest.mark.parametrize(("name", "lanes"), [*zip(MOVES, [1, 4] * 5, strict=True)])
def test_a_move_along_the_batch_is_read_in_place(name, lanes, target):
    def f(x):
        return MOVES[name](x) @ x

    x = oracle.random((BATCH, 3, 2, 2), "complex128" if "roll" in name[:5] else "float64")
    (region,) = checked(f, x, lanes=lanes)
    assert region.tables
    assert not left_to_xla(f, x) & {"concatenate", "pad", "rev", "stack"}


@pytest.mark.parametrize(
    ("mode", "dtype", "lanes"),
    [("clip", "int64", 1), ("fill", "int32", 4), ("fill", "uint64", 1), ("clip", "uint8", 2)],
)
def test_a_gather_has_its_modes_meaning(mode, dtype, lanes, target):
    def f(table, at, a):
        numbers = lax.GatherDimensionNumbers((2,), (0,), (0, 1))
        return a @ lax.gather(table, at, numbers, (1, 3), mode=mode)

    at = hard_indices(dtype, BATCH, 2, 2)
    at[::2, :, 1] = 1
    table, a = oracle.random((ROWS, 5), "float64"), oracle.random((BATCH, 2, 2), "float64")
    (region,) = checked(f, table, at, a, lanes=lanes)
    assert len(region.tables) == 1


GATHERS = {
    "by computed indices": lambda x, at, a: x[(at * 7 + 1) % ROWS] @ a,
    "from a result": lambda x, at, a: (y := a @ a)[at % BATCH] @ y,
    "from a gather": lambda x, at, a: x[jnp.resize(at, ROWS * 2)[at]] @ a,
    "from a transposed roll": lambda x, at, a: jnp.roll(x, 1, 0).mT[at] @ a,
    "with a gradient": lambda x, at, a: jax.grad(lambda x: jnp.sin(x[at] @ a @ a).sum())(x),
    "from its own rows": lambda x, at, a: (
        jax.vmap(lambda own, i: own[i])(jnp.resize(x, (BATCH, 3000, 2, 2)) + a[:, None], at) @ a
    ),
}


@pytest.mark.parametrize("name", GATHERS)
def test_gathers(name, target):
    x, a = (oracle.random((n, 2, 2), "float64") for n in (ROWS, BATCH))
    regions = checked(GATHERS[name], x, hard_indices("int32", BATCH), a)
    assert any(each.tables for each in regions)


def advected(field, at, a):
    """Each problem walks through a table, and stops by itself."""

    def step(carry):
        at, x, count = carry
        x = jnp.where(at % 2 == 0, jnp.tanh(field[at] @ x), x)
        return (
            at * 7 % ROWS,
            lax.fori_loop(0, 2, lambda k, x: x @ field[at + k] @ field[k] / 4, x),
            count + 1,
        )

    return jax.vmap(lambda *xs: lax.while_loop(lambda x: x[2] < x[0] % 5, step, (*xs, 0)))(at, a)


def interpolated(field, at, a):
    knots = jnp.cumsum(abs(field.ravel()) + 1)
    values = jnp.sin(knots / 99)

    def step(x, y):
        return x @ y / 4 + jnp.interp(abs(x) * 99, knots, values), x

    return jax.vmap(lambda a: lax.scan(step, a, jnp.stack([a, a.T, -a])))(a)


def with_a_changing_table(field, at, a):
    def step(_, carry):
        return jnp.sin(carry[0]), carry[0][at] @ carry[1]

    return lax.fori_loop(0, 3, step, (field, a))


@pytest.mark.parametrize(
    ("f", "lanes", "is_one_kernel"),
    [
        (advected, 1, True),
        (advected, 4, True),
        (interpolated, None, True),
        (with_a_changing_table, None, False),
    ],
)
def test_a_loop_gathers_from_a_table(f, lanes, is_one_kernel, target):
    x, a = (oracle.random((n, 2, 2), "float64") for n in (10 * ROWS, BATCH))
    regions = checked(f, x, hard_indices("int32", BATCH), a, lanes=lanes)
    loops = [x for x in regions if any(op.blocks for op in x.body.ops)]
    loops = [x for x in loops if any(op.kind == "product" for op in x.body.walk())]
    assert any(each.tables for each in loops) == is_one_kernel


def test_a_roll_of_a_product_joins_its_neighbours(target):
    def f(x):
        return (x + jnp.roll(jnp.roll(x, 1, 1).conj().mT @ x @ x, -2, 0)) @ x

    x = oracle.random((BATCH, 3, 2, 2), "complex128")
    assert_close(jax.jit(sb.accelerate(f))(x), on_cpu(f, x))
    regions = regions_for_h100(f, jax.ShapeDtypeStruct((1000, 1000, 3, 3), "complex64"))
    assert [len(each.plan.region.outputs) for each in regions] == [1]
    rolled = rolls.hoist_rolls(opening.simplified(jax.make_jaxpr(sb.accelerate(f))(x).jaxpr))
    assert_close(jax.core.eval_jaxpr(rolled, [], x)[0], on_cpu(f, x))


def test_constant_indices_are_known_when_compiling(target):
    def f(x):
        lower = jnp.zeros((len(x), 5, 5)).at[:, *jnp.tril_indices(5)].add(x)
        return (lower @ lower.mT)[:, *jnp.triu_indices(5, 1)]

    with forced(1) as regions:
        checked(f, x := oracle.random((BATCH, 15), "float64"))
        sb.explain(sb.accelerate(f), "sm_90")(x)
    assert "clamp_index" not in regions[-1].plan.stub


def tangents(x):
    def stress(v):
        return jnp.linalg.solve(a := v.reshape(2, 3, 3) + 9 * jnp.eye(3)[None], a.mT @ a)

    return jax.vmap(jax.jacfwd(stress))(x)


def test_a_jacobians_tangents_become_problems(target):
    found = regions_for_h100(tangents, jax.ShapeDtypeStruct((100_000, 18), "float32"))
    assert max(each.problems for each in found) > 100_000
    with forced(nests=True) as regions:
        results = jax.jit(sb.accelerate(tangents))(x := oracle.random((BATCH, 18), "float64"))
    assert max(each.problems for each in regions) % (BATCH * 18) == 0
    assert_close(results, on_cpu(tangents, x))


JOINS = {
    "a concatenation": lambda a, b: jnp.concatenate([a @ b, b[:2], jnp.linalg.inv(a[1:])]),
    "two results of one region": lambda a, b: jnp.concatenate([c := a @ b, c[:0], a @ b @ a]),
    "an update": lambda a, b: b.at[3:].set(a[3:] @ a[:-3]),
    "an associative scan": lambda a, b: lax.associative_scan(
        lambda x, y: (y[0] @ x[0], x[1] * y[1]),
        (jnp.eye(2)[None] + a / 99, jnp.sign(b).at[9].set(-0.0)),
    ),
}


@pytest.mark.filterwarnings("ignore:Some donated")
@pytest.mark.parametrize("name", JOINS)
def test_results_are_written_into_their_join(name, target):
    a, b = (
        oracle.random((4301 if "scan" in name else 281, 2, 2), "float64", seed) for seed in (0, 1)
    )
    with forced() as regions:
        results = jax.jit(sb.accelerate(JOINS[name]), donate_argnums=1)(a, jnp.array(b))
    assert any(each.plan.region.targets for each in regions)
    assert_close(results, expected := on_cpu(JOINS[name], a, b))
    for ours, stock in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_array_equal(np.signbit(ours), np.signbit(stock))


def with_a_late_base(a):
    first, base = jnp.concatenate([a[:2], a[5:9]]), jnp.tile(a, (2, 1, 1)) * 2
    return base.at[3 : 9 + len(a)].set(jnp.concatenate([first, a @ a @ a]))


@pytest.mark.parametrize(
    "f",
    [
        with_a_late_base,
        lambda a: jnp.stack([a[0, 0, 0], 1.0, 2.0, a[1, 0, 0]])[:, None, None] * (a[:4] @ a[:4]),
        lambda a: functools.reduce(lambda x, _: jnp.concatenate([x, a[:1]]), range(1100), a @ a),
        lambda a: jnp.concatenate([lax.slice_in_dim(a, 0, 5, 2**31), a[1:]]) @ a,
    ],
    ids=["a late base", "a stack of literals", "many joins", "a huge step"],
)
def test_unusual_joins(f):
    assert checked(f, oracle.random((BATCH, 2, 2), "float64"))


def test_an_update_does_not_overwrite_what_other_problems_read(target):
    x = oracle.random((ROWS, 2, 2), "float64")
    (region,) = checked(lambda x: x.at[1:].set(x[1:] @ x[:-1]), x)
    assert not region.targets


def scattered(target, at, a, mode="drop", **options):
    numbers = lax.ScatterDimensionNumbers((2,), (0,), (0,))
    return lax.scatter_add(target, at, a @ a, numbers, mode=mode, **options)


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize(
    ("mode", "indices", "dtype", "lanes"),
    [
        ("drop", "int64", "float64", 1),
        ("clip", "int32", "complex128", 4),
        ("promise_in_bounds", "uint64", "int32", 2),
        ("drop", "int16", "int64", 8),
    ],
)
def test_a_scatter_add_has_its_modes_meaning(mode, indices, dtype, lanes):
    target, a = (oracle.random(shape, dtype) for shape in [(ROWS, 4), (BATCH, 3, 3)])
    f = functools.partial(scattered, mode=mode)
    (region,) = checked(f, target, hard_indices(indices, BATCH, 3, 1), a, lanes=lanes)
    assert len(region.targets) == 1


SCATTERS = {
    "all equal": lambda x, at, a: x.at[0 * at].add(a @ a),
    "a segment sum": lambda x, at, a: jax.ops.segment_sum(a @ a, at, 5),
    "into what it gathers from": lambda x, at, a: x.at[at].add(a @ x[at[::-1]]),
    "into its own result": lambda x, at, a: (y := a @ a).at[at].add(y[at] @ a),
    "two, and a sum": lambda x, at, a: (x.at[at].add(y := a @ a), x.at[-at].add(y.mT), y.sum(0)),
    "twice over": lambda x, at, a: x.at[at].add(y := a @ a).at[1 - at].add(y),
    "by two indices": lambda x, at, a: x.at[at, at % 3].add((a @ a)[:, 0]),
    "in a loop": lambda x, at, a: lax.fori_loop(
        0, 3, lambda _, x: x.at[at].add(jnp.linalg.solve(a, jnp.tanh(x[at]))), x
    ),
    "under vmap": lambda x, at, a: jax.vmap(lambda x, a: x.at[at].add(a @ a))(
        jnp.stack([x, -x]), jnp.stack([a, a.mT])
    ),
}


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name):
    x, a = (oracle.random((n, 2, 2), "float64") for n in (ROWS, BATCH))
    regions = checked(SCATTERS[name], x, hard_indices("int32", BATCH), a)
    assert any(each.targets for each in regions)


def test_wide_indices(target, monkeypatch):
    monkeypatch.setattr(Graph, "index_dtype", np.dtype(np.int64))
    x, a = (oracle.random((n, 2, 2), "float64") for n in (ROWS, BATCH))
    at = hard_indices("int32", BATCH)
    checked(lambda x, at, a: x.at[at].add(jnp.roll(a, 1, 0) @ x[at] @ a[::-1]), x, at, a, lanes=1)


@pytest.mark.parametrize(
    ("flags", "dtype", "options", "is_atomic"),
    [
        ("--xla_gpu_deterministic_ops=false", "float32", {}, True),
        ("--xla_gpu_deterministic_ops", "float32", {}, False),
        ("--xla_gpu_exclude_nondeterministic_ops=true", "float32", {}, False),
        ("", "float32", {"indices_are_sorted": True}, False),
        ("", "bfloat16", {}, False),
    ],
)
def test_atomics_are_only_where_stock_has_them(flags, dtype, options, is_atomic, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    shapes = [((ROWS, 3), dtype), ((BATCH, 3, 1), "int32"), ((BATCH, 3, 3), dtype)]
    f, arguments = (
        functools.partial(scattered, **options),
        (jax.ShapeDtypeStruct(*x) for x in shapes),
    )
    assert ("scatter-add" not in left_to_xla(f, *arguments)) == is_atomic


def test_a_jit_that_asks_for_determinism_keeps_xlas_scatter(planned_for_gpu):
    """One function is lowered each way in turn, so that JAX's caches could mix them up."""
    shapes = [((ROWS, 3), "float32"), ((BATCH, 3, 1), "int32"), ((BATCH, 3, 3), "float32")]
    f, arguments = sb.accelerate(scattered), [jax.ShapeDtypeStruct(*x) for x in shapes]
    for is_asked in False, True, False:
        jitted = jax.jit(f, compiler_options={"xla_gpu_deterministic_ops": is_asked})
        with forced():
            assert ("stablehlo.scatter" in jitted.lower(*arguments).as_text()) == is_asked


@pytest.mark.gpu
@pytest.mark.alone
def test_arrays_past_2_to_the_31_elements():
    def f(x, at):
        total = x.at[at].add(x[at] @ x[at + 1], mode="promise_in_bounds")
        return total[at], (jnp.roll(x, 1, 0) @ x)[-70:]

    count = 2**29 + 99
    x = jax.jit(
        lambda: (lax.broadcasted_iota("int32", (count, 2, 2), 0) % 1009).astype("float32")
    )()
    at = count - 2 - 3 * np.arange(70)
    with forced() as regions:
        total, products = jax.jit(sb.accelerate(f))(x, at)
    assert any(each.plan.region.targets for each in regions)
    own, last = at % 1009, np.arange(count - 70, count)
    np.testing.assert_array_equal(total[:, 1, 1], own + 2 * own * ((at + 1) % 1009))
    np.testing.assert_array_equal(products[:, 1, 1], 2 * (last % 1009) * ((last - 1) % 1009))


def test_a_large_array_gets_wide_indices():
    types = [((2**29 + 99, 2, 2), "float32"), ((10**7,), "int32"), ((10**7, 2, 2), "float32")]
    f = SCATTERS["into what it gathers from"]
    (found,) = regions_for_h100(f, *(jax.ShapeDtypeStruct(*each) for each in types))
    fetches = (op for op in found.plan.region.body.ops if op.kind == "fetch")
    assert {op.operands[0].type.dtype.name for op in fetches} == {"int64"}


@pytest.mark.no_gpu
def test_a_cpu_leaves_a_scatter_add_to_xla():
    x, a = (oracle.random((n, 2, 2), "float64") for n in (ROWS, BATCH))
    (region,) = checked(SCATTERS["all equal"], x, hard_indices("int32", BATCH), a)
    assert not region.targets
