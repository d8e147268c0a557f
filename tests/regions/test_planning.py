"""What planning does with loops and with long programs."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb
from benchmarks import planning
from jax_sbgemm._kernels.calibration import H100
from jax_sbgemm._regions.cuda import plan
from jax_sbgemm._regions.form import finding, growth
from jax_sbgemm._regions.scalar.code import TooLong
from jax_sbgemm._rewrite.pipeline import plan_for


def regions_of(f, *shapes):
    types = (jax.ShapeDtypeStruct(each, "float32") for each in shapes)
    return [*plan_for(H100, jax.make_jaxpr(sb.accelerate(f))(*types).jaxpr).all_regions()]


def recurrence(a, x, unroll=1):
    return lax.scan(
        lambda x, _: (jnp.tanh(jnp.matvec(a, x) + 0.1), None), x, length=20, unroll=unroll
    )[0]


@pytest.mark.parametrize("batch", [(), (3,), (1000,), (70, 90)])
def test_a_scan_without_a_matrix_product_is_one_kernel(planned_for_gpu, batch):
    a, x = (oracle.random((*batch, *each), "float64") / 2 for each in [(4, 4), (4,)])
    lowered = jax.jit(sb.accelerate(recurrence)).lower(a, x)
    assert "stablehlo.while" not in lowered.as_text()
    assert_close(lowered.compile()(a, x), on_cpu(recurrence, a, x))


def test_a_running_total_in_a_scan(planned_for_gpu):
    def f(xs):
        return lax.scan(lambda total, x: (total + x, total), jnp.int32(0), xs, reverse=True)

    xs = np.arange(300, dtype="int32")
    lowered = jax.jit(sb.accelerate(f)).lower(xs)
    assert "stablehlo.while" not in lowered.as_text()
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(xs), on_cpu(f, xs))


def test_what_xla_fuses_by_itself_is_no_region():
    shapes = (100_000, 4, 4), (100_000, 4)
    assert regions_of(recurrence, *shapes)
    assert not regions_of(lambda a, x: recurrence(a, x, unroll=True), *shapes)
    assert not regions_of(lambda a, x: jnp.tanh(a * a + 1).sum(1) - x, *shapes)


def test_a_draft_holds_though_a_later_one_is_too_long(monkeypatch):
    (found,) = regions_of(recurrence, (100_000, 4, 4), (100_000, 4))
    written, tried = plan._written, []

    def only_the_first(*arguments):
        tried.append(arguments)
        if len(tried) > 1:
            raise TooLong
        return written(*arguments)

    monkeypatch.setattr(plan, "_REGISTERS_THAT_FIT", 0)
    monkeypatch.setattr(plan, "_written", only_the_first)
    assert plan.draft(found.plan.region, 1, H100, plan.THREADS, False, 100_000).plan.lanes == 1
    assert len(tried) == 2


def test_each_body_is_searched_once(planned_for_gpu, monkeypatch):
    def f(a):
        def inner(x):
            return lax.while_loop(lambda x: x.sum() < 9, lambda x: jnp.linalg.inv(x) + x, x)

        for _ in range(2):
            a = lax.fori_loop(0, 3, lambda _, x: jnp.linalg.inv(inner(x)), a)
        return a

    searches, search = collections.Counter(), finding.with_regions

    def counted(jaxpr, *others):
        searches[jaxpr] += 1
        return search(jaxpr, *others)

    monkeypatch.setattr(finding, "with_regions", counted)
    jax.jit(sb.accelerate(f)).lower(jax.ShapeDtypeStruct((1000, 2, 2), "float32"))
    assert len(searches) >= 3 and set(searches.values()) == {1}


def test_growing_regions_takes_work_in_proportion_to_the_program(monkeypatch):
    admitted, admit = [], growth.Growth._admitted
    monkeypatch.setattr(growth, "_SHORTEST_REACH", 32)
    monkeypatch.setattr(growth.Growth, "_admitted", lambda *x: admitted.append(x[1]) or admit(*x))

    def count(steps):
        def f(a, b):
            with jax.numpy_rank_promotion("allow"):
                for _ in range(steps):
                    a = planning.centred(a, b)
            return a

        admitted.clear()
        assert len(regions_of(f, *[(100_000, 3, 3)] * 2)) == steps
        return len(admitted)

    assert count(100) <= 12 * count(10)


def from_nothing():
    return lax.scan(lambda n, _: (3 * n + 1, n % 7 > 2), jnp.uint8(1), length=90)


def shifted(xs, table):
    def step(window, x):
        window = jnp.concatenate([window[1:], x[None]])
        return window, (table[window.argmax()], window.astype("int8"))

    return lax.scan(step, xs[:3], xs, unroll=2)


def in_place(xs):
    return lax.fori_loop(1, 40, lambda nth, x: x.at[nth].add(x[nth - 1] * (nth % 3)), xs)


def nested(xs):
    def outer(total, x):
        return lax.fori_loop(0, 4, lambda _, y: jnp.maximum(y // 2, x), total), total

    return lax.scan(outer, xs[0], xs)


def masked(xs):
    return lax.scan(
        lambda total, x: (total + (x > 0) * jnp.where(x > 0, x, jnp.nan), total), 0.0, xs
    )


@pytest.mark.parametrize(
    ("f", "shapes", "dtype"),
    [
        (from_nothing, [], "uint8"),
        (shifted, [(41,), (3,)], "int16"),
        (jax.vmap(shifted, (1, None)), [(41, 77), (3,)], "int16"),
        (in_place, [(40,)], "int64"),
        (jax.vmap(in_place), [(70, 40)], "int64"),
        (nested, [(30, 67, 3)], "int32"),
        (nested, [(30, 5, 66)], "int8"),
        (masked, [(50,)], "float64"),
        (
            jax.grad(lambda xs: lax.scan(lambda y, x: (y * x, y), xs[0], xs)[1].sum()),
            [(12, 70)],
            "float64",
        ),
    ],
)
def test_scans_of_elementwise_work(planned_for_gpu, f, shapes, dtype):
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-4, 5, each).astype(dtype) for each in shapes]
    with jax.numpy_dtype_promotion("standard"):
        lowered = jax.jit(sb.accelerate(f)).lower(*arguments)
        expected = on_cpu(f, *arguments)
    assert "stablehlo.while" not in lowered.as_text()
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*arguments), expected)
