"""A dict with a bound, for the caches on the dispatch path."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class BoundedCache(dict[_Key, _Value]):
    """Lookups are a plain dict's. When it is full, `store` forgets the older half."""

    __slots__ = ("__weakref__", "_listed", "limit")

    def __init__(self, limit: int, holds_programs: bool = False) -> None:
        super().__init__()
        self.limit, self._listed = limit, not holds_programs

    def store(self, key: _Key, value: _Value) -> _Value:
        if not self._listed:
            self._listed, _program_caches[id(self)] = True, self
        if len(self) >= self.limit:
            for old in list(self)[: self.limit // 2]:
                self.pop(old, None)
        return self.setdefault(key, value)


_program_caches: weakref.WeakValueDictionary[int, BoundedCache[Any, Any]] = weakref.WeakValueDictionary()


def program_caches() -> list[BoundedCache[Any, Any]]:
    """Those that keep executables alive."""
    return [cache for reference in _program_caches.valuerefs() if (cache := reference()) is not None]
