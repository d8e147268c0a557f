"""Checks the shapes of arguments in MATLAB's layout, (rows, columns, *pages), and names their axes.

As in MATLAB, shapes are matched from the first axis, and a missing one has size 1.
"""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_sbgemm._api.arguments.labelling import batch_labels, with_op
from jax_sbgemm._ir import Operand


class PageLabelling:
    names = "ABC"

    def __init__(self, a: jax.Array, b: jax.Array, c: jax.Array | None, ops: str) -> None:
        arrays = {"A": a, "B": b} if c is None or c.ndim == 0 else {"A": a, "B": b, "C": c}
        for name, array in arrays.items():
            if array.ndim < 2:
                raise ValueError(
                    f"{name} must have the shape (rows, columns, *pages), got {array.shape}. "
                    "Give a vector as one row or one column."
                )
        self._a, self._b = with_op(a, ops[0], "mk"), with_op(b, ops[1], "kn")
        rows, a_k = (a.shape[self._a.labels.index(label)] for label in "mk")
        b_k, columns = (b.shape[self._b.labels.index(label)] for label in "kn")
        if a_k != b_k:
            raise ValueError(
                f"op(A) has {a_k} columns and op(B) has {b_k} rows, but they must be "
                f"equal. Got A of shape {a.shape}, B of shape {b.shape} and transpose={ops!r}; "
                "the layout is (rows, columns, *pages)."
            )
        self._page_shape = _common_pages({name: array.shape[2:] for name, array in arrays.items()})
        self._pages = batch_labels(len(self._page_shape))
        self.labels = "mn" + self._pages
        self.shape = (rows, columns, *self._page_shape)
        self._sizes = dict(zip(self.labels, self.shape, strict=True)) | {"k": a_k}
        if c is not None and not _expands_to(c.shape, self.shape):
            raise ValueError(
                f"C has {c.shape[0]} rows and {c.shape[1]} columns, and op(A) * op(B) has {rows} "
                f"rows and {columns} columns. Each of C's must be the same, or 1."
            )

    def factors(self) -> tuple[Operand, Operand]:
        a, b = self._a, self._b
        return self._label(a, a.labels + self._pages), self._label(b, b.labels + self._pages)

    def addend(self, c: jax.Array) -> Operand:
        return self._label(Operand(c, ""), self.labels)

    def scalar(self, name: str, value: jax.Array, nonzero: bool) -> Operand:
        """One number, or one for each page: `(*pages)`, or MATLAB's `(1, 1, *pages)`."""
        operand = Operand(value, "", nonzero=nonzero)
        if _expands_to(value.shape, self._page_shape):
            return self._label(operand, self._pages)
        if _expands_to(value.shape, (1, 1, *self._page_shape)):
            return self._label(operand, self.labels, shared="mn")
        raise ValueError(
            f"{name} of shape {value.shape} does not match the pages, {self._page_shape}. Give "
            "one number, or one for each page, with the shape (*pages) or (1, 1, *pages)."
        )

    def _label(self, operand: Operand, labels: str, shared: str = "") -> Operand:
        """Names the axes by the first of `labels`. One that expands is dropped instead."""
        kept = {
            axis: label
            for axis, (label, size) in enumerate(zip(labels, operand.value.shape, strict=False))
            if size == self._sizes[label] and label not in shared
        }
        dropped = [axis for axis in range(operand.value.ndim) if axis not in kept]
        value = lax.squeeze(operand.value, dropped)
        return replace(operand, value=value, labels="".join(kept.values()))


def _common_pages(pages: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(shape[::-1] for shape in pages.values()))[::-1]
    except (TypeError, ValueError):
        shapes = ", ".join(f"{shape} in {name}" for name, shape in pages.items())
        raise ValueError(
            f"The pages do not match: {shapes}. Along each axis after rows and columns, the "
            "numbers of pages must be equal, or 1 for a matrix that is shared."
        ) from None


def _expands_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = itertools.zip_longest(shape, target, fillvalue=1)
    return all(size in (1, wanted) for size, wanted in pairs)
