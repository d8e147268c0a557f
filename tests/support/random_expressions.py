"""Random elementwise expressions with masks, cancellation and extreme scales, against stock JAX.

Each has exact steps first, and then inexact ones that cannot cancel. So where stock's result is
finite, a region's must be close to it.
"""

import random
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import region_forcing
from stock_on_gpu import stock_values

COUNT, BATCH = 12, 1000
TOLERANCES = {"float32": 1e-4, "float64": 1e-12}


def mask(rng, x):
    return rng.choice([jnp.greater, jnp.less_equal, jnp.not_equal])(x, 1)


def constant(rng, x):
    """The product of four is in range. Beyond that, XLA would merge them into Inf or 0."""
    far = 2.0 ** (jnp.finfo(x.dtype).maxexp // 4 - 1)
    return rng.choice([0.0, 1.0, -1.0, 2.0, 0.5, 3.0, far, 1 / far])


EXACT = [
    lambda rng, x, y, row: x * y,
    lambda rng, x, y, row: x + y,
    lambda rng, x, y, row: x * x - y * y,
    lambda rng, x, y, row: x * mask(rng, y),
    lambda rng, x, y, row: mask(rng, y).astype(x.dtype) * x,
    lambda rng, x, y, row: x * (row > 0),
    lambda rng, x, y, row: x * row,
    lambda rng, x, y, row: x * constant(rng, x),
    lambda rng, x, y, row: x + constant(rng, x),
    lambda rng, x, y, row: x * 2 + y * 2,
    lambda rng, x, y, row: jnp.where(jnp.abs(x) >= 0, y, x),
    lambda rng, x, y, row: x.astype(rng.choice(["float16", "bfloat16"])).astype(x.dtype),
    lambda rng, x, y, row: x ** rng.choice([0.0, 1.0, 2.0, 2, 3]),
    lambda rng, x, y, row: -x,
]
INEXACT = [
    lambda rng, x, y, row: x / y,
    lambda rng, x, y, row: y / x,
    lambda rng, x, y, row: x / row,
    lambda rng, x, y, row: x / (constant(rng, x) or 7.0),
    lambda rng, x, y, row: x * y,
    lambda rng, x, y, row: x * constant(rng, x),
    lambda rng, x, y, row: x * mask(rng, y),
    lambda rng, x, y, row: 1 / x,
    lambda rng, x, y, row: x / jnp.abs(y) ** 2.5,
    lambda rng, x, y, row: x / jnp.sqrt(y),
    lambda rng, x, y, row: jnp.sqrt(jnp.abs(x)) ** 2,
    lambda rng, x, y, row: x * jnp.log(jnp.abs(y) ** 30.0),
]


@dataclass
class Program:
    name: str
    dtype: str
    lanes: int
    route = "regions"

    def arguments(self):
        """Five for each expression. The last has one number for each problem."""
        rng, limits = np.random.default_rng(0), np.finfo(self.dtype)
        sizes = [1.0, 0.1, 3, 1.25 + limits.eps] * 2 + [0, np.inf, np.nan]
        sizes += [1.1 * float(limits.max) ** power for power in (-0.7, -0.4, 0.4, 0.7, 0.99)]
        shapes = [(BATCH, 2)] * 4 + [(BATCH, 1)]
        values = (rng.choice(sizes, x) * rng.choice([1, 1, -1], x) for x in shapes * COUNT)
        return [each.astype(self.dtype) for each in values]

    def function(self, *arguments):
        return [self.expression(nth, *arguments[5 * nth : 5 * nth + 5]) for nth in range(COUNT)]

    def expression(self, nth, x, *others):
        rng, (*others, row) = random.Random(f"{self.name} {nth}"), others
        steps = rng.choices(EXACT, k=rng.randint(0, 2)) + rng.choices(INEXACT, k=rng.randint(0, 2))
        for step in steps or [rng.choice(EXACT)]:
            x = step(rng, x, others.pop() if others else row, row)
        return -x  # XLA would move a last conversion past the stack that joins them.

    def check(self):
        def joined(*arguments):
            """A product joins them in one region, and is exact."""
            stack = jnp.stack(self.function(*arguments), 1)
            return stack[..., None] @ jnp.ones_like(arguments[0], shape=(BATCH, COUNT, 1, 1))

        arguments = self.arguments()
        results = region_forcing.run(joined, *arguments, lanes=self.lanes, any_start=True)[..., 0]
        stock = stock_values if region_forcing.is_for_gpu() else region_forcing.on_cpu
        expected = np.stack(stock(self.function, *arguments), 1)
        with np.errstate(all="ignore"):
            bound = TOLERANCES[self.dtype] * abs(expected) + np.finfo(self.dtype).tiny
            wrong = np.isfinite(expected) & ~(abs(results - expected) <= bound)
        faults = []
        for nth in np.flatnonzero(wrong.any((0, 2))):
            problem, column = np.argwhere(wrong[:, nth])[0]
            given = [
                x[problem, -1 if column else 0].item() for x in arguments[5 * nth : 5 * nth + 5]
            ]
            values = results[problem, nth, column], expected[problem, nth, column]
            faults.append(f"expression {nth} of {given}: {values[0]} for {values[1]}")
        assert not faults, "\n".join(faults)


def draw(seed, number):
    return Program(f"expressions {seed} {number}", [*TOLERANCES][number % 3 // 2], 1 + number % 2)
