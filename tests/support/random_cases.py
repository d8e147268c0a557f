"""Random calls of the public API, each with NumPy's answer. A seed and a number fix a case."""

import math
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jax_sbgemm as sb

ROUTES = {"kernel": 7, "cublas": 5, "auto": 4, "xla": 2, "fused": 2}
# Both sides of the sizes at which kernels change their ways.
EDGES = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
MOST_ELEMENTS, MOST_MULTIPLIES = 500_000, 20_000_000
SCALES = {"a": "alpha", "b": "alpha", "c": "beta", "alpha": "alpha", "beta": "beta"}


@dataclass
class Case:
    route: str
    ops: str
    # The shape and dtype of each argument, and of a tangent or a cotangent. A case with no b is
    # one of `geam`, whose second matrix is called c here.
    arrays: dict
    concrete: dict  # The scalars that are Python numbers.
    zeroed: list  # The traced scalars that hold zeros.
    dtype: str
    preferred: str | None
    derivative: str | None  # "jvp" or "vjp"
    by: str | None
    wrapper: str  # "eager", "jit", "checkpoint", "vmap" or "scan"
    length: int  # Of the axis that vmap or scan takes off,
    axes: dict  # and where each array has it.
    x64: bool
    terms: int  # The most terms in a sum.

    def check(self):
        values = self._values()
        with jax.enable_x64(self.x64):
            result = np.asarray(self._run(values))
        assert result.dtype == (self.arrays[self.by][1] if self.derivative == "vjp" else self.dtype)
        integer = result.dtype.kind in "iu"
        wide = {name: oracle.widen(x, integer) for name, x in (values | self.concrete).items()}
        expected = self._expect(wide, integer)
        if integer:
            np.testing.assert_array_equal(result, expected.astype(result.dtype), strict=True)
            return
        magnitude = self._expect({name: np.abs(x) for name, x in wide.items()}, integer)
        expected = expected if result.dtype.kind == "c" else expected.real
        oracle.assert_close(result, expected, magnitude, self.terms)

    def _values(self):
        values = {}
        for seed, (name, (shape, dtype)) in enumerate(self.arrays.items()):
            if name in self.axes:
                shape = (*shape[: self.axes[name]], self.length, *shape[self.axes[name] :])
            values[name] = np.array(oracle.random(shape, dtype, seed))
        for name in self.zeroed:
            values[name].flat[::2] = 0
        for name in values.keys() & set("abc") if not self.derivative else ():
            scale = (values | self.concrete)[SCALES[name]]
            if not np.any(scale) and values[name].dtype.kind not in "iu":
                values[name][...] = np.nan
        return values

    def _run(self, values):
        if self.wrapper == "eager":
            return self._differentiate(values)
        if not self.axes:
            return jax.jit(self._differentiate)(values)
        if self.wrapper == "vmap":
            axes = {name: self.axes.get(name) for name in values}
            return jax.jit(jax.vmap(self._differentiate, (axes,)))(values)

        def scan(values):
            steps = {name: values[name] for name in self.axes}
            return jax.lax.map(lambda step: self._differentiate(values | step), steps)

        return jax.jit(scan)(values)

    def _differentiate(self, values):
        values = dict(values)
        direction = values.pop("direction", None)
        call = jax.checkpoint(self._call) if self.wrapper == "checkpoint" else self._call
        if not self.derivative:
            return call(values)

        def varied(x):
            return call(values | {self.by: x})

        if self.derivative == "jvp":
            return jax.jvp(varied, (values[self.by],), (direction,))[1]
        return jax.vjp(varied, values[self.by])[1](direction)[0]

    def _call(self, values):
        given = values | self.concrete | {"transpose": self.ops, "route": self.route}
        if "b" in given:
            return sb.gemm(**given, preferred_element_type=self.preferred)
        return sb.geam(b=given.pop("c", None), **given)

    def _expect(self, values, integer):
        if not self.axes:
            return self._expect_one(values, integer)
        steps = (
            {name: values[name].take(index, axis) for name, axis in self.axes.items()}
            for index in range(self.length)
        )
        return np.stack([self._expect_one(values | step, integer) for step in steps])

    def _expect_one(self, values, integer):
        values = dict(values)
        direction = values.pop("direction", None)
        if self.derivative == "vjp":
            return _sum_to(self._pull_back(direction, **values), values[self.by].shape)
        if self.derivative == "jvp":
            # The result is linear in each argument, but for the other term.
            other = "beta" if SCALES[self.by] == "alpha" else "alpha"
            values |= {self.by: direction, other: 0}
        if "b" in values:
            return oracle.gemm(**values, transpose=self.ops, integer=integer)
        return oracle.geam(b=values.pop("c", None), **values, transpose=self.ops, integer=integer)

    def _pull_back(self, cotangent, a, alpha, b=None, c=None, beta=None):
        """By JAX's convention, which conjugates nothing."""
        first, second = self.ops
        op_a, op_c = oracle.apply_op(a, first), second if b is None else "N"
        op_b = None if b is None else oracle.apply_op(b, second)
        scaled = (alpha if SCALES[self.by] == "alpha" else beta)[..., None, None] * cotangent
        match self.by:
            case "a":
                return oracle.apply_op(scaled if b is None else scaled @ op_b.mT, first)
            case "b":
                return oracle.apply_op(op_a.mT @ scaled, second)
            case "c":
                return oracle.apply_op(scaled, op_c)
            case "alpha":
                return (cotangent * (op_a if b is None else op_a @ op_b)).sum((-2, -1))
        return (cotangent * oracle.apply_op(c, op_c)).sum((-2, -1))


def _sum_to(x, shape):
    x = np.sum(x, tuple(range(np.ndim(x) - len(shape))))
    return np.sum(x, tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def draw(seed, number):
    rng = random.Random(f"{seed} {number}")
    (route,) = rng.choices(list(ROUTES), list(ROUTES.values()))
    wrapper = rng.choice(["eager", "jit", "jit", "checkpoint", "vmap", "vmap", "vmap", "scan"])
    x64 = rng.random() < 0.7
    dtypes, preferred, dtype = _draw_dtypes(rng, route, x64)
    integer = jnp.issubdtype(dtype, jnp.integer)
    # An eager derivative would compile its forward product as well.
    derivative = None if integer or wrapper == "eager" else rng.choice([None, None, "jvp", "vjp"])
    length, batch, m, n, k = _draw_sizes(rng, wrapper, "b" in dtypes)
    ops = rng.choice(oracle.OPS)

    if "b" in dtypes:
        shapes, result = _draw_shapes(rng, batch, m, n, k, ops, "c" in dtypes, derivative != "vjp")
    else:
        shapes, result = _draw_geam_shapes(rng, (*batch, m, n), ops, list(dtypes))
    arrays = {name: (shapes[name], dtypes[name]) for name in dtypes}
    concrete, zeroed = {}, []
    for name in ("alpha", "beta")[: 1 + ("c" in arrays)]:
        kind = rng.choice(["one", "one", "number", "number", "traced", "per batch"])
        if kind in ("one", "number"):
            numbers = [0, -1, 3] + [0.375] * (not integer) + [1.5 - 2j] * ("complex" in dtype)
            concrete[name] = 1 if kind == "one" else rng.choice(numbers)
            continue
        shape = _shared(rng, batch) if kind == "per batch" else ()
        arrays[name] = shape, dtype if integer else jnp.promote_types(dtype, "float32").name
        zeroed += [name] * (rng.random() < 0.3)

    by = rng.choice(list(arrays)) if derivative else None
    terms = k
    if derivative:
        arrays["direction"] = arrays[by] if derivative == "jvp" else (result, dtype)
    if derivative == "vjp":
        terms = math.prod(result) * max(k, 1) // max(math.prod(arrays[by][0]), 1)
    mapped = rng.sample(list(arrays), rng.randint(1, len(arrays))) if length else []
    axes = {name: rng.randint(0, len(arrays[name][0])) * (wrapper == "vmap") for name in mapped}
    call = route, ops, arrays, concrete, zeroed, dtype, preferred
    return Case(*call, derivative, by, wrapper, length, axes, x64, terms)


def _draw_dtypes(rng, route, x64):
    """Those of the matrices, the one asked for, and the result's."""
    kind = oracle.INTEGERS if route != "cublas" and rng.random() < 0.35 else oracle.FLOATS
    kind = [each for each in kind if x64 or each not in oracle.WIDE]
    names = rng.choice(["ab", "abc"] * 4 + ["a", "ac", "ac"])
    while True:
        common, mixed = rng.choice(kind), rng.random() < 0.2
        dtypes = {name: rng.choice(kind) if mixed else common for name in names}
        with jax.enable_x64(x64):
            promoted = jnp.result_type(*dtypes.values()).name
        # uint64 and a signed integer promote to a float.
        if promoted in kind:
            break
    fits = [each for each in kind if ("complex" in each) == ("complex" in promoted)]
    preferred = rng.choice(fits) if "b" in names and rng.random() < 0.15 else None
    return dtypes, preferred, preferred or promoted


def _draw_sizes(rng, wrapper, has_k):
    def size(most):
        if rng.random() < 0.01:
            return 0
        return rng.choice(EDGES) if rng.random() < 0.4 else int(most ** rng.random())

    while True:
        length = {"vmap": int(100 ** rng.random()), "scan": rng.randint(1, 4)}.get(wrapper, 0)
        rank = rng.choice([0, 1, 1, 1, 2, 2, 3])
        batch = tuple(size(100_000 if rank == 1 else 40) for _ in range(rank))
        m, n, k = size(600), size(600), size(10_000) if has_k else 1
        count = math.prod(max(each, 1) for each in (length, *batch))
        elements = count * max(m * n, m * k, k * n)
        if elements <= MOST_ELEMENTS and count * m * n * k <= MOST_MULTIPLIES:
            return length, batch, m, n, k


def _draw_shapes(rng, batch, m, n, k, ops, has_c, vectors):
    """Those of the matrices, and the result's."""
    whole = rng.choice("abc" if has_c else "ab")
    shapes = {"a": (m, k) if ops[0] == "N" else (k, m), "b": (k, n) if ops[1] == "N" else (n, k)}
    matrix = {"a": m, "b": n}
    for name in "ab":
        if vectors and name != whole and rng.random() < 0.1:
            shapes[name] = (k,)
            del matrix[name]
        else:
            shapes[name] = (*(batch if name == whole else _shared(rng, batch)), *shapes[name])
    result = (*batch, *matrix.values())
    shapes["c"] = result if whole == "c" else _shared(rng, result)
    return shapes, result


def _draw_geam_shapes(rng, result, ops, names):
    whole, shapes = rng.choice(names), {}
    for name, op in zip(names, ops, strict=False):
        shape = result if name == whole else _shared(rng, result)
        *batch, rows, columns = (1,) * (2 - len(shape)) + shape
        shapes[name] = (*batch, rows, columns) if op == "N" else (*batch, columns, rows)
    return shapes, result


def _shared(rng, shape):
    """The shape, or one that broadcasts to it."""
    if rng.random() < 0.5:
        return shape
    return tuple(rng.choice([size, size, 1]) for size in shape[rng.randint(0, len(shape)) :])
