"""A dict with a bound, for the caches on the dispatch path."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """Lookups are a plain dict's. When it is full, `store` forgets the older half."""

    __slots__ = ("__weakref__", "_awaits_listing", "limit")

    def __init__(self, limit: int, holds_programs: bool = False) -> None:
        super().__init__()
        self.limit = limit
        self._awaits_listing = holds_programs  # it joins `program_caches` when it first stores something

    def store(self, key: _Key, value: _Value) -> _Value:
        if self._awaits_listing:
            self._awaits_listing = False
            _program_caches[id(self)] = self
        if len(self) >= self.limit:
            for old in list(self)[: self.limit // 2]:
                self.pop(old, None)
        return self.setdefault(key, value)


_program_caches: weakref.WeakValueDictionary[int, BoundedCache[Any, Any]] = weakref.WeakValueDictionary()


def program_caches() -> list[BoundedCache[Any, Any]]:
    """Returns the caches that keep executables alive."""
    return [cache for reference in _program_caches.valuerefs() if (cache := reference()) is not None]
