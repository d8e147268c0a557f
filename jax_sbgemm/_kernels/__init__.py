"""Our CUDA kernels, a folder for each family. `plan.py` has what a family must provide."""

from collections.abc import Sequence

from jax_sbgemm._ir import Formula
from jax_sbgemm._kernels.geam.search import GEAM
from jax_sbgemm._kernels.pair.search import PAIR
from jax_sbgemm._kernels.plan import Family
from jax_sbgemm._kernels.product.search import PRODUCT

FAMILIES = (PRODUCT, GEAM, PAIR)


def family_of(formulas: Sequence[Formula]) -> Family:
    """The one that computes these formulas in one launch."""
    return next(family for family in FAMILIES if family.takes(formulas))
