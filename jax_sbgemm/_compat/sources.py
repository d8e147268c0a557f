"""Where in a user's code an equation comes from."""

from pathlib import Path
from typing import Any

import jax

RAGGED_DOT = "ragged_dot_general"
# The primitives that `explain` has something to say about.
HEAVY = {
    *("dot_general", "sbgemm", "sbgemm_pair", "sbgemm_ragged", RAGGED_DOT),
    *("conv_general_dilated", "fft"),
    *("cholesky", "lu", "triangular_solve", "eig", "eigh", "geqrf", "qr", "schur", "svd"),
}
_NOT_THE_USERS = tuple(
    f"{each}/" for each in (Path(jax.__file__).parent, Path(__file__).parents[1])
)


def source_line(equation: Any) -> str:
    """As "file.py:12". Empty within a jitted function of JAX's, which is traced on its own."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    own = (each for each in frames if not each.file_name.startswith(_NOT_THE_USERS))
    return next((f"{Path(each.file_name).name}:{each.line_num}" for each in own), "")


def inlined_source(inner: Any, call: Any) -> Any:
    """Of an equation that moves out of a call. A heavy one with no line gets the call's."""
    names = call.source_info.name_stack + inner.source_info.name_stack
    is_lost = inner.primitive.name in HEAVY and not source_line(inner)
    return (call if is_lost else inner).source_info.replace(name_stack=names)
