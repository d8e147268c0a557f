"""Compiles CUDA source to a cubin."""

import contextlib
import ctypes
from collections.abc import Iterator, Mapping, Sequence

from jax_sbgemm._cuda import libraries
from jax_sbgemm._extension import Missing, NativeError


class Nvrtc:
    def __init__(self, majors: Sequence[int]) -> None:
        self._library = libraries.load("nvrtc", majors)
        self.file = libraries.file_of(self._library, "nvrtcVersion")
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"
        # From 12.9 it may answer from the driver's cache, and then logs nothing about spills.
        self._own_options = ["--no-cache"] if (major.value, minor.value) >= (12, 9) else []
        # Some NVRTC wheels cannot find this sibling of theirs unless it is already loaded.
        with contextlib.suppress(Missing):
            libraries.open_library(str(self.file.with_name(f"libnvrtc-builtins.so.{self.version}")))

    @property
    def identity(self) -> str:
        """The version hides the patch level, which the file's size stands in for."""
        return f"nvrtc {self.version} {self.file.stat().st_size}"

    def compile(
        self, source: str, headers: Mapping[str, str], options: Sequence[str], kind: str = "CUBIN"
    ) -> tuple[bytes, str]:
        """The cubin, or the "PTX", and the compiler's log."""
        options = [*options, *self._own_options]
        program, code = ctypes.c_void_p(), (source.encode(), b"sbgemm.cu")
        includes = len(headers), _strings(list(headers.values())), _strings(list(headers))
        self._call("nvrtcCreateProgram", ctypes.byref(program), *code, *includes)
        try:
            with _locale_kept():
                self._call("nvrtcCompileProgram", program, len(options), _strings(options))
            return self._output(program, kind), self._log(program)
        except NativeError as error:
            raise NativeError(f"{error}\n{self._log(program)}") from None
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _log(self, program: ctypes.c_void_p) -> str:
        return self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := libraries.entry_point(self._library, name)(*arguments):
            describe = libraries.entry_point(self._library, "nvrtcGetErrorString")
            describe.restype = ctypes.c_char_p
            raise NativeError(f"{name} failed with {describe(status).decode()}")


@contextlib.contextmanager
def _locale_kept() -> Iterator[None]:
    """NVRTC 12 leaves its thread in the C locale, where Python's `open` reads only ASCII."""
    use_locale = ctypes.CDLL(None).uselocale
    use_locale.argtypes, use_locale.restype = [ctypes.c_void_p], ctypes.c_void_p
    before = use_locale(None)
    try:
        yield
    finally:
        use_locale(before)


def _strings(strings: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*(string.encode() for string in strings))
