"""The settings under which someone who follows the manual runs it, which are not the tests'."""

import contextlib
from pathlib import Path

import jax

ROOT = Path(__file__).parents[2]

DEFAULTS = {
    "jax_enable_x64": False,
    "jax_numpy_rank_promotion": "allow",
    "jax_disable_most_optimizations": False,
}


@contextlib.contextmanager
def default_settings():
    """Set globally, so that an example can change them as it would in a process of its own."""
    before = {name: jax.config.values[name] for name in DEFAULTS}
    try:
        for name, value in DEFAULTS.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
