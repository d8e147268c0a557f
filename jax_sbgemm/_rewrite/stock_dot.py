"""Whether another route should take the place of a plain dot.

XLA cannot fuse across a native call. So an array that XLA's own dot would have computed, or used
up, on the fly must be written out and read again, and the native route has to win that back.
"""

from collections.abc import Sequence

from jax_sbgemm._ir import Formula, Gpu
from jax_sbgemm._kernels.calibration import SLOWEST_SCAN_STEP
from jax_sbgemm._routes import estimates
from jax_sbgemm._routes.choice import Choice
from jax_sbgemm._routes.route import NATIVE_ROUTES
from jax_sbgemm._routes.xla import least_dot_seconds
from jax_sbgemm._routes.xla.dots import Fuses, fuses

# The estimates are rough, so only a clear lead replaces a dot.
LEAST_LEAD = 1.15


def why_it_stays(
    formula: Formula, choice: Choice, gpu: Gpu | None, fused: Fuses, written_out: Sequence[int]
) -> str:
    """Empty if `choice` should replace the dot. `written_out` has each such array's bytes."""
    if choice.lead < LEAST_LEAD:
        return f"{choice.route} would gain too little to replace the dot"
    is_loop = fused is Fuses.ANYTHING
    if choice.seconds is None:
        is_fused = is_loop and written_out and choice.route == "kernel" and not gpu
        return _would_write_out(choice) if is_fused else ""
    if choice.route not in NATIVE_ROUTES:
        return "XLA makes multiplies and a sum of it by itself" if is_loop else ""
    if not is_loop and not written_out:
        return ""
    assert gpu
    ours = choice.seconds + sum(estimates.round_trip_seconds(each, gpu) for each in written_out)
    if least_dot_seconds(formula, gpu, is_loop) >= LEAST_LEAD * ours:
        return ""
    return _would_write_out(choice) if written_out else "XLA's own loop may be as fast"


def _would_write_out(choice: Choice) -> str:
    return f"XLA fuses it with neighbours that {choice.route} would have to write out"


def is_brief_step(dots: Sequence[Formula], gpu: Gpu) -> bool:
    """Whether a loop with these products, as types, waits for its launches and not for them."""
    known = (each for each in dots if each.has_product and not each.is_symbolic)
    seconds = (least_dot_seconds(x, gpu, fuses(x) is Fuses.ANYTHING) for x in known)
    return sum(seconds) < SLOWEST_SCAN_STEP
