"""The notebooks run, and their own checks hold. Plain `exec` does, so no Jupyter is needed."""

import json
import re

import matplotlib.pyplot as plt
import pytest
from reader import ROOT, default_settings

pytestmark = pytest.mark.slow

every_notebook = pytest.mark.parametrize("name", ["tour", "roofline", "kalman", "sweep"])


def code_cells(name):
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@every_notebook
def test_it_runs(name, monkeypatch):
    monkeypatch.chdir(ROOT / "notebooks")
    drawn = []
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: drawn.append(plt.gcf().draw_without_rendering()))
    names = {}
    with default_settings():
        for nth, cell in enumerate(code_cells(name), 1):
            exec(compile("".join(cell["source"]), f"{name}.ipynb, cell {nth}", "exec"), names)
    plt.close("all")
    assert drawn


@every_notebook
def test_it_is_stored_after_one_clean_run(name):
    cells = code_cells(name)
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [each for each in outputs if "traceback" in each or each.get("name") == "stderr"]


@every_notebook
def test_it_keeps_to_the_public_api(name):
    source = "\n".join("".join(cell["source"]) for cell in code_cells(name))
    assert not re.search(r"\b(sb|jax_sbgemm|jax)(\.| import )_", source)
