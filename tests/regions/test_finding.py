"""Which equations become regions, where there are none, and what `explain` says of them."""

import pickle

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import lineax
import numpy as np
import oracle
import pytest
import random_regions
import region_forcing
from jax import lax
from region_forcing import assert_close, on_cpu, run

import jax_sbgemm as sb
from benchmarks.calibration import fit_regions
from jax_sbgemm._cuda.runtime import KERNEL_TARGET
from jax_sbgemm._extension import NativeError
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler
from jax_sbgemm._kernels.calibration import REGION
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.cuda.plan import RegionPlan, draft
from jax_sbgemm._regions.cuda.search import LONG_CODE
from jax_sbgemm._regions.form import choice
from jax_sbgemm._rewrite.pipeline import plan_for

LARGE, H100 = 100_000, KNOWN_GPUS["sm_90"]


def kalman(mean, covariance, dynamics, seen):
    h = dynamics[:, : seen.shape[1]]
    covariance = dynamics @ covariance @ dynamics.mT
    spread = h @ covariance @ h.mT + jnp.eye(seen.shape[1], dtype=h.dtype)[None]
    gain = jsl.cho_solve((jnp.linalg.cholesky(spread), True), h @ covariance).mT
    mean += jnp.matvec(gain, seen - jnp.matvec(h, mean))
    return mean, covariance - gain @ spread @ gain.mT


def kalman_shapes(batch, n):
    return [(batch, n), (batch, n, n), (batch, n, n), (batch, n // 2)]


def sandwich(f, p):
    return f @ p @ f.mT


def plans_of(f, *shapes, dtype="float32", target="sm_90", regions=True):
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    return sb.explain(sb.accelerate(f, regions), target)(*types)


def count_regions(plans):
    return str(plans).count("Region ")


def squared(f):
    return lambda *xs: sum((y * y).sum() for y in jax.tree.leaves(f(*xs)))


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (kalman, kalman_shapes(LARGE, 6)),
        (kalman, kalman_shapes(1, 4)),
        (jax.grad(squared(kalman), (0, 1, 2)), kalman_shapes(LARGE, 4)),
        (jax.grad(squared(sandwich)), [(5, 5), (LARGE, 5, 5)]),
        (sandwich, [(300, 400, 9, 9)] * 2),
        (jnp.linalg.inv, [(LARGE, 3, 3)]),
        (jax.grad(lambda a: jnp.linalg.det(a).sum()), [(LARGE, 4, 4)]),
        (jnp.linalg.cholesky, [(LARGE, 33, 33)]),
        (jsl.expm, [(LARGE, 3, 3)]),
    ],
)
def test_a_whole_expression_is_one_region(f, shapes):
    with jax.numpy_rank_promotion("allow"):
        plans = plans_of(f, *shapes)
    assert count_regions(plans) == 1
    assert {(plan.route, plan.reason[:11]) for plan in plans} == {("kernel", "in region 1")}


@pytest.mark.parametrize(
    ("f", "shapes", "options"),
    [
        (jnp.linalg.inv, [(LARGE, 3, 3)], {"regions": False}),
        (sb.accelerate(jnp.linalg.inv, regions=False), [(LARGE, 3, 3)], {}),
        (jnp.linalg.eigh, [(LARGE, 32, 32)], {"target": "cpu"}),
        (jnp.linalg.cholesky, [(LARGE, 65, 65)], {}),
        (jnp.linalg.inv, [(0, 3, 3)], {}),
        (lambda a, b: a @ b + a, [(LARGE, 8, 8)] * 2, {}),
        (lambda a, v: jnp.matvec(a, jnp.sin(v)), [(LARGE, 8, 8), (LARGE, 8)], {}),
        (sandwich, [(LARGE, 129, 129)] * 2, {"dtype": "bfloat16"}),
        (lambda a: sb.matmul(sb.matmul(a, a, route="xla"), a, route="xla"), [(LARGE, 3, 3)], {}),
    ],
)
def test_there_is_none(f, shapes, options):
    assert count_regions(plans_of(f, *shapes, **options)) == 0


def test_the_paired_gradients_of_our_products_join_a_region(planned_for_gpu):
    gradient = jax.grad(squared(lambda a, b: sb.matmul(jnp.sin(sb.matmul(a, b)), b)), (0, 1))
    a, b = (oracle.random((70, 8, 8), "float64", seed) for seed in (0, 1))
    large = jax.ShapeDtypeStruct((LARGE, 8, 8), "float64")
    assert "sbgemm_pair" in str(jax.make_jaxpr(gradient)(large, large))
    assert {
        plan.reason[:11] for plan in plans_of(gradient, *[large.shape] * 2, dtype="float64")
    } == {"in region 1"}
    assert_close(run(gradient, a, b), on_cpu(gradient, a, b))


def test_only_accelerate_makes_regions():
    a = jax.ShapeDtypeStruct((LARGE, 3, 3), "float32")

    def chain(a):
        return sb.einsum("bij,bjk,bkl->bil", a, a, a)

    assert count_regions(sb.explain(chain, "sm_90")(a)) == 0
    assert count_regions(sb.explain(sb.accelerate(chain), "sm_90")(a)) == 1


@pytest.mark.parametrize("f", [sandwich, jax.tree_util.Partial(sandwich)])
def test_the_option_survives_pickling(f):
    a = jax.ShapeDtypeStruct((LARGE, 3, 3), "float32")
    for regions in (False, True):
        copy = pickle.loads(pickle.dumps(sb.accelerate(f, regions=regions)))
        assert count_regions(sb.explain(copy, "sm_90")(a, a)) == regions
    with pytest.raises(TypeError, match="regions must be True or False, got 'no'"):
        sb.accelerate(f, regions="no")


def test_explain_says_what_a_region_holds_and_why_it_ends():
    def f(a):
        b = jnp.linalg.cholesky(a) @ a
        return jnp.linalg.eigvals(b), jnp.roll(b, 1, 0), b @ b - lax.optimization_barrier(b)

    plans = plans_of(f, (LARGE, 3, 3))
    text = " ".join(str(plans).split())
    assert [plan.reason for plan in plans] == [
        "in region 1, which is one kernel with a thread to a problem"
    ] * 2
    for part in ("100,000 problems", "2 product", "1 cholesky", "eig: regions do not take it"):
        assert part in text
        assert part in plans._repr_html_()
    assert "slice: it mixes problems" in text
    assert "sub: it is also reached through something outside" in text


def test_a_thread_short_of_registers_loads_its_values_again(planned_for_gpu):
    arguments = [oracle.random(x, "float64", seed) for seed, x in enumerate(kalman_shapes(33, 6))]
    arguments[1] = arguments[1] @ arguments[1].mT
    f = jax.grad(squared(kalman), (0, 1, 2))
    with region_forcing.forced(lanes=1) as regions:
        assert_close(jax.jit(sb.accelerate(f))(*arguments), on_cpu(f, *arguments), 1e-9)
    assert regions[0].plan.work.registers <= 255


def test_a_long_chain_is_cut_and_every_product_keeps_its_plan():
    def chain(a, b):
        for _ in range(40):
            a = a @ b
        return a

    plans = plans_of(chain, *[(LARGE, 24, 24)] * 2, dtype="complex64")
    assert len(plans) == 40
    assert count_regions(plans) != 1


def test_solves_run_in_loops_if_their_code_would_be_long():
    def solves(a, b):
        for _ in range(3):
            a, b = jnp.linalg.solve(a, b), a
        return a

    x = jax.ShapeDtypeStruct((LARGE, 18, 18), "complex64")
    jaxpr = jax.make_jaxpr(sb.accelerate(solves))(x, x).jaxpr
    (found,) = plan_for(H100, jaxpr).regions.values()
    written_out = draft(found.plan.region, found.plan.lanes, H100).plan
    assert found.plan.work.length <= LONG_CODE < written_out.work.length


@pytest.mark.parametrize("number", range(10))
def test_random_programs(number, planned_for_gpu):
    random_regions.draw(0, number, sizes=[2, 3, 4]).check()


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_kalman_step_and_its_gradient(lanes, planned_for_gpu):
    arguments = [oracle.random(x, "float64", seed) for seed, x in enumerate(kalman_shapes(70, 4))]
    arguments[1] = arguments[1] @ arguments[1].mT
    f = jax.value_and_grad(squared(kalman), (0, 1, 2))
    assert_close(run(f, *arguments, lanes=lanes, holds=["cholesky"]), on_cpu(f, *arguments), 1e-9)


@pytest.mark.parametrize("axes", [(1,), (0, 1), (2,), (0, 1, 2, 3)])
def test_a_product_that_is_only_summed(axes, planned_for_gpu):
    def f(a, b):
        return jnp.einsum("bqki,bqkj->bqij", a, a @ b[None, None]).sum(axes)

    a, b = oracle.random((70, 2, 3, 2), "float64"), oracle.random((2, 2), "float64")
    assert_close(run(f, a, b, lanes=2, holds=["reduce_sum"]), on_cpu(f, a, b))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jax.value_and_grad(lambda x: jnp.vdot(y := x @ x, y @ x))(x),
        lambda x: jnp.sin((x @ x @ x).reshape(-1, 2)).T,
        lambda x: lax.fori_loop(0, 2, lambda _, x: jnp.sin((x @ x).ravel()).reshape(x.shape), x),
    ],
)
def test_an_axis_that_the_batch_only_leads(f, planned_for_gpu):
    x = oracle.random((70, 2, 2), "float64")
    with region_forcing.forced(lanes=2) as regions:
        assert_close(jax.jit(sb.accelerate(f))(x), on_cpu(f, x))
    assert len(regions) == 1 and "reshape" in region_forcing.held(regions)


@pytest.mark.parametrize("shape", [(35, 8), (8, 35), (140, 2), (2, 140), (10, 7, 4)])
def test_reshapes_of_the_batch(shape, planned_for_gpu):
    def f(x):
        y = x.T.reshape(shape).cumsum(-1).reshape(x.shape)
        return jnp.cumsum((y @ x @ x).reshape(shape), -1), (x @ y).transpose(1, 0, 2).reshape(
            2, -1
        ) * 2

    x = oracle.random((70, 2, 2), "float64")
    assert_close(run(f, x), on_cpu(f, x))


def test_a_sum_that_a_product_folds_anyway_is_not_written_out():
    def stiffness(b, d):
        return (b.mT @ d[None, None] @ b).sum(1)

    text = " ".join(str(plans_of(stiffness, (LARGE, 8, 6, 24), (6, 6), dtype="float64")).split())
    assert "of 100,000 problems" in text and "1 reduce_sum" in text


def test_the_estimates_rank_the_timed_kernels():
    rows = fit_regions.read()
    for costs in REGION, fit_regions.fit(rows):
        regrets = list(fit_regions.regrets(rows, costs))
        assert np.mean(regrets) < 1.025 and max(regrets) < 1.2
        assert np.percentile(abs(fit_regions.errors(rows, costs)), 90) < 0.2


def test_expm(planned_for_gpu):
    a = (
        oracle.random((40, 2, 2), "complex64")
        * np.geomspace(0.01, 20, 40, dtype="float32")[:, None, None]
    )
    result, expected = run(jsl.expm, a, holds=["lu"]), on_cpu(jsl.expm, oracle.widen(a))
    assert (abs(result - expected).max((1, 2)) <= 1e-4 * abs(expected).max((1, 2))).all()


@pytest.mark.parametrize("solver", [lineax.LU(), lineax.Cholesky()], ids=["lu", "cholesky"])
def test_lineax(solver, planned_for_gpu):
    @jax.vmap
    def solve(a, b):
        operator = lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag)
        return lineax.linear_solve(operator, b, solver).value

    a, b = oracle.random((70, 3, 3), "float64"), oracle.random((70, 3), "float64", 1)
    a = a @ a.mT + np.eye(3)
    assert_close(
        run(solve, a, b, holds=["triangular_solve"]), np.linalg.solve(a, b[..., None])[..., 0]
    )


def test_a_shared_gradient_stores_no_terms_and_repeats_its_bits(planned_for_gpu):
    f, p = oracle.random((3, 3), "float32"), oracle.random((9001, 3, 3), "float32", 1)
    gradient = jax.grad(lambda f, p: squared(jax.vmap(sandwich, (None, 0)))(f, p))
    with region_forcing.forced(lanes=4) as regions:
        compiled = jax.jit(sb.accelerate(gradient)).lower(f, p).compile()
    assert [(len(x.plan.region.outputs), len(x.plan.region.sums)) for x in regions] == [(0, 2)]
    assert compiled.memory_analysis().temp_size_in_bytes < p.nbytes / 20
    assert_close(first := compiled(f, p), on_cpu(gradient, oracle.widen(f), oracle.widen(p)), 1e-5)
    np.testing.assert_array_equal(compiled(f, p), first)


def test_effects_keep_their_order(planned_for_gpu):
    calls = []

    def f(a):
        b = jnp.linalg.inv(a)
        jax.debug.callback(lambda _: calls.append("first"), b)
        c = jax.experimental.io_callback(
            lambda: calls.append("second") or 2.0, jax.ShapeDtypeStruct((), a.dtype), ordered=True
        )
        jax.debug.callback(lambda _: calls.append("third"), b, ordered=True)
        jax.debug.callback(lambda: calls.append("fourth"), ordered=True)
        return jnp.linalg.inv(b * c)

    a = oracle.random((5, 2, 2), "float64")
    assert_close(run(f, a), a / 2)
    jax.effects_barrier()
    assert sorted(calls) == ["first", "fourth", "second", "third"]
    assert calls.index("third") < calls.index("fourth")


def test_a_result_stored_over_its_operand(planned_for_gpu):
    def f(x):
        return x.at[64:].set(jnp.linalg.solve(x[:-64], x[64:]))

    x = oracle.random((640, 2, 2), "float64") + 4 * np.eye(2)
    with region_forcing.forced() as regions:
        result = jax.jit(sb.accelerate(f), donate_argnums=0)(jnp.array(x))
    assert regions
    assert_close(result, on_cpu(f, x))


def test_a_result_has_its_own_shape_before_its_barrier(planned_for_gpu):
    lowered = jax.jit(sb.accelerate(jnp.linalg.inv)).lower(jnp.ones((300, 2, 2)))
    (barrier,) = (x for x in lowered.as_text().splitlines() if "optimization_barrier" in x)
    assert "300x2x2" in barrier


def test_a_region_that_fails_to_compile_costs_a_warning(planned_for_gpu, monkeypatch):
    def fail(*_):
        raise NativeError("out of ink")

    monkeypatch.setattr(compiler, "compiled", fail)
    a = oracle.random((300, 2, 2), "float64")
    with pytest.warns(RuntimeWarning, match="goes on without a region.*out of ink"):
        result = jax.jit(sb.accelerate(lambda a: jnp.linalg.inv(a)))(a)
    assert_close(result, np.linalg.inv(a))


def two_regions(a, b):
    return jnp.linalg.inv(a), jnp.linalg.cholesky(b)


@pytest.mark.parametrize("stage", ["axes", "rule", "compiler", "launch"])
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_fault_in_one_region_costs_that_region_alone(
    planned_for_gpu, fresh_caches, monkeypatch, stage, in_loop
):
    def failing_if(is_bad, function):
        def fail(*arguments, **options):
            if is_bad(*arguments):
                raise KeyError("planted")
            return function(*arguments, **options)

        return fail

    home, name, is_bad = {
        "axes": (ops, "operation_of", lambda x: x.primitive.name == "cholesky"),
        "rule": (choice, "best_plan", lambda x, *_: "cholesky" in {y.kind for y in x.body.ops}),
        "compiler": (compiler, "compiled", lambda _, stub, __: "sqrt" in stub),
        "launch": (RegionPlan, "launch", lambda plan, *_: "sqrt" in plan.stub),
    }[stage]
    monkeypatch.setattr(home, name, failing_if(is_bad, getattr(home, name)))

    def f(a, b):
        if in_loop:  # The barrier keeps the loop out of a kernel.
            return lax.fori_loop(
                0, 3, lambda _, x: two_regions(*lax.optimization_barrier(x)), (a, b)
            )
        return two_regions(a, b)

    a, b = (oracle.random((x, 2, 2), "float64") / 8 + 2 * np.eye(2) for x in (300, 500))
    with pytest.warns(RuntimeWarning, match="goes on without a region.*planted"):
        lowered = jax.jit(sb.accelerate(f)).lower(a, b)
    assert lowered.as_text().count(f"@{KERNEL_TARGET}") == 1
    assert_close(lowered.compile()(a, b), on_cpu(f, a, b))


def test_dimension_numbers_may_be_ranges(planned_for_gpu):
    def f(a, at):
        numbers = lax.ScatterDimensionNumbers(range(2), (2,), (2,))
        return lax.scatter_add(a @ a, at, a[..., 0], numbers)

    a, at = oracle.random((70, 3, 3), "float64"), np.array([1])
    assert_close(run(f, a, at, holds=["scatter-add"]), on_cpu(f, a, at))


def test_a_region_takes_the_steps_before_a_lone_product():
    """No route folds them, so apart they would cost a pass over memory."""

    def normalized(a, b):
        return (a / a.sum(-1, keepdims=True)) @ b

    shapes = [(10**6, 10, 10)] * 2
    assert count_regions(plans_of(normalized, *shapes)) == 1
    assert count_regions(plans_of(lambda a, b: (a / 8) @ (b / 8), *shapes)) == 1
    assert count_regions(plans_of(lambda a, b: -a @ b.mT, *shapes)) == 0


def regions_on(target, f, *shapes, dtype="float32", lanes=None):
    jaxpr = jax.make_jaxpr(sb.accelerate(f))(*(jax.ShapeDtypeStruct(x, dtype) for x in shapes))
    with region_forcing.forced(lanes) as regions:
        plan_for(KNOWN_GPUS[target], jaxpr.jaxpr)
    return regions


@pytest.mark.parametrize(("target", "most"), [("sm_86", 16), ("sm_89", 24), ("sm_90", 32)])
def test_an_sm_holds_no_more_blocks_than_its_kind_can(target, most):
    (found,) = regions_on(target, sandwich, *[(LARGE, 2, 2)] * 2)
    plan = draft(found.plan.region, 1, gpu := KNOWN_GPUS[target], threads=[32]).finished(gpu)
    assert plan.occupancy(gpu) == most
    assert f"KERNEL(32, {most} " in plan.stub


@pytest.mark.parametrize(
    ("target", "n", "uses_them"), [("sm_90", 12, True), ("sm_86", 12, False), ("sm_86", 16, True)]
)
def test_only_fast_f64_tensor_cores_are_worth_padding(target, n, uses_them):
    (found,) = regions_on(target, sandwich, *[(LARGE, n, n)] * 2, dtype="float64", lanes=32)
    assert bool(found.plan.work.mma) == uses_them


def test_an_export_has_none(planned_for_gpu):
    a = jax.ShapeDtypeStruct((LARGE, 3, 3), "float32")
    f = jax.jit(sb.accelerate(lambda a: jnp.linalg.inv(a)))
    assert KERNEL_TARGET in f.lower(a).as_text()
    assert KERNEL_TARGET not in jax.export.export(f)(a).mlir_module()


def test_a_constant_with_the_batch_in_an_inner_jit(planned_for_gpu):
    a, b = (oracle.random((70, 2, 2), "float64", seed) for seed in (0, 1))
    solve = jax.jit(lambda b: jnp.linalg.solve(a, b) * a[:, :1, :1] + a[:1])
    assert_close(run(solve, b, holds=["lu"]), np.linalg.solve(a, b) * a[:, :1, :1] + a[:1])


def test_one_problem_with_no_batch(planned_for_gpu):
    def f(a):
        scalar = lax.dynamic_update_slice(jnp.trace(a @ a), jnp.linalg.inv(a).sum(), ())
        return scalar, jnp.signbit((0 * abs(a @ a))[:, :1] @ -abs(a[:1]))

    total, signs = run(f, a := oracle.random((2, 2), "float64"), holds=["dynamic_update_slice"])
    assert_close(total, np.linalg.inv(a).sum())
    assert signs.all()


def test_loops_and_branches_have_regions_in_their_bodies(planned_for_gpu):
    def step(x, a):
        x = jnp.linalg.solve(a, x)
        return x, x

    def kept(x, a):
        """The barrier keeps a while loop or a branch out of the kernel."""
        return step(lax.optimization_barrier(x), a)

    def f(x, a):
        stacks = [lax.scan(step, x, a, unroll=unroll)[1] for unroll in (1, 2, True)]
        stacks.append(lax.scan(step, x, a[:1])[1])
        _, y = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, kept(c[1], a[0])[0]), (0, x))
        return stacks, y, lax.cond(x[0, 0, 0] > 0, kept, jax.checkpoint(step), x, a[1])

    x, a = oracle.random((70, 2, 2), "float64"), oracle.random((5, 70, 2, 2), "float64", 1)
    with region_forcing.forced() as regions:
        results = jax.jit(sb.accelerate(f))(x, a)
    assert len(regions) >= 5
    assert_close(results, on_cpu(f, x, a))
