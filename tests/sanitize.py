"""Runs and checks every kernel variant on a GPU, as a program for compute-sanitizer.

It goes straight through the driver. So each buffer is an allocation of its exact size, where XLA
would cut it from a pool, and the sanitizer has none of XLA's own kernels to instrument.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from variants import PAIRS, VARIANTS, assert_formula

from jax_sbgemm._cuda import compiler, driver, libraries, runtime, source
from jax_sbgemm._plan.tiling import PART
from jax_sbgemm._routes import kernel

MAX_DYNAMIC_SHARED_BYTES = 8


def call(name, *arguments):
    status = libraries.open_library(libraries.DRIVER)[name](*arguments)
    assert status == 0, f"{name} failed with CUDA error {status}"


def make(name, *arguments):
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *arguments)
    return made


def cubin(launch, gpu):
    return compiler.compiled(runtime.nvrtc(), source.stub(*launch.tilings), gpu.capability).cubin


def launch_by_driver(formulas, launch, gpu):
    """What the kernel handler does."""
    results = [
        np.zeros((tiling.parts,) * tiling.call.split + formula.shape(formula.labels), formula.dtype)
        for formula, tiling in zip(formulas, launch.tilings, strict=True)
    ]
    operands = [
        np.array(each.value, order="C") for formula in formulas for each in formula.operands
    ]
    words = [each.parts if axis == PART else each.call.extents[axis] for each, axis in launch.axes]
    copies = []
    for array, ((nth, _), buffer) in zip(operands + results, launch.buffers.items(), strict=True):
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        device = make("cuMemAlloc_v2", size)
        call("cuMemcpyHtoD_v2", device, host, size)
        copies.append((host, device, size))
        strides = [0] * launch.first_axis(nth) + [*buffer.strides] + [0] * len(launch.axes)
        words += [device.value, *strides[: len(launch.axes)]]

    function = make("cuModuleGetFunction", make("cuModuleLoadData", cubin(launch, gpu)), b"sbgemm")
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
    arguments = (ctypes.c_int64 * len(words))(*words)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
    geometry = launch.leader.blocks, 1, 1, launch.leader.threads, 1, 1, launch.shared_bytes
    call("cuLaunchKernel", function, *geometry, None, parameters, None)
    for copy in copies[len(operands) :]:
        call("cuMemcpyDtoH_v2", *copy)
    return results


def main():
    jax.config.update("jax_enable_x64", True)
    gpu = driver.describe_gpu(0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", 0))
    kernel._launch = launch_by_driver
    variants = VARIANTS + PAIRS
    launches = [variant.launch(gpu) for variant in variants]
    runtime.nvrtc()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda launch: cubin(launch, gpu), launches))
    for variant, launch in zip(variants, launches, strict=True):
        formulas = variant.formulas()
        for result, formula in zip(
            kernel.run_together(formulas, launch, gpu), formulas, strict=True
        ):
            assert_formula(result, formula)
    print(f"{len(variants)} variants agree with NumPy")


if __name__ == "__main__":
    main()
