"""Readies the handler on first use, and gives it the kernels that calls carry."""

import functools
import hashlib
import threading
from typing import Any, NamedTuple

from jax_sbgemm import _cache, _extension
from jax_sbgemm._cpu import llvm
from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import Cpu

# Raise its version whenever its attributes change: JAX's persistent cache outlives us.
TARGET = "jax_sbgemm_cpu_kernel_v1"

# A compiled program may run at any later time, so none is ever dropped.
_libraries: dict[str, Any] = {}
_compiling, _linking = threading.Lock(), threading.Lock()


class Code(NamedTuple):
    """The attributes by which a call carries its kernel."""

    code: bytes
    processor: str
    digest: str  # Of both.


@functools.cache
def prepare() -> Cpu:
    """Raises NativeError if kernels cannot run."""
    native, cpu = _extension.native_module(), llvm.host()
    native.set_cpu_loader(lambda *attributes: _load(Code(*attributes)))
    _extension.register(TARGET, native.cpu_handler(), "cpu")
    return cpu


@functools.lru_cache(maxsize=1024)
def loaded(source: str, cpu: Cpu) -> Code:
    """Compiles a kernel, through the disk cache. No call of it then has to wait for Python."""
    key = _cache.key(llvm.version(), cpu, source)
    with _compiling:  # llvmlite takes one at a time anyway, and an equal one then finds the cache.
        code = _cache.recall(key, lambda: llvm.compile_module(source, cpu))
    processor = _identity(cpu)
    _load(carried := Code(code, processor, _digest(code, processor)))
    return carried


def _load(carried: Code) -> None:
    """The handler calls it too, for a program that another process compiled."""
    code, processor, digest = carried
    if processor != (own := _identity(llvm.host())):
        theirs, ours = (each.split()[1] for each in (processor, own))
        raise NativeError(
            f"this program was compiled for another processor ({theirs}, and this is {ours} or has "
            "other features); compile it again on this machine"
        )
    if digest != _digest(code, processor):
        raise NativeError("this program's kernel is damaged; compile it again")
    with _linking:
        if digest not in _libraries:
            _libraries[digest] = llvm.link(code, digest)
            _extension.native_module().add_cpu_kernel(digest, _libraries[digest]["sbgemm"])


def _identity(cpu: Cpu) -> str:
    return f"{cpu.triple} {cpu.name} {_cache.key(cpu.features)}"


def _digest(code: bytes, processor: str) -> str:
    return hashlib.sha256(processor.encode() + code).hexdigest()
