"""`accelerate`: tags a function's equations, so that its products are planned when lowered."""

import functools
import operator
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

import jax
import numpy as np

from jax_sbgemm._compat import backends, tags
from jax_sbgemm._rewrite import hook

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def accelerate(
    f: Callable[_Arguments, _Result], regions: bool = True
) -> Callable[_Arguments, _Result]:
    """Returns `f` with its products, so every `@` and `einsum`, and its small solves run by us.

    `accelerate(f)(*args) == f(*args)` up to rounding, under any transformation, inside or
    outside. Each product keeps its precision, and one that XLA does best stays as it is. Code
    outside `f` compiles as before. `accelerate` does not jit.

    Args:
        f: Any callable. The result has its attributes, and its methods accelerated. If it is a
            pytree, such as an Equinox module, or can be pickled, so is or can the result.
        regions: Whether a small-matrix expression may run as one kernel, with its
            factorizations and solves. If not, only products are planned, one by one.

    Example:
        >>> import jax, jax.numpy as jnp, jax_sbgemm as sb
        >>> @jax.jit
        ... @sb.accelerate
        ... def gram(a):
        ...     return a.mT @ a
        >>> a = jnp.ones((100_000, 16, 16), jnp.int32)
        >>> [plan.route for plan in sb.explain(gram, target="sm_90")(a)]
        ['kernel']
    """
    if not callable(f):
        raise TypeError(
            f"accelerate takes a function, got {type(f).__name__}. Call accelerate(f)(*args)."
        )
    if not isinstance(regions, bool | np.bool_):
        raise TypeError(f"regions must be True or False, got {regions!r}.")
    if obstacle := hook.install():
        _warn_of(obstacle)
        return f
    call = _call_tagged if regions else _call_without_regions
    return _Function(f, call) if jax.tree_util.all_leaves([f]) else _Module(call, f)


class _Function:
    def __init__(self, f: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self.__wrapped__, self._call = f, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return _attribute(name, lambda: (self.__wrapped__, self._call))

    def __repr__(self) -> str:
        option = "" if self._call is _call_tagged else ", regions=False"
        return f"accelerate({self.__wrapped__!r}{option})"

    def __reduce__(self) -> Any:
        """As a decorator's result it has taken its function's name, and is pickled by that."""
        try:
            if operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self:
                return self.__qualname__
        except (AttributeError, KeyError):
            pass
        return accelerate, (self.__wrapped__, self._call is _call_tagged)


@jax.tree_util.register_pytree_node_class
class _Module(jax.tree_util.Partial):
    def __getattr__(self, name: str) -> Any:
        return _attribute(name, lambda: (self.args[0], self.func))

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.args, self.keywords), self.func

    @classmethod
    def tree_unflatten(cls, func: Callable[..., Any], children: Any) -> Self:
        args, keywords = children
        return cls(func, *args, **keywords)


def _attribute(name: str, wrapped: Callable[[], Any]) -> Any:
    """A private one could let JAX, or another library, reach past the wrapper."""
    if name.startswith("_"):
        raise AttributeError(f"an accelerated function has no attribute {name!r}")
    f, call = wrapped()
    value = getattr(f, name)
    is_method = callable(value) and getattr(value, "__self__", None) is f
    return accelerate(value, call is _call_tagged) if is_method else value


def _call_tagged(f: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    return _call(lambda: f(*args, **kwargs), regions=True)


def _call_without_regions(f: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    return _call(lambda: f(*args, **kwargs), regions=False)


def _call(f: Callable[[], _Result], regions: bool) -> _Result:
    if hook.install():
        return f()
    # A mere trace must not start the backends, and the check would.
    if backends.has_started():
        _check_once()
    with tags.tagging(regions=regions):
        return f()


@functools.cache
def _check_once() -> None:
    if obstacle := hook.obstacle():
        _warn_of(obstacle)


def _warn_of(obstacle: str) -> None:
    warnings.warn(hook.remedy(obstacle), RuntimeWarning, stacklevel=3)
