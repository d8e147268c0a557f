"""The plan of a region, for either kind of processor."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jax_sbgemm._ir import Cpu, Processor
from jax_sbgemm._regions.cpu import formulas  # noqa: F401  It adds itself to the kernel route.
from jax_sbgemm._regions.cpu import plan as cpu
from jax_sbgemm._regions.cuda import search
from jax_sbgemm._regions.ir import Region


class Plan(Protocol):
    """Its methods take the processor that it was made for."""

    @property
    def region(self) -> Region: ...
    @property
    def stub(self) -> str: ...
    @property
    def is_long(self) -> bool: ...
    @property
    def is_teamed(self) -> bool: ...
    def seconds(self, problems: int, processor: Any, /) -> float: ...
    def compile(self, processor: Any, /) -> None: ...
    def call(
        self,
        operands: Sequence[jax.Array],
        shapes: Sequence[Any],
        problems: int,
        processor: Any,
        aliases: Any,
        /,
    ) -> Sequence[jax.Array]:
        """Returns the results, in those shapes or flat, and then the parts of each sum."""


def best_plan(region: Region, processor: Processor, problems: int) -> Plan | None:
    if isinstance(processor, Cpu):
        return cpu.best_plan(region, processor, problems)
    return search.best_plan(region, processor, problems)
