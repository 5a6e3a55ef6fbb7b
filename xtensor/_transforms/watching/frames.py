"""Reports the code that a function runs on its own thread, beside any profiler, debugger or coverage tool."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import TypeVar, cast

from xtensor._pjrt import native
from xtensor._transforms.watching.owners import Owner, owner_of

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., object])
_OnStart = Callable[[FrameType], None]


def _probe() -> None:
    """Runs at the end of each observation. If it is not reported, then other code was not reported either."""


def observe(function: Callable[[], _Result], on_start: _OnStart) -> tuple[_Result, bool]:
    """Calls `function`, and `on_start` when code that is not xtensor's first starts. A nested `observe` takes over.

    Returns the result, and whether all such code was reported. At a debugger's prompt, for example, none is.
    """
    probed = False

    def report(frame: FrameType) -> None:
        nonlocal probed
        if frame.f_code is _probe.__code__:
            probed = True
        elif owner_of(frame.f_globals) is not Owner.XTENSOR:
            on_start(frame)

    def run() -> _Result:
        result = function()
        _probe()
        return result

    result = _observe_frames(run, report)
    return result, probed


if sys.version_info < (3, 12):
    _observe_frames = native.observe_frames

    def unobserved(function: _Function) -> _Function:
        """Turns observation off inside `function`, which must run the user's code only through `observed` functions.

        Observed code runs at half speed.
        """
        return cast(_Function, functools.wraps(function)(lambda *args: native.call_unobserved(function, args)))

    def observed(function: _Function) -> _Function:
        """Turns observation back on inside `function`."""
        return cast(_Function, functools.wraps(function)(lambda *args: native.call_observed(function, args)))

else:

    def unobserved(function: _Function) -> _Function:
        """Changes nothing, since `sys.monitoring` stops reporting our own code after its first start."""
        return function

    observed = unobserved
    _UNASSIGNED_TOOLS = (4, 3)  # Python sets the other numbers aside for debuggers, coverage, profilers and optimizers
    _EVENTS = (sys.monitoring.events.PY_START, sys.monitoring.events.PY_RESUME)
    _lock = threading.RLock()
    _tool: int | None = None
    _users = 0

    class _Observer(threading.local):
        # The function to report to, and the code that has been reported, by its id.
        current: tuple[_OnStart, dict[int, CodeType]] | None = None

    _observer = _Observer()

    def _on_start(code: CodeType, offset: int) -> object:
        if _observer.current is None:
            return None
        report, seen = _observer.current
        if id(code) in seen:
            return None
        frame = sys._getframe(1)
        if owner_of(frame.f_globals) is Owner.XTENSOR and code is not _probe.__code__:
            return sys.monitoring.DISABLE
        seen[id(code)] = code
        report(frame)
        return None

    @contextlib.contextmanager
    def _monitoring() -> Iterator[None]:
        """Holds a tool's number while any thread is observed."""
        global _tool, _users
        monitoring = sys.monitoring
        with _lock:
            _users += 1
            if _users == 1:
                _tool = next((tool for tool in _UNASSIGNED_TOOLS if monitoring.get_tool(tool) is None), None)
                if _tool is not None:
                    monitoring.use_tool_id(_tool, "xtensor")
                    for event in _EVENTS:
                        monitoring.register_callback(_tool, event, _on_start)
                    monitoring.set_events(_tool, sum(_EVENTS))
        try:
            yield
        finally:
            with _lock:
                _users -= 1
                if _users == 0 and _tool is not None:
                    monitoring.set_events(_tool, monitoring.events.NO_EVENTS)
                    for event in _EVENTS:
                        monitoring.register_callback(_tool, event, None)
                    monitoring.free_tool_id(_tool)

    def _observe_frames(function: Callable[[], _Result], report: _OnStart) -> _Result:
        outer = _observer.current
        with _monitoring():
            try:
                _observer.current = report, {}
                return function()
            finally:
                _observer.current = outer
