"""Complex and special functions in regions, and that no elementwise primitive is overlooked."""

import functools
import math

import jax
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
import pytest
from evaluating import evaluated
from hard_values import COMPLEX, FLOATS, assert_identical, is_identical, parts, scattered, special
from jax import lax
from jax._src.interpreters import batching
from region_forcing import assert_close, forced, run

import jax_sbgemm as sb
from jax_sbgemm._compat import elementwise, tags
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._regions import ops
from jax_sbgemm._regions.decompose import complexes
from jax_sbgemm._regions.decompose.functions import REFUSALS
from jax_sbgemm._regions.form import opening
from jax_sbgemm._rewrite.pipeline import plan_for

# These go when keys become their data.
ON_KEYS = {"random_seed", "random_split", "random_fold_in", "random_bits", "random_clone"}
ON_KEYS |= {"random_unwrap", "raw_bits"}
PARAMETERS = {
    "bitcast_convert_type": {"new_dtype": np.dtype("uint8")},
    "convert_element_type": {"new_dtype": np.dtype("int8"), "weak_type": False, "sharding": None},
    "integer_pow": {"y": 3},
    "polynomial": {},
    "reduce_precision": {"exponent_bits": 5, "mantissa_bits": 2},
    "round": {"rounding_method": lax.RoundingMethod.AWAY_FROM_ZERO},
}


def is_elementwise(primitive):
    rule = batching.fancy_primitive_batchers.get(primitive)
    name = getattr(getattr(rule, "func", None), "__name__", None)
    return name in ("vectorized_batcher", "broadcast_batcher")


def equations_of(primitive):
    """Yields one for each dtype that it takes, with as few operands as it takes."""
    for dtype in ("bool", "int8", "uint32", "float16", "float32", "float64", "complex64"):
        bind = functools.partial(primitive.bind, **PARAMETERS.get(primitive.name, {}))
        for count in range(1 + (primitive.name == "polynomial"), 5):
            operands = [jax.ShapeDtypeStruct((2,), dtype)] * count
            function = bind if primitive.name in PARAMETERS else getattr(lax, primitive.name, bind)
            try:
                equations = jax.make_jaxpr(sb.accelerate(function))(*operands).eqns
            except (TypeError, ValueError, AssertionError, IndexError):
                continue
            yield from (each for each in equations if each.primitive is primitive)
            break


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_elementwise_primitive_is_taken_or_refused_with_a_reason():
    primitives = [*filter(is_elementwise, tags.primitives_of_jax())]
    names = {each.name for each in primitives}
    assert names >= {"add", "sin", "zeta", "igamma"}
    assert not names - ops.PRIMITIVES.keys() - REFUSALS.keys() - ON_KEYS
    assert not ops.PRIMITIVES.keys() & REFUSALS.keys()
    equations = [
        x for each in primitives if each.name in ops.PRIMITIVES for x in equations_of(each)
    ]
    assert len(equations) > 250
    plain = (each for each in equations if ops.is_ordinary(each, each.outvars))
    assert not [str(each) for each in plain if not ops.operation_of(each)]


def accurate_log1p(z):
    real = np.log1p(z.real * (2 + z.real) + z.imag**2) / 2
    return np.where(abs(z) < 0.5, real + 1j * np.angle(1 + z), np.log(1 + z))


EXACT = {name: getattr(np, name, None) for name in complexes.FUNCTIONS} | {
    "log1p": accurate_log1p,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    "logistic": lambda z: 1 / (1 + np.exp(-z)),
    "one_minus_square": lambda z: (1 - z) * (1 + z),
}
UNARY = [x for x in EXACT if x not in ("atan2", "max", "min") and hasattr(lax, x)]
# Their parts can cancel, so they are held to ulps of the whole number's size.
BY_SIZE = ("expm1", "log1p", "logistic", "one_minus_square", "exp2")
ULPS = 12  # Each is made of several real functions.


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize("dtype", COMPLEX)
@np.errstate(all="ignore")
def test_complex_functions(dtype):
    """Each part is near XLA's or the exact one, or XLA's is further off or NaN."""
    on_cuts = np.array([2j, -2j, complex(-0.0, 2), complex(2, -0.0), -1, -1j, 1 + 1e-30j], dtype)
    z = np.concatenate([special(dtype), on_cuts, scattered(dtype, 900, np.random.default_rng(0))])
    z, limits, faults = z[:, None], np.finfo(dtype), []

    def each_function(z):
        return {name: getattr(lax, name)(z) for name in UNARY}

    results = run(each_function, z, lanes=1, any_start=True, holds=UNARY)
    expected = jax.device_get(jax.jit(each_function)(z))
    for name, result in results.items():
        whole = EXACT[name](z.astype("G")).astype(dtype)
        ours, theirs, exact = map(parts, (result, expected[name], whole))
        size = np.nan_to_num(abs(whole)[..., None] if name in BY_SIZE else abs(exact), posinf=0)
        bound = ULPS * np.maximum(size * limits.eps, limits.tiny)
        is_right = (abs(ours - exact) < abs(theirs - exact)) | np.isnan(theirs)
        for other in theirs, exact:
            is_right |= (abs(ours - other) <= bound) | is_identical(ours, other)
        if not is_right.all():
            wrong = ~is_right.all(-1)
            faults.append(f"{name}{z[wrong][:3]}: {result[wrong][:3]}, {expected[name][wrong][:3]}")
    assert not faults, "\n".join(faults)


def test_the_side_of_a_cut_is_xlas():
    values = [complex(x, y) for x in (2, -2) for y in (0.0, -0.0)]
    z = np.resize(values + [complex(x.imag, x.real) for x in values], (70, 1))

    def f(z):
        return [getattr(lax, x)(z) for x in ("asin", "acos", "atan", "asinh", "acosh", "atanh")]

    assert_close(evaluated(f, z, lanes=1)[0], jax.jit(f)(z), 1e-14)


def test_functions_of_several_operands():
    def f(x, y, n):
        results = [lax.atan2(x, y), lax.max(x, y), lax.min(x, x.conj()), lax.pow(x.real, n)]
        if hasattr(lax, "polynomial"):
            results += [lax.polynomial(z, [z, 2 * z, z * z] * 4) for z in (x, x.real, n)]
            results += [each(x.real, y.real, y.imag) for each in (lax.fma, lax.fmuladd)]
        return results

    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 70, 4)).view(complex)
    n = rng.integers(-3, 4, x.shape)
    jaxpr = opening.simplified(jax.make_jaxpr(sb.accelerate(f))(x, y, n).jaxpr)
    assert all(map(ops.operation_of, jaxpr.eqns))
    assert_close(evaluated(f, x, y, n, lanes=2)[0], jax.jit(f)(x, y, n), 1e-14)


SPECIAL = [x for x in ("lgamma", *elementwise.TRACED) if hasattr(lax, x)]


def special_functions(x, n):
    """The orders and exponents are whole, where x may be negative."""
    results = {name: getattr(lax, name)(*[x, n][: 1 + ("2pi" in name)]) for name in SPECIAL}
    near = lax.clamp(x.dtype.type(-3), x, x.dtype.type(4096))
    results["zeta"], results["polygamma"] = lax.zeta(2 * n, near), lax.polygamma(2 * n - 1, near)
    results["any zeta"] = lax.zeta(lax.min(abs(near), x.dtype.type(9)), n + 0.25)
    return results | {"order 0": lax.polygamma(0 * n, near)}


@pytest.mark.usefixtures("planned_for_gpu")
@pytest.mark.parametrize("dtype", FLOATS[1:])
@np.errstate(all="ignore")
def test_special_functions(dtype):
    """They are near XLA's result in f64, and have its NaNs and infinities in their own dtype."""
    rng, limits = np.random.default_rng(0), jnp.finfo(dtype)
    # What becomes of a subnormal, or of a sum that overflows on the way, depends on the device.
    ordinary = [x for x in special(dtype).astype(float) if not 0 < abs(np.log(abs(x))) - 20 < 1e3]
    x = [*ordinary * 4, *rng.uniform(-3, 25, 400), *10 ** rng.uniform(-3, 8, 200)]
    x, n = np.array(x, dtype)[:, None], rng.integers(0, 4, (len(x), 1)).astype(dtype)
    results = run(special_functions, x, n, lanes=1, any_start=True, holds=[*SPECIAL, "zeta"])
    stock = jax.jit(special_functions)
    narrow, wide = jax.device_get((stock(x, n), stock(x.astype(float), n.astype(float))))
    for name, result in results.items():
        ours, is_finite = result.astype(float), np.isfinite(narrow[name].astype(float))
        assert_identical({name: result[~is_finite]}, [narrow[name][~is_finite]])
        # Beside a root of these, XLA's f64 has no correct digit.
        floor = 1 if name in ("lgamma", "digamma", "order 0") else float(limits.tiny) * 1e8
        ulps = {"bfloat16": 1, "float32": 16, "float64": 64}[dtype]
        bound = ulps * float(limits.eps) * np.maximum(abs(wide[name]), floor)
        assert (abs(ours - wide[name]) <= bound)[is_finite].all(), name


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_digamma_keeps_its_digits_near_its_root(dtype):
    # digamma(3 / 2) = 2 - 2 log(2) - Euler's constant.
    exact, x = 0.036489973978576520559, np.full((70, 1), 1.5, dtype)
    (result,), _ = evaluated(lax.digamma, x, lanes=1)
    assert math.isclose(result[0, 0], exact, rel_tol=3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distributions_and_their_gradients_are_taken(dtype):
    def f(x):
        stats, special = jax.scipy.stats, jax.scipy.special
        normal = stats.norm.cdf(x) + stats.norm.logcdf(x) + lax.erf(x)
        normal += stats.norm.ppf(lax.stop_gradient(x))  # Its gradient may have a scan with stacks.
        return (normal + lax.erfc(x) + lax.erf_inv(x) + special.gammaln(x) + special.i0e(x)).sum()

    x = np.random.default_rng(0).uniform(0.1, 0.9, (70, 1)).astype(dtype)
    f = jax.vmap(jax.value_and_grad(f))
    jaxpr = opening.simplified_for_kernel(jax.make_jaxpr(sb.accelerate(f))(x).jaxpr)
    assert not {each.primitive.name for each in jaxpr.eqns if not ops.operation_of(each)}


def test_a_mode_of_accuracy_is_taken_and_a_tolerance_is_not():
    def f(x):
        return [
            lax.exp(x, accuracy=each) for each in (lax.AccuracyMode.HIGHEST, lax.Tolerance(0, 0, 1))
        ]

    mode, tolerance = jax.make_jaxpr(sb.accelerate(f))(np.ones(3)).eqns
    assert ops.operation_of(mode) and not ops.operation_of(tolerance)


def test_what_stays_outside_a_region_keeps_its_primitive():
    def f(a, x):
        return lax.digamma(a @ a), lax.digamma(x)

    jaxpr = jax.make_jaxpr(sb.accelerate(f))(np.ones((70, 2, 2)), np.ones(5)).jaxpr
    with forced(1):
        equations = plan_for(KNOWN_GPUS["sm_90"], jaxpr).jaxpr.eqns
    assert sorted(each.primitive.name for each in equations) == ["digamma", "sbgemm_region"]
