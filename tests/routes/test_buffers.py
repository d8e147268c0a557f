"""A product is right whatever XLA does with the buffers around it."""

import functools
import re
from dataclasses import replace

import gpu_compiler as compiling
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
import random_regions
import region_forcing
from conftest import HAS_GPU
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import Arithmetic

import jax_sbgemm as sb
from jax_sbgemm._regions import primitive as region
from jax_sbgemm._regions.cuda.plan import RegionPlan

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers")
needs_compiler = pytest.mark.gpu_compiler
FUSES_SLICES = jax.__version_info__ >= (0, 11, 2)


def shift_in_a_loop(math, x, y):
    def step(nth, x):
        a = lax.dynamic_slice_in_dim(x, nth, len(x) // 2)
        return lax.dynamic_update_slice_in_dim(x, math.product(a, y[0]), nth + 1, 0)

    return lax.fori_loop(0, 3, step, x)


def chunks(*arrays, count=2):
    return [each.reshape(count, -1, *each.shape[1:]) for each in arrays]


def scan_of_one_step(math, x, y):
    (d,) = lax.map(lambda pair: math.product(*pair), chunks(x[4:], x[:-4], count=1))
    return x.at[4:].set(d)


def carry_and_stack(math, x, y):
    def step(carry, b):
        return carry.at[1:].set(math.product(carry[:-1], b[1:])), math.product(carry, b)

    carry, stack = lax.scan(step, x[: len(x) // 2], *chunks(y))
    return stack + carry[None]


PROGRAMS = {
    "shift": lambda math, x, y: x.at[4:].set(math.product(x[4:], x[:-4])),
    "in place": lambda math, x, y: x.at[: len(x) // 2].set(math.product(x[: len(x) // 2], y[0])),
    "whole operand": lambda math, x, y: x.at[:1].set(
        math.product(x.reshape(1, -1, x.shape[-1]).mT, y.reshape(1, -1, y.shape[-1]))
    ),
    "through a jit": lambda math, x, y: x.at[4:].set(jax.jit(math.product)(x[4:], x[:-4])),
    "geam": lambda math, x, y: x.at[4:].set(math.transposed_sum(x[4:], x[:-4])),
    "sliced c": lambda math, x, y: math.product(y[4:], y[:-4], x[4:]),
    "c updated": lambda math, x, y: x.at[4:].set(math.product(y[4:], y[:-4], x[:-4])),
    "factor within c": lambda math, x, y: math.product(y, x[1], x),
    "factor is c": lambda math, x, y: math.product(x, y[1], x),
    "factor is c behind a barrier": lambda math, x, y: math.product(
        lax.optimization_barrier(x), y[1], x
    ),
    "map with c": lambda math, x, y: lax.map(lambda t: math.product(*t), chunks(x, y, x.mT)),
    "loop": shift_in_a_loop,
    "scan of one step": scan_of_one_step,
    "carry and stack": carry_and_stack,
}
each_program = pytest.mark.parametrize("name", PROGRAMS)


def program(name, style, route="auto"):
    f = functools.partial(PROGRAMS[name], Arithmetic(style, route))
    return sb.accelerate(f) if style == "@" else f


def unsafe_calls(text):
    return [call for call in compiling.calls(text) if call.is_unsafe]


def cubes(batch, size, dtype="float32"):
    return [jax.ShapeDtypeStruct((batch, size, size), dtype)] * 2


@needs_compiler
@each_program
@pytest.mark.parametrize("route", ["kernel", "cublas", "xla"])
def test_no_compiled_call_writes_where_it_reads(gpu_compiler, name, route):
    # XLA gives every complex product to cuBLAS.
    arguments = cubes(16, 32, "complex64" if route == "xla" else "float32")
    for donated in (), (0,):
        text = gpu_compiler.compile(
            program(name, "gemm", route), *arguments, donate_argnums=donated
        )
        assert compiling.calls(text) or (name, route) == ("geam", "xla")
        assert not unsafe_calls(text)


@needs_compiler
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"geam"}))
def test_nor_does_an_accelerated_one(gpu_compiler, name):
    text = gpu_compiler.compile(program(name, "@"), *cubes(400_000, 8, "complex64"))
    assert any(call.is_ours for call in compiling.calls(text))
    assert not unsafe_calls(text)


@needs_compiler
@pytest.mark.parametrize("name", ["shift", "in place", "loop"])
def test_nor_does_one_that_accelerate_leaves_to_xla(gpu_compiler, name):
    text = gpu_compiler.compile(program(name, "@"), *cubes(16, 1024, "complex128"))
    assert [call.is_ours for call in compiling.calls(text)] == [False]
    assert not unsafe_calls(text)


@pytest.fixture(params=[108, 142, 718])
def compile_two_named(request, gpu_compiler, monkeypatch):
    """These programs had XLA give a fusion both the flat result and its reshaped self."""
    monkeypatch.setattr(random_regions, "STEPS", random_regions.FIRST_STEPS)
    program = random_regions.draw(0, request.param)

    def compiled():
        with region_forcing.forced(program.lanes), jax.default_matmul_precision("highest"):
            return gpu_compiler.compile(sb.accelerate(program.function()), *program.arguments())

    return compiled


@needs_compiler
def test_no_fusion_takes_a_regions_result_under_two_names(compile_two_named):
    text = compile_two_named()
    assert any(call.is_ours for call in compiling.calls(text))
    assert not compiling.results_under_two_names(text)


@needs_compiler
@pytest.mark.skipif(jax.__version__ != "0.11.2", reason="later ones fuse differently")
def test_those_programs_show_what_the_barriers_prevent(compile_two_named, monkeypatch):
    call = RegionPlan.call
    monkeypatch.setattr(RegionPlan, "call", lambda *x: [*map(lax.optimization_barrier, call(*x))])
    monkeypatch.setattr(region, "guard_result", lambda result, _: result)
    assert compiling.results_under_two_names(compile_two_named())


def reversal(x):
    return lax.optimization_barrier(jnp.arange(len(x))[::-1])


OVER_PROBLEMS = {
    "scatter": lambda x, y: x.at[reversal(x)].add(y @ y @ x[reversal(x) // 2]),
    "scatter of itself": lambda x, y: x.at[reversal(x)].add(x @ y @ x),
    "scatter in a loop": lambda x, y: lax.fori_loop(
        0, 3, lambda _, x: x.at[reversal(x)].add(y @ y @ x[reversal(x) // 2]), x
    ),
    "roll in a loop": lambda x, y: lax.fori_loop(0, 3, lambda _, x: x @ jnp.roll(x, 1, 0) @ y, x),
    "update": lambda x, y: x.at[4:].set(x[4:] @ y[4:] @ x[:-4]),
    "update from another": lambda x, y: x.at[4:].set(y[4:] @ y[4:] @ y[:-4]),
    "concatenation": lambda x, y: jnp.concatenate([x[1:] @ y[1:] @ x[:-1], x[:1]]),
}


@needs_compiler
@pytest.mark.parametrize("name", OVER_PROBLEMS)
def test_no_region_overwrites_what_another_problem_reads(gpu_compiler, name):
    for donated in (), (0,), (0, 1):
        f, arguments = sb.accelerate(OVER_PROBLEMS[name]), cubes(400_000, 3)
        with region_forcing.forced():
            text = gpu_compiler.compile(f, *arguments, donate_argnums=donated)
        assert any(call.is_ours for call in compiling.calls(text))
        assert not unsafe_calls(text) and not compiling.results_under_two_names(text)


@pytest.mark.parametrize("name", OVER_PROBLEMS)
def test_values_where_a_result_could_lie_over_a_table(name, planned_for_gpu):
    x, y = np.random.default_rng(0).integers(-1, 2, (2, 400_000 if HAS_GPU else 70, 3, 3))
    with region_forcing.forced() as regions:
        f = jax.jit(sb.accelerate(OVER_PROBLEMS[name]), donate_argnums=(0, 1))
        result = f(jnp.array(x), jnp.array(y))
    assert regions
    np.testing.assert_array_equal(result, region_forcing.on_cpu(OVER_PROBLEMS[name], x, y))


@needs_compiler
def test_an_associative_scan_is_written_in_place(gpu_compiler):
    f = sb.accelerate(functools.partial(lax.associative_scan, lambda x, y: y @ x @ y, axis=1))
    text = gpu_compiler.compile(f, jax.ShapeDtypeStruct((256, 4096, 4, 4), "float32"))
    assert sum(bool(call.overwrites) for call in compiling.calls(text)) >= 2
    assert not unsafe_calls(text)
    assert not re.search(r"f32\[(256,4096,4,4|16777216)\]\S* (copy|pad|broadcast)\(", text)


@needs_compiler
def test_nor_do_both_gradients_in_one_launch(gpu_compiler):
    def f(x, y):
        by_a, by_b = jax.vjp(functools.partial(sb.gemm, route="kernel"), x[4:], y[4:])[1](x[:-4])
        return x.at[4:].set(by_a), y.at[4:].set(by_b)

    (call,) = compiling.calls(gpu_compiler.compile(f, *cubes(100_000, 8)))
    assert not call.is_unsafe


@needs_compiler
@pytest.mark.parametrize("route", ["kernel", "cublas"])
@pytest.mark.parametrize("manual", [False, True])
def test_nor_does_a_shard(gpu_compiler, route, manual):
    mesh = Mesh(np.array(gpu_compiler.devices), "x")

    def f(x, y):
        update = jax.vmap(program("shift", "gemm", route), out_axes=0)
        return (
            jax.shard_map(update, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
            if manual
            else update
        )(x, y)

    x = jax.ShapeDtypeStruct((len(mesh.devices), 16, 32, 32), "float32")
    text = gpu_compiler.compile(f, x, x, sharding=NamedSharding(mesh, P("x")))
    assert [(call.is_ours, call.is_unsafe) for call in compiling.calls(text)] == [(True, False)]


@needs_compiler
@pytest.mark.skipif(jax.__version__ != "0.11.2", reason="later ones mend some of these faults")
@pytest.mark.parametrize(
    ("name", "route"),
    [("shift", "kernel"), ("geam", "cublas"), ("sliced c", "cublas"), ("factor is c", "cublas")],
)
def test_the_check_sees_what_the_barriers_prevent(gpu_compiler, monkeypatch, name, route):
    monkeypatch.setattr(lax, "optimization_barrier", lambda x: x)
    text = gpu_compiler.compile(program(name, "gemm", route), *cubes(16, 32), donate_argnums=0)
    assert unsafe_calls(text)


@needs_compiler
@pytest.mark.parametrize(
    "product",
    [
        functools.partial(sb.gemm, route="kernel"),
        functools.partial(sb.gemm, route="cublas"),
        jax.jit(sb.matmul),
        sb.accelerate(lambda a, b: (a @ b).reshape(-1, 64)),
    ],
    ids=["kernel", "cublas", "jitted", "accelerated"],
)
def test_a_scan_still_has_its_products_written_straight_into_the_stack(gpu_compiler, product):
    x = jax.ShapeDtypeStruct((3, 400_000, 8, 8), "complex64")
    text = gpu_compiler.compile(lambda *xs: lax.map(lambda t: product(*t), xs), x, x)
    (call,) = compiling.calls(text)
    assert call.is_ours and not call.is_unsafe
    assert bool(call.stores_into) == FUSES_SLICES


@needs_compiler
def test_a_region_in_a_scan_writes_its_carry_and_its_stack_with_no_copy(gpu_compiler):
    def step(x, a):
        x = jnp.linalg.solve(a, x) * lax.optimization_barrier(a[0, 0, 0])
        return x, x @ a

    x, a = (jax.ShapeDtypeStruct((*steps, 400_000, 4, 4), "float32") for steps in ((), (3,)))
    text = gpu_compiler.compile(
        sb.accelerate(lambda x, a: lax.scan(step, x, a)), x, a, donate_argnums=0
    )
    (call,) = compiling.calls(text)
    assert bool(call.stores_into) == FUSES_SLICES
    assert not re.search(r"f32\[400000,[\d,]+\]\S* copy\(", text)


@needs_compiler
@pytest.mark.parametrize(("length", "unroll"), [(1, 1), (3, 2), (3, True)])
@pytest.mark.parametrize("twin", ["carry", "constant", "barrier"])
def test_a_carry_that_starts_as_another_operand_gets_its_own_buffer(
    gpu_compiler, length, unroll, twin
):
    """Such steps run outside the loop, where XLA sees that the two are one array."""

    def f(x, a):
        other = lax.optimization_barrier(x) if twin == "barrier" else x

        def step(carry, a):
            first = jnp.linalg.solve(a, carry[0])
            second = carry[1] @ first if twin == "carry" else carry[1]
            return (first if twin == "carry" else other @ first, second), a.max()

        return lax.scan(step, (x, x), a[:length], unroll=unroll)

    x, a = (jax.ShapeDtypeStruct((*steps, 400_000, 4, 4), "float32") for steps in ((), (3,)))
    computations = compiling.instructions(gpu_compiler.compile(sb.accelerate(f), x, a)).values()
    calls = [x for own in computations for x in own.values() if '"jax_sbgemm_' in x.line]
    counts = {
        call.operands.count(call.operands[int(nth)])
        for call in calls
        for nth in re.findall(r"\{\d*\}: \((\d+), \{\}\)", call.line)
    }
    assert counts == {1}


@needs_compiler
@pytest.mark.parametrize("regions", [False, True])
def test_the_stacks_of_a_scan_with_a_region_are_not_filled_first(gpu_compiler, regions):
    def step(x, a):
        x = jnp.linalg.solve(a, x) * lax.optimization_barrier(a[0, 0, 0])
        return x, (x @ a, x + a)

    x, a = (jax.ShapeDtypeStruct((*steps, 400_000, 4, 4), "float32") for steps in ((), (3,)))
    text = gpu_compiler.compile(sb.accelerate(lambda x, a: lax.scan(step, x, a), regions), x, a)
    assert text.count('"AllocateBuffer"') == 2 * regions
    assert bool(re.search(r"f32\[3,400000,4,4\]\S* (broadcast|copy)\(", text)) != regions


@needs_compiler
@pytest.mark.parametrize("number", range(30))
def test_random_programs_compile_to_safe_calls(gpu_compiler, number):
    drawn = random_programs.draw(0, number)
    arguments = jax.eval_shape(drawn.arguments)
    text = gpu_compiler.compile(drawn.function(), *arguments, donate_argnums=drawn.donated)
    assert not unsafe_calls(text), drawn


def assert_exact(f, name, shape, dtype):
    """On small whole numbers, which every float type multiplies exactly."""
    x, y = np.random.default_rng(0).integers(-1, 2, (2, *shape), np.int8)
    result = jax.jit(f, donate_argnums=0)(jnp.array(x, dtype), jnp.array(y, dtype))
    reference = jax.jit(functools.partial(PROGRAMS[name], Arithmetic("@", None)))
    on_host = jax.device_put([each.astype(np.float64) for each in (x, y)], jax.devices("cpu")[0])
    np.testing.assert_array_equal(result, np.asarray(reference(*on_host)).astype(dtype))


@each_program
@pytest.mark.parametrize("route", ["kernel", "cublas"], indirect=True)
def test_values(name, route):
    shape = (40_000 if HAS_GPU else 8, 8, 8)
    assert_exact(program(name, "gemm", route), name, shape, "float32")


@pytest.mark.parametrize("route", ["auto", "xla", "fused"])
@pytest.mark.parametrize("name", ["product", "transposed c", "geam"])
def test_an_update_in_place_on_a_cpu(name, route):
    def f(x, y):
        x = lax.optimization_barrier(x + 1).reshape(-1, 3, 3)
        math, part = Arithmetic("gemm", route), x[len(y) :]
        if name == "geam":
            return x.at[len(y) :].set(math.transposed_sum(part, y))
        operands = (part, y) if name == "product" else (y, y, part.mT)
        return x.at[len(y) :].set(math.product(*operands))

    x = np.random.default_rng(0).integers(-3, 3, (4, 64, 3, 3)).astype(np.float32)
    y, part = x[0:2].reshape(-1, 3, 3), x[2:].reshape(-1, 3, 3) + 1
    expected = {"product": part @ y, "transposed c": y @ y + part.mT, "geam": part.mT + y}
    with compiling.optimizations_on():
        result = jax.jit(f)(*jax.device_put((x, y), jax.devices("cpu")[0]))
    np.testing.assert_array_equal(result[len(y) :], expected[name])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "style", "route", "shape", "dtype"),
    [
        ("shift", "gemm", "auto", (400_004, 8, 8), "float32"),
        ("shift", "@", "auto", (300, 160, 160), "float32"),
        ("shift", "@", "auto", (24, 512, 512), "complex128"),
        ("shift", "gemm", "xla", (300, 160, 160), "complex64"),
        ("in place", "gemm", "auto", (40, 512, 512), "float32"),
        ("in place", "gemm", "auto", (40, 512, 512), "int32"),
        ("geam", "gemm", "auto", (40, 512, 512), "float32"),
        ("map with c", "gemm", "auto", (8, 1024, 1024), "bfloat16"),
    ],
    ids=str,
)
def test_values_in_batches_that_fill_the_gpu(name, style, route, shape, dtype):
    assert_exact(program(name, style, route), name, shape, dtype)


@pytest.mark.parametrize("number", range(12))
def test_random_programs(native, number):
    random_programs.draw(1, number, {8: [8]}, ["float32"]).check()


@pytest.mark.parametrize("number", range(3))
def test_random_programs_with_slices_along_the_batch(native, number):
    drawn = random_programs.draw(1, number, {3: [8]}, ["float32"])
    replace(drawn, style="gemm", route="kernel", accelerated=True, has_slices=True).check()
