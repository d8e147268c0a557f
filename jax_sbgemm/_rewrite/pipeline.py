"""The passes over a jaxpr. Lowering carries out their decisions, and `explain` prints them."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jax import lax
from jax.extend import core

from jax_sbgemm._compat import jaxprs, platforms, tags
from jax_sbgemm._ir import Device, Processor
from jax_sbgemm._jaxprs.dataflow import Place
from jax_sbgemm._jaxprs.flattening import flatten, has_products
from jax_sbgemm._jaxprs.simplifying.simplifier import simplify
from jax_sbgemm._primitive import ragged
from jax_sbgemm._regions.form import finding
from jax_sbgemm._regions.form.choice import Found, Search
from jax_sbgemm._rewrite.planning import DeviceOf, Product, plan_tagged_products
from jax_sbgemm._rewrite.ragged import replacing

# Planning takes up to about a millisecond for each, and XLA's own compiler longer still.
MOST_EQUATIONS = 100_000
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


class Target(NamedTuple):
    platform: str
    is_split: bool  # Whether XLA will split the program over devices.
    device: Callable[[], Device]  # It may load CUDA's libraries, so it is called only if needed.
    device_of: DeviceOf  # With how one product is split.


@dataclass(frozen=True)
class Decisions:
    jaxpr: core.Jaxpr  # With the calls of ragged products and of regions. Its dots are still there.
    place: Place
    has_calls: bool = False  # Whether there are any such, or a while loop is rearranged for them.
    ragged: tuple[core.JaxprEqn, ...] = ()
    regions: Mapping[int, Found] = field(default_factory=dict)  # As in a Partition.
    refusals: Mapping[core.Var, str] = field(default_factory=dict)
    products: Mapping[int, Product] = field(default_factory=dict)  # By position.
    loops: tuple["Decisions", ...] = ()  # For the bodies.
    obstacle: str = ""  # Why the jaxpr is left to XLA as a whole.

    @property
    def changes_anything(self) -> bool:
        has_products = any(each.last for each in self.products.values())
        return self.has_calls or has_products or any(x.changes_anything for x in self.loops)

    def all_regions(self) -> Iterator[Found]:
        """Yields those in its loops too."""
        yield from self.regions.values()
        for each in self.loops:
            yield from each.all_regions()


class Pipeline:
    """Plans each jaxpr once, however often it is asked."""

    def __init__(self, target: Target) -> None:
        self._target, self._broken = target, set[str]()
        self.plan = functools.cache(self._plan)

    def avoid(self, stubs: set[str]) -> None:
        """Forgets all decisions, and from now on makes no region with one of these kernels."""
        self._broken |= stubs
        self.plan.cache_clear()

    def _plan(self, jaxpr: core.Jaxpr, place: Place) -> Decisions:
        decisions = Decisions(jaxpr, place)
        if not any(map(tags.is_tagged, jaxpr.eqns)):
            return decisions
        with _rare_collections(), platforms.planning_for(self._target.platform):
            if (count := len(flatten(jaxpr).eqns)) > MOST_EQUATIONS:
                reason = f"a function has {count:,} operations, and the limit is {MOST_EQUATIONS:,}"
                return replace(decisions, obstacle=reason)
            for run in self._simplify, self._ragged, self._regions, self._products, self._loops:
                decisions = run(decisions)
        return decisions

    def _simplify(self, decisions: Decisions) -> Decisions:
        """Inlines and simplifies a jaxpr that has products, so that they meet their neighbours."""
        if not has_products(decisions.jaxpr):
            return decisions
        return replace(decisions, jaxpr=simplify(flatten(decisions.jaxpr), self._target.platform))

    def _ragged(self, decisions: Decisions) -> Decisions:
        if not replacing.may_have_any(given := decisions.jaxpr):
            return decisions
        device = ragged.with_splits(self._target.device(), self._target.is_split)
        jaxpr = replacing.with_ragged_products(given, device, decisions.place)
        old = {*map(id, given.eqns)}
        calls = tuple(each for each in jaxpr.eqns if id(each) not in old)
        return replace(decisions, jaxpr=jaxpr, ragged=calls, has_calls=jaxpr is not given)

    def _regions(self, decisions: Decisions) -> Decisions:
        if not (search := self._search(given := decisions.jaxpr)):
            return decisions
        with platforms.planning_for(self._target.device().platform):
            jaxpr, regions, refusals = finding.with_regions(given, decisions.place, search)
        has_calls = decisions.has_calls or jaxpr is not given
        return replace(
            decisions, jaxpr=jaxpr, regions=regions, refusals=refusals, has_calls=has_calls
        )

    def _products(self, decisions: Decisions) -> Decisions:
        products = plan_tagged_products(decisions.jaxpr, self._target.device_of, decisions.place)
        return replace(decisions, products=products)

    def _loops(self, decisions: Decisions) -> Decisions:
        loops = (x for x in decisions.jaxpr.eqns if x.primitive in (lax.while_p, lax.scan_p))
        bodies = (self.plan(jaxprs.body(each).jaxpr, Place.LOOP) for each in loops)
        return replace(decisions, loops=tuple(bodies))

    def _search(self, jaxpr: core.Jaxpr) -> Search | None:
        """Returns None if the jaxpr cannot have regions."""

        def in_loop(body: core.Jaxpr) -> list[Found]:
            return [*self.plan(body, Place.LOOP).regions.values()]

        target = self._target
        processor = finding.may_have_regions(jaxpr) and finding.usable_processor(target.device())
        if not processor:
            return None
        return Search(processor, target.is_split, self._broken, in_loop)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Planning makes so many objects that Python would walk all of JAX's again and again."""
    usual = gc.get_threshold()[0]
    with contextlib.ExitStack() as stack:
        if 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:
            stack.callback(gc.set_threshold, usual)
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        yield


def plan_for(processor: Processor, program: core.Jaxpr) -> Decisions:
    """Plans a whole program for one processor, which need not be present."""
    device = Device.of(processor)
    target = Target(device.platform, False, lambda: device, lambda *_: device)
    return Pipeline(target).plan(program, Place.PROGRAM)
