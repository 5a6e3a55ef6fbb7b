"""Shares executables between equal programs, and lets go of them before the process runs out of memory maps."""

from __future__ import annotations

import ctypes
import gc
import os
from collections.abc import Collection, Hashable

from lowering import dtypes
from lowering.pipeline import Lowering
from xtensor import _pjrt
from xtensor._core.cache import BoundedCache, program_caches
from xtensor._core.settings import Settings

_TEXT_BETWEEN_COUNTS = 100_000  # characters of StableHLO, which compile to some hundreds of maps

_executables: BoundedCache[Hashable, _pjrt.Executable] = BoundedCache(2048, holds_programs=True)
_text_since_count = 0


def compile_lowering(lowering: Lowering, device: _pjrt.Device | _pjrt.Mesh, settings: Settings) -> _pjrt.Executable:
    text = lowering.text
    options = lowering.options
    results = tuple((t.shape, t.dtype.dtype) for t in lowering.results if t.dtype is not dtypes.float0)
    key = (text, tuple(options.items()), device, results, settings.cache_dir)
    if not lowering.callbacks and (found := _executables.get(key)) is not None:
        return found
    _pjrt.require_threads()
    _make_room(text)
    if lowering.callbacks:
        return _pjrt.compile_program(text, options, device, results, callbacks=lowering.callbacks)
    executable = _pjrt.compile_program(text, options, device, results, cache_dir=settings.cache_dir)
    return _executables.store(key, executable)


def forget(executables: Collection[_pjrt.Executable | None]) -> None:
    for key, executable in list(_executables.items()):
        if executable in executables:
            _executables.pop(key, None)


def _make_room(text: str) -> None:
    """Drops every cached program once half of the process's memory maps are in use.

    Each CPU kernel takes several maps, and XLA crashes if it gets none. The disk cache makes a reload quick.
    """
    global _text_since_count
    _text_since_count += len(text)
    if _text_since_count > _TEXT_BETWEEN_COUNTS:
        _text_since_count = 0
        if _pjrt.share_of_maps_in_use() > 0.5:
            for cache in program_caches():
                cache.clear()
            gc.collect()


def _forget_programs() -> None:
    """Empties the caches in a forked child, so that its first op compiles and is stopped by `require_threads`.

    The child cannot destroy an executable, so the executables are leaked.
    """
    for cache in program_caches():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(cache.values())))
        cache.clear()


os.register_at_fork(after_in_child=_forget_programs)
