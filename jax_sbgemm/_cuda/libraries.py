"""Finds the CUDA libraries, preferring the very copies that JAX's plugin loaded."""

import ctypes
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax_sbgemm._extension import Missing, NativeError

DRIVER = "libcuda.so.1"
INSTALL_CUDA = (
    "run `pip install '.[cuda13]'` in the checkout, or `'.[cuda12]'` for a driver older than 580 "
    "or a GPU older than sm_75, such as a V100"
)

# Where NVIDIA's wheels put a library under `nvidia/`: by component for CUDA 12, by version since.
_CUDA_12_FOLDERS = {"cublas": "cublas", "nvrtc": "cuda_nvrtc"}


def load(name: str, majors: Sequence[int]) -> ctypes.CDLL:
    """Loads `cublas` or `nvrtc` for the first of the CUDA major versions that has it."""
    for major in majors:
        soname = f"lib{name}.so.{major}"
        try:
            return ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)
        except OSError:
            pass
        try:
            return open_library(next(_wheel_files(name, major), soname))
        except Missing:
            continue
    install = f"run `pip install '.[cuda{majors[0]}]'` in the checkout"
    raise Missing(
        f"lib{name}.so.{majors[0]} was not found; {install if len(majors) == 1 else INSTALL_CUDA}; "
        "or put the CUDA toolkit's libraries on LD_LIBRARY_PATH"
    )


def open_library(path: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        missing = str(error).startswith(f"{path}: cannot open shared object file")
        raise (Missing if missing else NativeError)(f"cannot load {error}") from None


def _wheel_files(name: str, major: int) -> Iterator[str]:
    spec = importlib.util.find_spec("nvidia")
    folder = _CUDA_12_FOLDERS[name] if major == 12 else f"cu{major}"
    for root in (spec and spec.submodule_search_locations) or ():
        path = Path(root, folder, "lib", f"lib{name}.so.{major}")
        if path.exists():
            yield str(path)


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def entry_point(library: ctypes.CDLL, name: str) -> Any:
    try:
        return library[name]
    except AttributeError as error:
        raise NativeError(f"{error}; reinstall the library") from None


def file_of(library: ctypes.CDLL, symbol: str) -> Path:
    """The file that a loaded library came from."""
    info = _SymbolInfo()
    ctypes.CDLL("libdl.so.2").dladdr(entry_point(library, symbol), ctypes.byref(info))
    return Path(os.fsdecode(info.file))
