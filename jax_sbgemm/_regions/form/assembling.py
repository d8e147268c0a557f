"""Has regions write their results straight into the array that would be joined from them.

That array becomes a target of each, and passes from one to the next. The levels of an associative
scan also read from it what the levels before have written.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from jax_sbgemm._ir import Processor, dtypes
from jax_sbgemm._jaxprs import views
from jax_sbgemm._jaxprs.baseline.fusion import is_apart
from jax_sbgemm._jaxprs.dataflow import Dataflow, count_bytes, without_dead_equations
from jax_sbgemm._jaxprs.flattening import append_traced
from jax_sbgemm._jaxprs.views import Window
from jax_sbgemm._kernels.calibration import overheads
from jax_sbgemm._regions.form.choice import Found, Search, call_of
from jax_sbgemm._regions.form.joins import Join, join_of
from jax_sbgemm._regions.form.retargeting import Spot, may_retarget, retargeted
from jax_sbgemm._regions.targets import best_plan

_MOST_JOINS = 64  # Within one array. Further ones count as pieces.


class _Assembly:
    """One joined array, with the joins within it. Equations are known by their positions."""

    def __init__(
        self, dataflow: Dataflow, regions: Mapping[int, Found], last: int, join: Join
    ) -> None:
        self._dataflow, self._regions, self.base = dataflow, regions, join.base
        self.last, (self.root,) = last, dataflow.equations[last].outvars
        self.spots = dict[core.Var, Spot]()  # Of the arrays that regions reach in it.
        self.copies = collections.defaultdict[int, list[tuple[Any, Spot]]](list)  # XLA's, by join.
        self.joins, self.readers, self.writers = {last}, set[int](), set[int]()
        is_stored = any(not each or is_apart(each) for each in dataflow.consumers(self.root))
        self.saved_bytes = 2 * is_stored * sum(count_bytes(x) for x, _ in join.pieces)
        self._add(last, join, Spot(self.root, views.whole(self.root), False))

    def _add(self, nth: int, join: Join, outer: Spot) -> None:
        dataflow = self._dataflow
        for piece, window in join.pieces:
            spot = Spot(
                self.root, views.within(outer.window, window), outer.adds_zero or join.adds_zero
            )
            maker, readers = dataflow.defined_at.get(piece, -1), dataflow.used_at[piece]
            in_regions = [x for x in readers if self._takes(x, piece)]
            inner = (
                maker >= 0
                and len(self.joins) < _MOST_JOINS
                and join_of(dataflow.equations[maker], dataflow)
            )
            if len(readers) == 1 and self._takes(maker, piece):
                self.spots[piece] = spot
                self.writers.add(maker)
            elif (
                inner
                and not inner.base
                and len(readers) == len(in_regions) + 1
                and (not in_regions or inner.adds_zero or not spot.adds_zero)
            ):
                self.spots[piece] = spot
                self.joins.add(maker)
                self.readers.update(in_regions)
                self.saved_bytes += 2 * count_bytes(piece) * bool(in_regions)
                self._add(maker, inner, spot)
            else:
                self.copies[nth].append((piece, spot))
                self.saved_bytes -= 2 * count_bytes(piece)

    def _takes(self, nth: int, array: core.Var) -> bool:
        """Says whether that equation is a region that can reach the array within another."""
        equations = self._dataflow.equations
        found = self._regions.get(id(equations[nth].params)) if 0 <= nth < len(equations) else None
        return bool(found and may_retarget(found.description, array))

    def is_legal(self) -> bool:
        """An update overwrites its base, so nothing else may read that."""
        dataflow, base = self._dataflow, self.base
        if base and not (isinstance(base, core.Var) and dataflow.only_consumer(base)):
            return False
        is_made_in_time = dataflow.defined_at.get(base, -1) < min(self.writers | self.joins)
        return bool(self.writers) and self.readers <= self.writers and is_made_in_time


class Assembled(NamedTuple):
    jaxpr: core.Jaxpr
    regions: dict[int, Found]


def assemble(jaxpr: core.Jaxpr, regions: dict[int, Found], search: Search) -> Assembled:
    """`regions` are by the `id` of each call's parameters."""
    dataflow, processor, assemblies = Dataflow(jaxpr), search.processor, list[_Assembly]()
    joins = set[int]()
    for nth in reversed(dataflow.positions):
        if nth not in joins and (join := join_of(dataflow.equations[nth], dataflow)):
            own = _Assembly(dataflow, regions, nth, join)
            if own.is_legal() and _pays(own, processor):
                assemblies.append(own)
                joins |= own.joins
    assembled = _rewritten(jaxpr, regions, assemblies, search) if assemblies else None
    is_faster = assembled and _is_faster(assembled.regions, regions, assemblies, processor)
    return assembled if assembled and is_faster else Assembled(jaxpr, regions)


def _pays(own: _Assembly, processor: Processor) -> bool:
    launches = sum(map(len, own.copies.values())) * overheads(processor).launch
    return own.saved_bytes / processor.bandwidth > launches


def _is_faster(
    new: Mapping[int, Found],
    old: Mapping[int, Found],
    assemblies: list[_Assembly],
    processor: Processor,
) -> bool:
    """Strides may slow the regions."""
    after, before = (
        sum(x.plan.seconds(x.problems, processor) for x in y.values()) for y in (new, old)
    )
    return after < before + sum(each.saved_bytes for each in assemblies) / processor.bandwidth


def _rewritten(
    jaxpr: core.Jaxpr, regions: dict[int, Found], assemblies: list[_Assembly], search: Search
) -> Assembled | None:
    equations, found, so_far = list[Any](), dict(regions), {x.root: x.base for x in assemblies}
    touched = collections.defaultdict[int, list[_Assembly]](list)
    for own in assemblies:
        for nth in own.writers | own.joins:
            touched[nth].append(own)
    for nth, equation in enumerate(jaxpr.eqns):
        for root in (x.root for x in touched[nth] if not so_far[x.root]):
            empty = functools.partial(lax.empty, root.aval.shape, root.aval.dtype)
            so_far[root] = append_traced(equations, equation, empty)
        if not touched[nth]:
            equations.append(equation)
        elif old := found.pop(id(equation.params), None):
            spots = {x: spot for own in touched[nth] for x, spot in own.spots.items()}
            targets = {x.root: (so_far[x.root], core.Var(x.root.aval)) for x in touched[nth]}
            description = retargeted(old.description, spots, targets)
            plan = best_plan(description.region, search.processor, old.problems)
            if not plan or plan.stub in search.broken:
                return None
            new = old._replace(plan=plan, description=description)
            equations.append(call := call_of(new, equation, search.processor))
            found[id(call.params)] = new
            so_far |= {root: result for root, (_, result) in targets.items()}
        else:
            (own,) = touched[nth]
            for piece, spot in own.copies[nth]:
                update = functools.partial(_updated, window=spot.window, adds_zero=spot.adds_zero)
                so_far[own.root] = append_traced(
                    equations, equation, update, so_far[own.root], piece
                )
            if nth == own.last:
                equations.append(equation.replace([so_far[own.root]], [own.root], lax.copy_p, {}))
    return Assembled(without_dead_equations(jaxpr.replace(eqns=equations)), found)


def _updated(array: jax.Array, piece: jax.Array, window: Window, adds_zero: bool) -> jax.Array:
    pairs = zip(window, piece.shape, strict=True)
    at = tuple(slice(x, x + (n - 1) * step + 1, step if n > 1 else 1) for (x, step), n in pairs)
    return array.at[at].set(_plus_zero(piece) if adds_zero else piece)


def _plus_zero(x: jax.Array) -> jax.Array:
    """XLA would drop a real addition."""
    if dtypes.is_complex(x.dtype):
        return lax.complex(_plus_zero(x.real), _plus_zero(x.imag))
    return lax.select(x == 0, lax.full_like(x, 0), x)
