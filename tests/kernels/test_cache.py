"""The disk cache saves time, and nothing that happens to it costs more than time."""

import errno
import os
import re
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from variants import VARIANTS, Variant

from jax_sbgemm import _cache as cache
from jax_sbgemm._ir.device import KNOWN_GPUS
from jax_sbgemm._kernels import compiler
from jax_sbgemm._kernels.common import stub as stubs
from jax_sbgemm._kernels.product import search
from jax_sbgemm._kernels.product.search import finalists

LONG_SUM = "float32", "km,kn->mn", "m8 n8 k20001"


class CountingCompiler:
    identity = "counting"
    compiled = 0

    def compile(self, stub, headers, options):
        self.compiled += 1
        return stub.encode() * 1000, "Used 148 registers"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SBGEMM_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def compilations(stub="x", capability=90, identity="counting"):
    """As a new process would see it."""
    nvrtc = CountingCompiler()
    nvrtc.identity = identity
    assert compiler.compiled(nvrtc, stub, capability) == (stub.encode() * 1000, 148)
    return nvrtc.compiled


def test_a_second_process_does_not_compile(folder):
    assert [compilations(), compilations()] == [1, 0]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_whatever_changes_the_cubin_changes_the_key(monkeypatch):
    compilations()
    assert [compilations("y"), compilations(capability=80), compilations(identity="new")] == [1] * 3
    monkeypatch.setattr(compiler, "headers", lambda: {"small.cuh": "changed"})
    assert compilations() == 1
    monkeypatch.setattr(compiler, "options", lambda _: ["--changed"])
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


def test_a_read_only_folder_still_serves_its_entries(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    compilations()
    # Permissions would not stop root.
    monkeypatch.setattr(os, "open", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [compilations(), compilations("y"), compilations("y")] == [0, 1, 1]


def test_a_full_disk_costs_only_time_and_keeps_no_draft(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        counts = [compilations(), compilations()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (counts, list(folder.iterdir())) == ([1, 1], [])
    assert [compilations(), compilations()] == [1, 0]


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


def test_eviction_spares_the_users_own_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    cache.create()
    (folder / "mine.entry").write_text("not the cache's")
    compilations()
    assert [path.name for path in folder.iterdir()] == ["mine.entry"]


def searches(monkeypatch, variant, gpu=KNOWN_GPUS["sm_90"]):
    """How many a new process would make."""
    made, formula = [], variant.formula().with_types()
    monkeypatch.setattr(
        search, "finalists", lambda *args: made.append(finalists(*args)[:1]) or made[-1]
    )
    search._search.cache_clear()
    tiling = search.best_tiling.__wrapped__(formula, gpu)
    search._search.cache_clear()
    assert tiling == finalists(search.candidates(formula, gpu), gpu)[0]
    return len(made)


def test_a_second_process_finds_the_same_tiling_without_a_search(monkeypatch):
    whole, split = Variant("bfloat16", "mk,kn->mn", "m70 n301 k24"), Variant(*LONG_SUM)
    assert [searches(monkeypatch, each) for each in (whole, split, whole, split)] == [1, 1, 0, 0]


def test_whatever_changes_the_tiling_changes_its_key(monkeypatch):
    first = Variant(*LONG_SUM)
    others = [{"dtype": "int32"}, {"sizes": "m8 n8 k20002"}, {"precision": "default"}, {"c": "n"}]
    for variant in (first, *(replace(first, **fields) for fields in others)):
        assert searches(monkeypatch, variant) == 1
    assert searches(monkeypatch, first, KNOWN_GPUS["sm_80"]) == 1
    monkeypatch.setattr(cache, "source_digest", lambda: "changed")
    assert searches(monkeypatch, first) == 1


@pytest.mark.parametrize(
    "file", ["_ir/geometry.py", "_kernels/engines/fma_engine.py", "_kernels/pair/pair.cuh"]
)
def test_a_change_in_any_folder_changes_the_digest(tmp_path, monkeypatch, file):
    copy = shutil.copytree(
        Path(cache.__file__).parent, tmp_path / "copy", ignore=lambda *_: ["__pycache__"]
    )
    before = cache.source_digest()
    monkeypatch.setattr(cache, "__file__", copy / "_cache.py")
    assert cache.source_digest.__wrapped__() == before
    (copy / file).write_text((copy / file).read_text() + " ")
    assert cache.source_digest.__wrapped__() != before


EIGHT_PROCESSES = """
import hashlib, multiprocessing, sys
from jax_sbgemm._kernels import compiler
from jax_sbgemm._cuda import nvrtc

def digest(_):
    barrier.wait()
    return hashlib.sha256(compiler.compiled(nvrtc.Nvrtc([13, 12]), sys.argv[1], 90)[0]).hexdigest()

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
with context.Pool(8) as pool:
    print(*pool.map(digest, range(8), chunksize=1))
"""


@pytest.mark.slow
def test_eight_processes_cold_at_once_get_the_same_cubin(folder):
    """JAX's persistent cache relies on it too, since a program holds its cubins."""
    stub = VARIANTS[0].plan().stub()
    digests = subprocess.check_output([sys.executable, "-P", "-c", EIGHT_PROCESSES, stub]).split()
    assert digests == digests[:1] * 8
    # A byte for the registers comes before the cubin.
    (entry,) = (each for each in folder.iterdir() if cache.read(each.stem)[1:5] == b"\x7fELF")
    assert entry.stat().st_mode & 0o777 == 0o600


def test_generated_source_holds_only_integers_and_the_kernels_own_names():
    headers = compiler.headers()
    known = {"true", "false", *re.findall(r"\w+", " ".join([*headers, *headers.values()]))}
    for variant in VARIANTS:
        words = re.findall(r"\w+", variant.plan().stub())
        assert {word for word in words if not word.isdigit()} <= known
    for other in ("1", 1.5, None):
        with pytest.raises((TypeError, ValueError)):
            stubs._literal((1, other))


def test_few_writes_visit_every_entry_and_the_limit_still_holds(folder, monkeypatch):
    visits, entries = [], cache.entries
    monkeypatch.setattr(cache, "entries", lambda: visits.append(1) or entries())
    monkeypatch.setattr(cache, "MOST_BYTES", 500_000)
    for nth in range(1000):
        cache.write(cache.key(nth), bytes(1000))
    assert 0 < len(visits) < 50
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1.25 * cache.MOST_BYTES
