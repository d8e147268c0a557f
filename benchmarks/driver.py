"""Launches a plan straight through the CUDA driver, as the kernel handler does for XLA."""

import ctypes
import math

from jax_sbgemm._cuda import libraries

MAX_DYNAMIC_SHARED_BYTES = 8


def call(name, *arguments):
    if status := libraries.open_library(libraries.DRIVER)[name](*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def make(name, *arguments):
    made = ctypes.c_void_p()
    call(name, ctypes.byref(made), *arguments)
    return made


def launcher(cubin, launch, shapes, addresses):
    """A function that launches it on buffers of these shapes: the operands, then the results."""
    axes, extents = enumerate(launch.axis_of_dimension), [x or 1 for x in launch.fixed_extents]
    cuts = {
        launch.slices[at]: launch.slices[at + 1 : at + 4] for at in range(0, len(launch.slices), 4)
    }
    buffers, slices = [], []
    for shape, address in zip(shapes, addresses, strict=True):
        own, strides, sizes, first = [next(axes) for _ in shape], [0] * len(extents), {}, 0
        for nth, (place, axis) in enumerate(own):
            start, step, size = cuts.get(place, (0, 1, shape[nth]))
            first += start * math.prod(shape[nth + 1 :])
            if axis >= 0:
                strides[axis] = step * math.prod(shape[nth + 1 :])
                extents[axis] = sizes[axis] = sizes.get(axis, 1) * size
        buffers += [address, *strides]
        slices += [first, math.prod(shape)]
    covered = zip(extents, launch.block_extents, strict=True)
    blocks = math.prod(-(-extent // size) for extent, size in covered if size)
    words = [*extents, *buffers, *slices]
    arguments = (ctypes.c_int64 * len(words))(*words)

    function = make("cuModuleGetFunction", make("cuModuleLoadData", cubin), b"sbgemm")
    call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, launch.shared_bytes)
    geometry = blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes
    parameters = (ctypes.c_void_p * 1)(ctypes.cast(arguments, ctypes.c_void_p))
    return lambda kept=arguments: call(
        "cuLaunchKernel", function, *geometry, None, parameters, None
    )


def seconds(run):
    """Of one launch among several, by the GPU's clock."""
    import torch

    def mean(launches):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(600_000)  # Lets the host get ahead.
        start.record()
        for _ in range(launches):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / launches

    launches = 6 if mean(1) < 1e-3 else 3
    return min(mean(launches) for _ in range(3))
