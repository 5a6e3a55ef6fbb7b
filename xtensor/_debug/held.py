"""Holds an eager op's NaN back until the function that the user called returns.

A library function may make a NaN and discard it, and so may the backward pass of `where`. Only one that reaches the
user is an error. Wrapping every function to see its result would cost time with the settings off, so the returns are
watched with one of Python's two hooks, which is set only from the first such NaN until those calls have ended. That is
the profile hook, or the trace hook if a profiler has the first. Whatever holds a hook is never displaced.
"""

from __future__ import annotations

import sys
import threading
import weakref
from types import FrameType
from typing import Any

from xtensor import tree
from xtensor._base.source import is_library_file
from xtensor._core.tensor import Tensor
from xtensor._core.values import Buffer, Value, innermost
from xtensor._debug.origins import INFINITY, NAN, Blame, Hazard
from xtensor._transforms.batch import Batched
from xtensor.errors import NonFiniteError, XtensorError


class _Pending(threading.local):
    def __init__(self) -> None:
        # Each entry holds its array, so that no other array can take the same id.
        self.blames: dict[tuple[Hazard, int], tuple[Any, Blame]] = {}
        self.calls: set[FrameType] = set()


_pending = _Pending()
_infinities: dict[int, Blame] = {}  # by the id of an array, for as long as that lives


def report(hazard: Hazard, blame: Blame, subject: str) -> XtensorError:
    return blame.first.error(NonFiniteError, f"[{hazard.setting}] {subject} holds {hazard.noun}. ")


def blame_of(hazard: Hazard, value: Value) -> Blame | None:
    if not isinstance(value, Buffer):
        return None
    if held := _pending.blames.get((hazard, id(value.array))):
        return held[1]
    return _infinities.get(id(value.array)) if hazard is INFINITY else None


def remember_infinity(value: Buffer, blame: Blame) -> None:
    _infinities[id(value.array)] = blame
    weakref.finalize(value.array, _infinities.pop, id(value.array), None)


def hold(hazard: Hazard, value: Buffer, blame: Blame) -> bool:
    """False if it cannot, as when a profiler and a tracer have taken both hooks."""
    if sys.getprofile() is not _on_event and sys.gettrace() is not _ignore_new_calls:
        _stop_watching()  # a profiler that was started in the middle of a call has left that call's state behind
    calls = _calls_from_user()
    if not calls:
        return False
    if sys.gettrace() is _ignore_new_calls or sys.getprofile() not in (None, _on_event):
        if sys.gettrace() not in (None, _ignore_new_calls):
            return False
        for frame in calls:
            frame.f_trace = _on_event
            frame.f_trace_lines = False
        sys.settrace(_ignore_new_calls)
    else:
        sys.setprofile(_on_event)
    _pending.calls.update(calls)
    _pending.blames[hazard, id(value.array)] = value.array, blame
    return True


def _calls_from_user() -> list[FrameType]:
    calls = []
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if _is_ours(frame) and not _is_ours(caller):
            calls.append(frame)
        frame = caller
    return calls


def _stop_watching() -> None:
    if sys.getprofile() is _on_event:
        sys.setprofile(None)
    if sys.gettrace() is _ignore_new_calls:
        sys.settrace(None)
    _pending.calls.clear()
    _pending.blames.clear()


def _ignore_new_calls(frame: FrameType, event: str, argument: object) -> None:
    """Python calls a frame's own trace function only while the thread has one."""


def _is_ours(frame: FrameType) -> bool:
    return is_library_file(frame.f_code.co_filename)


def _on_event(frame: FrameType, event: str, result: Any) -> None:
    if event != "return" or frame not in _pending.calls:
        return
    _pending.calls.remove(frame)
    try:
        _raise_if_held(result)
    except BaseException:
        _pending.calls.clear()
        raise
    finally:
        if not _pending.calls:
            _stop_watching()


def _raise_if_held(result: Any) -> None:
    for leaf in tree.leaves(result):
        if type(leaf) is Tensor:
            value = innermost(leaf._value)
            while type(value) is Batched:
                value = innermost(value.stacked)
            for hazard in (NAN, INFINITY):
                if isinstance(value, Buffer) and (held := _pending.blames.get((hazard, id(value.array)))):
                    raise report(hazard, held[1], "The result")
