"""What the lowered and compiled programs hold."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_gemm, operands

import jax_sbgemm as sb

native_routes = pytest.mark.parametrize("route", ["kernel", "cublas"], indirect=True)


def types(*shapes, dtype="float32"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def operations(f, *arguments, **options):
    """Those of the compiled program that do work."""
    text = jax.jit(f, **options).lower(*arguments).compile().as_text()
    names = re.findall(r"^\s+(?:ROOT )?\S+ = .*?[})\]] ([a-z-]+)\(", text, re.MULTILINE)
    free = ("parameter", "constant", "bitcast", "get-tuple-element", "tuple")
    return [name for name in names if name not in free]


@native_routes
@pytest.mark.parametrize("ops", ["NN", "TN", "NT"])
@pytest.mark.parametrize(
    "in_axes",
    [
        [(0, 0)],
        [(None, 0)],
        [(0, None)],
        [(0, 0), (0, 0)],
        [(0, None), (None, 0)],
        [(0, 0), (None, 0)],
    ],
    ids=str,
)
def test_vmap_is_one_custom_call(route, ops, in_axes):
    def f(a, b):
        return sb.gemm(a, b, alpha=0.5, transpose=ops, route=route)

    shapes = [(4, 4), (4, 4)]
    for size, axes in zip((6, 5), in_axes, strict=False):
        f = jax.vmap(f, axes)
        shapes = [s if axis is None else (size, *s) for s, axis in zip(shapes, axes, strict=True)]
    assert operations(f, *types(*shapes)) == ["custom-call"]


@native_routes
def test_c_is_fused_in(route):
    f = jax.vmap(lambda a, b, c: sb.gemm(a, b, c, alpha=0.3, beta=0.6, route=route))
    overwritten = [2] if route == "cublas" else []
    assert operations(f, *types(*[(6, 4, 4)] * 3), donate_argnums=overwritten) == ["custom-call"]


def test_the_kernel_takes_any_mapped_axis_and_traced_scalars_as_they_lie(native):
    f = jax.vmap(lambda a, b, x: sb.gemm(a, b, alpha=x, transpose="CN", route="kernel"), (1, 2, 0))
    assert operations(f, *types((4, 6, 3), (4, 5, 6), (6,), dtype="complex64")) == ["custom-call"]


def scratch_bytes(f, *arguments):
    return jax.jit(f).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("route", ["auto", "kernel", "cublas", "xla"], indirect=True)
def test_a_partial_broadcast_is_not_copied_out(route):
    a, b = types((4096, 256, 1, 100), (256, 100, 100))
    assert scratch_bytes(lambda a, b: sb.gemm(a, b, route=route), a, b) <= 2.1 * 4 * a.size


@pytest.mark.parametrize("route", ["auto", "kernel"], indirect=True)
@pytest.mark.parametrize("alpha", [(), (20_000,)])
def test_a_shared_gradient_stores_no_per_batch_terms(route, alpha):
    def gradient(a, b, cotangent, alpha):
        return jax.vjp(lambda a: sb.gemm(a, b, alpha=alpha, route=route), a)[1](cotangent)

    arguments = types((64, 64), (20_000, 64, 2), (20_000, 64, 2), alpha)
    per_batch_terms = 20_000 * 64 * 64 * 4
    assert scratch_bytes(gradient, *arguments) < per_batch_terms / 4


def test_one_kernel_serves_every_batch_size(native):
    def digest(batch):
        lowered = jax.jit(lambda a: sb.gemm(a, a, route="kernel")).lower(*types((batch, 6, 6)))
        return re.search(r'digest = "(\w+)"', lowered.as_text())[1]

    assert len({digest(batch) for batch in (2, 31, 1000, 10**7)}) == 1


def test_a_zero_beta_does_not_read_c():
    lowered = jax.jit(lambda a, c: sb.gemm(a, a, c, beta=0)).lower(*types((3, 3), (3, 3)))
    assert "%arg1" not in lowered.as_text().split("func.func private")[0]


@pytest.mark.parametrize(
    ("setting", "given", "expected"),
    [(None, None, "HIGHEST"), ("tensorfloat32", None, "HIGH"), ("highest", "default", "DEFAULT")],
)
def test_precision_reaches_xla(setting, given, expected):
    def f(a):
        with jax.default_matmul_precision(setting):
            return sb.gemm(a, a, precision=given, route="xla")

    assert f"precision = [{expected}, {expected}]" in jax.jit(f).lower(*types((9, 9))).as_text()


def test_an_export_is_plain_stablehlo_with_a_symbolic_batch():
    shape = jax.export.symbolic_shape("batch, 3, 3")
    exported = jax.export.export(jax.jit(sb.gemm), platforms=("cpu", "cuda"))(*types(shape, shape))
    assert "jax_sbgemm_" not in exported.mlir_module()
    a, b = operands("float32", 3, 3, 3, a_batch=(7,), b_batch=(7,))
    assert_gemm(exported.call(a, b), a, b)


def test_an_exported_gradient_calls_nothing_but_stablehlo():
    shape = jax.export.symbolic_shape("batch, 16, 16")
    gradient = jax.jit(jax.grad(lambda a, b, alpha: sb.gemm(a, b, alpha=alpha).sum()))
    exported = jax.export.export(gradient, platforms=("cpu", "cuda"))(*types((16, 16), shape, ()))
    assert set(re.findall(r"custom_call @(\w+)", exported.mlir_module())) <= {"shape_assertion"}
    for batch in (1, 9):
        a, b = operands("float32", 16, 16, 16, b_batch=(batch,))
        wide = np.concatenate(b, axis=1)
        d = exported.call(a, b, np.float32(2))
        assert_gemm(d, np.ones_like(wide), wide, alpha=2, transpose="NT")


@native_routes
def test_native_routes_refuse_an_export(route):
    with pytest.raises(NotImplementedError, match=r"jax\.export takes plain StableHLO"):
        jax.export.export(jax.jit(lambda a: sb.gemm(a, a, route=route)))(*types((3, 3)))


@pytest.mark.gpu
@native_routes
def test_calls_are_captured_in_a_cuda_graph(route, tmp_path):
    def chain(a, c, alpha):
        for _ in range(12):
            c = sb.gemm(a, c, alpha=0.5, route=route)
        return sb.gemm(a, c, alpha=alpha, route=route)

    a = np.broadcast_to(2 * np.eye(4, dtype=np.float32), (5, 4, 4))
    options = {"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 2}
    compiled = jax.jit(chain).lower(a, a, np.float32(1)).compile(options)
    dumped = "".join(path.read_text() for path in tmp_path.glob("*thunk*.txt"))
    assert re.search(r"CommandBuffer", dumped), (dumped, [path.name for path in tmp_path.iterdir()])
    for value in range(5):
        c = jnp.full((5, 4, 4), value + 1, "float32")
        np.testing.assert_array_equal(compiled(a, c, np.float32(value)), 2 * value * c)


@pytest.mark.parametrize("route", ["auto", "kernel"], indirect=True)
def test_an_outer_batch_with_its_own_alphas_stores_no_per_batch_terms(route):
    def gradient(a, b, cotangent, alpha):
        return jax.vjp(lambda a: sb.gemm(a, b, alpha=alpha, route=route), a)[1](cotangent)

    arguments = types((64, 1, 64, 64), (64, 64, 16), (64, 64, 64, 16), (64, 64))
    copied_out_b = 64 * 64 * 64 * 16 * 4
    assert scratch_bytes(gradient, *arguments) < copied_out_b


def test_dot_algorithms_reach_xla():
    def lowered(a, b, **options):
        traced = jax.jit(lambda a, b: sb.gemm(a, b, route="xla", **options)).trace(a, b)
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    algorithm = jax.lax.DotAlgorithm(np.float16, np.float16, np.float32)
    assert "lhs_precision_type = f16" in lowered(*types((9, 9), (9, 9)), precision=algorithm)
    a, b = (*types((9, 9), dtype=jnp.float8_e4m3fn), *types((9, 9), dtype=jnp.float8_e5m2))
    text = lowered(a, b, precision="ANY_F8_ANY_F8_F32", preferred_element_type="float32")
    assert "rhs_precision_type = f8E5M2" in text
