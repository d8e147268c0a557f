"""An accelerated program's kernels are compiled side by side."""

import os
import threading

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_sbgemm as sb
from jax_sbgemm._kernels import compiler


def dots(a, b):
    return a @ a, b @ b


def dot_and_pair(a, b):
    return a @ a, jax.vjp(sb.gemm, b, b)[1](b)


def dot_and_region(a, b):
    return a @ a, jnp.linalg.inv(b)


def two_scans(a, b):
    def repeated(step):
        return lax.scan(lambda x, _: (step(lax.optimization_barrier(x)), None), b, length=3)

    return repeated(jnp.linalg.inv), repeated(jnp.linalg.cholesky)


PROGRAMS = [dots, dot_and_pair, dot_and_region, two_scans]


@pytest.mark.parametrize("f", PROGRAMS)
def test_two_kernels_compile_at_once(planned_for_gpu, monkeypatch, f):
    both, started = threading.Barrier(2, timeout=30), set()

    def compiled(_, stub, capability):
        if stub not in started:
            started.add(stub)
            both.wait()
        return b"never run", 0

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(compiler, "compiled", compiled)
    n = 3 + PROGRAMS.index(f)
    a = jax.ShapeDtypeStruct((10_000, 70 + n, 70 + n), "int16")
    b = jax.ShapeDtypeStruct((1_000_000, n, n), "complex64")
    jax.jit(sb.accelerate(f, regions=f in (dot_and_region, two_scans))).lower(a, b)
    assert len(started) == 2 and not both.broken
