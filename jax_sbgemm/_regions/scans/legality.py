"""Whether a region may take a scan. No other scan is worth rewriting."""

import math
from typing import Any

from jax_sbgemm._compat import jaxprs
from jax_sbgemm._regions.form import starts
from jax_sbgemm._regions.form.graph import Graph
from jax_sbgemm._regions.form.growth import Growth


def count_problems(scan: Any) -> int:
    """Returns the size of its batch, or 0 if no region may take it."""
    graph = Graph(jaxprs.with_equations(jaxprs.body(scan).jaxpr, [scan], scan.outvars))
    batches = starts.batches(graph, 0) if graph.operation(0) else []
    growths = (Growth.of(graph, 0, each) for each in batches)
    return max((math.prod(each.extents) for each in growths if each.members()), default=0)
