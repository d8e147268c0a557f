"""Random steps that mix the problems of a batch. Each takes an array and its batch's axis."""

import jax.numpy as jnp
from jax import lax

ROWS = 301  # More than a region copies to its blocks.


def indices(rng, count, rows):
    """Some are negative, repeated or out of range. They come from no constant."""
    at = lax.optimization_barrier(jnp.arange(count, dtype=rng.choice(["int32", "int64"])))
    return at * rng.choice([0, 1, 7, 101]) % (2 * rows + 5) - rows - 2


def rolled(rng, x, axis):
    others = [rng.randrange(x.ndim)] * (rng.random() < 0.3)
    return jnp.roll(x, [rng.randint(-9, 9) for _ in (axis, *others)], [axis, *others])


def shifted(rng, x, axis):
    low, gap, size = rng.randint(-2, 3), rng.choice([0, 0, 1]), x.shape[axis]
    config = [(0, 0, 0)] * x.ndim
    config[axis] = low, -low - gap * (size - 1), gap
    return lax.pad(x, x.dtype.type(rng.choice([0, 0.25])), config)


def spliced(rng, x, axis):
    head, tail = jnp.split(x, [cut := rng.randint(0, x.shape[axis])], axis)
    return jnp.concatenate(
        [tail, rng.choice([head, -head, lax.slice_in_dim(x, 0, cut, 1, axis)])], axis
    )


def gathered(rng, x, axis):
    table = lax.optimization_barrier(jnp.take(x, jnp.arange(ROWS), axis, mode="wrap"))
    at, mode = indices(rng, x.shape[axis], ROWS), rng.choice(["clip", "fill"])
    return jnp.take(table, at, axis, mode=mode, fill_value=0 if mode == "fill" else None)


def scattered(rng, x, axis):
    rows = rng.choice([3, x.shape[axis], ROWS])
    target = jnp.full((*x.shape[:axis], rows, *x.shape[axis + 1 :]), 0.5, x.dtype)
    at = (*[slice(None)] * axis, indices(rng, x.shape[axis], rows))
    return target.at[at].add(x / x.shape[axis], mode=rng.choice(["clip", "drop"]))


def joined(rng, x, axis):
    return jnp.concatenate(
        [lax.slice_in_dim(x, 0, 1, 1, axis) * 2, x / 2][:: rng.choice([1, -1])], axis
    )


def unchanged(rng, x, axis):
    return x


BEFORE = [rolled, shifted, spliced, gathered, unchanged, lambda _, x, axis: jnp.flip(x, axis)]
AFTER = [scattered, scattered, joined, rolled, unchanged]
