"""Times the planner's best few tilings of each case, for fit_costs.py. Needs a GPU and torch.

Kernels are launched straight through the driver, which takes milliseconds each where XLA would
take a tenth of a second. These are not benchmark figures: `sbgemm bench` gives those.
"""

import argparse
import ctypes
import functools
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import torch

from jax_sbgemm import _compat
from jax_sbgemm._cli import cases, contenders, suites
from jax_sbgemm._cuda import compiler, driver, libraries, runtime, source
from jax_sbgemm._plan.geometry import orient
from jax_sbgemm._plan.launch import Launch
from jax_sbgemm._plan.occupancy import with_parts_that_fit
from jax_sbgemm._plan.tile_search import candidates, finalists
from jax_sbgemm._plan.tiling import PART
from jax_sbgemm._primitive import gemm_p

MOVED_BYTES, POOL_BYTES = 768_000_000, 900_000_000
MAX_DYNAMIC_SHARED_BYTES = 8


def formula_of(case):
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    jaxpr = jax.make_jaxpr(contenders.product(case, "kernel"))(*types)
    (equation,) = (each for each in _compat.live_equations(jaxpr) if each.primitive is gemm_p)
    return orient(equation.params["formula"].with_types(each.aval for each in equation.invars))


@functools.cache
def random_memory(dtype, role):
    if dtype.kind in "iu":
        return torch.randint(256, (POOL_BYTES,), dtype=torch.uint8, device="cuda")
    dtype = getattr(torch, dtype.name)
    return torch.randn(POOL_BYTES // dtype.itemsize, dtype=dtype, device="cuda")


def call_driver(name, *arguments):
    if status := libraries.open_library(libraries.DRIVER)[name](*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def seconds_of(tiling, cubin):
    words = [tiling.parts if axis == PART else n for axis, n in enumerate(tiling.call.extents)]
    for role, buffer in tiling.call.buffers.items():
        memory = random_memory(buffer.dtype, role if role in "ABD" else "C")
        words += [memory.data_ptr(), *buffer.strides]
    arguments = (ctypes.c_int64 * len(words))(*words)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call_driver("cuModuleLoadData", ctypes.byref(module), cubin)
    call_driver("cuModuleGetFunction", ctypes.byref(function), module, b"sbgemm")
    call_driver("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, tiling.shared_bytes)
    geometry = tiling.blocks, 1, 1, tiling.threads, 1, 1, tiling.shared_bytes

    def mean_seconds(launches):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(300_000)  # Lets the host get ahead.
        start.record()
        for _ in range(launches):
            call_driver("cuLaunchKernel", function, *geometry, None, parameters, None)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / launches / 1e3

    return min(mean_seconds(6) for _ in range(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the pickle to write")
    parser.add_argument("cases", nargs="*", type=cases.parse)
    parser.add_argument("--sweep", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tilings", type=int, default=6, help="for each case")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    gpu, nvrtc = driver.describe_gpu(0), runtime.nvrtc()

    jobs = []
    with ThreadPoolExecutor() as pool:
        for case in [*options.cases, *suites.sweep(options.sweep, options.seed, MOVED_BYTES)]:
            formula = formula_of(case.sized(MOVED_BYTES))
            for tiling in finalists(candidates(formula, gpu), gpu, count=options.tilings):
                job = pool.submit(compiler.compiled, nvrtc, source.stub(tiling), gpu.capability)
                jobs.append((case.sized(MOVED_BYTES), tiling, job))
    timings = {}
    for case, planned, job in jobs:
        cubin, registers = job.result()
        tiling = with_parts_that_fit(Launch((planned,)), registers, gpu).leader
        timings.setdefault(case, []).append((tiling, seconds_of(tiling, cubin)))
    options.output.write_bytes(pickle.dumps((gpu, timings)))


if __name__ == "__main__":
    main()
