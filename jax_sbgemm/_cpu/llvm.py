"""LLVM, through llvmlite. It changes none of LLVM's options, which Numba may share."""

import functools
import platform
from types import ModuleType
from typing import Any

from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir import Cpu

# Without these, LLVM would call library functions for single instructions.
_NEEDED = {"x86_64": ("avx2", "fma", "f16c"), "aarch64": ()}


@functools.cache
def _binding() -> ModuleType:
    """It is imported late, as that takes a while and may fail."""
    try:
        from llvmlite import binding
    except Exception as error:
        raise NativeError(f"llvmlite does not load ({error!r}); reinstall it") from None
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def version() -> str:
    return ".".join(map(str, _binding().llvm_version_info))


@functools.cache
def host() -> Cpu:
    llvm, architecture = _binding(), platform.machine()
    if architecture not in _NEEDED:
        raise NativeError(f"kernels need x86-64 or 64-bit Arm, and this is {architecture}")
    features = llvm.get_host_cpu_features()
    if lacking := [each for each in _NEEDED[architecture] if not features.get(each)]:
        raise NativeError(f"kernels need {' and '.join(lacking)}, which this processor lacks")
    if "sse4a" in features:  # It has no VEX forms, and one among AVX takes hundreds of cycles.
        features["sse4a"] = False
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())


def compile_module(source: str, cpu: Cpu) -> bytes:
    """Returns an object file. The source is optimized already, so only the back end runs."""
    llvm = _binding()
    try:
        machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
            cpu.name,
            cpu.features,
            opt=2,
            reloc="pic",
            codemodel="small",
        )
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = cpu.triple, str(machine.target_data)
        module.verify()
        return machine.emit_object(module)
    except RuntimeError as error:
        raise NativeError(f"LLVM {version()} cannot compile a kernel: {error}") from None


@functools.cache
def _linker() -> Any:
    """Without JITLink, a kernel's constants can land too far from its code, which aborts."""
    return _binding().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(code: bytes, name: str) -> Any:
    """Returns a library, whose item "sbgemm" is an address for as long as it lives."""
    try:
        builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        return builder.export_symbol("sbgemm").link(_linker(), name)
    except RuntimeError as error:
        raise NativeError(f"LLVM {version()} cannot load a kernel: {error}") from None
