"""XLA's real GPU compiler: for the GPU if there is one, else for a description of an H100.

Without a GPU it needs the `test-gpu-compiler` extra, and JAX_PLATFORMS=cpu.
"""

import contextlib
import functools
import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

import jax
from forcing import skip_compilation

from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir.device import KNOWN_GPUS, Device
from jax_sbgemm._routes import machine

_H100 = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 79 << 30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}


def is_installed():
    has_plugin = importlib.util.find_spec("jax_cuda13_plugin") is not None
    return has_plugin and jax.config.jax_platforms == "cpu"


@contextlib.contextmanager
def optimizations_on():
    """The other tests turn most of them off where there is no GPU."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


class GpuCompiler:
    def __init__(self, monkeypatch):
        # Nothing runs, so the kernels need not be compiled, nor XLA's products tuned.
        skip_compilation(monkeypatch)
        self.options = {"xla_gpu_autotune_level": 0}
        if jax.default_backend() == "gpu":
            self.devices = jax.devices()
            return
        self.devices = _described_devices()
        wheels = importlib.util.find_spec("nvidia").submodule_search_locations[0]
        self.options["xla_gpu_cuda_data_dir"] = str(Path(wheels, "cu13"))
        monkeypatch.setattr(machine, "describe", lambda name: Device(name, KNOWN_GPUS["sm_90"]))

    def compile(self, f, *arguments, sharding=None, **jit_options):
        """The text of the optimised program."""
        sharding = sharding or jax.sharding.make_single_device_sharding(self.devices[0])
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments]
        with optimizations_on():
            return jax.jit(f, **jit_options).lower(*types).compile(self.options).as_text()


@functools.cache
def _described_devices():
    from jax._src import xla_bridge

    info = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{ {info} }} platform_name: "CUDA" '
        'device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 10 }'
    )
    xla_bridge._discover_and_register_pjrt_plugins()
    topology = xla_bridge._topology_factories["cuda"]("", target_config=config, topology="1x1x4")
    for name in ("kernel", "cublas", "geam"):
        handler = getattr(runtime.native_module(), f"{name}_handler")()
        jax.ffi.register_ffi_target(getattr(runtime, f"{name.upper()}_TARGET"), handler, "CUDA")
    return topology._make_compile_only_devices()


class Instruction(NamedTuple):
    opcode: str
    operands: list
    line: str


def instructions(text):
    """By computation, then by name."""
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            own = computations[header[1]] = {}
        elif found := re.match(r"\s+(?:ROOT )?%(\S+) = .*?[]})] ([a-z-]+)\(([^)]*)\)", line):
            name, opcode, inside = found.groups()
            operands = [int(inside)] if opcode == "parameter" else re.findall(r"%([\w.-]+)", inside)
            own[name] = Instruction(opcode, operands, line)
    return computations


class Call(NamedTuple):
    """A call of ours or of cuBLAS, with the names of the whole buffers that it uses."""

    is_ours: bool
    reads: list
    overwrites: str | None  # The buffer of the operand that its result is declared to lie over.
    stores_into: list  # Those of which XLA hands it a part for a result.
    has_sliced_c: bool

    @property
    def is_unsafe(self):
        overlaps = {self.overwrites, *self.stores_into} & {*self.reads}
        parted = self.overwrites and (self.has_sliced_c or self.stores_into)
        return bool(overlaps or parted)


def calls(text):
    computations = instructions(text)
    callers = {
        called[1]: (each, own)
        for own in computations.values()
        for each in own.values()
        if each.opcode == "fusion" and (called := re.search(r"calls=%([\w.-]+)", each.line))
    }
    return [
        _call(each, own, callers.get(computation))
        for computation, own in computations.items()
        for each in own.values()
        if re.search(r'custom_call_target="(jax_sbgemm_|__cublas)', each.line)
    ]


def _call(call, own, caller):
    def buffer(name):
        if not caller:
            return _behind(name, own, ["bitcast"])
        (number,) = own[_behind(name, own, ["bitcast", "slice", "dynamic-slice"])].operands
        return _behind(caller[0].operands[number], caller[1], ["bitcast"])

    is_ours, operands = "jax_sbgemm_" in call.line, list(call.operands)
    alias = is_ours and re.search(r"output_to_operand_aliasing=\{\{\d*\}: \((\d+)", call.line)
    c = operands.pop(int(alias[1])) if alias else None
    updates = [each for each in own.values() if caller and each.opcode == "dynamic-update-slice"]
    return Call(
        is_ours,
        reads=[*map(buffer, operands)],
        overwrites=c and buffer(c),
        stores_into=[buffer(each.operands[0]) for each in updates],
        has_sliced_c=bool(c and caller and own[_behind(c, own, ["bitcast"])].opcode != "parameter"),
    )


def results_under_two_names(text):
    """The results of our calls that a fusion takes twice, in different shapes."""
    twice = []
    for own in instructions(text).values():
        for fusion in (each for each in own.values() if each.opcode == "fusion"):
            buffers = [_behind(name, own, ["bitcast"]) for name in set(fusion.operands)]
            makers = {x: own[_behind(x, own, ["get-tuple-element"])].line for x in buffers}
            twice += (x for x in makers if buffers.count(x) > 1 and '"jax_sbgemm_' in makers[x])
    return twice


def _behind(name, among, opcodes):
    while among[name].opcode in opcodes:
        name = among[name].operands[0]
    return name
