"""The disk cache saves time, and nothing that happens to it costs more than time."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_sbgemm._cuda import cache, compiler, source


class CountingCompiler:
    identity = "counting"
    compiled = 0

    def compile(self, stub, headers, options):
        self.compiled += 1
        return stub.encode() * 1000, ""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SBGEMM_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compilations(stub="x", capability=90, identity="counting"):
    """As a new process would see it."""
    nvrtc = CountingCompiler()
    nvrtc.identity = identity
    assert compiler.cubin(nvrtc, stub, capability) == stub.encode() * 1000
    return nvrtc.compiled


def test_a_second_process_does_not_compile(folder):
    assert [compilations(), compilations()] == [1, 0]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_whatever_changes_the_cubin_changes_the_key(monkeypatch):
    compilations()
    assert [compilations("y"), compilations(capability=80), compilations(identity="new")] == [1] * 3
    monkeypatch.setattr(source, "headers", lambda: {"small.cuh": "changed"})
    assert compilations() == 1


@pytest.mark.parametrize("damage", [lambda _: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(folder, damage):
    compilations()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file in its place")
    assert [compilations(), compilations()] == [1, 1]


def test_a_folder_that_others_can_write_is_not_trusted(folder):
    compilations()
    folder.chmod(0o777)
    assert compilations() == 1


def test_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: compilations(), range(32)))
    assert (len(list(folder.iterdir())), compilations()) == (1, 0)


def test_the_least_recently_used_entry_goes_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    compilations("a"), compilations("b")
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    compilations("a"), compilations("c")
    assert [compilations("a"), compilations("c"), compilations("b")] == [0, 0, 1]
