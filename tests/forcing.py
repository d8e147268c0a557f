"""Keeps tests of `accelerate` apart from the planner's estimates, which may change."""

from dataclasses import replace

from jax_sbgemm._api import dots, rerouting


def force_route(monkeypatch, route):
    """Gives every accelerated dot to one route, as if it had been asked for by name."""
    monkeypatch.setattr(
        rerouting, "dot_formula", lambda *given: replace(dots.dot_formula(*given), route=route)
    )
