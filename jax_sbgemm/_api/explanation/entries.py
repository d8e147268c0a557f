"""What `explain` says of one product or one region."""

import collections
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, sources, tags
from jax_sbgemm._compat.sources import Source
from jax_sbgemm._ir import ArrayType, Cpu, Formula, Operand, Processor, dtypes
from jax_sbgemm._ir.ragged import GROUPS, ROWS
from jax_sbgemm._jaxprs import baseline
from jax_sbgemm._jaxprs.baseline import Cost
from jax_sbgemm._jaxprs.baseline.kernels import ends_kernel
from jax_sbgemm._jaxprs.dots import formula_of, is_product, types
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._primitive import ragged
from jax_sbgemm._regions.form.choice import Found
from jax_sbgemm._regions.ops import is_heavy
from jax_sbgemm._regions.primitive import region_p
from jax_sbgemm._rewrite.ragged import stock
from jax_sbgemm._routes.choice import Choice

_MOST_NAMES, _MOST_ENDS, _MOST_PRODUCTS = 5, 4, 2  # That are shown of a region.
_JAX_NAMES = {"for": "scan", "switch": "cond"}


class Row(NamedTuple):
    """What is shown. Entries with equal rows share one."""

    what: str
    source: Source
    route: str
    why: str
    why_not: str = ""
    region: str = ""  # What it holds, and where it ends.
    is_loop: bool = False  # Whether it stands for all the fused work in one.


@dataclass(frozen=True)
class Entry:
    row: Row
    cost: Cost  # An estimate, for one run.
    stock: Cost  # The same without this library.
    products: int = 1  # How many plans it stands for.
    is_left: bool = False  # To XLA.
    is_fused: bool = False  # Whether it is work that a region could take.
    runs: int = 1  # In the scans around it.
    is_in_while: bool = False

    def within(self, equation: Any, loop: Row | None, processor: Processor) -> "Entry":
        """Returns it as seen from outside an equation. A loop stands for the fused work in it."""
        row = self.row._replace(source=self.row.source.within(sources.source_of(equation)))
        entry = replace(self, is_in_while=self.is_in_while or equation.primitive is lax.while_p)
        steps = baseline.count_steps(equation)
        if loop and self.is_fused:
            cost = baseline.of_fused_steps(self.cost.times(self.runs), equation, processor)
            return Entry(loop, cost, cost, 0, is_left=True, is_in_while=entry.is_in_while)
        return replace(entry, row=row, runs=self.runs * steps)


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """Counts the equal entries that have no plans, as nested calls can hold exponentially many."""
    planned, runs = [], collections.Counter[Entry]()
    for each in entries:
        if each.products:
            planned.append(each)
        else:
            runs[replace(each, runs=1)] += each.runs
    return planned + [replace(each, runs=count) for each, count in runs.items()]


def of_product(equation: Any, formula: Formula, choice: Choice, processor: Processor) -> Entry:
    plain = formula.with_slices_copied()
    what = f"{_shapes(formula)}\nprecision {formula.precision}"
    entry = _entry(equation, what, choice, (*plain.operands, plain.result), processor)
    if formula.is_symbolic or not formula.is_product or not tags.is_tagged(equation):
        return entry
    stock = baseline.dot_cost(plain, processor)
    return replace(entry, stock=max(stock, entry.cost))


def of_ragged(equation: Any, choice: Choice, processor: Processor) -> Entry:
    formula = ragged.formula_of(equation)
    arrays = formula.a, formula.b, formula.result
    a, b, result = (
        f"{dtypes.type_name(each.value)} {each.labels}{' looked up' * (lookup is not None)}"
        for each, lookup in zip(arrays, formula.lookups, strict=True)
    )
    rows, groups = (f"{x:,}" if isinstance(x, int) else x for x in formula.shape(ROWS + GROUPS))
    what = f"{a}\n@ {b}\n= {result}\n{rows} rows ({ROWS})" + f" in {groups} groups ({GROUPS})" * (
        groups != "1"
    )
    entry = _entry(equation, f"{what}\nprecision {formula.precision}", choice, arrays, processor)
    if isinstance(processor, Cpu):
        return entry
    return replace(entry, stock=max(Cost(stock.seconds_of_xla(equation, processor), 3), entry.cost))


def _entry(
    equation: Any, what: str, choice: Choice, arrays: Iterable[Operand], processor: Processor
) -> Entry:
    others = "\n".join(f"{route}: {reason}" for route, reason in choice.others)
    row = Row(what, sources.source_of(equation), choice.route, choice.reason, others)
    known = (x for x in arrays if all(isinstance(size, int) for size in x.value.shape))
    floor = overheads(processor).launch + sum(each.nbytes for each in known) / processor.bandwidth
    return Entry(row, cost := Cost(choice.seconds or floor, 1), cost)


def of_region(found: Found, number: int, jaxpr: core.Jaxpr, processor: Processor) -> Entry:
    members = [each for member in found.members.values() for each in member.walk()]
    counts = collections.Counter(each.operation.kind for each in members)
    first = sorted(counts, key=lambda x: (not is_heavy(x), -counts[x]))
    held = _some(
        [f"{counts[name]} {_JAX_NAMES.get(name, name)}" for name in first], _MOST_NAMES, ", "
    )
    reasons = (
        "another region" if x.primitive is region_p else f"{x.primitive}: {why}"
        for x, why in found.ends
    )
    ends = (
        _some([*dict.fromkeys(reasons)], _MOST_ENDS, "; ") or "the function's arguments and results"
    )
    text = f"Region {number}, of {found.problems:,} problems, holds {held}. It ends at {ends}."

    heavy = [x.equation for x in members if is_heavy(x.operation.kind) and not x.operation.body]
    loops = [x.equation for x in members if x.operation.kind in ("for", "while")]
    lines = [*map(with_shapes, loops[:1])]
    if heavy:
        lines += (
            _some([*dict.fromkeys(map(with_shapes, heavy))], _MOST_PRODUCTS, "\n"),
            "full precision",
        )
    elif not loops:
        starts = (each.equation for each in members if ends_kernel(each.equation))
        lines = [_some([*dict.fromkeys(map(with_shapes, starts))], _MOST_PRODUCTS, "\n")]
    of_members = map(sources.source_of, [*heavy, *(each.equation for each in members)])
    source = next((each for each in of_members if each.user), Source())
    why = f"in region {number}, which is one kernel with {found.plan}"
    row = Row("\n".join(lines), source, "kernel", why, region=text)
    equations = [each.equation for each in found.members.values()]
    apart = jaxprs.with_equations(jaxpr, equations, found.description.results)
    cost = Cost(found.plan.seconds(found.problems, processor), 1 + len(found.plan.region.sums))
    seconds, launches = baseline.total(apart, processor)
    stock_cost = Cost(max(seconds, cost.seconds + found.saved_seconds), launches)
    return Entry(row, cost, stock_cost, max(counts["product"], 1))


def _some(items: list[str], most: int, separator: str) -> str:
    return separator.join(items[:most] + [f"and {len(items) - most} more"] * (len(items) > most))


def with_shapes(equation: Any) -> str:
    if is_product(equation):
        return " @ ".join(
            dtypes.type_name(x.value) for x in types(formula_of(equation)).terms[0].factors
        )
    if equation.primitive is lax.scan_p:
        return f"a scan of {equation.params['length']} steps"
    if equation.primitive is lax.while_p:
        return "a while loop"
    avals = (each.aval for each in (*equation.invars, *equation.outvars))
    arrays = (x for x in avals if isinstance(getattr(x, "dtype", None), np.dtype) and x.shape)
    return " ".join([str(equation.primitive), *map(dtypes.type_name, itertools.islice(arrays, 1))])


def _shapes(formula: Formula) -> str:
    def show(operand: Operand) -> str:
        array = dtypes.type_name(ArrayType(operand.shape, operand.value.dtype))
        notes = " conjugated" * operand.conjugate + " sliced" * bool(operand.slices)
        return f"{array} {operand.labels}{notes}"

    a, *b = map(show, formula.terms[0].factors)
    addend = [f"+ {show(formula.addend.factors[0])}"] if formula.addend else []
    return "\n".join([a, *(f"@ {each}" for each in b), *addend, f"= {show(formula.result)}"])
