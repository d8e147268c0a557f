"""The route through XLA's own product, which takes any formula."""

from jax_sbgemm._routes.route import Route
from jax_sbgemm._routes.xla import cost, lowering

ROUTE = Route(lowering.apply, cost.seconds, cost.host_seconds)
