"""Whether a region may take a scan. No other scan is worth rewriting."""

import math
from typing import Any

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._regions.form import starts
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth
from jax_sbgemm._regions.form.member import Member


def as_member(scan: Any) -> Member | None:
    """Returns what it would be in a region, with the largest batch that it can have."""
    graph = Graph(jaxprs.with_equations(jaxprs.body(scan).jaxpr, [scan], scan.outvars))
    batches = starts.batches(graph, 0) if graph.operation(0) else []
    members = (x for each in batches for x in Growth.of(graph, 0, each).members().values())
    return max(members, key=lambda each: math.prod(each.extents), default=None)


def count_problems(scan: Any) -> int:
    """Returns the size of its batch, or 0 if no region may take it."""
    return math.prod(member.extents) if (member := as_member(scan)) else 0
