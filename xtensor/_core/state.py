"""What each thread is doing: its settings, the transform it is inside, and the line its ops belong to."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from lowering.ir.source import Source
from xtensor import _pjrt
from xtensor._core.settings import Settings, from_environment, snapshot


class ThreadState:
    __slots__ = ("__weakref__", "context", "overrides", "settings", "source")

    def __init__(self) -> None:
        self.overrides: dict[str, Any] = {}  # what open `override` scopes have set
        self.settings: Settings = snapshot(process_values)
        self.context: Any = None  # the innermost transform's context; None is eager execution
        self.source: Source | None = None  # set while ops are made on behalf of an earlier line


class _Local(threading.local):
    def __init__(self) -> None:
        with _lock:
            self.state = ThreadState()
            _states.add(self.state)


def update_process(changes: dict[str, Any]) -> None:
    with _lock:
        process_values.update(changes)
        for state in _states:
            visible = {name: value for name, value in changes.items() if name not in state.overrides}
            state.settings = state.settings.replace(**visible)


process_values = from_environment()
_pjrt.set_cpu_device_count(process_values["cpu_devices"])
_lock = threading.RLock()
_states: weakref.WeakSet[ThreadState] = weakref.WeakSet()
local = _Local()
