"""Runs the native routes without a GPU.

The shipped handlers run on XLA's CPU backend against stand-ins for the driver and cuBLAS, and
each kernel's real source runs as a host program under sanitizers.
"""

import ctypes
import functools
import hashlib
import re
import subprocess
import threading
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_sbgemm._compat import versions
from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir.device import KNOWN_GPUS, Device
from jax_sbgemm._ir.dtypes import SHORT_NAMES
from jax_sbgemm._kernels import compiler
from jax_sbgemm._routes import machine

HERE = Path(__file__).parent
HEADERS = sorted(Path(compiler.__file__).parents[1].rglob("*.cuh"))
# This folder comes first, so that its ptx.cuh stands in for the real one.
INCLUDES = [f"-I{each}" for each in dict.fromkeys([HERE, *(file.parent for file in HEADERS)])]
MEMORY, RACES = "address,undefined", "thread"

_ITEM_SIZES = {short: jnp.dtype(name).itemsize for name, short in SHORT_NAMES.items()}
_ITEM_SIZES["bool"] = 1
# Compiling takes most of the tests' time. Checks as calls compile sooner than inline ones, and
# UBSan's as traps. ASan then names the function. Without the last flag, UBSan says what it found.
_FLAGS = (
    *("-fno-sanitize-recover=all", "--param=asan-instrumentation-with-call-threshold=0"),
    *("-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables", "-fPIC", "-pipe"),
    "-fsanitize-undefined-trap-on-error",
)
_ENTRY = (
    'extern "C" void run_kernel(const void* at) { sbgemm(*static_cast<const Arguments*>(at)); }'
)
# Sanitizers need a fixed address space on recent kernels. A stuck barrier ends in the timeout.
_OPTIONS = "ASAN_OPTIONS=detect_leaks=0:handle_sigill=1 TSAN_OPTIONS=atexit_sleep_ms=0"
_RUN = f"{_OPTIONS} timeout 300 setarch -R"


def compile_host(*arguments, text=None):
    command = ["g++", "-std=c++20", "-fno-strict-aliasing", "-pthread", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


class EmulatedGpu:
    def __init__(self, folder, shared):
        self.folder, self.shared = folder, shared
        self.sanitizer, self._compiling = MEMORY, threading.Lock()
        self.stand_ins = folder / "stand_ins.so"
        files = [HERE / name for name in ("driver.cc", "cublas.cc", "on_cpu.cc")]
        compile_host(
            "-O1", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", *files, "-o", self.stand_ins
        )

        native, library = runtime.native_module(), ctypes.CDLL(self.stand_ins)
        native.open_driver(str(self.stand_ins))
        native.open_cublas(str(self.stand_ins))
        unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        for name in ("kernel", "cublas", "geam"):
            target = getattr(runtime, f"{name.upper()}_TARGET")
            execute = getattr(native, f"{name}_handler")()["execute"]
            ctypes.c_void_p.in_dll(library, f"{name}_handler").value = unwrap(execute, None)
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[f"{name}_on_cpu"]))

    @functools.cached_property
    def _block(self):
        path = self.folder / "block.o"
        flags = "-O2", "-fno-builtin", "-fcf-protection=none"
        compile_host(*flags, "-c", HERE / "block.cc", "-o", path)
        return path

    def _built(self, name, *arguments, text=None):
        """Returns a file that all workers share, and compiles it if none has yet."""
        path, draft = self.shared / f"{self.sanitizer}-{name}", self.folder / "draft"
        with self._compiling:
            if not path.exists():
                flags = f"-fsanitize={self.sanitizer}", *_FLAGS, *INCLUDES
                compile_host(*flags, *arguments, "-o", draft, text=text)
                draft.rename(path)
        return path

    def plug_in(self, monkeypatch, platform=None):
        """With the platform "cuda", `auto` too plans as it would on the GPU."""
        gpu = KNOWN_GPUS["sm_90"]
        monkeypatch.setattr(machine, "describe", lambda name: Device(platform or name, gpu))
        if platform == "cuda":  # The program is still lowered for the CPU.
            monkeypatch.setattr(versions, "CPU_INVERTS_BROADCAST_DIVISORS", False)
        monkeypatch.setattr(compiler, "compiled", lambda _, stub, capability: (self.cubin(stub), 0))

    def cubin(self, stub):
        """What the stand-in driver takes for one: see driver.cc."""
        launcher = self.shared / f"{self.sanitizer}-launcher"
        launcher = (
            launcher if launcher.exists() else self._built("launcher", "-rdynamic", self._block)
        )
        # A library links much sooner than a program.
        options = ["-shared", "-nostdlib", "-xc++", "-"]
        if "region.cuh" in stub:
            header = self._built("functions.h.gch", "-xc++-header", HERE / "functions.h")
            options += "-include", header.with_suffix("")
        name = hashlib.sha256(stub.encode()).hexdigest()
        kernel = self._built(name, *options, text=stub + _ENTRY)

        axes, count = re.search(r"ArgumentsFor<(\d+), (\d+)", stub).groups()
        declared = re.findall(r"struct (\w+) .*Element = (\w+);.*\.buffer = (\d+)", stub)
        written = (int(x) for role, _, x in declared if re.fullmatch(r"D|Partial|Out\d+", role))
        results = len(written := {*written})
        elements = {int(number): element for _, element, number in declared}
        # A region's last operands are its targets, and only the results over them are declared.
        targets = re.findall(
            r"struct Out.*= (?:Packed|Strided).*buffer = (\d+).*total = [1-9]", stub
        )
        for nth, each in enumerate(sorted({*map(int, targets)}, reverse=True), 1):
            elements[min(written) - nth] = elements[each]
        # A lookup's indices are not declared.
        sizes = " ".join(str(_ITEM_SIZES[elements.get(x, "i32")]) for x in range(int(count)))
        has_slices = int("SlicedArgumentsFor" in stub)
        return f"{axes} {count} {results} {has_slices} {sizes} {_RUN} {launcher} {kernel}".encode()
