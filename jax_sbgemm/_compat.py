"""Every private or version-dependent use of JAX.

A private name is looked up only where it is used, so that no change in JAX can break our import.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend, core
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh

# For `jax.jit`: puts the equations into the caller's jaxpr, beside their neighbours. From 0.11,
# `True` waits until lowering.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# From here, XLA on a CPU makes a fused loop of a small real dot, f32 included.
CPU_LOOPS_OVER_DOTS = jax.__version_info__ >= (0, 12, 2)
# In these, XLA on a CPU may update an array in place by a loop that reads other elements of it.
CPU_OVERWRITES_INPUTS = (0, 11, 1) <= jax.__version_info__ < (0, 12, 2)

TAG = "jax_sbgemm"
_BODY_OF_CALL = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_BODY = _BODY_OF_CALL | {"scan": "jaxpr", "while": "body_jaxpr"}
_MLIR = "jax._src.interpreters.mlir"

_resolved_precisions: dict[tuple[str, str | None], Hashable] = {}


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
    config: Any = jax.config
    key = repr(precision), config.jax_default_matmul_precision
    if key not in _resolved_precisions:
        _resolved_precisions[key] = _precision_of_dot(precision)
    return _resolved_precisions[key]


def _precision_of_dot(precision: Any) -> Hashable:
    vector = jax.ShapeDtypeStruct((1,), np.float32)
    with without_mesh():
        dot = jax.make_jaxpr(lambda x: jax.lax.dot(x, x, precision=precision))(vector)
    (resolved,) = (each.params["precision"] for each in dot.eqns if "precision" in each.params)
    if resolved is None:
        return "highest"
    if type(resolved) in (tuple, list):  # A DotAlgorithm is a named one.
        return max(resolved, key=lambda level: level.value).name.lower()
    if isinstance(resolved, jax.lax.DotAlgorithmPreset):
        return "default" if resolved.name == "DEFAULT" else resolved.name
    return resolved


def without_mesh() -> contextlib.AbstractContextManager:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def has_started() -> bool:
    """Whether JAX has started its backends, after which it takes no more settings for them."""
    return _private("jax._src.xla_bridge", "backends_are_initialized", lambda: True)()


def _private(module: str, name: str, otherwise: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return otherwise


def varying_axes(value: Any) -> frozenset[Hashable]:
    """The shard_map axes along which a value or an abstract value varies."""
    aval = value if isinstance(value, jax.core.ShapedArray) else jax.typeof(value)
    return aval.mat.varying


def is_export(module: mlir.ModuleContext) -> bool:
    return module.lowering_parameters.for_export


def is_partitioned(module: mlir.ModuleContext) -> bool:
    """Whether the compiler will split this operation over devices, unlike within shard_map."""
    axes: Any = module.axis_context
    if hasattr(axes, "num_devices"):
        return axes.num_devices > 1
    return spans_devices(axes.mesh, axes.manual_axes)


def spans_devices(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def device_teams(module: mlir.ModuleContext) -> np.ndarray:
    """A row of device numbers for each instance of the enclosing shard_map, or one of them all."""
    axes: Any = module.axis_context
    if hasattr(axes, "num_devices"):
        return np.arange(axes.num_devices)[None]
    devices = np.arange(axes.mesh.size).reshape(axes.mesh.axis_sizes)
    manual = [nth for nth, name in enumerate(axes.mesh.axis_names) if name in axes.manual_axes]
    devices = np.moveaxis(devices, manual, range(len(manual)))
    return devices.reshape(math.prod(devices.shape[: len(manual)]), -1)


def uses_shardy() -> bool:
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def register_partitioner(target: str, partition: Callable[..., tuple[Any, Any]]) -> None:
    """Has XLA replace each call to `target`, once it knows the shardings.

    `partition(key, grids)` returns what `jax.jit` lowered for one shard, and the grids that this
    needs. There is a grid for each operand and then the result: its devices, with an axis for each
    dimension and a last one for replicas. One that is not split comes as None.

    `custom_partitioning` does the like, but its key is an address, which defeats JAX's persistent
    cache. Raises ImportError, AttributeError or TypeError if this JAX is built otherwise.
    """
    from jax._src import xla_bridge
    from jax._src.lib import xla_client

    sharding_type, replicated = xla_client.HloSharding, xla_client.OpSharding.Type.REPLICATED

    def to_grid(sharding: Any) -> np.ndarray | None:
        if not sharding.is_tiled():
            return None
        if sharding.subgroup_types():
            raise NotImplementedError(f"jax_sbgemm cannot split by {sharding}; use route='xla'.")
        grid = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
        return grid if sharding.replicate_on_last_tile_dim() else grid[..., None]

    def to_sharding(grid: np.ndarray) -> Any:
        if grid.size == grid.shape[-1]:
            return sharding_type.replicate()
        return sharding_type.subgroup_with_device_ordering(grid.astype(np.int64), [replicated])

    def on_partition(_: Any, operands: Any, __: Any, result: Any, key: bytes) -> tuple:
        lowered, grids = partition(key.decode(), [*map(to_grid, (*operands, result))])
        *operands, result = map(to_sharding, grids)
        return mlir.module_to_bytecode(lowered.compiler_ir()), operands, result

    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=target,
        prop_user_sharding=lambda sharding, *_: sharding,
        partition=on_partition,
        infer_sharding_from_operands=lambda *_: None,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def leave_partitioning_to_xla(primitive: core.Primitive) -> None:
    """Under jax 0.12's `jax_partitioning`, a primitive must say so to lower on an explicit mesh."""
    for home, name in (_MLIR, "shard_map_collective_rules"), ("jax._src.core", "collective_rules"):
        _private(home, name, {})[primitive] = lambda *_, **__: None


def check_for_nan(primitive: core.Primitive) -> None:
    """Has `checkify` treat a primitive as it does `dot_general`."""
    if check := _private("jax._src.checkify", "nan_error_check", None):
        rules = _private("jax._src.checkify", "error_checks", {})
        rules[primitive] = functools.partial(check, primitive)


def register_jet(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    _private("jax.experimental.jet", "jet_rules", {})[primitive] = rule


def register_dce(primitive: core.Primitive, rule: Callable[[Any, Any], Any]) -> None:
    """`rule` takes which results are used, and the equation. jax 0.12 passes more between them."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def with_declared_sharding(ctx: mlir.LoweringRuleContext, result: Any) -> Sequence[Any]:
    """Without the constraint, the compiler finds a sharding, and the values are the same."""
    constrain = _private(_MLIR, "lower_with_sharding_in_types", None)
    return [constrain(ctx, result, ctx.avals_out[0]) if constrain else result]


def lower_unsharded(
    function: Callable[..., jax.Array], ctx: mlir.LoweringRuleContext, *operands: Any
) -> Sequence[Any]:
    """Lowers `function` as if there were no mesh, then gives the result its declared sharding.

    The primitive has settled the types, so the rules of the operations inside must not object.
    """
    with without_mesh():
        avals: Any = ctx.avals_in
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        rule = mlir.lower_fun(function, multiple_results=False)
        (result,) = rule(ctx.replace(avals_in=plain), *operands)
    return with_declared_sharding(ctx, result)


def live_jaxpr(closed_jaxpr: Any) -> Any:
    """Without the equations that no result depends on, as lowering sees it."""
    jaxpr = closed_jaxpr.jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def inner_jaxprs(equation: Any) -> Iterator[Any]:
    """Those that run. A linear solve holds three more, for its derivatives."""
    params = equation.params
    is_solve = equation.primitive is jax.lax.linear_solve_p
    return core.jaxprs_in_params({"solve": params["jaxprs"].solve} if is_solve else params)


def plain_body(equation: Any) -> Any:
    """The jaxpr of a call that does nothing but run it, once no more is to be differentiated."""
    name, params = equation.primitive.name, equation.params
    if (
        name not in _BODY_OF_CALL
        or equation.effects
        or set(equation.ctx.xla_metadata or ()) - {TAG}
    ):
        return None
    if name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        layouts = (*params["in_layouts"], *params["out_layouts"])
        if any(isinstance(each, jax.sharding.Sharding) for each in shardings) or any(layouts):
            return None
        if params["compiler_options_kvs"] or getattr(params["inline"], "name", "") == "XLA_LATE":
            return None
    closed = body(equation)
    return None if closed.consts else closed.jaxpr


def body(call: Any) -> Any:
    """The closed jaxpr of a loop, or of a call that `plain_body` takes."""
    return call.params[_BODY[call.primitive.name]]


def with_body(call: Any, closed: Any) -> Any:
    return call.replace(params=call.params | {_BODY[call.primitive.name]: closed})


def live_equations(closed_jaxpr: Any) -> Iterator[Any]:
    """Every equation that the results depend on, those of inner jaxprs included."""

    def walk(jaxpr: Any) -> Iterator[Any]:
        for equation in jaxpr.eqns:
            yield equation
            for inner in inner_jaxprs(equation):
                yield from walk(inner)

    return walk(live_jaxpr(closed_jaxpr))


def shardings(jaxpr: Any) -> Iterator[Any]:
    """Those that inner jits and sharding constraints ask for; some are only placeholders."""
    seen, unvisited = {jaxpr}, [jaxpr]
    while unvisited:
        for equation in unvisited.pop().eqns:
            yield from equation.params.get("in_shardings", ())
            yield from equation.params.get("out_shardings", ())
            yield equation.params.get("sharding")
            unvisited += (new := set(inner_jaxprs(equation)) - seen)
            seen |= new


def weaken(value: jax.Array) -> jax.Array:
    """The same value, promoting as a Python number does."""
    convert = jax.lax.convert_element_type_p
    return convert.bind(value, new_dtype=value.dtype, weak_type=True, sharding=None)


def einsum_with(dot_general: Callable[..., jax.Array], *args: Any, **options: Any) -> jax.Array:
    """`jnp.einsum`, with a hashable function of our own for each product."""
    return jnp.einsum(*args, _dot_general=dot_general, **options)


def is_unreduced(aval: Any) -> bool:
    """Whether a value's type speaks of a sum over devices that is still to come."""
    return any(kind.unreduced or kind.reduced for kind in (aval.sharding.spec, aval.mat))


def is_plain(equation: Any, known: Sequence[str]) -> bool:
    """Whether `known` names all that it asks for, unlike a newer JAX's `reduction_order`."""
    given = {name for name, value in equation.params.items() if value is not None}
    avals = (atom.aval for atom in (*equation.invars, *equation.outvars))
    return given <= {*known, "out_sharding"} and not any(map(is_unreduced, avals))


def needs_partitioning_rule(equation: Any) -> bool:
    """Under jax 0.12's `jax_partitioning`, only JAX's primitives lower on an explicit mesh."""
    with equation.ctx.manager:
        is_on = getattr(jax.config, "jax_partitioning", False)
        return is_on and bool(jax.sharding.get_abstract_mesh().explicit_axes)


def tagging(on: bool = True) -> Any:
    """Tags the equations traced within, and those that any transformation derives from them.

    JAX's caches tell tagged from untagged, so one jitted function can be both in one program.
    """
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(**{TAG: "1" if on else None})


def is_tagged(equation: Any) -> bool:
    return TAG in (getattr(equation.ctx, "xla_metadata", None) or ())


def wrap_lowering(
    rewritten: Callable[[Any, mlir.ModuleContext], contextlib.AbstractContextManager],
) -> None:
    """From now on, each jaxpr is lowered within `rewritten`, as the jaxpr which that gives.

    Raises ImportError, AttributeError or TypeError if this JAX is built otherwise.
    """
    from jax._src.interpreters import mlir as lowering
    from jax._src.xla_metadata_lib import current_xla_metadata

    lower = lowering.jaxpr_subcomp
    if list(inspect.signature(lower).parameters)[:2] != ["ctx", "jaxpr"]:
        raise TypeError("jaxpr_subcomp takes other arguments")
    with tagging():
        tagged = _new_equation()
    if not is_tagged(tagged) or is_tagged(tagged.replace(ctx=_without_tag(tagged.ctx))):
        raise TypeError("equations do not carry XLA metadata")

    @functools.wraps(lower)
    def rewrite_and_lower(ctx: mlir.ModuleContext, jaxpr: Any, *args: Any, **kwargs: Any) -> Any:
        # An eager call lowers within `tagging`, where the dots that rules trace would be tagged.
        within_tagging = TAG in (current_xla_metadata() or ())
        untagging = tagging(False) if within_tagging else contextlib.nullcontext()
        with untagging, rewritten(jaxpr, ctx) as jaxpr:
            return lower(ctx, jaxpr, *args, **kwargs)

    lowering.jaxpr_subcomp = rewrite_and_lower


def untag(jaxpr: Any, *ours: core.Primitive) -> Any:
    """Without the tag, what was not rewritten compiles as it always did.

    Another library's primitive keeps it, for the dots that its lowering rule may trace.
    """
    known = _primitives_of_jax().union(ours)
    contexts = {each: _without_tag(each) for each in {equation.ctx for equation in jaxpr.eqns}}
    equations = [
        each.replace(ctx=contexts[each.ctx])
        if each.primitive in known and is_tagged(each)
        else each
        for each in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=equations)


@functools.cache
def _primitives_of_jax() -> set[core.Primitive]:
    """The public list lacks some, `split` and `shard_map` among them."""
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("jax._src.")]
    values = [value for module in modules for value in vars(module).copy().values()]
    return {value for value in values if isinstance(value, core.Primitive)}


def _without_tag(context: Any) -> Any:
    with context.manager, tagging(False):
        return _new_equation().ctx


def _new_equation() -> Any:
    """An equation takes the context in which it is made."""
    return core.new_jaxpr_eqn([], [], jax.lax.dot_general_p, {}, core.no_effects)
