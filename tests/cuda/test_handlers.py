"""A call that does not fit its attributes is an error, never a stray write."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
from oracle import assert_gemm, operands

import jax_sbgemm as sb

A, B = operands("float32", 5, 6, 7, a_batch=(11,), b_batch=(11,))
C = np.ones((11, 5, 6), np.float32)


@dataclass
class Call:
    target: str
    results: list
    options: dict
    operands: list
    attributes: dict

    def run(self):
        call = jax.ffi.ffi_call(self.target, self.results, **self.options)
        return np.asarray(jax.jit(lambda *xs: call(*xs, **self.attributes))(*self.operands)[0])

    def operand(self, nth, shape, dtype="float32"):
        """The call with this in place of one operand, or after the last."""
        changed = [*self.operands[:nth], np.ones(shape, dtype), *self.operands[nth + 1 :]]
        return replace(self, operands=changed)

    def result(self, nth, shape, dtype="float32"):
        changed = [
            *self.results[:nth],
            jax.ShapeDtypeStruct(shape, dtype),
            *self.results[nth + 1 :],
        ]
        return replace(self, results=changed)

    def attribute(self, name, change):
        return replace(self, attributes=self.attributes | {name: change(self.attributes[name])})

    def sliced(self, *numbers):
        return replace(self, attributes=self.attributes | {"slices": np.int64(numbers)})


@pytest.fixture
def record(native, monkeypatch):
    """Gives the one FFI call that a function makes, with the given values for its operands."""

    def recorded(function, values, *matrices, **options):
        calls, real = [], jax.ffi.ffi_call

        def ffi_call(target, results, **given):
            def call(*operands, **attributes):
                calls.append(Call(target, jax.tree.leaves(results), given, values, attributes))
                return real(target, results, **given)(*operands, **attributes)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(jax.ffi, "ffi_call", ffi_call)
            jax.jit(lambda *xs: function(*xs, **options)).lower(*matrices)
        (call,) = calls
        return call

    return recorded


EITHER = {
    "a short operand": (lambda x: x.operand(0, (10, 5, 7)), "disagree on an extent"),
    "a short result": (lambda x: x.result(0, (10, 5, 6)), "disagree on an extent"),
    "a transposed result": (lambda x: x.result(0, (11, 6, 5)), "disagree on an extent"),
    "a flat result": (lambda x: x.result(0, (330,)), "fewer dimensions|disagree"),
    "a further dimension": (lambda x: x.result(0, (11, 5, 6, 1)), "more dimensions"),
    "an operand too few": (lambda x: replace(x, operands=[A]), "wrong number|fewer dim|disagree"),
    "an operand too many": (lambda x: x.operand(2, ()), "wrong number of buffers"),
    "a narrow result": (lambda x: x.result(0, (11, 5, 6), "int8"), "element type"),
    "an axis out of range": (
        lambda x: x.attribute("axis_of_dimension", lambda axes: axes + 100),
        "out of range",
    ),
    "dimensions without axes": (
        lambda x: x.attribute("axis_of_dimension", lambda axes: axes * 0 - 1),
        "not of size 1",
    ),
}
KERNEL = {
    "a narrow operand": (lambda x: x.operand(1, B.shape, "float16"), "wrong element type"),
    "another k": (
        lambda x: x.operand(0, (11, 5, 2)).operand(1, (11, 2, 6)),
        "compiled for other sizes",
    ),
    "too few block extents": (
        lambda x: x.attribute("block_extents", lambda extents: extents[1:]),
        "number of block extents",
    ),
    "half a slice": (lambda x: x.sliced(0, 0), "not four numbers"),
    "a slice past the end": (lambda x: x.sliced(0, 1, 1, 11), "passes its buffer"),
    "a slice with too long a step": (lambda x: x.sliced(0, 0, 2, 11), "passes its buffer"),
    "a slice before the start": (lambda x: x.sliced(0, -1, 1, 11), "passes its buffer"),
    "a short slice": (lambda x: x.sliced(0, 0, 2, 6), "disagree on an extent"),
}
CUBLAS = {
    "no workspace": (lambda x: x.result(1, (16,), "uint8"), "no workspace"),
    "a C apart from D": (
        lambda x: x.operand(2, C.shape).attribute("has_c", lambda _: True),
        "C does not alias D",
    ),
    "a narrow alpha": (lambda x: x.operand(2, (), "float16").operand(3, ()), "not one number"),
    "an empty beta": (lambda x: x.operand(2, ()).operand(3, (0,)), "not one number"),
    "the wrong op": (lambda x: x.attribute("op_a", lambda op: op + 1), "not contiguous"),
    "negative loops": (lambda x: x.attribute("looped_axes", lambda n: n - 1), "negative number"),
}
GEAM = {
    "a short operand": (lambda x: x.operand(0, (10, 5, 6)), "disagree on an extent"),
    "a short result": (lambda x: x.result(0, (10, 5, 6)), "disagree on an extent"),
    "a narrow result": (lambda x: x.result(0, C.shape, "int8"), "element types differ"),
    "an empty beta": (lambda x: x.operand(3, (0,)), "not one number"),
    "the wrong op": (lambda x: x.attribute("op_a", lambda op: op + 1), "not contiguous"),
}


def assert_refused(call, faults):
    for fault, (spoil, message) in faults.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"malformed call: .*({message})"):
            spoil(call).run()
            pytest.fail(f"{fault} went unnoticed")


@pytest.mark.parametrize(("named", "own"), [("kernel", KERNEL), ("cublas", CUBLAS)])
def test_a_malformed_call_is_an_error_and_the_next_one_works(record, fresh_caches, named, own):
    call = record(sb.gemm, [A, B], A, B, route=named)
    assert_refused(call, EITHER | own)
    assert_gemm(call.run(), A, B)


def test_a_malformed_geam_is_an_error_and_the_next_one_works(record, fresh_caches):
    options = {"alpha": 2, "beta": 3, "transpose": "NT", "route": "cublas"}
    call = record(sb.geam, [C, C.mT, *np.float32([2, 3])], C, C.mT, **options)
    assert_refused(call, GEAM)
    np.testing.assert_array_equal(call.run(), 5 * C)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "complex128"])
def test_cublas_ignores_what_d_held_when_beta_is_zero(record, fresh_caches, dtype):
    """Every product without a C relies on it, since XLA does not clear a result's memory."""
    a, b = operands(dtype, 64, 64, 64, a_batch=(3,), b_batch=(3,))
    nans = np.full_like(a, np.nan)
    alpha, beta = np.array([2, 0], jax.numpy.promote_types(dtype, "float32"))
    values = [a, b, nans, alpha, beta]
    call = record(sb.gemm, values, a, b, nans, alpha=2, beta=3, route="cublas")
    assert_gemm(call.run(), a, b, alpha=2)


SQUARES = np.ones((3, 8, 8), np.float32)
TWO = np.float32(2)


@pytest.mark.parametrize(
    ("function", "route", "values", "options"),
    [
        (sb.gemm, "kernel", [SQUARES, SQUARES], {}),
        (sb.gemm, "cublas", [SQUARES, SQUARES], {}),
        (sb.geam, "kernel", [SQUARES, SQUARES], {"transpose": "NT"}),
        (sb.geam, "cublas", [SQUARES, SQUARES, TWO, TWO], {"alpha": 2, "beta": 2}),
    ],
)
@pytest.mark.parametrize("overwritten", [0, 1])
def test_a_result_over_an_operand_is_an_error(
    record, fresh_caches, function, route, values, options, overwritten
):
    call = record(function, values, SQUARES, SQUARES, route=route, **options)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a result overlaps another buffer"):
        replace(call, options={"input_output_aliases": {overwritten: 0}}).run()


def test_so_is_one_over_another_operand_than_the_call_allows(record, fresh_caches):
    call = record(sb.gemm, [SQUARES, SQUARES], SQUARES, SQUARES, route="kernel")
    attributes = call.attributes | {"overwritten": np.array([0], np.int64)}
    with pytest.raises(jax.errors.JaxRuntimeError, match="a result overlaps another buffer"):
        replace(call, attributes=attributes, options={"input_output_aliases": {1: 0}}).run()


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["kernel", "cublas"])
def test_so_is_a_partial_overlap_that_xla_arranges(monkeypatch, fresh_caches, route):
    monkeypatch.setattr(jax.lax, "optimization_barrier", lambda x: x)
    shifted = jax.jit(lambda x: x.at[1:].set(sb.gemm(x[:-1], x[0], route=route)))
    try:
        result = np.asarray(shifted(np.ones((400_001, 8, 8), np.float32)))
    except jax.errors.JaxRuntimeError as error:
        assert "a result overlaps another buffer" in str(error)
    else:
        assert jax.__version_info__ < (0, 11, 2), "XLA no longer lays a result over an operand"
        assert (result[1:] == 8).all()


@pytest.mark.no_gpu
def test_threads_wait_for_the_one_cublas_handle(native, emulator):
    """Creating another would allocate, perhaps while a CUDA graph is being captured."""
    created = stand_in(emulator, "created_handles")
    a, b = operands("float32", 64, 64, 64, a_batch=(4,))
    devices = jax.devices()

    def multiply(nth):
        placed = jax.device_put((a, b), devices[nth % len(devices)])
        return np.asarray(sb.gemm(*placed, route="cublas"))

    multiply(0)
    before = created.value
    with ThreadPoolExecutor(8) as pool:
        for d in pool.map(multiply, range(32)):
            assert_gemm(d, a, b)
    assert created.value == before <= 1


def stand_in(emulator, name):
    return ctypes.c_int.in_dll(ctypes.CDLL(emulator.stand_ins), name)


@pytest.mark.no_gpu
def test_each_gpu_gets_a_function_of_its_own(native, emulator, monkeypatch):
    for gpu in (0, 1, 0):
        monkeypatch.setattr(stand_in(emulator, "current_gpu"), "value", gpu)
        assert_gemm(np.asarray(sb.gemm(A, B, route="kernel")), A, B)


@pytest.mark.no_gpu
def test_threads_that_meet_at_a_new_kernel_load_it_once(
    record, fresh_caches, emulator, monkeypatch
):
    call = record(sb.gemm, [A, B], A, B, route="kernel").attribute("digest", lambda _: "new")
    function = jax.jit(
        lambda *xs: jax.ffi.ffi_call(call.target, call.results)(*xs, **call.attributes)
    )
    placed = [jax.device_put((A, B), device) for device in jax.devices()]
    programs = [function.lower(*each).compile() for each in placed]
    monkeypatch.setattr(stand_in(emulator, "microseconds_to_load"), "value", 500_000)
    before = stand_in(emulator, "loaded_libraries").value
    with ThreadPoolExecutor(len(placed)) as pool:
        for d in pool.map(lambda program, xs: np.asarray(program(*xs)[0]), programs, placed):
            assert_gemm(d, A, B)
    assert stand_in(emulator, "loaded_libraries").value == before + 1
