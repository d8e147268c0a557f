"""Times several of the planner's candidate tilings for each case, to calibrate `tile_cost`.

python benchmarks/tune.py --candidates 8 f32:32:NT bf16:33 > tilings.csv
"""

import argparse
import csv
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax

from jax_sbgemm import _compat
from jax_sbgemm._cli import bench, cases, contenders
from jax_sbgemm._cli.timing import Timed, time_in_turns
from jax_sbgemm._cuda import runtime
from jax_sbgemm._plan.geometry import orient
from jax_sbgemm._plan.tile_cost import estimate_seconds
from jax_sbgemm._plan.tile_search import best_tiling, finalists
from jax_sbgemm._primitive import gemm_p
from jax_sbgemm._routes import kernel


def types_of(case):
    return [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]


def formula_of(case):
    jaxpr = jax.make_jaxpr(contenders.product(case, "kernel"))(*types_of(case))
    (equation,) = (each for each in _compat.live_equations(jaxpr) if each.primitive is gemm_p)
    return equation.params["formula"].with_types(each.aval for each in equation.invars)


def shortlist(formula, gpu, count):
    """The planner's choice, then its runners-up."""
    tilings = [best_tiling(formula, gpu)[0], *finalists(formula, gpu, count=count)]
    return list({describe(each): each for each in tilings}.values())


def describe(tiling):
    deals = "/".join("x".join(map(str, deal)) for deal in tiling.engine[1:])
    sizes = "x".join(map(str, tiling.block.sizes))
    staffing = f"t{tiling.threads} s{tiling.slices} g{tiling.stages} p{tiling.parts}"
    staffing += f" r{tiling.resident} " + "".join(
        "FLSS"[2 * x.skewed + (not x.flat)] for x in tiling.layouts.values()
    )
    return f"{tiling.block.kernel} {sizes} {tiling.engine.name} {deals} {staffing}"


def compile_tiling(case, formula, tiling, gpu):
    def run(a, b, *c):
        alpha, beta = (
            ([formula.accumulator.type(x)] for x in case.scalars.values()) if c else ([], [])
        )
        return kernel.run(orient(formula.with_values([a, b, *alpha, *c, *beta])), tiling, gpu)

    return jax.jit(run).lower(*types_of(case)).compile()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", type=cases.parse)
    parser.add_argument("--candidates", type=int, default=8)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    runtime.prepare("kernel")
    gpu = runtime.gpu()

    jobs = {}
    with ThreadPoolExecutor() as pool:
        for case in (each.sized(bench.default_bytes()) for each in options.cases):
            formula = formula_of(case)
            jobs[case] = [
                (tiling, pool.submit(compile_tiling, case, formula, tiling, gpu))
                for tiling in shortlist(orient(formula), gpu, options.candidates)
            ]

    writer = csv.writer(sys.stdout)
    writer.writerow(["case", "batch", "tiling", "estimated_us", "us", "over_floor", "right"])
    for case, compiled in jobs.items():
        operands = case.operands()
        calls = [functools.partial(future.result(), *operands) for _, future in compiled]
        seconds = time_in_turns(dict(enumerate(map(Timed, calls))))
        for (tiling, _), call, time in zip(compiled, calls, seconds.values(), strict=True):
            estimate, floor = estimate_seconds(tiling, gpu), case.moved_bytes / gpu.bandwidth
            figures = [f"{x:.2f}" for x in (estimate * 1e6, time * 1e6, time / floor)]
            right = bench.is_right(case, operands, call())
            writer.writerow([case, case.batch, describe(tiling), *figures, right])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
