"""JAX's switch on the platform."""

from collections.abc import Sequence


def index_of_cuda(platforms: Sequence[Sequence[str] | None]) -> int | None:
    """Returns what a `platform_index` gives there. None stands for the default, which is last."""
    return next((nth for nth, own in enumerate(platforms) if own is None or "cuda" in own), None)
