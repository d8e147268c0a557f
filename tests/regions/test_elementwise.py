"""Every elementwise primitive in every dtype, against XLA's own result on the same device."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hard_values import (
    DTYPES,
    INTEGERS,
    IS_ON_GPU,
    assert_identical,
    is_identical,
    parts,
    scattered,
    special,
)
from jax import lax
from region_forcing import run

from jax_sbgemm._regions.cuda.instructions import FORMS
from jax_sbgemm._regions.lower.elementwise import FUNCTIONS, kind_of
from jax_sbgemm._regions.scalar.opcodes import Opcode
from jax_sbgemm._regions.scalar.semantics import SEMANTICS

pytestmark = pytest.mark.usefixtures("planned_for_gpu")

RENAMED = {
    "add_any": lambda x, y: jax.interpreters.ad.add_jaxvals(x, y),
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "not": lax.bitwise_not,
    "rint": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "lt_to": lambda x, y: lax.lt_to_p.bind(x, y),
    "le_to": lambda x, y: lax.le_to_p.bind(x, y),
    "clamp": lambda x, y: lax.clamp(x, y, x[..., ::-1]),
    "one_minus_square": getattr(lax, "one_minus_square", lambda x: (1 - x) * (1 + x)),
    "log2": jnp.log2,
}
# What these approximate, in long doubles. All other primitives are the same to the bit.
OF_REALS = {
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{"sqrt": np.sqrt, "cbrt": np.cbrt, "pow": np.power, "div": np.divide},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "erfc": lambda x: np.vectorize(math.erfc)(x.astype(float)),
    "erf_inv": lambda x: SEMANTICS[Opcode.ERF_INV](x.astype(float)),
    "power -1": np.reciprocal,
    "power -2": lambda x: 1 / (x * x),
}
OF_COMPLEX = OF_REALS | {"abs": np.abs, "sign": np.sign}
ULPS, ULPS_OF_HALVES = 5, 1
POWERS = 0, 1, 2, 3, 6, 13
# Their parts can cancel, so they are held to ulps of the whole number's size.
BY_SIZE = ("div", "pow", "power -1", "power -2")


def operands(dtype):
    """All pairs of special values, and then random ones. Three to a problem."""
    rng, grids = np.random.default_rng(0), np.meshgrid(special(dtype), special(dtype))
    columns = (np.concatenate([each.ravel(), scattered(dtype, 6000, rng)]) for each in grids)
    return [np.resize(each, (len(each) // 3 + 1, 3)) for each in columns]


def functions_of(dtype):
    """By name, each of two operands."""
    kind = kind_of(jnp.dtype(dtype))
    names = {name for name, kinds in FUNCTIONS.items() if kind in kinds}
    names |= {"add_any"} if "add" in names else set()
    names -= {"abs"} if dtype.startswith("u") else {"complex"} if "16" in dtype else set()
    functions = {name: RENAMED.get(name) or getattr(lax, name) for name in names}
    for n in {"b": [], "i": POWERS}.get(kind, [*POWERS, -1, -2]):
        functions[f"power {n}"] = functools.partial(lax.integer_pow, y=n)
    return functions


def applied(name, f, x, y):
    is_binary = name == "add_any" or (name in FUNCTIONS and FORMS[name].text.count("{}") > 1)
    return f(x, y) if is_binary else f(x)


def is_as_good(name, ours, theirs, exact, x, y):
    """Within so many ulps of XLA's result or the exact one, or nearer to that than XLA's is."""
    limits = jnp.finfo(ours.dtype)
    ulps = ULPS_OF_HALVES if ours.itemsize == 2 else ULPS
    rounded = parts(exact.astype(np.clongdouble if ours.dtype.kind == "c" else float, copy=False))
    rounded = np.where(abs(rounded) > float(limits.max), rounded * np.inf, rounded)
    size = abs(exact)[..., None] if name in BY_SIZE else abs(parts(exact))
    is_noise = False
    if name == "pow" and ours.dtype.kind == "c":  # The angle's rounding grows with its size.
        growth = 1 + abs(y) * (1 + abs(np.log(x)))
        size, is_noise = size * growth[..., None], np.isfinite(growth) & (growth * limits.eps > 0.1)
    bound = ulps * np.maximum(np.nan_to_num(size, posinf=0), float(limits.tiny)) * float(limits.eps)
    ours, theirs, exact = map(parts, (ours, theirs, exact))

    def is_near(other):
        # Two zeros must have one sign, unless XLA has no number there.
        is_close = (abs(ours - other) <= bound) & ((ours != 0) | (other != 0) | np.isnan(theirs))
        return is_close | is_identical(ours, other)

    is_nearer = abs(ours - exact) < abs(theirs - exact)
    return (is_near(theirs) | is_near(rounded) | is_nearer).all(-1) | is_noise


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_functions(dtype):
    functions, (x, y), kind = functions_of(dtype), operands(dtype), kind_of(jnp.dtype(dtype))
    # JAX has these as primitives only in some versions.
    holds = {*FUNCTIONS, "add_any"} & functions.keys() - {"rint", "log2", "one_minus_square"}

    def each_function(x, y):
        return {name: applied(name, f, x, y) for name, f in functions.items()}

    lanes = 1 + DTYPES.index(dtype) % 2
    results = run(each_function, x, y, lanes=lanes, any_start=True, holds=holds)
    expected, faults = jax.device_get(jax.jit(each_function)(x, y)), []
    if kind == "c" and not IS_ON_GPU:
        expected["mul"] = unfused_product(x, y)
        expected |= {f"power {n}": unfused_power(x, n) for n in POWERS if n > 1}
    inexact = {"f": OF_REALS, "c": OF_COMPLEX}.get(kind, {})
    for name, ours in results.items():
        theirs = expected[name]
        assert ours.dtype == theirs.dtype
        is_right = is_identical(ours, theirs)
        if name in inexact:
            wide = [parts(each)[..., 0] if kind == "f" else each.astype("G") for each in (x, y)]
            is_right |= is_as_good(name, ours, theirs, applied(name, inexact[name], *wide), *wide)
        if kind in "fc" and not IS_ON_GPU:
            is_right |= meets_a_subnormal(name, ours, x, y)
        if not is_right.all():
            cases = [*zip(*(each[~is_right] for each in (x, y, ours, theirs)), strict=True)]
            shown = ("{}, {}: {} for {}".format(*each) for each in cases[:: len(cases) // 5 + 1])
            faults.append(f"{name}, {len(cases)} times: {'; '.join(shown)}")
    assert not faults, "\n".join(faults)


def unfused_product(x, y):
    """XLA's complex product on a GPU. On a CPU, newer versions use FMAs."""
    real, imaginary = x.real * y.real - x.imag * y.imag, x.imag * y.real + x.real * y.imag
    return np.stack([real, imaginary], -1).view(x.dtype)[..., 0]


def unfused_power(x, n):
    """Multiplies the squares in JAX's order."""
    squares = itertools.accumulate(range(n), lambda x, _: unfused_product(x, x), initial=x)
    return functools.reduce(unfused_product, [y for bit, y in enumerate(squares) if n >> bit & 1])


def meets_a_subnormal(name, result, x, y):
    """Where XLA's result on a CPU is no guide. A complex operation may meet one on the way."""
    tiny = float(jnp.finfo(x.dtype).tiny)
    sizes, lowest = abs(parts(result)), tiny
    if x.dtype.kind == "c" and (name in ("mul", "square") or name.startswith("power")):
        sizes = abs(np.concatenate([parts(result), parts(x), parts(y)], -1))
        lowest = tiny ** (1 / (abs(int(name[6:])) or 1 if name.startswith("power") else 2)) * 1e4
    return ((sizes > 0) & (sizes <= lowest)).any(-1)


def near_ties(dtype):
    """At, and just beside, the midpoints between 16-bit or 32-bit floats."""
    dtype = jnp.dtype(dtype)
    if dtype.kind in "iu":
        tops = range(8, 8 * dtype.itemsize - 1)
        ties = [
            2**x + odd * 2 ** (x - y) for x in tops for y in (8, 11, 24) if y <= x for odd in (1, 3)
        ]
        values = [sign * (each + by) for each in ties for by in (-1, 0, 1) for sign in (1, -1)]
        return np.array([each % 2**64 for each in values], np.uint64).astype(dtype)
    if dtype.itemsize < 4:
        return np.zeros(0, dtype)
    ties = [1 + odd * 2.0**-bits for bits in (8, 11, 24) for odd in (1, 3)] + [65520, 2.0**-25]
    ties = np.array(
        ties + [2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64)], jnp.finfo(dtype).dtype
    )
    values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.concatenate([values, -values]).astype(dtype)


def rounded_once(x, dtype):
    """XLA's CPU backend rounds some of these twice."""
    x, limits = parts(x)[..., 0], jnp.finfo(dtype)
    unit = np.ldexp(np.longdouble(1), np.maximum(np.frexp(x)[1] - 1, limits.minexp) - limits.nmant)
    return (np.rint(x / unit) * unit).astype(float).astype(dtype)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_conversions(dtype):
    values = special(dtype), near_ties(dtype), scattered(dtype, 900, np.random.default_rng(0))
    x = np.resize(np.concatenate(values), (1000, 3))
    targets = [to for to in DTYPES if to != dtype and not (to == "bool" and "complex" in dtype)]

    def convert(x):
        # Bools are converted in a region only on their way to something more.
        results = {to: lax.convert_element_type(x, to) for to in targets}
        return {to: jnp.where(x == x[:, ::-1], y[:, ::-1], y) for to, y in results.items()}

    results = run(convert, x, lanes=2, any_start=True, holds=["convert_element_type"])
    expected = jax.device_get(jax.jit(convert)(x))
    if not IS_ON_GPU:
        order = np.where(x == x[:, ::-1], x[:, ::-1], x)
        expected |= {to: rounded_once(order, to) for to in targets if to in DTYPES[:3]}
        results.pop("complex64") if dtype in ("float64", "complex128") else None
    assert_identical(results, {to: expected[to] for to in results})


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_selector_out_of_range_takes_the_nearest_case(dtype):
    def select(x, which):
        cases = [x, -x, x @ x, x + 1, x.mT]
        each = [lax.select_n(which, *cases[:count]) for count in (1, 2, 3, 5)]
        whole = jnp.broadcast_to(which[:, :1, :1], x.shape)
        return each, lax.select_n(whole, x @ x.mT, x * 3, x.mT @ x)

    rng = np.random.default_rng(0)
    which = rng.choice(np.concatenate([special(dtype), np.arange(6, dtype=dtype)]), (200, 2, 2))
    x = rng.integers(1, 99, which.shape).astype("float32")
    results = run(select, x, which, lanes=1 + INTEGERS.index(dtype) % 2, holds=["select_n"])
    assert_identical(results, jax.device_get(jax.jit(select)(x, which)))
