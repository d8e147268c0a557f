"""Lists the elementwise primitives that are decomposed, and those that regions refuse."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_sbgemm._regions.decompose import bits
from jax_sbgemm._regions.lower.elementwise import kind_of

Function = Callable[..., jax.Array]

# By name: the kinds of dtype that it takes, as in `FUNCTIONS`, and the function of scalars.
DECOMPOSITIONS: dict[str, tuple[str, Function]] = {
    "nextafter": ("f", bits.nextafter),
    "eq_to": ("bif", bits.eq_to),
    "reduce_precision": ("f", bits.reduce_precision),
    "mulhi": ("i", bits.mulhi),
}
PARAMETERS = {"reduce_precision": ("exponent_bits", "mantissa_bits")}


def decomposition(name: str, dtypes: Sequence[np.dtype]) -> Function | None:
    kinds, function = DECOMPOSITIONS.get(name, ("", None))
    return function if function and kind_of(dtypes[0]) in kinds else None
