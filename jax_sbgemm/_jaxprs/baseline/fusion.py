"""Finds the arrays around a dot that XLA would never write to memory, and a native call would.

Where a jaxpr does not show whether an array is written anyway, it counts as one that is not.
"""

import functools
from typing import Any

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._ir import Formula
from jax_sbgemm._ir.geometry import find_geometry
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, variables
from jax_sbgemm._jaxprs.dots import dot_formula, formula_of, formula_of_dot, is_product, types
from jax_sbgemm._kernels.calibration import STOCK_SOLVERS
from jax_sbgemm._routes.route import NATIVE_ROUTES
from jax_sbgemm._routes.xla.dots import Fuses, fuses

# These primitives read from memory and write to it, whatever is around them.
_UNFUSED = {
    *("sbgemm", "sbgemm_pair", "sbgemm_region", "sbgemm_ragged", "sbgemm_indexed"),
    *("ffi_call", "pallas_call", "optimization_barrier"),
    *("scan", "while", "cond", "sort", "fft", "conv_general_dilated", "ragged_dot_general"),
    *STOCK_SOLVERS,
}
_SLICES = (lax.slice_p, lax.dynamic_slice_p)
_UPDATES = (lax.dynamic_update_slice_p, lax.scatter_p)
# XLA hands a native call a contiguous slice as it lies, if its size is a multiple of this.
_SLICE_BYTES = 256
_LONGEST_CHAIN = 8


def is_apart(equation: Any) -> bool:
    """Says whether it is priced apart from its neighbours. A product with a vector is not."""
    if equation.primitive is lax.dot_general_p:
        avals = (each.aval for each in equation.invars)
        return _is_dot_apart(*avals, equation.params["dimension_numbers"])
    if is_product(equation):
        return _is_product_apart(types(formula_of(equation)))
    return equation.primitive.name in _UNFUSED or any(jaxprs.inner_jaxprs(equation))


@functools.lru_cache(maxsize=1024)  # The search for regions asks of each dot many times.
def _is_dot_apart(lhs: Any, rhs: Any, numbers: lax.DotDimensionNumbers) -> bool:
    return _is_product_apart(dot_formula(lhs, rhs, numbers, lhs.dtype, "default").with_types())


def _is_product_apart(formula: Formula) -> bool:
    return formula.is_symbolic or not formula.is_product or min(find_geometry(formula).mnk) > 1


class Fusion:
    """`ends_in_memory` says that the jaxpr's arguments and results lie there, as a scan's do."""

    def __init__(self, dataflow: Dataflow, ends_in_memory: bool) -> None:
        self._dataflow, self._ends_in_memory = dataflow, ends_in_memory
        self._routes: dict[core.Var, str] = {}  # Of the results of the products replaced so far.
        self._holds_unfused = functools.cache(lambda jaxpr: any(map(self.is_unfused, jaxpr.eqns)))

    def add_product(self, result: core.Var, route: str) -> None:
        self._routes[result] = route

    def is_made_in_memory(self, variable: core.Var) -> bool:
        if self._routes.get(variable, "xla") != "xla":
            return self._routes[variable] in NATIVE_ROUTES
        producer = self._dataflow.producer(variable)
        return self.is_unfused(producer) if producer else self._ends_in_memory

    def written_out(self, fused: Fuses, formula: Formula, result: core.Var) -> list[int]:
        """The bytes of each such array, among a formula's operands and its result."""
        operands = dict.fromkeys(variables(operand.value for operand in formula.operands))
        if fused is Fuses.ANYTHING:
            arrays = [each for each in (*operands, result) if not self._is_in_memory(each, result)]
            return [size for size in map(_bytes, arrays) if size]
        sizes = [_bytes(each) for each in operands if self._is_prologue(each, fused)]
        if self._has_epilogue(result, fused) and not self.overwrites_operand(formula, result):
            sizes.append(_bytes(result) // self._dots_that_meet(result))
        return [size for size in sizes if size]

    def overwrites_operand(self, formula: Formula, result: core.Var) -> bool:
        """Whether the result is stored into an array of which an operand is a part."""
        update = self._update_by(result)
        sources = (self._whole(operand.value) for operand in formula.operands)
        return bool(update and any(self._whole(update.invars[0]) is each for each in sources))

    def outlasts(self, variable: core.Var, result: core.Var) -> bool:
        """Whether no equation may overwrite it, other than by storing `result` into it.

        XLA would have to copy all of an array that a call might read after that.
        """
        return all(
            consumer is self._update_by(result) or not _overwrites(consumer, variable)
            for consumer in self._dataflow.consumers(variable)
            if consumer
        )

    def _is_in_memory(self, variable: Any, result: core.Var) -> bool:
        """Whether it lies there even if the dot that gives `result` is fused."""
        if isinstance(variable, core.Literal):
            return True
        producer = self._dataflow.producer(variable)
        if variable is not result and self.is_made_in_memory(variable):
            return True
        if producer and variable is not result and self._is_free(producer):
            return self._is_in_memory(producer.invars[0], result)
        consumers = self._dataflow.consumers(variable)
        return any(self.is_unfused(each) if each else self._ends_in_memory for each in consumers)

    def _is_prologue(self, variable: Any, fused: Fuses, length: int = _LONGEST_CHAIN) -> bool:
        """Whether Triton would make it on the fly from what is in memory, sparing a kernel."""
        producer = self._dataflow.producer(variable)
        if not producer or variable in self._routes or fused is Fuses.NOTHING or length == 0:
            return False
        if self._is_free(producer) or producer.primitive.name in views.WHOLE:
            source = producer.invars[0]
            is_unfolded = producer.primitive is lax.transpose_p and self._is_at_hand(source)
            return is_unfolded or self._is_prologue(source, fused, length - 1)
        if self._is_read_twice(variable):
            return False
        if producer.primitive in _SLICES:
            # XLA merges the batch axes first, and a slice of any but the first cannot follow that.
            whole: Any = producer.invars[0].aval
            sources = producer.invars[:1]
            fits = whole.shape[1:-2] == variable.aval.shape[1:-2]
        else:
            sources, fits = producer.invars, self._is_elementwise(producer, fused)
        return fits and all(
            self._is_at_hand(each) or self._is_prologue(each, fused, length - 1) for each in sources
        )

    def _has_epilogue(self, variable: core.Var, fused: Fuses) -> bool:
        """Whether XLA's dot would write what its consumers make of it, sparing a kernel."""
        if self._update_by(variable):
            return True
        for length in range(_LONGEST_CHAIN):
            consumer = self._dataflow.only_consumer(variable)
            if not consumer or self.is_unfused(consumer):
                return length > 0
            others = (each for each in consumer.invars if each is not variable)
            if not self._is_elementwise(consumer, fused) or not all(map(self._is_at_hand, others)):
                return False
            variable = consumer.outvars[0]
        return True

    def _dots_that_meet(self, result: core.Var) -> int:
        """In its only consumer. Just one of them can take that as its epilogue."""
        consumer = self._dataflow.only_consumer(result)
        assert consumer
        rivals = {each for each in variables(consumer.invars) if self._dataflow.only_consumer(each)}
        producers = filter(None, map(self._dataflow.producer, rivals - {result}))
        return 1 + sum(each.primitive is lax.dot_general_p for each in producers)

    def _is_at_hand(self, atom: Any) -> bool:
        """Whether no kernel need run to make it for Triton alone."""
        producer = self._dataflow.producer(atom)
        if not producer or atom in self._routes or self._is_read_twice(atom):
            return True
        if self._is_free(producer):
            return self._is_at_hand(producer.invars[0])
        is_small = producer.primitive is lax.broadcast_in_dim_p or not atom.aval.shape
        return is_small or self.is_unfused(producer)

    def _is_read_twice(self, variable: core.Var) -> bool:
        return len({*map(id, self._dataflow.consumers(variable))}) > 1

    def _update_by(self, variable: core.Var) -> core.JaxprEqn | None:
        """The equation that stores it into a larger array, if that is its only use."""
        consumer = self._dataflow.only_consumer(variable)
        while consumer and consumer.primitive.name in views.WHOLE:
            variable = consumer.outvars[0]
            consumer = self._dataflow.only_consumer(variable)
        is_update = (
            consumer and consumer.primitive in _UPDATES and consumer.invars[0] is not variable
        )
        return consumer if is_update else None

    def _whole(self, atom: Any) -> Any:
        parts = (*views.WHOLE, "slice", "dynamic_slice", "gather")
        while (producer := self._dataflow.producer(atom)) and producer.primitive.name in parts:
            atom = producer.invars[0]
        return atom

    def is_unfused(self, equation: Any) -> bool:
        """Says whether it reads from memory and writes to it, whatever is around it."""
        if equation.primitive is lax.dot_general_p:
            return fuses(types(formula_of_dot(equation))) is not Fuses.ANYTHING
        inner = jaxprs.inner_jaxprs(equation)
        return equation.primitive.name in _UNFUSED or any(map(self._holds_unfused, inner))

    def _is_elementwise(self, equation: Any, fused: Fuses) -> bool:
        """Whether Triton takes it as such. It is told by its shapes, as JAX keeps no list."""
        shapes = [getattr(each.aval, "shape", None) for each in equation.outvars + equation.invars]
        if fused is not Fuses.ELEMENTWISE or None in shapes or len(equation.outvars) != 1:
            return False
        result, *operands = shapes
        fitting = (not each or _broadcasts(each, result) for each in operands)
        return result in operands and all(fitting) and not self.is_unfused(equation)

    @staticmethod
    def _is_free(equation: Any) -> bool:
        """Whether a native call can read its result where its input lies."""
        if not (window := views.window(equation)):
            return equation.primitive.name in views.RESHAPES
        whole, part = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        unit_strides = all(step == 1 for _, step in window)
        aligned = _bytes(equation.outvars[0]) % _SLICE_BYTES == 0
        return whole[1:] == part[1:] and unit_strides and aligned


def _overwrites(equation: Any, variable: core.Var) -> bool:
    """A loop may do so with its carry, which it returns in the same type."""
    if equation.primitive in (lax.while_p, lax.scan_p, lax.cond_p):
        return any(each.aval == variable.aval for each in equation.outvars)
    is_update = equation.primitive in _UPDATES or equation.primitive.name.startswith("scatter")
    return is_update and equation.invars[0] is variable


def _broadcasts(shape: Any, target: Any) -> bool:
    pairs = zip(shape, target, strict=False)
    return len(shape) == len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _bytes(variable: Any) -> int:
    """A scalar counts as nothing."""
    return count_bytes(variable) if variable.aval.shape else 0
