"""Compiles kernels side by side, before lowering asks for them one at a time."""

import contextlib
from collections.abc import Iterable, Sequence

from jax_sbgemm._ir import Device, Formula, Gpu
from jax_sbgemm._kernels.plan import compile_all
from jax_sbgemm._routes import kernel
from jax_sbgemm._routes.choice import choose, choose_one_launch


def precompile(calls: Iterable[tuple[Sequence[Formula], Device]]) -> None:
    """For what `dispatch.compute_all` will get, as types. Any fault recurs there, and is met."""
    stubs: dict[Gpu, list[str]] = {}
    for formulas, device in calls:
        # A shard's shapes are not known yet.
        if device.gpu and not device.partition:
            with contextlib.suppress(Exception):
                stubs.setdefault(device.gpu, []).extend(_stubs(formulas, device, device.gpu))
    for gpu, own in stubs.items():
        with contextlib.suppress(Exception):
            compile_all(own, gpu)


def _stubs(formulas: Sequence[Formula], device: Device, gpu: Gpu) -> list[str]:
    launches = [formulas]
    if len(formulas) == 1 or not choose_one_launch(formulas, device):
        launches = [[x] for x in formulas if x.has_work and choose(x, device).route == "kernel"]
    return [plan.stub() for each in launches if (plan := kernel.best_plan(each, gpu))]
