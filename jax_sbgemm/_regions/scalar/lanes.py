"""Numbers that differ from lane to lane, and are known when compiling."""

import math

import numpy as np

from jax_sbgemm._regions.scalar.code import BOOL, INDEX, Code, Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode


def per_lane(code: Code, values: np.ndarray) -> Scalar:
    """Returns a scalar that is `values[lane]`."""
    if len(values) == 1 or values[1:].tobytes() == values[:-1].tobytes():
        return code.constant(values[0], values.dtype)
    if values.dtype == BOOL:
        packed = np.packbits(values, bitorder="little").tobytes()
        words = (int.from_bytes(packed[x : x + 8], "little") for x in range(0, len(packed), 8))
        return code.apply(Opcode.LANE_MASK, BOOL, immediates=tuple(words))
    if values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < 1 << 30:
        return _index(code, values.tolist()).converted(values.dtype)
    bits = values.view(f"V{values.itemsize}")
    scalar = code.constant(values[0], values.dtype)
    for other in np.unique(bits[bits != bits[0]]):
        is_it = bits == other
        scalar = per_lane(code, is_it).select(per_lane(code, values[is_it]), scalar)
    return scalar


def per_step(counter: Scalar, values: np.ndarray) -> Scalar:
    """Returns a scalar that is `values[counter]`."""
    code, steps = counter.code, np.arange(len(values))
    if values[1:].tobytes() == values[:-1].tobytes():
        return code.constant(values[0], values.dtype)
    if values.dtype == INDEX and np.array_equal(values, steps):
        return counter
    return code.look_up(values, counter)


def lane_values(scalar: Scalar, lanes: int) -> np.ndarray:
    """Takes a constant, or one of the instructions that depend only on the lane."""
    lane, numbers = np.arange(lanes, dtype=INDEX), scalar.immediates
    if scalar.constant is not None:
        return np.full(lanes, scalar.constant, scalar.dtype)
    if scalar.opcode is Opcode.LANE_MASK:
        return np.array([numbers[x // 64] >> x % 64 & 1 for x in range(lanes)], bool)
    if scalar.opcode is Opcode.LANE_TABLE:
        return np.array(numbers, INDEX)
    fields = zip(numbers[1::3], numbers[2::3], numbers[3::3], strict=True)
    terms = ((lane >> low & mask) * weight for low, mask, weight in fields)
    return sum(terms, np.full(lanes, numbers[0], INDEX))


def _index(code: Code, values: list[int]) -> Scalar:
    """Computes it from the bits of the lane's number if it can, and else reads a table."""
    first, bits = values[0], range(len(values).bit_length() - 1)
    weights = [values[1 << bit] - first for bit in bits]
    sums = [first + sum(weights[b] for b in bits if lane >> b & 1) for lane in range(len(values))]
    if sums != values:
        # The factor stands apart, so that the compiler sees how addresses are aligned.
        factor = math.gcd(*values)
        entry = code.apply(Opcode.LANE_TABLE, INDEX, immediates=tuple(x // factor for x in values))
        return code.apply(Opcode.SCALE, INDEX, entry, immediates=(factor,))
    fields: list[list[int]] = []  # Each has its lowest bit, its width and its weight.
    for bit, weight in zip(bits, weights, strict=True):
        if fields and weight == fields[-1][2] << fields[-1][1]:
            fields[-1][1] += 1
        else:
            fields.append([bit, 1, weight])
    numbers = (each for low, width, x in fields if x for each in (low, 2**width - 1, x))
    return code.apply(Opcode.LANE_FIELDS, INDEX, immediates=(first, *numbers))
