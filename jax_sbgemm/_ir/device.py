"""What the planner knows of the machine."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple


class Rates(NamedTuple):
    """An SM's multiply-adds a cycle, at most."""

    single: float  # On the f32 units.
    double: float  # In f64, on the tensor cores where they take it.
    half: float  # On the tensor cores, which take TF32 at half this rate.


# From NVIDIA's data sheets and XLA's table of them. Only sm_90 has been measured.
_RATES = {
    60: Rates(64, 32, 64),
    70: Rates(64, 32, 512),
    75: Rates(64, 2, 512),
    80: Rates(64, 64, 1024),
    86: Rates(128, 2, 512),
    90: Rates(128, 128, 2048),
    100: Rates(128, 64, 4096),
    120: Rates(128, 2, 512),
}
_MEASURED_CAPABILITY = 90


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90.
    sm_count: int
    shared_bytes: int  # Per SM; a block may take all but 1 KiB.
    clock: float  # Hz.
    bandwidth: float  # Bytes per second that a copy reaches.
    double_slowdown: int  # How many f32 operations take the time of one in f64.
    most_blocks: int  # That an SM holds at once.

    @cached_property
    def rates(self) -> Rates:
        """Those of the nearest older architecture, less f64 where the driver says it is cut."""
        rates = _RATES[max((each for each in _RATES if each <= self.capability), default=60)]
        slow_double = rates.single / self.double_slowdown
        return rates._replace(double=slow_double) if self.double_slowdown > 2 else rates

    @property
    def is_measured(self) -> bool:
        return self.capability == _MEASURED_CAPABILITY


@dataclass(frozen=True)
class Cpu:
    """As LLVM names it."""

    triple: str
    name: str
    features: str
    bandwidth: ClassVar[float] = 3e10  # Of one core from the shared cache, in bytes per second.

    @cached_property
    def vector_bytes(self) -> int:
        has = self.features.split(",").__contains__
        return 64 if has("+avx512bw") else 32 if has("+avx2") else 16

    @cached_property
    def dots_bytes(self) -> bool:
        """Whether it has instructions for dot products of bytes, and for any shuffle of them."""
        return {"+avx512bw", "+avx512vnni", "+avx512vbmi"} <= {*self.features.split(",")}

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64

    @property
    def registers(self) -> int:
        return 16 if self.vector_bytes == 32 else 32


Processor = Gpu | Cpu


@dataclass(frozen=True)
class Partition:
    """What lowering can see of how the compiler will split a product over devices."""

    split: str = ""  # The labels that explicit mesh axes split.
    hidden: bool = False  # Whether automatic axes may split any label.
    obstacle: str = ""  # Why a native call might move data, whatever its shapes.


@dataclass(frozen=True)
class Device:
    platform: str
    gpu: Gpu | None = None
    # Why the installation or the program rules a native route out, as (route, reason) pairs.
    unavailable: tuple[tuple[str, str], ...] = ()
    partition: Partition | None = None  # None on one device, as within shard_map.
    alone: bool = False  # Whether the program is known not to be split, on any route.
    cpu: Cpu | None = None  # Only if our kernels can run on it.
    stacks_result: bool = False  # Whether the result goes only into a scan's stacked output.

    @classmethod
    def of(cls, processor: Processor) -> "Device":
        return cls("cpu", cpu=processor) if isinstance(processor, Cpu) else cls("cuda", processor)

    @property
    def processor(self) -> Processor | None:
        return self.gpu or self.cpu


# The GPUs that can be planned for by name. Apart from sm_90, these are data-sheet figures.
KNOWN_GPUS = {
    "sm_80": Gpu(80, 108, 164 << 10, 1.41e9, 1.8e12, 2, 32),
    "sm_86": Gpu(86, 84, 100 << 10, 1.74e9, 0.63e12, 64, 16),
    "sm_89": Gpu(89, 142, 100 << 10, 2.52e9, 0.78e12, 64, 24),
    "sm_90": Gpu(90, 132, 228 << 10, 1.98e9, 3.06e12, 2, 32),
    "sm_100": Gpu(100, 148, 228 << 10, 1.96e9, 7.0e12, 2, 32),
    "sm_120": Gpu(120, 170, 100 << 10, 2.41e9, 1.6e12, 64, 24),
}
