"""`ragged_dot`'s values and transformations, on every route."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from conftest import takes
from numpy.testing import assert_allclose, assert_array_equal
from ragged_variants import ends_of, uneven_sizes

import jax_sbgemm as sb
from jax_sbgemm._ir import Device, Operand
from jax_sbgemm._ir.ragged import RaggedFormula
from jax_sbgemm._routes import machine
from jax_sbgemm._routes.ragged import groups

ROWS, GROUPS, K, N = 40, 5, 6, 7
SIZES = uneven_sizes(GROUPS, ROWS - 3)


@pytest.fixture
def dot(route):
    if route == "fused":
        route = "xla"
    return functools.partial(sb.ragged_dot, route=route)


def operands(dtype="float64", seed=0):
    return oracle.random((ROWS, K), dtype, seed), oracle.random((GROUPS, K, N), dtype, seed + 1)


def matrices_by_row(rhs, sizes, xp=np):
    """With zeros for the rows after the last group."""
    own = np.searchsorted(ends_of(sizes, ROWS), np.arange(ROWS), side="right")
    return xp.concatenate([rhs, xp.zeros_like(rhs[:1])])[own]


def assert_right(result, lhs, rhs, sizes):
    oracle.assert_gemm(np.asarray(result)[:, None], lhs[:, None], matrices_by_row(rhs, sizes))


def plain(lhs, rhs, sizes=SIZES):
    return (lhs[:, :, None] * matrices_by_row(rhs, sizes, jnp)).sum(1)


def assert_trees_close(results, expected):
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        assert_allclose(result, wanted, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", oracle.FLOATS + oracle.INTEGERS)
def test_every_dtype(dtype, dot, route):
    lhs, rhs = operands(dtype)
    with takes(route, dtype):
        result = dot(lhs, rhs, SIZES)
        assert result.dtype == dtype
        assert_right(result, lhs, rhs, SIZES)


@pytest.mark.parametrize(
    ("left", "right", "preferred", "expected"),
    [
        ("bfloat16", "bfloat16", "float32", "float32"),
        ("int8", "int8", "int32", "int32"),
        ("float32", "complex64", None, "complex64"),
        ("float32", "float32", "complex64", "complex64"),
    ],
)
def test_mixed_dtypes(left, right, preferred, expected, dot, route):
    lhs, rhs = operands(left)[0], operands(right)[1]
    with takes(route, expected):
        result = dot(lhs, rhs, SIZES, preferred_element_type=preferred)
        assert result.dtype == expected
        assert_right(result, lhs, rhs, SIZES)


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn"])
def test_other_dtypes_go_to_xla(dtype, planned_for_gpu):
    lhs, rhs = (jnp.asarray(each > 0.8).astype(dtype) for each in operands())
    expected = plain(lhs.astype(float), rhs.astype(float)).astype(dtype)
    assert_array_equal(sb.ragged_dot(lhs, rhs, SIZES), expected, strict=True)


@pytest.mark.parametrize(
    "sizes",
    [
        np.array([0, 0, 0, 0, 0]),
        np.array([0, 0, ROWS, 0, 0]),
        np.array([8, 8, 8, 8, 8], np.uint8),
        np.array([3, 0, 1, 0, 2], np.int8),
        np.array([5, -7, 9, -(2**31), 4], np.int32),
        np.array([30, 30, 30, 0, 1], np.int32),
        np.array([1, 2**31 - 1, 2**31 - 1, 2**31 - 1, 5], np.int32),
        np.array([2, 2**63, 2**32 + 1, 0, 2**64 - 1], np.uint64),
        np.array([100, 100, 100, 0, 0], np.int8),
    ],
    ids=str,
)
def test_any_sizes(sizes, dot):
    lhs, rhs = operands()
    result, pull_back = jax.vjp(lambda *xs: dot(*xs, sizes), lhs, rhs)
    expected, plain_pull_back = jax.vjp(lambda *xs: plain(*xs, sizes), lhs, rhs)
    assert_trees_close((result, pull_back(expected + 1)), (expected, plain_pull_back(expected + 1)))


def test_sizes_whose_total_passes_32_bits():
    rows, sizes = 1100, np.zeros(1 << 22, np.int32)
    sizes[:3], sizes[3:] = 100, rows
    lhs, rhs = np.ones((rows, 1), np.int8), np.arange(len(sizes)).astype(np.int8)[:, None, None]
    formula = RaggedFormula(
        *map(Operand, (lhs, rhs, sizes), ("#k", "@kn", "@")), "#n", *[lhs.dtype] * 2
    )
    assert_array_equal(groups.ends(formula), ends_of(sizes, rows), strict=True)


def test_the_same_as_jax(dot):
    lhs, rhs = operands()
    assert_trees_close(dot(lhs, rhs, SIZES), jax.lax.ragged_dot(lhs, rhs, SIZES))


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (6, 0, 4, 5), (6, 3, 0, 5), (6, 3, 4, 0)], ids=str)
def test_empty_shapes(shape, dot):
    rows, count, k, n = shape
    lhs, rhs, sizes = np.ones((rows, k)), np.ones((count, k, n)), np.ones(count, int)
    assert_array_equal(dot(lhs, rhs, sizes), np.zeros((rows, n)), strict=True)
    gradients = jax.grad(lambda *xs: dot(*xs, sizes).sum(), (0, 1))(lhs, rhs)
    assert_trees_close(gradients, (0 * lhs, 0 * rhs))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (9, 1, 1, 4), (1, 3, 4, 1), (9, 3, 1, 1)], ids=str)
def test_sizes_of_one(shape, dot):
    rows, count, k, n = shape
    lhs, rhs = oracle.random((rows, k), "float64"), oracle.random((count, k, n), "float64", 1)
    sizes = uneven_sizes(count, rows)

    def both(f):
        return jax.value_and_grad(lambda *xs: jnp.sin(f(*xs, sizes)).sum(), (0, 1))(lhs, rhs)

    assert_trees_close(both(dot), both(jax.lax.ragged_dot))


@pytest.mark.parametrize("name", ["auto", "kernel", "cublas"])
def test_nan_stays_in_its_group(name, planned_for_gpu):
    (lhs, rhs), sizes = operands(), np.array([7, 9, 0, 11, 10])
    spoilt_lhs, spoilt_rhs = lhs.copy(), rhs.copy()
    spoilt_rhs[1:3], spoilt_lhs[7:16], spoilt_lhs[37:] = np.nan, np.inf, np.nan
    cotangent = np.where(np.isfinite(spoilt_lhs[:, :1]), np.ones((ROWS, N)), np.nan)
    f = functools.partial(sb.ragged_dot, group_sizes=sizes, route=name)
    result, pull_back = jax.vjp(f, spoilt_lhs, spoilt_rhs)
    clean, plain_pull_back = jax.vjp(functools.partial(plain, sizes=sizes), lhs, rhs)

    spoilt = slice(7, 16), slice(7, 16), 1
    results, expected = (result, *pull_back(cotangent)), (clean, *plain_pull_back(0 * clean + 1))
    for each, wanted, where in zip(results, expected, spoilt, strict=True):
        assert_allclose(each, wanted.at[where].set(np.nan), atol=1e-12)


@pytest.mark.parametrize(
    ("name", "dtype"), [("kernel", "float32"), ("cublas", "float16"), ("cublas", "complex128")]
)
@pytest.mark.parametrize("size", [-1, 0, 31, ROWS, ROWS + 1])
def test_the_rows_after_a_single_group_are_zero(size, name, dtype, native):
    lhs, rhs = operands(dtype)
    f = functools.partial(sb.ragged_dot, group_sizes=np.array([size]), route=name)
    with jax.numpy_dtype_promotion("strict"):
        result = f(lhs, rhs[:1])
    assert_right(result, lhs, rhs[:1], [size])
    expected = np.where(np.arange(ROWS)[:, None] < size, np.full(N, np.nan), 0)
    assert_array_equal(f(lhs, np.full_like(rhs[:1], np.nan)), expected)


@pytest.mark.parametrize("axes", [(0, None), (1, None), (None, 0), (2, 3)], ids=str)
def test_a_single_group_under_vmap(axes, native, monkeypatch):
    """With few blocks, so that each thread clears several elements."""
    gpu = replace(machine.describe("cuda").gpu, sm_count=1)
    monkeypatch.setattr(machine, "describe", lambda name: Device(name, gpu))
    lhs, rhs, sizes = oracle.random((300, K), "float64"), operands()[1][:1], np.array([7])
    arguments = [
        x if axis is None else np.stack([x, 2 * x], axis)
        for x, axis in zip((lhs, rhs), axes, strict=True)
    ]
    ours = jax.vmap(functools.partial(sb.ragged_dot, group_sizes=sizes, route="cublas"), axes)
    expected = jax.vmap(lambda x, w: (x @ w[0]).at[7:].set(0), axes)(*map(jnp.asarray, arguments))
    assert_trees_close(ours(*arguments), expected)


def test_new_sizes_compile_nothing(dot):
    lhs, rhs = operands()
    compiled = jax.jit(dot).lower(lhs, rhs, SIZES).compile()
    for sizes in SIZES, SIZES[::-1], 0 * SIZES:
        assert_right(compiled(lhs, rhs, sizes), lhs, rhs, sizes)


@pytest.mark.parametrize(
    "dtypes", [("float64",) * 2, ("complex128",) * 2, ("float64", "complex128")]
)
def test_derivatives_to_third_order(dtypes, dot):
    arguments = operands(dtypes[0])[0], operands(dtypes[1])[1]

    def derivatives(f):
        def deeper(g):
            return lambda *xs: sum(
                jnp.vdot(each, each).real / 99 for each in jax.grad(g, (0, 1))(*xs)
            )

        def loss(*xs):
            return jnp.sin(f(*xs) / 4).real.sum()

        forward = jax.jvp(jax.grad(loss, (0, 1)), arguments, arguments)
        return forward, jax.grad(deeper(deeper(loss)), (0, 1))(*arguments)

    ours = jax.jit(lambda: derivatives(functools.partial(dot, group_sizes=SIZES)))
    assert_trees_close(ours(), jax.jit(lambda: derivatives(plain))())


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0), (1, None, None), (None, 3, None), (None, None, 1), (2, 1, None), (1, None, 0)],
    ids=str,
)
@pytest.mark.parametrize("name", ["kernel", "xla"])
def test_vmap_and_its_gradients(axes, name, native):
    members = [(*operands(seed=2 * nth), uneven_sizes(GROUPS, ROWS - nth, nth)) for nth in range(3)]
    members = [
        [x if axis is not None else y for x, y, axis in zip(each, members[0], axes, strict=True)]
        for each in members
    ]
    lhs, rhs, sizes = (
        each[0] if axis is None else np.stack(each, axis)
        for each, axis in zip(zip(*members, strict=True), axes, strict=True)
    )

    def one_by_one(lhs, rhs):
        def member(x, axis, nth):
            return x if axis is None else jnp.take(x, nth, axis)

        pairs = ([*map(member, (lhs, rhs), axes, [nth] * 2)] for nth in range(3))
        return jnp.stack([plain(*pair, own[2]) for pair, own in zip(pairs, members, strict=True)])

    def with_gradients(f):
        result, pull_back = jax.vjp(f, lhs, rhs)
        return result, pull_back(jnp.sin(result))

    mapped = jax.vmap(functools.partial(sb.ragged_dot, route=name), axes)
    assert_trees_close(with_gradients(lambda *xs: mapped(*xs, sizes)), with_gradients(one_by_one))


def test_in_a_scan_and_a_checkpoint(dot):
    lhs, rhs = oracle.random((ROWS, K), "float64"), oracle.random((3, GROUPS, K, K), "float64") / 3

    def gradients(f):
        def step(x, layer):
            return jnp.tanh(f(x, layer, SIZES)), None

        step = jax.checkpoint(step, policy=sb.dots_saveable)
        return jax.grad(lambda *xs: jax.lax.scan(step, *xs)[0].sum(), (0, 1))(lhs, rhs)

    assert_trees_close(gradients(dot), gradients(plain))


def test_without_64_bit_types(dot):
    lhs, rhs = operands("float32")
    with jax.enable_x64(False):
        result = jax.jit(dot)(lhs, rhs, SIZES.astype(np.int64))
    assert result.dtype == "float32"
    assert_right(result, lhs, rhs, SIZES)


def test_an_export_holds_only_jaxs_own(planned_for_gpu):
    lhs, rhs = operands()
    exported = jax.export.export(jax.jit(jax.grad(lambda *xs: sb.ragged_dot(*xs).sum(), 1)))(
        lhs, rhs, SIZES
    )
    assert "custom_call" not in exported.mlir_module().replace("custom_call @chlo", "")
    assert_trees_close(exported.call(lhs, rhs, SIZES), jax.grad(lambda x: plain(lhs, x).sum())(rhs))
    with pytest.raises(NotImplementedError, match="plain StableHLO"):
        jax.export.export(jax.jit(functools.partial(sb.ragged_dot, route="kernel")))(
            lhs, rhs, SIZES
        )


def test_an_export_for_any_number_of_rows():
    lhs, rhs = operands()
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {K}"), lhs.dtype)
    exported = jax.export.export(jax.jit(sb.ragged_dot))(rows, rhs, SIZES)
    assert_right(exported.call(lhs, rhs, SIZES), lhs, rhs, SIZES)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": np.ones((2, ROWS, K))}, ValueError, r"got \(2, 40, 6\).*jax.vmap"),
        ({"lhs": np.ones((ROWS, K + 1))}, ValueError, r"shape \(g, k, n\)"),
        ({"group_sizes": SIZES[1:]}, ValueError, r"and \(4,\)"),
        ({"group_sizes": SIZES * 1.0}, TypeError, "must hold integers, got float64"),
        ({"group_sizes": [*SIZES]}, TypeError, "jnp.asarray"),
        ({"preferred_element_type": "int32"}, TypeError, "cannot hold lhs"),
        ({"group_offset": np.zeros(1, int)}, NotImplementedError, "must be None"),
        ({"route": "fast"}, ValueError, "route must be one of"),
        ({"route": "fused"}, NotImplementedError, "has no ragged product"),
    ],
)
def test_errors(changes, error, message):
    given = dict(zip(("lhs", "rhs", "group_sizes"), (*operands(), SIZES), strict=True))
    with pytest.raises(error, match=message):
        sb.ragged_dot(**given | changes)


def large_experts(count, side, rows=1 << 16):
    shapes = ((rows, side), "bfloat16"), ((count, side, side), "bfloat16"), ((count,), "int32")
    return [jax.ShapeDtypeStruct(*each) for each in shapes]


@pytest.mark.parametrize(
    ("count", "side", "target", "expected"),
    [
        (64, 128, "sm_90", "kernel"),
        (1, 4096, "sm_90", "cublas"),
        (2, 4096, "sm_90", "kernel"),
        (2, 4096, "sm_100", "cublas"),
        (64, 128, "cpu", "xla"),
    ],
)
def test_what_auto_takes(count, side, target, expected):
    (plan,) = sb.explain(sb.ragged_dot, target)(*large_experts(count, side))
    assert plan.route == expected


@pytest.mark.parametrize(("count", "rows"), [(1, 1 << 16), (2, 1 << 16), (1, 256)])
def test_auto_stores_no_more_than_the_operands(count, rows):
    """cuBLAS would need masked copies of both factors for the gradient, and its workspace."""
    by_matrices = jax.grad(lambda *xs: sb.ragged_dot(*xs).sum(), 1)
    plans = sb.explain(by_matrices, "sm_100")(*large_experts(count, 4096, rows))
    assert plans[-1].route == "kernel"
    assert "more than the operands" in str(plans[-1])


@pytest.mark.parametrize(
    ("side", "target", "has_wgmma"),
    [(1024, "sm_90", True), (1028, "sm_90", False), (1024, "sm_80", False)],
)
def test_wgmma_takes_aligned_halves_on_hopper(side, target, has_wgmma):
    plans = sb.explain(jax.value_and_grad(lambda *xs: sb.ragged_dot(*xs).sum(), (0, 1)), target)
    assert ["wgmma" in x.reason for x in plans(*large_experts(8, side))] == [has_wgmma] * 3
