"""What a program is, and what they all make their data with."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Program:
    make: Callable  # Takes the scale of the batch, and gives a function and its arguments.
    x64: bool = False
    is_gradient: bool = False

    def gradient(self):
        """By the first argument, of the sum of the results' squares."""
        return replace(self, is_gradient=True)

    def build(self, scale):
        f, arguments = self.make(scale)

        def loss(*arguments):
            return sum(jnp.sum(x * x.conj()).real for x in jax.tree.leaves(f(*arguments)))

        return jax.grad(loss) if self.is_gradient else f, arguments


def scaled(size, scale):
    return max(2, round(size * scale))


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), float)
