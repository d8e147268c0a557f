"""Takes the planner's estimates, or the compiler, out of tests that are about neither."""

from dataclasses import replace

from jax_sbgemm._kernels import compiler
from jax_sbgemm._rewrite import dots

_formula_of_dot = dots.formula_of_dot


def force_route(monkeypatch, route):
    """Gives every accelerated dot to one route, as if it had been asked for by name."""
    monkeypatch.setattr(
        dots, "formula_of_dot", lambda dot: replace(_formula_of_dot(dot), route=route)
    )


def skip_compilation(monkeypatch):
    """For a program that is lowered and never run."""
    monkeypatch.setattr(compiler, "compiled", lambda *_: (b"never run", 0))
