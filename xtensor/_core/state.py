"""What each thread is doing: its settings, the transform it is inside, and the line its ops belong to."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from lowering.ir.source import Source
from xtensor import _pjrt
from xtensor._core.settings import Settings, from_environment, snapshot

if TYPE_CHECKING:
    from xtensor._core.context import Context

_NO_OVERRIDES: Mapping[str, object] = {}
# What open `override` scopes have set. The asyncio tasks of one thread each have their own.
task_overrides = contextvars.ContextVar("xtensor overrides", default=_NO_OVERRIDES)


class ThreadState:
    __slots__ = ("__weakref__", "context", "overrides", "settings", "source")

    def __init__(self) -> None:
        self.overrides = _NO_OVERRIDES  # the overrides that `settings` reflects
        self.settings: Settings = snapshot(process_values)
        self.context: Context | None = None  # the innermost transform's context; None is eager execution
        self.source: Source | None = None  # set while ops are made on behalf of an earlier line

    def adopt(self, overrides: Mapping[str, object]) -> None:
        """Exchanges the overrides of the task that last ran on this thread for those of the task that runs now."""
        with _lock:
            restored = {name: process_values[name] for name in self.overrides}
            self.settings = self.settings.replace(**{**restored, **overrides})
            self.overrides = overrides


class _Local(Protocol):
    @property
    def state(self) -> ThreadState:
        """The calling thread's state, once it has adopted the running task's overrides."""


def _new_state() -> ThreadState:
    with _lock:
        state = ThreadState()
        _states.add(state)
        return state


def update_process(changes: Mapping[str, object]) -> None:
    """Changes settings on every thread, except where a thread has overridden them."""
    with _lock:
        process_values.update(changes)
        for state in _states:
            visible = {name: value for name, value in changes.items() if name not in state.overrides}
            state.settings = state.settings.replace(**visible)


process_values = from_environment()
_pjrt.set_cpu_device_count(process_values["cpu_devices"])
_lock = threading.RLock()
_states: weakref.WeakSet[ThreadState] = weakref.WeakSet()
local: _Local = _pjrt.native.make_local(_new_state, task_overrides.get)
