"""Meshes of four devices, the ways to spread a batch over them, and what XLA makes of that."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from oracle import operands, random

import jax_sbgemm as sb

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
XY = P(("x", "y"))

A, B = operands("float64", 4, 6, 4, a_batch=(8,))
C, ALPHA, BETA = random((8, 4, 6), "float64", 2), random((8,), "float64", 3), np.float64(2.5)
ARGUMENTS, BY_BATCH = (A, B, C, ALPHA, BETA), (XY, P(), XY, XY, P())

_WEIGHTS = ALPHA[:, None, None] * np.ones_like(C)
RESULT = _WEIGHTS * (A @ B) + BETA * C
# Of the result's sum, by all but beta.
GRADIENTS = _WEIGHTS @ B.T, (A.mT @ _WEIGHTS).sum(0), np.full_like(C, BETA), (A @ B).sum((1, 2))


def mesh_of(x, y=None, platform="cpu"):
    devices = np.reshape(jax.devices(platform), (2, 2))
    return jax.sharding.Mesh(devices, ("x", "y"), axis_types=(x, y or x))


def place(mesh, values, specs):
    return [
        jax.make_array_from_callback(value.shape, NamedSharding(mesh, spec), value.__getitem__)
        for value, spec in zip(values, specs, strict=True)
    ]


def product(route):
    return lambda a, b, c, alpha, beta: sb.gemm(a, b, c, alpha=alpha, beta=beta, route=route)


def gradient(f):
    """With no loss to add up, whatever it sends is for the replicated operand."""
    return jax.grad(lambda *arguments: f(*arguments).sum(), (0, 1, 2, 3))


def manual(f, *names):
    split = P(names)
    specs = (split, P(), split, split, P())
    return jax.shard_map(f, in_specs=specs, out_specs=split, axis_names=set(names))


def collectives(text):
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return sorted(re.findall(rf" ({kinds})(?:-start)?\(", text))


def native_shapes(text):
    """Of the first result of each native call in a compiled program."""
    calls = r'= \(?\w+\[([\d,]*)\][^\n]*custom_call_target="jax_sbgemm_(?:kernel|cublas|geam)'
    return [tuple(map(int, filter(None, shape.split(",")))) for shape in re.findall(calls, text)]


def assert_shards(array, expected):
    for shard in array.addressable_shards:
        assert_allclose(shard.data, expected[shard.index], atol=1e-12)


def compile_by_batch(f, arguments):
    """`f` and its gradient, which must keep every matrix on its own device."""
    forward, backward = (jax.jit(each).lower(*arguments).compile() for each in (f, gradient(f)))
    assert native_shapes(forward.as_text()) == [(2, 4, 6)]
    assert {(2, 4, 4), (4, 6)} <= set(native_shapes(backward.as_text()))
    assert collectives(forward.as_text()) == []
    assert collectives(backward.as_text()) == ["all-reduce"]
    for sharding in (forward.output_shardings, backward.output_shardings[0]):
        assert sharding.is_equivalent_to(arguments[0].sharding, 3)
    return forward, backward


def assert_values(forward, backward, arguments):
    assert_shards(forward(*arguments), RESULT)
    for array, expected in zip(backward(*arguments), GRADIENTS, strict=True):
        assert_shards(array, expected)
