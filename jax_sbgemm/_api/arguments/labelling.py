"""Checks the shapes of the arguments of `gemm` and `geam`, and names their axes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from jax_sbgemm._ir import Operand
from jax_sbgemm._ir.formula import alphabet

_ROW, _COLUMN, _K = "mnk"


class Labelling:
    names: Sequence[str] = "abc"

    def __init__(self, a: jax.Array, b: jax.Array, c: jax.Array | None, ops: str) -> None:
        self._a = _matrix("a", a, ops[0], _ROW + _K)
        self._b = _matrix("b", b, ops[1], _K + _COLUMN)
        a_sizes, b_sizes = _matrix_sizes(self._a), _matrix_sizes(self._b)
        if a_sizes[_K] != b_sizes[_K]:
            raise ValueError(
                f"op(a) has {a_sizes[_K]} columns and op(b) has {b_sizes[_K]} rows, but "
                f"they must be equal. Got a of shape {a.shape}, b of shape {b.shape} and "
                f"transpose={ops!r}; check the order of the operands and their ops."
            )
        sizes = a_sizes | b_sizes
        matrix = {label: sizes[label] for label in _ROW + _COLUMN if label in sizes}

        batches = {"a": a.shape[:-2], "b": b.shape[:-2]}
        if c is not None:
            batches["c"] = c.shape[: max(c.ndim - len(matrix), 0)]
        try:
            self._batch_shape = jnp.broadcast_shapes(*batches.values())
        except (TypeError, ValueError):
            shapes = ", ".join(f"{shape} of {name}" for name, shape in batches.items())
            raise ValueError(
                f"The batch shapes do not broadcast: {shapes}. Counted from the last, the sizes "
                "must be equal or 1; add axes of size 1 where an operand is shared."
            ) from None
        self._batch = batch_labels(len(self._batch_shape))
        self.labels = self._batch + "".join(matrix)
        self.shape = (*self._batch_shape, *matrix.values())
        if c is not None and not _broadcasts_to(c.shape, self.shape):
            raise ValueError(
                f"c of shape {c.shape} does not broadcast to the result's shape {self.shape}. "
                "Its rows and columns must be those of op(a) @ op(b), or 1."
            )

    def factors(self) -> tuple[Operand, ...]:
        return self._with_batch(self._a), self._with_batch(self._b)

    def addend(self, c: jax.Array) -> Operand:
        return _broadcast(Operand(c, ""), self.labels, self.shape)

    def scalar(self, name: str, value: jax.Array, nonzero: bool) -> Operand:
        if not _broadcasts_to(value.shape, self._batch_shape):
            raise ValueError(
                f"{name} of shape {value.shape} does not broadcast to the batch shape "
                f"{self._batch_shape}. Give one number, or one for each matrix with no axes for "
                "rows and columns."
            )
        return self._with_batch(Operand(value, "", nonzero=nonzero))

    def _with_batch(self, operand: Operand) -> Operand:
        return _broadcast(operand, self._batch, self._batch_shape)


class GeamLabelling(Labelling):
    """A product with no second factor, whose addend is called b and has an op."""

    names = ("a", "", "b")

    def __init__(self, a: jax.Array, _: None, b: jax.Array | None, ops: str) -> None:
        if a.ndim == 0:
            raise ValueError(
                "a must be a vector or have the shape (*batch, rows, columns), got a scalar. "
                "To add a number to every element, pass it as b."
            )
        self._value, self._ops = a, ops
        pairs = zip((a, b), ops, strict=True)
        shapes = [_after_op(each.shape, op) for each, op in pairs if each is not None]
        try:
            self.shape = jnp.broadcast_shapes(*shapes)
        except (TypeError, ValueError):
            raise ValueError(
                f"op(a) has the shape {shapes[0]} and op(b) has {shapes[1]}, with "
                f"transpose={ops!r}, and they do not broadcast. Counted from the last, the sizes "
                "must be equal or 1; check the ops."
            ) from None
        self._batch_shape = self.shape[:-2]
        self._batch = batch_labels(len(self._batch_shape))
        self.labels = self._batch + (_ROW + _COLUMN)[-len(self.shape) :]

    def factors(self) -> tuple[Operand, ...]:
        return (self._operand(self._value, self._ops[0]),)

    def addend(self, c: jax.Array) -> Operand:
        return self._operand(c, self._ops[1])

    def _operand(self, value: jax.Array, op: str) -> Operand:
        axes_op = "N" if value.ndim < 2 else op
        labels = "".join(_after_op(tuple(self.labels), axes_op))
        return _broadcast(with_op(value, op, ""), labels, _after_op(self.shape, axes_op))


def _after_op(axes: tuple, op: str) -> tuple:
    return axes if op == "N" else axes[:-2] + axes[-2:][::-1]


def batch_labels(count: int) -> str:
    names = (label for label in alphabet() if label not in _ROW + _COLUMN + _K)
    return "".join(itertools.islice(names, count))


def _matrix(name: str, value: jax.Array, op: str, labels: str) -> Operand:
    """Labels the last two axes, or the one of a vector."""
    if value.ndim == 0:
        raise ValueError(
            f"{name} must be a vector or have the shape (*batch, rows, columns), got a scalar. "
            "To scale a product, pass it as alpha."
        )
    return with_op(value, op, _K if value.ndim == 1 else labels)


def with_op(value: jax.Array, op: str, labels: str) -> Operand:
    """`labels` name the axes of op(value)."""
    conjugate = op == "C" and jnp.iscomplexobj(value)
    return Operand(value, labels if op == "N" else labels[::-1], conjugate)


def _matrix_sizes(operand: Operand) -> dict[str, int]:
    return dict(zip(operand.labels, operand.value.shape[-2:], strict=True))


def _broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _broadcast(operand: Operand, labels: str, shape: tuple[int, ...]) -> Operand:
    """Names the leading axes by the last of `labels`. One that broadcasts is dropped instead."""
    count = operand.value.ndim - len(operand.labels)
    first = len(labels) - count
    dropped = [axis for axis in range(count) if operand.value.shape[axis] != shape[first + axis]]
    kept = "".join(labels[first + axis] for axis in range(count) if axis not in dropped)
    return replace(operand, value=lax.squeeze(operand.value, dropped), labels=kept + operand.labels)
