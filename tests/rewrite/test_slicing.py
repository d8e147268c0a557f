"""Slices along the batch that an accelerated product reads in place, and those that it must not."""

import functools
import re
from collections import defaultdict

import gpu_compiler as compiling
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from forcing import force_route, skip_compilation
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import random
from variants import Variant

import jax_sbgemm as sb
from jax_sbgemm._extension import NativeError
from jax_sbgemm._kernels import compiler
from jax_sbgemm._routes import machine


def accelerated(f):
    return jax.jit(sb.accelerate(functools.partial(f, jnp), regions=False))


def operations(f, *arguments):
    return re.findall(r"= \"?stablehlo\.(slice|custom_call)", f.lower(*arguments).as_text())


def integers(*shape):
    """Their products are exact."""
    return random(shape, "int32")


def pairs(xp, x):
    return x[0:-1:2] @ x[1::2]


def chained(xp, x):
    return pairs(xp, pairs(xp, x))


IN_PLACE = {
    "pairs": pairs,
    "of a product": chained,
    "shifted": lambda xp, x: x[:-1] @ x[1:],
    "second axis, which merges": lambda xp, x: x[:, 0:-1:2] @ x[:, 1::2],
    "second axis, which does not": lambda xp, x: x[:, 1:-1:2] @ x[:, 2::2],
    "of slices and transposes": lambda xp, x: x[1:].swapaxes(0, 1)[1::2, ::3][1:].mT @ x[0, 1],
    "one of each row": lambda xp, x: x[:, 4] @ x.reshape(-1, 2, 3, 3)[20:29, 1],
    "summed": lambda xp, x: (x[::2, 1:] @ x[4:, :-1]).sum(0, x.dtype),
}


@pytest.mark.parametrize("name", IN_PLACE)
def test_the_kernel_reads_them_in_place(native, monkeypatch, name):
    force_route(monkeypatch, "kernel")
    f, x = accelerated(IN_PLACE[name]), integers(9, 8, 3, 3)
    assert set(operations(f, x)) == {"custom_call"}
    np.testing.assert_array_equal(f(x), IN_PLACE[name](np, x))


def test_an_update_of_the_same_array_in_a_loop(native, monkeypatch):
    def step(xp, x):
        product = x[:-1] @ x[1:]
        return xp.concatenate([x[:1], product]) if xp is np else x.at[1:].set(product)

    force_route(monkeypatch, "kernel")
    loop = sb.accelerate(lambda x: lax.fori_loop(0, 2, lambda _, x: step(jnp, x), x), regions=False)
    f, x = jax.jit(loop, donate_argnums=0), integers(9, 8, 3, 3)
    assert operations(f, x) == ["custom_call"]
    np.testing.assert_array_equal(f(jnp.array(x)), step(np, step(np, x)))


def test_a_gradient_through_our_own_product(native):
    def f(xp, x, cotangent):
        return jax.vjp(lambda x: sb.matmul(x[::2], x[1::2], route="kernel"), x)[1](cotangent)[0]

    x, cotangent = (np.float32(integers(n, 3, 3) % 7) for n in (8, 4))
    expected = np.stack([cotangent @ x[1::2].mT, x[::2].mT @ cotangent], 1).reshape(x.shape)
    np.testing.assert_array_equal(accelerated(f)(x, cotangent), expected)


LEFT_TO_XLA = {
    "within a matrix": lambda xp, x: x[..., :2] @ x[..., 1:, :],
    "of what is not in memory": lambda xp, x: (x * x)[:1] @ (x * x)[2:3],
    "of what is overwritten": lambda xp, x: (x[:2] @ x[2:4], x.at[:2].add(1)),
}


@pytest.mark.parametrize("name", LEFT_TO_XLA)
def test_some_are_better_copied(native, monkeypatch, name):
    force_route(monkeypatch, "kernel")
    skip_compilation(monkeypatch)
    found = operations(accelerated(LEFT_TO_XLA[name]), integers(9, 3, 3))
    assert found == ["slice", "slice", "custom_call"]


def test_across_devices_they_are_left_to_xla_unless_within_shard_map(native, monkeypatch):
    force_route(monkeypatch, "kernel")
    mesh, x = Mesh(np.array(jax.devices()[:2]), "x"), integers(8, 8, 3, 3)
    placed, f = jax.device_put(x, NamedSharding(mesh, P("x"))), accelerated(pairs)
    assert ("slice" in operations(f, placed)) == (mesh.size > 1)
    manual = jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    assert operations(manual, placed) == ["custom_call"]
    for each in (f, manual):
        np.testing.assert_array_equal(each(placed), pairs(np, x))


def test_an_export_has_plain_slices(planned_for_gpu):
    x = integers(2000, 5, 5)
    exported = jax.export.export(accelerated(pairs))(x)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(x), pairs(np, x))


def test_another_route_takes_them_if_the_kernel_fails_to_compile(planned_for_gpu, monkeypatch):
    def fail(*_):
        raise NativeError("out of ink")

    monkeypatch.setattr(compiler, "compiled", fail)
    monkeypatch.setattr(machine, "_lost", defaultdict(dict))
    monkeypatch.setattr(machine, "_warned", set())
    f, x = IN_PLACE["second axis, which does not"], np.int16(integers(300, 64, 16, 16))
    with pytest.warns(RuntimeWarning, match="without route 'kernel'.*out of ink"):
        np.testing.assert_array_equal(accelerated(f)(x), f(np, x))


@pytest.mark.parametrize(("dtype", "n"), [("float32", 12), ("complex64", 8), ("complex128", 64)])
def test_auto_takes_the_kernel_and_explain_says_so(dtype, n):
    x = jax.ShapeDtypeStruct((50_000_000 // n**2, n, n), dtype)
    plans = sb.explain(accelerated(pairs), target="sm_90")(x)
    assert [plan.route for plan in plans] == ["kernel"]
    assert str(plans).count("sliced") == 2


@pytest.mark.parametrize(
    ("dtype", "n", "cut", "width"),
    [
        ("float32", 12, "x1+2", 16),
        ("float32", 6, "x1+2", 16),  # Its matrices are aligned, though its rows are not.
        ("float32", 3, "x1+1", 16),
        ("float64", 3, "x1+2", 8),
    ],
)
def test_copies_are_as_wide_as_alignment_allows(dtype, n, cut, width):
    plan = Variant(dtype, "xmk,xkn->xmn", f"x99 m{n} n{n} k{n}", slices=(cut,)).plan()
    assert plan.layouts["A"].copy_bytes == width


def test_one_kernel_serves_every_batch_size_and_aligned_start():
    def stub(batch, start):
        sizes, cuts = f"x{batch} m4 n4 k4", (f"x{start}+2",)
        return Variant("float32", "xmk,xkn->xmn", sizes, slices=cuts).plan().stub()

    assert stub(99, 0) == stub(1000, 7)


@pytest.mark.gpu_compiler
def test_xla_copies_nothing_for_them(gpu_compiler):
    x = jax.ShapeDtypeStruct((400_000, 8, 8), "complex64")
    text = gpu_compiler.compile(accelerated(chained), x)
    assert [(call.is_ours, call.is_unsafe) for call in compiling.calls(text)] == [(True, False)] * 2
    assert not re.search(r" (slice|copy|fusion)\(", text)
