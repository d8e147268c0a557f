"""What the primitive computes, with every axis named by a label as in einsum.

A formula is a sum of at most two terms, `alpha * a * b + beta * c`. A label that the result
lacks is summed over; a label that an operand lacks is a stride of 0. So an op, a vmapped axis and
the batch sum in a gradient are all choices of labels.
"""

import itertools
import math
import string
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


class Slice(NamedTuple):
    label: str
    start: int
    step: int
    size: int


@dataclass(frozen=True)
class Operand:
    value: Any  # Anything with a shape and a dtype; None in the primitive's parameter.
    labels: str
    conjugate: bool = False
    nonzero: bool = False  # A scalar known to need no zero rule.
    real: bool = False  # A scalar known to have no imaginary part, whatever its type.
    # Of the value, if the operand is only a part of it. They come with lowering, so no rule of
    # differentiation, batching or sharding meets them.
    slices: tuple[Slice, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.slices:
            return self.value.shape
        return tuple(each.size for each in self.all_slices)

    @property
    def all_slices(self) -> list[Slice]:
        """One for each label."""
        given = {each.label: each for each in self.slices}
        sizes = zip(self.labels, self.value.shape, strict=True)
        return [given.get(label, Slice(label, 0, 1, size)) for label, size in sizes]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.value.dtype.itemsize

    @property
    def start(self) -> int:
        """Its first element's place in the value."""
        return sum(each.start * self._stride_of_value(each.label) for each in self.slices)

    def stride(self, label: str) -> int:
        step = math.prod(each.step for each in self.slices if each.label == label)
        return step * self._stride_of_value(label)

    def _stride_of_value(self, label: str) -> int:
        return math.prod(self.value.shape[self.labels.index(label) + 1 :])

    def conjugated(self) -> Self:
        return replace(self, conjugate=not self.conjugate)


@dataclass(frozen=True)
class Term:
    """`scale` times the product of one or two factors, and zero wherever `scale` is."""

    factors: tuple[Operand, ...]
    scale: Operand | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.factors if self.scale is None else (*self.factors, self.scale)

    @property
    def labels(self) -> str:
        return unique("".join(operand.labels for operand in self.operands))

    def with_operands(self, operands: Iterable[Operand]) -> "Term":
        rest = iter(operands)
        factors = tuple(itertools.islice(rest, len(self.factors)))
        return Term(factors, None if self.scale is None else next(rest))


@dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]  # Only the first may have two factors, and only then may it sum.
    labels: str
    dtype: np.dtype
    accumulator: np.dtype
    precision: Hashable = "highest"  # "default", "high", a preset's name, or a DotAlgorithm.
    route: str = "auto"
    from_geam: bool = False

    def __repr__(self) -> str:
        def show(operand: Operand) -> str:
            slices = "".join(f", {x.label} from {x.start} by {x.step}" for x in operand.slices)
            return f"{'conj' * operand.conjugate}[{operand.labels}{slices}]"

        terms = " + ".join("*".join(map(show, term.operands)) for term in self.terms)
        return f"[{self.labels}] = {terms}, precision={self.precision}, route={self.route}"

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(operand for term in self.terms for operand in term.operands)

    @property
    def sizes(self) -> dict[str, int]:
        axes = (zip(operand.labels, operand.shape, strict=True) for operand in self.operands)
        return dict(itertools.chain.from_iterable(axes))

    @property
    def result(self) -> Operand:
        return Operand(ArrayType(self.shape(self.labels), self.dtype), self.labels)

    @property
    def summed(self) -> str:
        return without(self.terms[0].labels, self.labels)

    @property
    def term_count(self) -> int:
        """Of all the sums together."""
        return self.extent(self.labels + self.summed)

    @property
    def is_product(self) -> bool:
        return len(self.terms[0].factors) == 2

    @property
    def is_geam(self) -> bool:
        """Whether it gets a route with no product. What `gemm`'s rules scale or add does not."""
        return self.from_geam and not self.is_product

    @property
    def has_product(self) -> bool:
        """Whether there is anything to multiply."""
        return self.is_product and 0 not in self.sizes.values()

    @property
    def has_work(self) -> bool:
        """Whether there is anything for a route to do, beyond scaling C."""
        return (self.is_product or self.is_geam) and 0 not in self.sizes.values()

    @property
    def is_symbolic(self) -> bool:
        return any(not isinstance(size, int) for size in self.sizes.values())

    @property
    def is_weighted(self) -> bool:
        """Whether the product's scale varies within its sum, as in a shared operand's gradient."""
        scale = self.terms[0].scale
        return scale is not None and self.extent(within(scale.labels, self.summed)) != 1

    @property
    def labels_spread_by_weight(self) -> str:
        """Those along which a factor would be copied out, to move such a scale into the factors."""
        product = self.terms[0]
        if product.scale is None or not self.is_weighted:
            return ""
        missing = (without(product.scale.labels, factor.labels) for factor in product.factors)
        by_carrier, by_other = sorted(missing, key=len)
        spread = unique(by_carrier + within(by_other, self.labels))
        return "".join(label for label in spread if self.extent(label) != 1)

    @property
    def addend(self) -> Term | None:
        return self.terms[1] if len(self.terms) == 2 else None

    def shape(self, labels: str) -> tuple[int, ...]:
        sizes = self.sizes
        return tuple(sizes[label] for label in labels)

    def extent(self, labels: str) -> int:
        return math.prod(self.shape(labels))

    def with_operands(self, operands: Iterable[Operand]) -> Self:
        rest = iter(operands)
        return replace(self, terms=tuple(term.with_operands(rest) for term in self.terms))

    def with_values(self, values: Iterable[Any]) -> Self:
        pairs = zip(self.operands, values, strict=True)
        return self.with_operands(replace(operand, value=value) for operand, value in pairs)

    def with_types(self, values: Iterable[Any] | None = None) -> Self:
        """The hashable form that the planner takes."""
        values = (operand.value for operand in self.operands) if values is None else values
        return self.with_values(ArrayType(value.shape, value.dtype) for value in values)

    def with_slices_copied(self) -> Self:
        """A formula of types, as the routes see it that read no slice in place."""
        return self.with_operands(
            replace(each, value=ArrayType(each.shape, each.value.dtype), slices=())
            for each in self.operands
        )

    def fresh_label(self) -> str:
        taken = "".join(term.labels for term in self.terms)
        return next(label for label in alphabet() if label not in taken)


def alphabet() -> Iterator[str]:
    yield from string.ascii_letters
    yield from map(chr, itertools.count(0x100))


def unique(labels: str) -> str:
    return "".join(dict.fromkeys(labels))


def without(labels: str, unwanted: str) -> str:
    return "".join(label for label in labels if label not in unwanted)


def within(labels: str, wanted: str) -> str:
    return "".join(label for label in labels if label in wanted)
