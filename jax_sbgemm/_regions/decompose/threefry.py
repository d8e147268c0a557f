"""Threefry-2x32 with 20 rounds: Salmon, Moraes, Dror and Shaw, "Parallel random numbers", 2011.

It is written in the scalar IR, since JAX has no primitive that rotates.
"""

import functools

from jax_sbgemm._regions.ir import Op
from jax_sbgemm._regions.lower.elementwise import mapped
from jax_sbgemm._regions.lower.team import Team, Value
from jax_sbgemm._regions.scalar.code import Scalar
from jax_sbgemm._regions.scalar.opcodes import Opcode

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def lower_threefry(team: Team, op: Op, *operands: Value) -> list[Value]:
    """Where both words are read together, they share their instructions by value numbering."""
    stored = [*map(team.materialized, operands)]
    return [mapped(team, op, stored, functools.partial(_word, nth)) for nth in (0, 1)]


def _word(nth: int, first: Scalar, second: Scalar, x: Scalar, y: Scalar) -> Scalar:
    code, dtype = x.code, x.dtype
    xor = functools.partial(code.apply, Opcode.XOR, dtype)
    keys = first, second, xor(xor(first, second), code.constant(_PARITY, dtype))
    x, y = x + first, y + second
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            x = x + y
            y = xor(code.apply(Opcode.ROTATE_LEFT, dtype, y, immediates=(bits,)), x)
        x, y = x + keys[turn % 3], y + (keys[(turn + 1) % 3] + code.constant(turn, dtype))
    return (x, y)[nth]
