"""Imports run one way."""

import ast
import graphlib
from pathlib import Path

import pytest

import jax_sbgemm

PACKAGE = Path(jax_sbgemm.__file__).parent
# Each may import those after it.
ROOMS = [
    "_cli",
    "_api",
    "_rewrite",
    "_regions",
    "_jaxprs",
    "_primitive",
    "_routes",
    "_kernels",
    "_cpu",
    "_cuda",
    "_ir",
    "_compat",
]


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_there_are_no_other_rooms():
    assert {each.parent.name for each in PACKAGE.glob("*/__init__.py")} == {*ROOMS}


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_those_below(room):
    imported = [parts for file in (PACKAGE / room).rglob("*.py") for parts in imports(file)]
    allowed = (
        {*ROOMS[ROOMS.index(room) :], "_cache", "_extension", "__version__"}
        if room != "_ir"
        else {room}
    )
    assert {room} <= {parts[1] for parts in imported if parts[0] == "jax_sbgemm"} <= allowed
    of_jax = [parts for parts in imported if parts[0] == "jax"]
    assert bool(of_jax) == (room not in ("_ir", "_cpu", "_cuda"))
    assert any("_src" in parts for parts in of_jax) == (room == "_compat")


def test_no_files_import_each_other():
    def file_of(parts):
        path = PACKAGE.parent.joinpath(*parts)
        found = (each for each in (path.with_suffix(".py"), path / "__init__.py") if each.exists())
        return next(found, None) or file_of(parts[:-1])

    graph = {
        file: {file_of(parts) for parts in imports(file) if parts[0] == "jax_sbgemm"}
        for file in PACKAGE.rglob("*.py")
    }
    graphlib.TopologicalSorter(graph).prepare()
