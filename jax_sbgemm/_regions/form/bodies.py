"""The form in which a kernel takes the body of a while loop or a branch."""

from jax.extend import core

from jax_sbgemm._regions.form import opening
from jax_sbgemm._regions.scans.unstacking import without_stacks


def for_kernel(body: core.Jaxpr) -> core.Jaxpr:
    flat = opening.simplified_for_kernel(body)
    unstacked = without_stacks(flat)
    return flat if unstacked is flat else opening.simplified_for_kernel(unstacked)
