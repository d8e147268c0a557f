"""The page that `explain` prints."""

import inspect
import re

import jax
import jax.numpy as jnp
import lineax
import pytest
from jax import lax

import jax_sbgemm as sb
from jax_sbgemm._rewrite import pipeline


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
    text = text[text.index("| product") :]
    parts = "precision high ", line_of(f, 3), "300 times", "precision highest", line_of(f, 1)
    places = [*map(text.index, (*parts, "once a step of a while"))]
    assert places == sorted(places)


def test_a_long_program_takes_one_page_and_keeps_every_plan():
    def f(a):
        parts = [a[:size, :size] for size in range(70, 130)]
        return [(x @ x, jnp.linalg.eigvalsh(x)) for x in parts]

    plans, text = page(sb.accelerate(f), (130, 130))
    assert len(plans) == 60 and len(str(plans).splitlines()) < 70
    assert "Not shown: 54 more" in text and text.count("Left to XLA, ") == 5
    assert re.search(r"Left to XLA: \d+ more", text)


@pytest.mark.parametrize(
    ("wrap", "size", "target", "why"),
    [
        (lambda f: f, 3, "sm_90", "it is not under accelerate"),
        (lambda f: sb.accelerate(f, regions=False), 3, "sm_90", "regions are off for it"),
        (sb.accelerate, 65, "cpu", "regions take matrices of up to 64x64"),
        (sb.accelerate, 65, "sm_90", "regions take matrices of up to 64x64"),
    ],
)
def test_what_is_left_alone_and_why(wrap, size, target, why):
    def f(a):
        return jnp.linalg.cholesky(a), jnp.linalg.eigvals(a)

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
    assert line_of(f, 1) in text and "sped up" not in text and "Left to XLA" not in text
    assert " in 1 launch under accelerate. Regions cover 100% of stock's time." in text


def test_the_estimate_leads_and_then_what_costs_most():
    def f(a):
        b = a @ a @ a
        return jnp.linalg.svd(b, compute_uv=False), jnp.linalg.eigvalsh(b[:5_000])

    text = page(sb.accelerate(f), (100_000, 65, 65))[1]
    before, after = map(float, re.findall(r"([\d.]+) ms", text))
    assert text.startswith("A rough estimate: ") and before >= after > 1
    first = re.search(r"Left to XLA, (\d+)% of the time: (\w+) \S+ (at \S+):", text)
    assert int(first[1]) > 90 and first.groups()[1:] == ("svd", line_of(f, 2))
    assert text.index("svd") < text.index("eigh") < text.index("| product")


def test_a_scan_names_the_one_operation_that_keeps_it_out():
    def f(a):
        def step(x, nth):
            x = jnp.tanh(a @ x)
            return x + jax.random.normal(jax.random.key(nth), x.shape, x.dtype), None

        return lax.scan(step, a, jnp.arange(50))[0]

    text = page(sb.accelerate(f), (100_000, 3, 3))[1]
    scan = f"a scan of 50 steps, {line_of(f, 5)}: regions do not take the "
    assert re.search(rf"{scan}\w+ in it from JAX's normal, {line_of(f, 3)}\.", text)


def test_a_line_in_a_library_comes_with_the_users():
    def f(a):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), a[0], lineax.SVD()).value

    text = page(sb.accelerate(jax.vmap(f)), (1000, 65, 65))[1]
    assert re.search(rf"svd \S+ {line_of(f, 1)} through lineax/\S+svd.py:\d+: ", text)


def test_a_program_past_the_limit_is_left_to_xla(monkeypatch):
    def f(a):
        return jnp.linalg.inv(a) @ a

    monkeypatch.setattr(pipeline, "MOST_EQUATIONS", 1)
    plans, text = page(sb.accelerate(f), (100_000, 3, 3))
    assert text.startswith("Left to XLA as a whole: a function has ") and "sped up" not in text
    assert [each.route for each in plans] == ["xla"]


def test_symbolic_shapes_tokens_and_keys():
    def f(a):
        keys = lax.scan(
            lambda key, _: (jax.random.split(key)[0], key), jax.random.key(0, impl="rbg"), length=5
        )
        ragged = sb.ragged_dot(a[:, 0], jnp.ones((3, 4, 4), a.dtype), jnp.array([1, 2, 3]))
        return keys, lax.create_token(), ragged, jnp.linalg.inv(a) @ a

    plans, text = page(sb.accelerate(f), jax.export.symbolic_shape("b, 4, 4"))
    assert len(plans) == 2 and "b rows" in text and "the shapes are symbolic" in text
