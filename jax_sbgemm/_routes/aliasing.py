"""Keeps XLA from laying a native call's result over one of its operands.

From jaxlib 0.11.2, XLA fuses a custom call with the slices that feed it and with the
`dynamic_update_slice` that stores its result, and passes pointers into the larger arrays. It does
not check them for overlap, so `x.at[1:].set(x[1:] @ x[:-1])` would read and write one buffer. An
optimization barrier ends that fusion. It launches nothing, and leaves operands sliced in place.
XLA's own calls of cuBLAS have the same fault, so the route through XLA is guarded too.
"""

from typing import TypeVar

import jax
from jax import lax

from jax_sbgemm._compat import versions
from jax_sbgemm._ir import Device

_Arrays = TypeVar("_Arrays", jax.Array, dict[int, jax.Array])


def guard_result(result: jax.Array, device: Device) -> jax.Array:
    """Gives a call's result a buffer of its own, unless it is bound for one that nothing reads."""
    return result if device.stacks_result else lax.optimization_barrier(result)


def guard_loop(result: jax.Array, device: Device) -> jax.Array:
    """On a CPU, keeps XLA from running a loop and an update in place as one, if it would."""
    is_exposed = device.platform == "cpu" and versions.CPU_OVERWRITES_INPUTS
    return lax.optimization_barrier(result) if is_exposed else result


def guard_overwritten(operands: _Arrays) -> _Arrays:
    """Has XLA treat each operand that a result overwrites as an array of its own.

    Fused as a slice, it would part from the result. Fused as one with another operand, it would
    not be copied before it is overwritten. XLA merges equal barriers, so a call's operands pass
    through one together, and then through a second, in case the program has the first one too.
    """
    return lax.optimization_barrier(lax.optimization_barrier(operands))
