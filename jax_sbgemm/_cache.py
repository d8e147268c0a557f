"""The disk cache of plans and cubins. Whatever goes wrong with it costs only time."""

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import astuple, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

_Found = TypeVar("_Found")

MOST_BYTES = 256 << 20
_CHECKSUM_BYTES = 32
# Eviction visits every entry, so it runs about once for each such share of the limit written.
_SHARE_BETWEEN_EVICTIONS = 1 / 16


def directory() -> Path:
    if chosen := os.environ.get("SBGEMM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jax_sbgemm")


def key(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Of the whole package's source, for the key of whatever its code works out."""
    files = sorted(Path(__file__).parent.rglob("*"))
    return key(*(file.read_bytes() for file in files if file.suffix in (".py", ".cuh")))


def recall(key: str, make: Callable[[], bytes]) -> bytes:
    if (content := read(key)) is None:
        content = make()
        write(key, content)
    return content


def remembered(search: Callable[..., _Found]) -> Callable[..., _Found]:
    """Keeps a slow search's outcomes. Only the owner can write here, so a pickle is safe."""

    @functools.lru_cache(maxsize=1024)
    def outcome(*arguments: Any) -> _Found:
        fields = [astuple(each) if is_dataclass(each) else each for each in arguments]  # type: ignore[arg-type]
        entry = key(source_digest(), search.__module__, search.__name__, fields)
        return pickle.loads(recall(entry, lambda: pickle.dumps(search(*arguments))))

    return outcome


def read(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        path = _entry(key)
        stored = path.read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, content):
            with contextlib.suppress(OSError):
                path.touch()
            return content
    return None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        create()
        path = _entry(key)
        # Readers see the whole entry or none. A killed writer's draft is evicted like an entry.
        descriptor, draft = tempfile.mkstemp(".entry", key, path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        # The key is a hash, so it can draw the lot, with no count for processes to share.
        lot = int(key[:8], 16) / 16**8
        if lot * _SHARE_BETWEEN_EVICTIONS * MOST_BYTES < len(content):
            _evict_least_recently_used()


def create() -> None:
    directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private()


def entries() -> list[Path]:
    """Only what is named by a key is ours: the user may have chosen a folder with other files."""
    return list(directory().glob("[0-9a-f]" * 64 + "*.entry"))


def _check_private() -> None:
    """A cubin is code, so nobody else may be able to plant one."""
    status = directory().stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{directory()} is writable by other users")


def _entry(key: str) -> Path:
    _check_private()
    return directory() / f"{key}.entry"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _evict_least_recently_used() -> None:
    found = [(path.stat(), path) for path in entries()]
    kept = 0
    for status, path in sorted(found, key=lambda entry: entry[0].st_mtime, reverse=True):
        kept += status.st_size
        if kept > MOST_BYTES:
            path.unlink(missing_ok=True)
