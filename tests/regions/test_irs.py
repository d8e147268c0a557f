"""Both IRs print and verify, and the scalar one's evaluator gives JAX's results."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import oracle
import pytest
from evaluating import evaluated, rewritten
from hard_values import special
from jax import lax
from region_forcing import assert_close, on_cpu

from jax_sbgemm._regions import checks
from jax_sbgemm._regions.cuda.instructions import FORMS
from jax_sbgemm._regions.lower.blocks import lower
from jax_sbgemm._regions.lower.elementwise import FUNCTIONS, kind_of
from jax_sbgemm._regions.lower.team import Style
from jax_sbgemm._regions.ops import OPS
from jax_sbgemm._regions.scalar import checks as scalar_checks
from jax_sbgemm._regions.scalar.code import walk
from jax_sbgemm._regions.scalar.opcodes import Opcode

BATCH = 67


def indexing(a, b):
    at = jnp.argsort(a[0].real)
    picked = a.at[at * 2].get(mode="fill", fill_value=3).at[at[0]].add(b[0])
    return picked, lax.dynamic_update_slice(a, lax.dynamic_slice(b, at[:2], (2, 2)), at[1:3])


def moves(a, b):
    padded = lax.pad(jnp.tile(a[::-1], (1, 2)), b[0, 0], [(1, -1, 1), (0, 0, 0)])
    return padded * 2, jnp.stack(jnp.unstack(jnp.concatenate(jnp.split(a, [1])[::-1]))) * jnp.triu(
        b
    )


def branches(a, b):
    return lax.switch(a[0].real.argmax(), [lambda: a @ b, lambda: a + b, lambda: b @ a @ a])


# Each is of one problem, with the kinds of op that it is there for.
PROGRAMS = {
    "product": lambda a, b: a @ b.conj().T + a / 3,
    "cholesky triangular_solve": lambda a, b: jsl.cho_solve((jnp.linalg.cholesky(a), True), b),
    "lu": jnp.linalg.solve,
    "reduce_sum reduce_max cumsum": lambda a, b: (a.sum(), abs(b).max(0), jnp.cumsum(a, 1)),
    "sort gather scatter-add": indexing,
    "pad tile rev concatenate split iota": moves,
    "switch argmax": branches,
    "for": lambda a, b: lax.fori_loop(0, 3, lambda nth, x: x @ b + x[nth, None], a),
}


@pytest.mark.parametrize("kinds", PROGRAMS)
@pytest.mark.parametrize(
    ("dtype", "n", "lanes"),
    [("float64", 3, 1), ("complex128", 5, 4), ("float64", 13, 32), ("complex128", 8, 64)],
)
def test_the_evaluator_agrees_with_jax(kinds, dtype, n, lanes):
    a, b = (oracle.random((BATCH, n, n), dtype, seed) for seed in (0, 1))
    f, a = jax.vmap(PROGRAMS[kinds]), a @ a.mT.conj() + np.eye(n)
    results, held = evaluated(f, a, b, lanes=lanes, compact=n > 12)
    assert held >= {*kinds.split()}
    assert_close(results, on_cpu(f, a, b))


@pytest.mark.parametrize("lanes", [1, 4])
def test_stacks_shared_operands_and_sums(lanes):
    def f(x, stack, shared):
        last, steps = lax.scan(lambda x, a: (jnp.tanh(x @ a), x), x, stack, reverse=True)
        return steps, (last @ shared).sum(0)

    arguments = [oracle.random(x, "float64") for x in [(BATCH, 2, 2), (4, BATCH, 2, 2), (2, 2)]]
    results, held = evaluated(f, *arguments, lanes=lanes)
    assert held >= {"for", "product"}
    assert_close(results, on_cpu(f, *arguments))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float64"])
def test_the_semantics_of_functions_are_xlas(dtype):
    values = special(dtype)
    if dtype == "float64":  # XLA's CPU backend flushes subnormals, and overflows needlessly.
        values = values[
            ~np.isfinite(values) | (values == 0) | (abs(np.log(abs(values) + 1e-99)) < 5)
        ]
    x, y = (each.reshape(-1, 1) for each in np.meshgrid(values, values))
    names = {x for x, kinds in FUNCTIONS.items() if kind_of(values.dtype) in kinds}
    names -= {"clamp", "complex", *["abs"] * (dtype == "uint64")}
    functions = [getattr(lax, x, None) or getattr(lax, f"bitwise_{x}", None) for x in sorted(names)]
    arities = (FORMS[Opcode(name)].text.count("{}") for name in sorted(names))
    pairs = [(f, max(arity, 1)) for f, arity in zip(functions, arities, strict=True) if f]

    def each_function(*operands):
        return [f(*operands[:arity]) for f, arity in pairs]

    results, held = evaluated(each_function, x, y, lanes=1)
    assert len(held & names) >= len(pairs)
    for result, wanted, (f, _) in zip(results, on_cpu(each_function, x, y), pairs, strict=True):
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=1e-13, atol=1e-300, err_msg=str(f))
        else:
            np.testing.assert_array_equal(result, wanted, str(f))


def test_every_opcode_has_a_spelling_and_every_function_a_record():
    written_apart = {Opcode.LANE_FIELDS, Opcode.FIND_PIVOT, Opcode.FETCH_WINDOW}
    assert {*Opcode} - FORMS.keys() == written_apart | {Opcode.DOT_OF_BYTES}  # That is a CPU's.
    assert FUNCTIONS.keys() <= OPS.keys() & {*Opcode}


def recurrence():
    def f(a, x):
        return lax.fori_loop(0, 100, lambda _, x: jnp.tanh(a @ x), x)

    a, x = np.zeros((BATCH, 2, 2), "float32"), np.zeros((BATCH, 2), "float32")
    (call,) = rewritten(jax.vmap(f), a, x)[0].eqns
    return call.params["plan"].region


def test_both_print_with_their_blocks():
    region = recurrence()
    text = checks.show(region)
    assert "= load array=0" in text and "length=100" in text and "\n      yield %" in text
    text = scalar_checks.show(lower(region, 1, Style(np.inf, False, 8)))
    assert "= loop 100\n    %" in text and text.count("= fma ") == 4 and text.count("= tanh ") == 2


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda ops: ops[1:], "not defined"),
        (lambda ops: (ops[0], *ops), "defines a value again"),
        (lambda ops: ops[:-1], "stored once"),
        (lambda ops: [x._replace(kind="map") if x.blocks else x for x in ops], "no kind"),
        (lambda ops: [x._replace(operands=x.operands[::-1]) for x in ops], "carries other types"),
        (lambda ops: (ops[0]._replace(attributes=(("array", 1),)), *ops[1:]), "fits no array"),
    ],
)
def test_the_array_verifier_finds_faults(change, fault):
    checks.verify(region := recurrence())
    body = region.body._replace(ops=tuple(change(region.body.ops)))
    with pytest.raises(ValueError, match=fault):
        checks.verify(region._replace(body=body))


@pytest.mark.parametrize(
    ("opcode", "field", "value", "fault"),
    [
        (Opcode.FMA, "dtype", np.dtype("float64"), "mixes dtypes"),
        (Opcode.LOAD, "immediates", (99,), "bad address"),
        (Opcode.TANH, "opcode", Opcode.BARRIER, "not defined"),
        (Opcode.VARIABLE, "opcode", Opcode.NEG, "needs a variable"),
    ],
)
def test_the_scalar_verifier_finds_faults(opcode, field, value, fault):
    scalar_checks.verify(program := lower(recurrence(), 1, Style(np.inf, False, 8)))
    instruction = next(each for each in walk(program.body) if each.opcode is opcode)
    setattr(instruction, field, value)
    with pytest.raises(ValueError, match=fault):
        scalar_checks.verify(program)
