"""While loops that run inside a kernel, and those that may not."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import region_forcing
from jax import lax
from region_forcing import assert_close, on_cpu

import jax_sbgemm as sb

pytestmark = pytest.mark.usefixtures("planned_for_gpu")
X, Y = (oracle.random((70, 3, 3), "float64", seed) for seed in (0, 1))
LIMITS = np.arange(70) % 5  # Some problems take no step.
LANES = pytest.mark.parametrize("lanes", [1, 4])


def step(x, y):
    return jnp.tanh(x @ y)


def whiles_in_kernels(f, *arguments, lanes=None):
    """Checks the results, and counts the loops."""
    with region_forcing.forced(lanes) as regions:
        results = jax.device_get(jax.jit(sb.accelerate(f))(*arguments))
    for result, wanted in zip(*map(jax.tree.leaves, (results, on_cpu(f, *arguments))), strict=True):
        assert result.dtype == wanted.dtype
        if result.dtype.kind in "biu":
            np.testing.assert_array_equal(result, wanted)
        else:
            np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-11)
    kinds = ([op.kind for op in each.plan.region.body.walk()] for each in regions)
    return max((each.count("while") for each in kinds), default=0)


def poisoned(x, y, limit):
    """A step too many gives NaN."""

    def body(carry):
        return carry[0] + 1, step(carry[1], y) * jnp.sqrt(limit - carry[0] - 0.5)

    return lax.while_loop(lambda carry: carry[0] < limit, body, (0, x))


def until_small(x, y, _):
    return lax.while_loop(lambda x: abs(x @ x).sum() > 0.01, lambda x: step(x, y) / 4, x)


def passed_on(x, y, limit):
    """Its arrays trade places, and one is never touched."""

    def body(carry):
        first, second, third, untouched, count = carry
        return second, third, step(third, first), untouched, count + 1

    return lax.while_loop(lambda carry: carry[-1] < limit, body, (x, y, x + y, y[0], 0))


def recorded(x, y, limit):
    """Each step writes two rows, the second over the first or outside the record."""

    def body(carry):
        count, x, record = carry
        x = step(x + record[count - 1], y)
        return count + 1, x, record.at[count].set(x).at[count * limit - 1].set(-x)

    return lax.while_loop(lambda carry: carry[0] < limit, body, (0, x, jnp.zeros((12, 3, 3))))


@LANES
@pytest.mark.parametrize("loop", [poisoned, until_small, passed_on, recorded])
def test_each_problem_stops_by_its_own_test(loop, lanes):
    assert whiles_in_kernels(jax.vmap(loop), X, Y, LIMITS, lanes=lanes) == 1


@LANES
@pytest.mark.parametrize("rereads", [False, True])
def test_an_inner_loop_updates_the_outer_one_s_record(rereads, lanes):
    def f(x, y, limit):
        def inner(carry):
            count, x, record = carry
            return (
                count + 1,
                step(x, y),
                lax.dynamic_update_index_in_dim(record, x, count * limit, 0),
            )

        def outer(carry):
            _, x, record = lax.while_loop(lambda own: own[0] <= carry[0], inner, (0, *carry[1:]))
            return carry[0] + 1, x + carry[2].sum(0) if rereads else x, record

        def goes_on(carry):
            return (carry[0] < limit) & (carry[2][0, 0, 0] < 0.9)

        return lax.while_loop(goes_on, outer, (0, x, jnp.zeros((12, 3, 3))))

    assert whiles_in_kernels(jax.vmap(f), X, Y, LIMITS, lanes=lanes) == 2


def test_two_batch_axes_and_a_shared_operand():
    f = jax.vmap(jax.vmap(poisoned, (0, None, 0)), (None, 0, 1))
    assert whiles_in_kernels(f, X, Y[:3], np.arange(210).reshape(70, 3) % 4) == 1


@pytest.mark.parametrize("count", [0, 3])
def test_a_count_that_is_known_only_at_run_time(count):
    def f(x, y, count):
        return lax.fori_loop(0, count, lambda nth, x: step(x, y) + nth, x)

    assert whiles_in_kernels(f, X, Y, count) == 1


def test_a_problem_that_turns_nan_changes_no_neighbour():
    x = X.copy()
    x[5], x[40, 0, 0] = np.nan, np.inf
    assert whiles_in_kernels(jax.vmap(until_small), x, Y, LIMITS) == 1


@pytest.mark.parametrize(("lanes", "size"), [(2, 8), (8, 21), (32, 9), (64, 130)])
def test_reductions_that_are_split_among_lanes(lanes, size):
    def f(x, a):
        def body(x):
            x = x * (x @ x) / (1 + x.sum() ** 2) + (a @ x).sum() / size + a.min(1).sum() * x
            return (
                x / (4 * abs(x).max()) * jnp.where(jnp.all(x < 0.1), 0.1, 0.5) * abs(x).max() ** 0.1
            )

        counted = lax.while_loop(
            lambda c: c[0] < 2 + jnp.any(c[1] > 1), lambda c: (c[0] + 1, body(c[1])), (0, x)
        )
        return counted[1]

    arguments = oracle.random((70, size), "float64", 0), oracle.random((70, 3, size), "float64", 1)
    assert whiles_in_kernels(jax.vmap(f), *arguments, lanes=lanes) == 1


def where(flags, new, old):
    return jnp.where(flags[:, None, None], new, old)


def is_large(x):
    return abs(x).sum((1, 2)) > 0.01


def masked(x, y, body, most=50):
    """`body` gives a step's result for all problems, from the flags too."""

    def step(carry):
        return carry[0] + 2, body(is_large(carry[1]), jnp.tanh(carry[1] @ y) / 4, carry[1])

    return lax.while_loop(lambda c: jnp.any(is_large(c[1])) & (c[0] < most), step, (1, x))


@pytest.mark.parametrize("most", [0, 6, 50])
def test_a_batch_that_is_masked_by_hand_and_shares_a_counter(most):
    assert whiles_in_kernels(lambda x, y: masked(x, y, where, most), X, Y) == 1


def test_flags_that_say_which_are_done():
    def f(x, y):
        def body(carry):
            count, done, x, record = carry
            new = step(x, y) / 4
            record = record.at[:, count].set(jnp.where(done, record[:, count], new[:, 0, 0]))
            return count + 1, done | ~is_large(new), where(done, x, new), record

        start = 0, ~is_large(x), x, jnp.zeros((len(x), 9))
        return lax.while_loop(lambda carry: ~carry[1].all(), body, start)

    assert whiles_in_kernels(f, X, Y) == 1


COUPLED = {
    "unmasked": lambda flags, new, old: new,
    "masked by other flags": lambda flags, new, old: where(abs(old[:, 0, 0]) > 1e-3, new, old),
    "changed when done": lambda flags, new, old: where(flags, new, old / 2),
    "counts the flags": lambda flags, new, old: where(
        flags, new / jnp.where(flags, 1, 0).sum(), old
    ),
    "reads a neighbour": lambda flags, new, old: where(flags, jnp.roll(new, 1, 0), old),
    "masked by a neighbour": lambda flags, new, old: where(flags[::-1], new, old),
    "asks again and again": lambda flags, new, old: where(
        flags, new / (1 + jnp.any(old[:, 0, 0] > 0.2)), old
    ),
    "writes elsewhere": lambda flags, new, old: (
        old.at[:, 0].set(where(flags, new, old)[:, 1]) * jnp.where(flags, 0.1, 1)[:, None, None]
    ),
}


@pytest.mark.parametrize("body", COUPLED)
def test_a_loop_that_couples_its_problems_stays_a_loop(body):
    assert whiles_in_kernels(lambda x, y: masked(x, y, COUPLED[body], 20)[1], X, Y) == 0


@pytest.mark.parametrize("fault", ["", "start", "step", "index"])
def test_flags_in_the_carry_count_only_if_they_provably_follow_the_test(fault):
    """They need not at the start, since the first test can be made outside."""

    def f(x, y, at):
        def body(carry):
            flags, x, record = carry
            new = step(x, y) / 4
            old = jax.vmap(lambda row, at: row[at])(record, at + 1 if fault == "index" else at)
            update = jnp.where(flags, new[:, 0, 0], old)
            record = jax.vmap(lambda row, at, x: row.at[at].set(x))(record, at, update)
            return (
                flags & is_large(new * 1e3 if fault == "step" else new),
                where(flags, new, x),
                record,
            )

        start = jnp.ones(len(x), bool) if fault == "start" else is_large(x)
        return lax.while_loop(
            lambda c: jnp.any(is_large(c[1])), body, (start, x, x.reshape(-1, 9))
        )[1:]

    assert whiles_in_kernels(f, X, Y, LIMITS) == (fault in ("", "start"))


def test_a_question_about_the_batch_that_ends_in_no():
    """Its answer changes every problem's result."""

    def f(x, y, limit):
        def body(carry):
            flags, is_new, x, count = carry
            new = step(x, y) / jnp.where(is_new.any(), 3, 4)
            is_new = jnp.where(flags & (count + 1 >= limit), False, is_new)
            return flags & is_large(new), is_new, where(flags, new, x), count + 1

        start = is_large(x), limit > 0, x, 0
        return lax.while_loop(lambda carry: jnp.any(is_large(carry[2])), body, start)[2]

    assert whiles_in_kernels(f, X, Y, LIMITS % 3) == 1


def test_a_mask_that_the_step_takes_along_another_axis():
    def f(x, y, mask):
        def body(carry):
            return carry[0] + 1, jnp.where(mask[None, :, None], step(carry[1], y), carry[1])

        return lax.while_loop(lambda carry: jnp.any(mask) & (carry[0] < 3), body, (0, x))[1]

    whiles_in_kernels(f, X[:3], Y[:3], np.array([True, False, True]))


def test_a_test_that_follows_the_flags_only_while_the_batch_agrees():
    def f(x, y, limit):
        def body(carry):
            flags, seen, count, x = carry
            count, seen = jnp.where(flags, count + 1, count), jnp.where(flags, -1, seen)
            return flags & (count < limit), seen, count, where(flags, step(x, y), x)

        def goes_on(carry):
            return jnp.where((carry[1] < 0).all() | (carry[1] >= 0).all(), carry[0], False).any()

        return lax.while_loop(goes_on, body, (limit > 0, 0 * limit, 0 * limit, x))[3]

    assert whiles_in_kernels(f, X, Y, LIMITS) == 0


def test_indices_that_differ_in_where_they_are_rounded():
    def f(x, y, a):
        def body(carry):
            x, record = carry
            old = jax.vmap(lambda row, at: row[at])(record, (a + a).astype("int32"))
            update = jnp.where(is_large(x), x[:, 0, 0], old)
            at = a.astype("int32") + a.astype("int32")
            record = jax.vmap(lambda row, at, x: row.at[at].set(x))(record, at, update)
            return where(is_large(x), step(x, y) / 4, x), record

        return lax.while_loop(lambda c: is_large(c[0]).any(), body, (x, y.reshape(-1, 9)))

    assert whiles_in_kernels(f, X, Y, np.full(70, 0.6)) == 0


def test_a_token_before_the_loop_and_a_counter_that_wraps():
    def f(x, y):
        def body(carry):
            count, x = carry
            return count + np.uint64(2**63 + 1), where(is_large(x), step(x, y) / 4, x)

        x, _ = lax.optimization_barrier((x, lax.create_token()))
        return lax.while_loop(lambda c: is_large(c[1]).any(), body, (np.uint64(0), x))

    assert whiles_in_kernels(f, X, Y) == 1


def solve(solver, rate, max_steps=64, throw=False):
    term = diffrax.ODETerm(
        lambda t, y, rate: jnp.stack([y[1], rate * (1 - y[0] ** 2) * y[1] - y[0]])
    )
    options = {"saveat": diffrax.SaveAt(ts=jnp.linspace(0, 1, 30)), "max_steps": max_steps}
    options["stepsize_controller"] = diffrax.PIDController(1e-4, 1e-6)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        solution = diffrax.diffeqsolve(
            term, solver, 0, 1, 0.3, jnp.ones(2), rate, throw=throw, **options
        )
    return solution.ys, solution.stats, solution.result


RATES = np.append(np.geomspace(0.1, 30, 66), [np.nan, 1e9])


@pytest.mark.parametrize(("solver", "loops"), [(diffrax.Tsit5, 3), (diffrax.Kvaerno3, 4)])
def test_diffrax_gives_each_problem_its_result_and_status(solver, loops):
    """Some first steps are rejected, one problem is NaN, and one runs out of steps."""
    assert whiles_in_kernels(jax.vmap(lambda rate: solve(solver(), rate)), RATES) == loops


def test_the_check_after_a_loop_still_raises():
    f = eqx.filter_jit(sb.accelerate(jax.vmap(lambda rate: solve(diffrax.Heun(), rate, 4, True))))
    with region_forcing.forced() as regions, pytest.raises(Exception, match="maximum number"):
        jax.block_until_ready(f(jnp.asarray(RATES[:66])))
    assert "while" in region_forcing.held(regions)


def test_a_cond_is_a_branch():
    def f(x, y, which):
        cases = [
            lambda: (x, y),
            lambda: (step(x, y), x),
            lambda: (y, jnp.linalg.inv(x + 9 * y @ y.mT)),
        ]
        first, second = lax.switch(which, cases)
        return first @ second

    with region_forcing.forced() as regions:
        accelerated = jax.jit(sb.accelerate(f))
        for which in range(-1, 4):
            assert_close(accelerated(X, Y, which), on_cpu(f, X, Y, which), 1e-9)
    assert "cond" in region_forcing.held(regions[:1])
