"""Times what `sbgemm bench` does not: pages, scans, eager calls and first calls."""

import functools
import os
import subprocess
import sys
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import jax_sbgemm as sb
from jax_sbgemm._api.timing import Timed, time_in_turns
from jax_sbgemm._cli import bench, cases, reference

PRODUCTS = {"sb.gemm": sb.gemm, "jnp.matmul": functools.partial(jnp.matmul, precision="highest")}
F32 = np.dtype("float32")

# The second shape is timed, once the first has started the backend and loaded every library.
FIRST_CALL = """
import sys, time, jax, jax.numpy as jnp, jax_sbgemm as sb
f = sb.gemm if sys.argv[1] == "sb.gemm" else lambda a, b: jnp.matmul(a, b, precision="highest")
for size in (5, int(sys.argv[2])):
    a = jnp.ones((10**7 // size**2, size, size)).block_until_ready()
    start = time.perf_counter()
    jax.jit(f)(a, a).block_until_ready()
print(time.perf_counter() - start)
"""


def race(functions, *arguments):
    timed = {name: Timed(functools.partial(f, *arguments)) for name, f in functions.items()}
    return time_in_turns(timed)


def floors(functions, moved_bytes, *arguments):
    x = cases.random((bench.default_bytes() // 3,), F32, 3)
    add = functools.partial(jax.jit(jnp.add), x, -x)
    seconds = race(functions | {"floor": lambda *_: add()}, *arguments)
    floor = seconds.pop("floor") * moved_bytes / (3 * x.nbytes)
    return [each / floor for each in seconds.values()]


def pages(dtype):
    """MATLAB's example."""
    shapes = (12, 14, 100_000), (14, 16, 100_000), (12, 16, 100_000)
    a, b, c = (cases.random(shape, np.dtype(dtype), seed) for seed, shape in enumerate(shapes))

    def einsum(a, b, c):
        return 0.3 * jnp.einsum("mkp,knp->mnp", a, b, precision="highest") + 0.6 * c

    ours = functools.partial(sb.strided_matrix_multiply_add, alpha=0.3, beta=0.6)
    functions = {"ours": jax.jit(ours), "stock": jax.jit(einsum)}
    arrays = (np.asarray(each).transpose(2, 0, 1) for each in (functions["ours"](a, b, c), a, b, c))
    assert reference.agrees(*(each[::-97] for each in arrays), alpha=0.3, beta=0.6)
    ratios = floors(functions, a.nbytes + b.nbytes + 2 * c.nbytes, a, b, c)
    return [f"100,000 pages of {dtype} 12x16x14 axpy", "floors", *ratios]


def scan(size, batch):
    a = cases.random((batch, size, size), F32, 0) / (2 * size)

    def steps(f, a):
        return jax.lax.scan(lambda x, _: (f(x, a) + a, None), a, length=1000)[0]

    functions = {name: jax.jit(functools.partial(steps, f)) for name, f in PRODUCTS.items()}
    np.testing.assert_allclose(*(f(a) for f in functions.values()), atol=1e-5)
    seconds = race(functions, a).values()
    return [f"a scan's step, {batch} x f32 {size}", "us", *(each * 1e3 for each in seconds)]


def eager(name, **scalars):
    a = cases.random((10, 4, 4), F32, 0)
    functions = PRODUCTS | {"sb.gemm": functools.partial(sb.gemm, **scalars)}
    return [name, "us", *(each * 1e6 for each in race(functions, a, a).values())]


def first_calls(size):
    def milliseconds(name, cache):
        command = [sys.executable, "-P", "-c", FIRST_CALL, name, str(size)]
        output = subprocess.check_output(command, env=os.environ | {"SBGEMM_CACHE_DIR": cache})
        return 1e3 * float(output)

    with tempfile.TemporaryDirectory() as cache:
        cold, warm, stock = (milliseconds(name, cache) for name in ("sb.gemm", *PRODUCTS))
    name = f"the first call of f32 {size}"
    return [f"{name}, cache cold", "ms", cold, stock], [f"{name}, cache warm", "ms", warm, stock]


if __name__ == "__main__":
    rows = [scan(size, batch) for size in (4, 16) for batch in (1, 10, 1000)]
    rows += [eager("an eager call"), eager("the same, ours with alpha", alpha=0.3)]
    with jax.enable_x64():
        rows += [pages("float32"), pages("float64")]
    rows += first_calls(47)
    print(tabulate(rows, ("", "unit", "ours", "stock JAX"), "github", floatfmt=".2f"))
