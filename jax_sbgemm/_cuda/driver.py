"""Reads a GPU's limits from the CUDA driver."""

import ctypes

from jax_sbgemm._cuda import libraries
from jax_sbgemm._extension import Missing, NativeError
from jax_sbgemm._ir import Gpu

_ATTRIBUTES = {
    "kilohertz": 13,
    "sm_count": 16,
    "memory_kilohertz": 36,
    "memory_bus_bits": 37,
    "major": 75,
    "minor": 76,
    "shared_bytes": 81,
    "double_slowdown": 87,
    "most_blocks": 106,
}
_NO_DEVICE = 100
# The share of the memory's nominal rate that a copy reaches, as measured on an H100.
_COPY_EFFICIENCY = 0.913


def _query(function: str, *arguments: int) -> int:
    try:
        driver = libraries.open_library(libraries.DRIVER)
    except Missing:
        raise Missing(
            f"{libraries.DRIVER} was not found; if there is an NVIDIA GPU, install its driver"
        ) from None
    value = ctypes.c_int()
    status = libraries.entry_point(driver, "cuInit")(0)
    status = status or libraries.entry_point(driver, function)(ctypes.byref(value), *arguments)
    if status == _NO_DEVICE:
        raise Missing("the driver sees no GPU")
    if status:
        raise NativeError(f"the driver's {function} failed with CUDA error {status}")
    return value.value


def version() -> str:
    """The newest CUDA that the driver supports."""
    number = _query("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def describe_gpu(ordinal: int) -> Gpu:
    device = _query("cuDeviceGet", ordinal)
    read = {
        name: _query("cuDeviceGetAttribute", code, device) for name, code in _ATTRIBUTES.items()
    }
    nominal_bandwidth = 2e3 * read["memory_kilohertz"] * read["memory_bus_bits"] / 8
    return Gpu(
        capability=10 * read["major"] + read["minor"],
        sm_count=read["sm_count"],
        shared_bytes=read["shared_bytes"],
        clock=1e3 * read["kilohertz"],
        # A GPU that shares the host's memory reports no rate.
        bandwidth=_COPY_EFFICIENCY * nominal_bandwidth or 2e11,
        double_slowdown=read["double_slowdown"],
        most_blocks=read["most_blocks"],
    )
