"""Batched matrix products for JAX at memory speed, for any shape and dtype."""

from jax_sbgemm._api.explain import explain
from jax_sbgemm._api.gemm import gemm

__all__ = ["explain", "gemm"]
