"""Has a function run as regions whatever the estimates say, with a given number of lanes."""

import contextlib

import jax
import numpy as np
import pytest

import jax_sbgemm as sb
from jax_sbgemm._ir import Cpu
from jax_sbgemm._regions import checks, targets
from jax_sbgemm._regions.cpu import plan as cpu_plan
from jax_sbgemm._regions.cpu.plan import Kind
from jax_sbgemm._regions.cuda import cost, search
from jax_sbgemm._regions.cuda.plan import draft
from jax_sbgemm._regions.form import alternative, assembling, choice, finding, starts
from jax_sbgemm._regions.ops import is_view
from jax_sbgemm._regions.scalar import checks as scalar_checks
from jax_sbgemm._regions.scalar.code import TooLong
from jax_sbgemm._routes import machine

# Longer than the planner's. Beyond it a kernel can take minutes to compile, so the region is cut.
LONGEST_CODE = 13_000


@contextlib.contextmanager
def forced(lanes=None, batch=None, compact=False, prefetches=False, nests=False):
    """Gives the list of the regions that get lowered. With `batch`, the size of the batch axis,
    any equation may start one. Both IRs of each are verified. On a CPU, more lanes than one ask for
    a kernel by rows, and `compact` for a looped one. If it `nests`, an inner axis joins the batch
    wherever one can."""
    regions, find, count, lower = [], finding.with_regions, cost.count_work, cpu_plan.lower

    def with_regions(*arguments):
        partition = find(*arguments)
        regions.extend(partition.regions.values())
        return partition

    def batches(graph, nth):
        operation, equation = graph.operation(nth), graph.equations[nth]
        if not operation or graph.is_constant(nth) or is_view(operation.kind):
            return []
        pairs = zip(operation.labels[-1], equation.outvars[-1].aval.shape, strict=True)
        return [[label] for label, size in pairs if size == batch and label is not None]

    def innermost(chooser, found):
        growths = chooser._growth.nested(found.members)
        inner = (choice.choose(chooser._graph, each, chooser._search) for each in growths)
        return next(filter(None, inner), found) if not chooser._search.is_split else found

    def count_work(region, program):
        checks.verify(region)
        scalar_checks.verify(program)
        return count(region, program)

    def lower_for_cpu(*arguments):
        scalar_checks.verify(program := lower(*arguments))
        return program

    def best_plan(region, gpu, problems):
        if isinstance(gpu, Cpu):
            kind = Kind.LOOPED if compact else Kind.BY_ROWS if lanes != 1 else Kind.STRAIGHT
            own = (lanes or compact) and cpu_plan.draft(region, gpu, gpu.vector_bytes // 4, kind)
            return own or targets.best_plan(region, gpu, problems)
        with contextlib.suppress(TooLong):
            style = {"is_compact": compact, "prefetches": prefetches}
            own = lanes and draft(region, lanes, gpu, **style).finished(gpu)
            plan = own or search.best_plan(region, gpu, problems)
            return plan if plan and plan.work.length <= LONGEST_CODE else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(finding, "with_regions", with_regions)
        patch.setattr(cost, "count_work", count_work)
        patch.setattr(cpu_plan, "lower", lower_for_cpu)
        patch.setattr(choice, "best_plan", best_plan)
        patch.setattr(choice, "_SPEEDUP_OF_A_JOIN", 1e-9)
        patch.setattr(alternative, "least_seconds", lambda *_, **__: 1e3)
        patch.setattr(assembling, "_pays", lambda *_: True)
        patch.setattr(assembling, "_is_faster", lambda *_: True)
        patch.setattr(assembling, "best_plan", best_plan)
        patch.setattr(choice._Chooser, "or_a_nested_part", innermost if nests else lambda _, x: x)
        if batch:
            patch.setattr(finding, "may_have_regions", lambda _: True)
            patch.setattr(starts, "batches", batches)
            patch.setattr(starts, "in_order", lambda x: [y for y in x.positions if batches(x, y)])
        yield regions


def is_for_gpu():
    """A real or an emulated one."""
    return jax.default_backend() == "gpu" or bool(machine.describe("cpu").gpu)


def held(regions):
    """The names of the primitives in them."""
    members = (member for each in regions for member in each.members.values())
    return {each.equation.primitive.name for member in members for each in member.walk()}


def run(f, *arguments, lanes=None, any_start=False, compact=False, prefetches=False, holds=()):
    """`holds` names primitives that must be in a region."""
    with forced(lanes, len(arguments[0]) if any_start else None, compact, prefetches) as regions:
        results = jax.device_get(jax.jit(sb.accelerate(f))(*arguments))
    assert regions
    assert not set(holds) - held(regions)
    return results


def on_cpu(f, *arguments):
    """By JAX's own rules."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(f)(*arguments))


def assert_close(results, expected, tolerance=1e-11):
    for result, wanted in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        bound = tolerance * abs(wanted).max()
        np.testing.assert_allclose(result, wanted, rtol=0, atol=bound, equal_nan=False)
