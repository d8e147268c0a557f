"""Every private or version-dependent use of JAX."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src.interpreters.mlir import lower_with_sharding_in_types
from jax._src.lax.lax import canonicalize_precision
from jax.extend import backend, core
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh


def cuda_devices() -> list[Any]:
    """This process's NVIDIA GPUs. Starts JAX's backends."""
    client = backend.backends().get("cuda")
    return client.local_devices() if client else []


def cuda_majors() -> tuple[int, ...]:
    """The major version of JAX's CUDA plugin or, without one, those we know."""
    client = backend.backends().get("cuda")
    version = client and re.search(r"cuda (\d+)", client.platform_version)
    return (int(version[1]) // 1000,) if version else (13, 12)


def default_platform() -> str:
    device = backend.get_default_device()
    return "cuda" if device in cuda_devices() else device.platform


def ffi_version() -> tuple[int, int]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    version = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    return int(version["MAJOR"]), int(version["MINOR"])


def resolve_precision(precision: Any) -> Hashable:
    """As JAX resolves it, except that nothing at all means full precision."""
    resolved = canonicalize_precision(precision)
    if resolved is None:
        return "highest"
    if isinstance(resolved, tuple):
        levels: Any = resolved
        return max(levels, key=lambda level: level.value).name.lower()
    if isinstance(resolved, jax.lax.DotAlgorithmPreset):
        return "default" if resolved.name == "DEFAULT" else resolved.name
    return resolved


def varying_axes(value: Any) -> frozenset[Hashable]:
    """The shard_map axes along which a value or an abstract value varies."""
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return aval.mat.varying


def is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler will split this operation over devices, unlike within shard_map."""
    axes: Any = ctx.module_context.axis_context
    if hasattr(axes, "num_devices"):
        return axes.num_devices > 1
    return spans_devices(axes.mesh, axes.manual_axes)


def spans_devices(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def lower_unsharded(
    function: Callable[..., jax.Array], ctx: mlir.LoweringRuleContext, *operands: Any
) -> Sequence[Any]:
    """Lowers `function` as if there were no mesh, then gives the result its declared sharding.

    The primitive has settled the types, so the rules of the operations inside must not object.
    """
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        avals: Any = ctx.avals_in
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        rule = mlir.lower_fun(function, multiple_results=False)
        (result,) = rule(ctx.replace(avals_in=plain), *operands)
    return [lower_with_sharding_in_types(ctx, result, ctx.avals_out[0])]


def live_equations(closed_jaxpr: Any) -> Iterator[Any]:
    """Every equation that the results depend on, those of inner jaxprs included."""

    def walk(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params):
                yield from walk(inner)

    jaxpr = closed_jaxpr.jaxpr
    return walk(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])
