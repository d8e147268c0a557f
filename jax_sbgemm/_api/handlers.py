"""`register_handlers`: for a process that runs compiled programs without lowering them."""

from jax_sbgemm._compat import backends
from jax_sbgemm._routes import machine


def register_handlers() -> None:
    """Lets XLA run this library's native calls in an executable that another process compiled.

    Call it before `jax.experimental.serialize_executable.deserialize_and_load`. Nothing else
    needs it, since lowering a product does the same. It starts JAX's backends, and warns of a
    route that a broken installation loses.

    Example:
        >>> import jax_sbgemm as sb
        >>> sb.register_handlers()
    """
    for platform in ("cpu", "cuda")[: 1 + bool(backends.cuda_devices())]:
        machine.warn_of_losses("auto", machine.describe(platform))
