"""The named sets of cases, and the random sweep."""

import random
from collections.abc import Callable
from dataclasses import replace

from jax_sbgemm._cli.cases import Case, parse
from jax_sbgemm._ir import dtypes

_LARGEST_SWEPT_SIZE = 512


def _cases(**sizes_by_dtype: str) -> list[Case]:
    pairs = sizes_by_dtype.items()
    return [parse(f"{dtype}:{each}") for dtype, sizes in pairs for each in sizes.split()]


def _draw(rng: random.Random, size: Callable[[], int]) -> Case:
    """Any dtype and ops, half with a shared operand, a third with C."""
    name = rng.choice(list(dtypes.SHORT_NAMES.values()))
    sizes = "x".join(str(size()) for _ in "mnk")
    ops = "".join(rng.choices("NTC" if name[0] == "c" else "NT", k=2))
    options = rng.choice(["", "", ":sharedA", ":sharedB"]) + rng.choice(["", "", ":axpy"])
    return parse(f"{name}:{sizes}:{ops}{options}")


def _small_cases(rng: random.Random) -> list[Case]:
    return [_draw(rng, lambda: rng.randint(1, 32)) for _ in range(40)]


SUITES = {
    "standard": _cases(
        f32="3 4 8 16 32 8:TN 32:NT 12x16x14:axpy",
        f64="3 8 16 12x16x14:axpy",
        c64="3 8 16 16:NC",
        c128="3 8",
        i32="16",
        i64="16",
    ),
    "small": _small_cases(random.Random(32)),
    "large": _cases(bf16="128 512", f32="128 512", f64="128 512", c64="128 512"),
    "broad": _cases(
        f32="2 6 12 24 48 64 32x32x30 120x140x35 373x533x242 373x533x242:tf32 4x4x3 3x1x3 16x1x16 "
        "64x1x64 4x4x4096 8:sharedA 8:sharedB 1024x3x3 1x3x3:sharedB 64:sharedB "
        "16x16x264:sharedB 64x64x1500000:TN",
        f64="6 12 24 32 64 8x8x65536:TN 8x64x8:sharedA 64:sharedA",
        c64="32 2x512x2:sharedA 8:CN",
        c128="16 32",
        bf16="4 8 16 32 33 64 373x533x242 64x64x128:sharedB 128:sharedA 128:sharedB",
        i8="16 64 512",
        i16="64",
        i32="4 64 512",
        i64="256",
        u8="512",
        u32="512",
        u64="256",
    ),
}


def sweep(count: int, seed: int, most_bytes: int) -> list[Case]:
    """Sizes and batches are log-uniform."""
    rng = random.Random(seed)

    def log_uniform(most: int) -> int:
        return min(most, int((most + 1) ** rng.random()))

    drawn = (_draw(rng, lambda: log_uniform(_LARGEST_SWEPT_SIZE)) for _ in range(count))
    return [replace(case, batch=log_uniform(case.sized(most_bytes).batch)) for case in drawn]
