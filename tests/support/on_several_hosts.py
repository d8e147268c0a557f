"""The programs of the sharding tests that need a process of their own."""

import functools
import hashlib
import sys
from pathlib import Path

import jax
import pytest
from emulation import EmulatedGpu
from jax.sharding import NamedSharding
from meshes import (
    ARGUMENTS,
    AUTO,
    BY_BATCH,
    EXPLICIT,
    assert_values,
    collectives,
    compile_by_batch,
    manual,
    mesh_of,
    native_shapes,
    place,
    product,
)

import jax_sbgemm as sb


def one_of_two_processes(address, number, folder, kernels):
    """Each has two CPU devices. Prints a digest of what JAX's persistent cache would see."""
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
    EmulatedGpu(Path(folder), shared=Path(kernels)).plug_in(pytest.MonkeyPatch())
    for route, kind in (("kernel", AUTO), ("cublas", EXPLICIT)):
        mesh = mesh_of(kind)
        arguments = place(mesh, ARGUMENTS, BY_BATCH)
        with jax.set_mesh(mesh):
            assert_values(*compile_by_batch(product(route), arguments), arguments)
            text = jax.jit(product(route)).lower(*arguments).as_text()
    print(hashlib.sha256(text.encode()).hexdigest())


def compile_for_four(platform):
    for kind in (AUTO, EXPLICIT):
        mesh = mesh_of(kind, platform=platform)
        types = [
            jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=NamedSharding(mesh, spec))
            for value, spec in zip(ARGUMENTS, BY_BATCH, strict=True)
        ]
        many = jax.ShapeDtypeStruct((100_000, 16, 16), "int32", sharding=types[0].sharding)
        with jax.set_mesh(mesh):
            for route in ("kernel", "cublas"):
                compile_by_batch(product(route), types)
                geam = jax.jit(functools.partial(sb.geam, transpose="TN", route=route))
                text = geam.lower(types[2]).compile().as_text()
                assert (native_shapes(text), collectives(text)) == ([(2, 6, 4)], [])
            compile_by_batch(manual(product("kernel"), "x", "y"), types)
            text = jax.jit(sb.accelerate(lambda a: a @ a.mT)).lower(many).compile().as_text()
        assert (native_shapes(text), collectives(text)) == ([(25_000, 16, 16)], [])


def mock_topology():
    """One GPU poses as four hosts' worth."""
    jax.config.update("jax_mock_gpu_topology", "1x4x1")
    compile_for_four("gpu")
    print("done")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    globals()[sys.argv[1]](*sys.argv[2:])
