"""Keeps the outcome of a search for a plan on disk, since a search takes up to half a second."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import astuple, is_dataclass
from typing import Any, TypeVar

from jax_sbgemm import _cache

_Found = TypeVar("_Found")


def remembered(search: Callable[..., _Found]) -> Callable[..., _Found]:
    """Only its owner can write to the cache, so a pickle there is as safe as a cubin."""

    @functools.lru_cache(maxsize=1024)
    def recall(*arguments: Any) -> _Found:
        fields = [astuple(each) if is_dataclass(each) else each for each in arguments]  # type: ignore[arg-type]
        key = _cache.key(_cache.source_digest(), search.__module__, search.__name__, fields)
        return pickle.loads(_cache.recall(key, lambda: pickle.dumps(search(*arguments))))

    return recall
