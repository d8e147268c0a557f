"""The page that `explain` prints."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_sbgemm as sb


def page(f, *shapes, target="sm_90"):
    plans = sb.explain(f, target)(*(jax.ShapeDtypeStruct(x, "float32") for x in shapes))
    return plans, " ".join(str(plans).split())


def line_of(f, offset):
    return f"at test_explanation.py:{inspect.getsourcelines(f)[1] + offset}"


def test_like_plans_share_a_row_and_the_longest_comes_first():
    def f(a, b, c):
        once = jnp.matmul(b, b, precision="highest")
        for _ in range(3):
            a = lax.fori_loop(0, 100, lambda _, x: jnp.matmul(x, x, precision="high"), a)
        return once, a, lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, c)

    plans, text = page(sb.accelerate(f), (200, 200), (2000, 2000), (9, 300, 300))
    assert len(plans) == 5 and text.count("= f32[") == 3
    parts = "precision high ", line_of(f, 3), "300 times", "precision highest", line_of(f, 1)
    places = [*map(text.index, (*parts, "once a step of a while"))]
    assert places == sorted(places)


def test_a_long_program_takes_one_page_and_keeps_every_plan():
    def f(a):
        parts = [a[:size, :size] for size in range(70, 130)]
        return [(x @ x, jnp.linalg.eigvalsh(x)) for x in parts]

    plans, text = page(sb.accelerate(f), (130, 130))
    assert len(plans) == 60 and len(str(plans).splitlines()) < 70
    assert "Not shown: 54 more" in text and "Left alone: 55 more" in text


@pytest.mark.parametrize(
    ("wrap", "size", "target", "why"),
    [
        (lambda f: f, 3, "sm_90", "it is not under accelerate"),
        (lambda f: sb.accelerate(f, regions=False), 3, "sm_90", "regions are off for it"),
        (sb.accelerate, 3, "cpu", "regions need an NVIDIA GPU"),
        (sb.accelerate, 65, "sm_90", "regions take matrices of up to 64x64"),
    ],
)
def test_what_is_left_alone_and_why(wrap, size, target, why):
    def f(a):
        return jnp.linalg.cholesky(a), jnp.linalg.eigh(a)

    plans, text = page(wrap(f), (1000, size, size), target=target)
    assert not plans
    assert f"cholesky f32[1000,{size},{size}], {line_of(f, 1)}: {why}" in text
    assert f"{line_of(f, 1)}: this library has no kernel for it" in text
    assert ("does not call accelerate" in text) == ("not under" in why)
    assert ("nothing in it can be sped up" in text) == ("not under" not in why)
    assert why in plans._repr_html_()


def test_a_region_has_the_line_of_a_call_into_jax():
    def f(a):
        return jnp.linalg.inv(a)

    text = page(sb.accelerate(f), (100_000, 3, 3))[1]
    assert line_of(f, 1) in text and "sped up" not in text and "Left alone" not in text
