"""Runs and checks every kernel variant on a GPU, as a program for compute-sanitizer.

It goes straight through the driver. So each buffer is an allocation of its exact size, where XLA
would cut it from a pool, and the sanitizer has none of XLA's own kernels to instrument.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

os.environ["JAX_PLATFORMS"] = "cpu"

import conftest  # noqa: F401 (Sets the path, and JAX's options.)
import jax
import numpy as np
from ragged_variants import RAGGED, RaggedVariant
from region_variants import REGION_VARIANTS
from variants import PAIRS, SLICED, SPLITTING, VARIANTS, assert_formula

from benchmarks import driver
from jax_sbgemm._cuda import runtime
from jax_sbgemm._cuda.driver import describe_gpu
from jax_sbgemm._kernels import compiler, family_of
from jax_sbgemm._kernels import plan as any_plan
from jax_sbgemm._kernels.ragged import clear as ragged_clear
from jax_sbgemm._kernels.ragged import search as ragged_search
from jax_sbgemm._kernels.ragged import total as ragged_total
from jax_sbgemm._regions import primitive as region
from jax_sbgemm._regions.cuda import plan as region_plan


def compiled(stub, gpu):
    return compiler.compiled(runtime.nvrtc(), stub, gpu.capability)


def call_by_driver(stub, launch_with, operands, gpu):
    cubin, registers = compiled(stub, gpu)
    launch = launch_with(registers)
    results = [np.zeros(*each) for each in launch.results]
    for operand, result in launch.aliases:
        results[result][...] = operands[operand]
    arrays = [np.array(each, order="C") for each in operands] + results
    copies = []
    for array in arrays:
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
        copies.append((host, device := driver.make("cuMemAlloc_v2", size), size))
        driver.call("cuMemcpyHtoD_v2", device, host, size)
    driver.launcher(cubin, launch, [x.shape for x in arrays], [x[1].value for x in copies])()
    for copy in copies[-len(results) :]:
        driver.call("cuMemcpyDtoH_v2", *copy)
    return results


def check_clearing(gpu):
    formula = RaggedVariant("float16", "#k,@kn->#n", "#9001 @1 k1 n37").formula().with_types()
    product, ends = np.ones(*formula.result.value), np.array([5], np.int32)
    cleared = ragged_clear.clear_other_rows(formula, product, ends, gpu)
    np.testing.assert_array_equal(cleared, product * (np.arange(len(product)) < 5)[:, None])


def main():
    gpu, variants = describe_gpu(0), VARIANTS + SPLITTING + PAIRS + SLICED
    driver.call("cuCtxSetCurrent", driver.make("cuDevicePrimaryCtxRetain", 0))
    any_plan.call_kernel = region_plan.call_kernel = call_by_driver
    ragged_clear.call_kernel = ragged_search.call_kernel = ragged_total.call_kernel = call_by_driver
    plans = [variant.plan(gpu) for variant in variants]
    regions = [variant.rewritten(gpu) for variant in REGION_VARIANTS]
    ragged_plans = [variant.plan(gpu) for variant in RAGGED]
    stubs = [plan.stub() for plan in plans + ragged_plans] + [plan.stub for _, plan in regions]
    runtime.nvrtc()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda stub: compiled(stub, gpu), stubs))
    for variant, plan in zip(variants, plans, strict=True):
        formulas = variant.formulas()
        results = family_of(formulas).run(plan, formulas, gpu)
        for result, formula in zip(results, formulas, strict=True):
            assert_formula(result, formula)
    for variant, plan in zip(RAGGED, ragged_plans, strict=True):
        variant.assert_right(variant.run(plan, gpu, jit=lambda f: f))
    check_clearing(gpu)
    region.region_p.def_impl(lambda *xs, placements, **params: region.compute(*xs, **params))
    for variant, (jaxpr, _) in zip(REGION_VARIANTS, regions, strict=True):
        variant.assert_right(jax.core.eval_jaxpr(jaxpr, [], *variant.arguments()))
    print(
        f"{len(variants + RAGGED)} variants and {len(regions)} regions agree with their references"
    )


if __name__ == "__main__":
    main()
