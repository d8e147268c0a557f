"""Eager calls keep repeated numbers on the device, and nothing but their speed may show it."""

import jax
import jax.numpy as jnp
import meshes
import numpy as np
import pytest

import jax_sbgemm as sb
from jax_sbgemm._api.arguments import scalar_cache

THRICE = range(3)  # A number is converted, then placed, then found.


@pytest.fixture(autouse=True)
def nothing_seen():
    scalar_cache._slot.cache_clear()


def test_a_repeated_number_is_not_sent_again_and_compiles_nothing(caplog):
    a = jnp.ones((2, 2), "float32")
    sb.gemm(a, a, a, alpha=7.0, beta=9.0)
    with jax.log_compiles():
        for _ in range(2):
            sb.gemm(a, a, a, alpha=0.5, beta=3)
        with jax.transfer_guard_host_to_device("disallow_explicit"):
            d = sb.gemm(a, a, a, alpha=0.5, beta=3)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    np.testing.assert_array_equal(d, np.full((2, 2), 4))


def test_equal_numbers_and_other_operands_are_told_apart():
    ones, integers = jnp.ones(1, "float32"), jnp.ones(1, "int8")
    for _ in THRICE:
        assert sb.geam(ones, alpha=2).dtype == "float32"
        assert sb.geam(ones, alpha=2 + 0j).dtype == "complex64"
        assert sb.geam(ones, ones, alpha=2).item() == sb.geam(ones, ones, beta=2).item() == 3
        assert sb.geam(ones, alpha=300).item() == 300
        assert sb.geam(integers, alpha=300).item() == 44
        for zero in (0.0, -0.0):
            d = sb.geam(ones, alpha=complex(zero, 2)).item()
            assert np.signbit(d.real) == np.signbit(zero)


def test_settings_are_heeded():
    single, half = jnp.ones((1, 1), "float32"), jnp.ones((1, 1), "float16")
    options = {"alpha": 2**40, "preferred_element_type": "int64"}
    integers = jnp.ones((1, 1), "int32")
    for _ in THRICE:
        assert sb.gemm(integers, integers, **options).item() == 2**40
        assert sb.gemm(single, half, alpha=2).item() == 2
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        sb.gemm(integers, integers, **options)
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match="promotion"):
        sb.gemm(single, half, alpha=2)


def test_no_tracer_is_kept():
    a = jnp.ones(1, "float32")
    with jax.checking_leaks():
        assert jax.jit(lambda: sum(sb.geam(a, alpha=2) for _ in THRICE))().item() == 6
    assert sb.geam(a, alpha=2).item() == 2


def test_the_result_lies_where_the_operands_do():
    first, second = jax.devices("cpu")[:2]
    a = np.ones((4, 2, 2), "float32")
    mesh = meshes.mesh_of(meshes.EXPLICIT)
    (spread,) = meshes.place(mesh, [a], [meshes.XY])
    for _ in THRICE:
        with jax.set_mesh(mesh):
            assert sb.geam(spread, alpha=2).sharding.is_equivalent_to(spread.sharding, 3)
        for device in (first, second):
            assert sb.geam(jax.device_put(a, device), alpha=2).devices() == {device}
        assert not sb.geam(jnp.asarray(a), alpha=2).committed


def test_deleting_live_arrays_does_no_harm():
    a = jnp.ones(1, "float32")
    before = jax.live_arrays()
    for _ in THRICE:
        sb.geam(a, alpha=2)
    kept = [each for each in jax.live_arrays() if not any(each is old for old in before)]
    assert kept
    for each in kept:
        each.delete()
    assert sb.geam(a, alpha=2).item() == 2
