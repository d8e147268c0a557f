"""Adds to the timings that the cost model is fitted to. Needs an H100 and torch.

python -m benchmarks.calibration.measure "f32 xmk,xkn->xmn x50000 m20 n30 k40"
python -m benchmarks.calibration.measure --tilings 1    # Today's choice, wherever it is untimed.
python -m benchmarks.calibration.measure --afresh       # After a change to a kernel.

Kernels are launched straight through the driver, which takes milliseconds each where XLA would
take a tenth of a second. These are not benchmark figures: `sbgemm bench` gives those.
"""

import argparse
import functools
import multiprocessing
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from jax_sbgemm._cuda.nvrtc import Nvrtc
from jax_sbgemm._kernels import compiler
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._kernels.pair import search as pairs
from jax_sbgemm._kernels.product import search

from .. import driver
from . import timings

POOL_BYTES = 900_000_000


def best_plans(case, count):
    """Those estimated fastest among the finalists of the planner's search, its choice first."""
    formulas = timings.formulas_of(case)
    if len(formulas) == 2:
        plans = pairs.finalists(*formulas, H100)
    else:
        problem = next(search.problems(*formulas))
        planned = search.with_large_batch(problem)
        plans = search.finalists(
            search.candidates(planned, H100), H100, max(count, search.FINALISTS)
        )
    plans = sorted(plans, key=lambda each: each.seconds(H100))[:count]
    is_reused = len(formulas) == 1 and planned != formulas[0]
    return [replace(each, problem=problem) if is_reused else each for each in plans]


def prepared(job):
    """The case's plans to time, each with its cubin and launch. One timed before comes first."""
    case, timed, count = job
    known = {timings.rows_of(plan): plan for plan, _ in timed}
    new = {timings.rows_of(plan): plan for plan in best_plans(case, count)}
    plans = [plan for rows, plan in new.items() if rows not in known]
    ready = []
    for plan in [*known.values()][: bool(plans)] + plans:
        launched = pairs.in_waves(plan, H100) if "gradients" in case else plan
        cubin, registers = compiler.compiled(Nvrtc([13, 12]), launched.stub(), H100.capability)
        ready.append((plan, cubin, launched.launch(registers, H100)))
    return ready


@functools.lru_cache(maxsize=1)
def random_memory(dtype):
    import torch

    pools = [torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda") for _ in range(8)]
    is_integer = dtype.kind in "iu"
    return [
        x.random_(256) if is_integer else x.view(getattr(torch, dtype.name)).normal_()
        for x in pools
    ]


def microseconds(plan, cubin, launch):
    tilings = (plan.leader, plan.follower) if len(launch.results) == 2 else [plan]
    operands = [each.value for tiling in tilings for each in tiling.formula.operands]
    shapes = [each.shape for each in (*operands, *launch.results)]
    addresses = [each.data_ptr() for each in random_memory(operands[0].dtype)[: len(shapes)]]
    return 1e6 * driver.seconds(driver.launcher(cubin, launch, shapes, addresses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help="by default, all that were timed before")
    parser.add_argument("--tilings", type=int, default=12, help="for each case")
    parser.add_argument("--afresh", action="store_true", help="forget these cases' earlier times")
    parser.add_argument("--output", type=Path, default=timings.FILE)
    options = parser.parse_args()
    by_case = timings.read()
    cases = options.cases or list(by_case)
    by_case |= {case: [] for case in cases if options.afresh or case not in by_case}
    jobs = [(case, by_case[case], options.tilings) for case in cases]
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case, ready in zip(tqdm(cases), pool.imap(prepared, jobs), strict=True):
            timed = [(each[0], microseconds(*each)) for each in ready]
            # Cards differ by a percent or two, so new times are scaled by that of a known plan.
            scale = by_case[case][0][1] / timed.pop(0)[1] if timed and by_case[case] else 1
            by_case[case] = by_case[case] + [(plan, scale * time) for plan, time in timed]
    timings.write(by_case, options.output)


if __name__ == "__main__":
    main()
