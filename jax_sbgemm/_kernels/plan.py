"""What a kernel family provides, and how its plans reach the handler."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from jax_sbgemm._cuda import runtime
from jax_sbgemm._ir import ArrayType, Formula, Gpu
from jax_sbgemm._kernels import compiler


class Launch(NamedTuple):
    """The results and attributes of a call: see ffi_src/kernel_handler.cc."""

    results: list[ArrayType]
    threads: int
    shared_bytes: int
    axis_of_dimension: list[int]
    item_sizes: list[int]
    fixed_extents: list[int]  # 0 for one that the kernel reads off its buffers.
    block_extents: list[int]  # 0 for an axis that the grid does not run over.
    slices: Sequence[int] = ()
    aliases: Sequence[tuple[int, int]] = ()  # Operands, each with a result that may lie over it.


class Plan(ABC):
    """One way to run formulas as a kernel. `str` describes it for `explain`."""

    @abstractmethod
    def seconds(self, gpu: Gpu) -> float:
        """An estimate."""

    @abstractmethod
    def stub(self) -> str:
        """The source that specialises the family's headers."""

    @abstractmethod
    def launch(self, registers: int, gpu: Gpu) -> Launch:
        """Given the registers that a thread of the compiled kernel takes."""

    def call(self, formulas: Sequence[Formula], gpu: Gpu) -> Sequence[jax.Array]:
        """On the formulas that were planned, now of traced values."""
        operands = [operand.value for formula in formulas for operand in formula.operands]
        return call_kernel(self.stub(), lambda x: self.launch(x, gpu), operands, gpu)


def compile_all(stubs: Sequence[str], gpu: Gpu) -> None:
    """Side by side, into the caches. One that fails does not stop the others."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(compiler.compiled, runtime.nvrtc(), stub, gpu.capability)
            for stub in dict.fromkeys(stubs)
        ]
    for job in jobs:
        job.result()


def call_kernel(
    stub: str, launch_with: Callable[[int], Launch], operands: Sequence[jax.Array], gpu: Gpu
) -> Sequence[jax.Array]:
    """The call carries its cubin. `launch_with` takes the registers of a compiled thread."""
    cubin, registers = compiler.compiled(runtime.nvrtc(), stub, gpu.capability)
    launch = launch_with(registers)
    results = [jax.ShapeDtypeStruct(*each) for each in launch.results]
    under = {result: operand for operand, result in launch.aliases}
    overwritten = [under.get(nth, -1) for nth in range(len(results))] if under else ()
    optional = {"slices": launch.slices, "overwritten": overwritten}
    aliases = dict(launch.aliases)
    return jax.ffi.ffi_call(runtime.KERNEL_TARGET, results, input_output_aliases=aliases)(
        *operands,
        cubin=cubin,
        digest=hashlib.sha256(cubin).hexdigest(),
        threads=np.int32(launch.threads),
        shared_bytes=np.int32(launch.shared_bytes),
        axis_of_dimension=np.array(launch.axis_of_dimension, np.int32),
        item_sizes=np.array(launch.item_sizes, np.int32),
        fixed_extents=np.array(launch.fixed_extents, np.int64),
        block_extents=np.array(launch.block_extents, np.int64),
        **{name: np.array(numbers, np.int64) for name, numbers in optional.items() if numbers},
    )


class Family(NamedTuple):
    """`run` takes formulas of traced values, and the other functions formulas of types."""

    takes: Callable[[Sequence[Formula]], bool]
    # The fastest of its candidates by estimate, or None if it has none.
    best_plan: Callable[[Sequence[Formula], Gpu], Plan | None]
    run: Callable[..., Sequence[jax.Array]] = lambda plan, formulas, gpu: plan.call(formulas, gpu)
    # Why it cannot run them at all, and why `auto` should not take it. Each is empty if no reason.
    refusal: Callable[[Sequence[Formula], Gpu], str] = lambda *_: ""
    objection: Callable[[Sequence[Formula], Gpu], str] = lambda *_: ""
