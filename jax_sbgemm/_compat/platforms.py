"""The platform for which a program is being planned. JAX lets a program differ between them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_planned = ContextVar("platform", default="cuda")


def planned() -> str:
    return _planned.get()


@contextlib.contextmanager
def planning_for(platform: str) -> Iterator[None]:
    token = _planned.set(platform)
    try:
        yield
    finally:
        _planned.reset(token)
