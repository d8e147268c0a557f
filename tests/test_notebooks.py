"""The notebooks and the README's example still run."""

import json
import re
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def default_settings():
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        yield


def test_the_tour():
    cells = json.loads((ROOT / "notebooks/tour.ipynb").read_bytes())["cells"]
    names = {}
    exec("\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), names)
    assert names["d"].shape == (100_000, 3, 3)


def test_the_readme():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert names["d"][-1, 0, 0] == pytest.approx(1.5)
    assert names["gradient"][-1, 0, 0] == 3
    assert names["faster"](names["a"], names["b"])[-1, 0, 0] == 9
