"""The ways to compute a case: our routes, and what a user could write instead."""

import contextlib
import functools
import importlib.util
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

from jax_sbgemm._api.gemm import gemm
from jax_sbgemm._api.timing import Timed
from jax_sbgemm._cli.cases import Case
from jax_sbgemm._cli.reference import apply_op
from jax_sbgemm._ir import dtypes
from jax_sbgemm._routes.choice import ROUTES

OURS = ("auto", *ROUTES)
JAX_PEERS = ("jnp.matmul", "multiply_sum")
PEERS = (*JAX_PEERS, "torch")

_SUMMED = ("fused", "multiply_sum")
# With every size above the first, or k above the second, multiplying and summing loses by far.
_LARGEST_SUMMED_SIZE, _LONGEST_SUM = 16, 4096
# On a GPU, XLA can spend minutes on one large sum, trying Triton tiles that hold all of k.
_PATIENCE_SECONDS = 15


def product(case: Case, route: Any) -> Callable[..., jax.Array]:
    options = {"transpose": case.ops, "precision": case.precision, **case.scalars}
    return functools.partial(gemm, route=route, **options)


def compile_all(chosen: Sequence[Case], names: Sequence[str]) -> list[dict[str, Compiled]]:
    """For each case, those of the named JAX contenders that take it."""
    # Name by name, so that a case's later contenders find XLA's tuning of its earlier ones.
    jobs = [(case, name) for name in names for case in chosen if name in _functions(case)]
    summed = [job for job in jobs if job[1] in _SUMMED]
    # Its threads are daemons, so a compiler that is given up on does not hold up the exit.
    with ThreadPool() as pool:
        compiled = dict(pool.map(_compile, [job for job in jobs if job not in summed], 1))
        finished = pool.imap_unordered(_compile, summed)
        with contextlib.suppress(multiprocessing.TimeoutError):
            compiled.update(finished.next(_PATIENCE_SECONDS) for _ in summed)
    for case, name in (job for job in summed if job not in compiled):
        print(f"Left out {name} at {case}, which XLA is slow to compile.", file=sys.stderr)
    return [
        {name: function for name in names if (function := compiled.get((case, name)))}
        for case in chosen
    ]


def bind(
    case: Case, compiled: dict[str, Compiled], operands: Sequence[jax.Array], *, with_torch: bool
) -> dict[str, Timed]:
    timed = {name: Timed(functools.partial(each, *operands)) for name, each in compiled.items()}
    if with_torch and (torch_product := _torch_product(case, operands)):
        timed["torch"] = torch_product
    return timed


def _functions(case: Case) -> dict[str, Callable[..., jax.Array]]:
    functions = {route: product(case, route) for route in OURS} | {
        "jnp.matmul": _by_hand(case, functools.partial(jnp.matmul, precision=case.precision)),
        "multiply_sum": _by_hand(case, _multiply_sum),
    }
    hopeless = min(case.m, case.n, case.k) > _LARGEST_SUMMED_SIZE or case.k > _LONGEST_SUM
    return {name: each for name, each in functions.items() if not (hopeless and name in _SUMMED)}


def _compile(job: tuple[Case, str]) -> tuple[tuple[Case, str], Compiled | None]:
    case, name = job
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    try:
        return job, jax.jit(_functions(case)[name]).lower(*types).compile()
    except NotImplementedError:
        return job, None


def _multiply_sum(a: jax.Array, b: jax.Array) -> jax.Array:
    wide = jnp.float32 if dtypes.is_half(a.dtype) else a.dtype
    if a.ndim != b.ndim:
        a, b = (each if each.ndim == 3 else each[None] for each in (a, b))
    terms = a.astype(wide)[..., None] * b.astype(wide)[..., None, :, :]
    return terms.sum(-2, dtype=wide).astype(a.dtype)


def _by_hand(case: Case, multiply: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def function(a: jax.Array, b: jax.Array, c: jax.Array | None = None) -> jax.Array:
        result = multiply(apply_op(a, case.ops[0]), apply_op(b, case.ops[1]))
        return result if c is None else case.scalars["alpha"] * result + case.scalars["beta"] * c

    return function


def _torch_product(case: Case, operands: Sequence[jax.Array]) -> Timed | None:
    """cuBLAS as torch calls it, on the same memory. It has no integer product."""
    if dtypes.is_integer(case.dtype) or jax.default_backend() != "gpu":
        return None
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = case.tf32
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False
    a, b, *c = (torch.from_dlpack(each) for each in jax.block_until_ready(operands))
    a, b = apply_op(a, case.ops[0]), apply_op(b, case.ops[1])
    if c:
        a, b = a.expand(case.batch, -1, -1), b.expand(case.batch, -1, -1)
        call = functools.partial(torch.baddbmm, *c, a, b, **case.scalars)
    else:
        call = functools.partial(torch.matmul, a, b)
    return Timed(call, lambda _: torch.cuda.synchronize())
