"""Primitives written in terms of simpler ones, in plain JAX."""
