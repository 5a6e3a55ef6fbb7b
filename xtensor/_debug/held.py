"""Holds an eager op's NaN back until the function that the user called returns.

A library function may make a NaN and discard it, and so may the backward pass of `where`. Only a NaN that reaches the
user is an error. Wrapping every function to see its result would cost time even with the settings off. So one of
Python's two hooks reports the returns, and it is set only from the first such NaN until the user's calls have ended.
The profile hook serves, or the trace hook if a profiler has taken the profile hook. No other tool's hook is replaced.
"""

from __future__ import annotations

import sys
import threading
import weakref
from types import FrameType

from xtensor import tree
from xtensor._base.source import is_library_file
from xtensor._core.hazards import INFINITY, NAN, Hazard
from xtensor._core.tensor import Tensor
from xtensor._core.values import Buffer, Value, innermost
from xtensor._debug.blame import Blame, report
from xtensor._transforms.batch import Batched


class _HeldHazards(threading.local):
    def __init__(self) -> None:
        # Each entry holds its array, so that no other array can take the same id.
        self.blames: dict[tuple[Hazard, int], tuple[object, Blame]] = {}
        self.calls: set[FrameType] = set()  # the calls from the user's code whose results are awaited


_held = _HeldHazards()
_infinities: dict[int, Blame] = {}  # by the id of an array, for as long as the array lives


def _held_blame(hazard: Hazard, value: Buffer) -> Blame | None:
    entry = _held.blames.get((hazard, id(value.array)))
    if entry is None:
        return None
    _, blame = entry
    return blame


def blame_of(hazard: Hazard, value: Value) -> Blame | None:
    """Returns what an earlier op has found out about the hazards in `value`."""
    if not isinstance(value, Buffer):
        return None
    blame = _held_blame(hazard, value)
    if blame is None and hazard is INFINITY:
        return _infinities.get(id(value.array))
    return blame


def remember_infinity(value: Buffer, blame: Blame) -> None:
    """Keeps the origin of an infinity that is no error, in case it causes a NaN later."""
    _infinities[id(value.array)] = blame
    weakref.finalize(value.array, _infinities.pop, id(value.array), None)


def hold(hazard: Hazard, value: Buffer, blame: Blame) -> bool:
    """Puts off the error until `value` reaches the user. Returns False if that cannot be done."""
    if sys.getprofile() is not _on_event and sys.gettrace() is not _ignore_new_calls:
        _release_hooks()  # a profiler that was started in the middle of a call has left that call's state behind
    calls = _calls_from_user()
    if not calls or not _hook_returns(calls):
        return False
    _held.calls.update(calls)
    _held.blames[hazard, id(value.array)] = value.array, blame
    return True


def _hook_returns(calls: list[FrameType]) -> bool:
    """Has `_on_event` told when `calls` return. Returns False if a profiler and a tracer have taken both hooks."""
    trace_hook = sys.gettrace()
    profile_hook_is_free = sys.getprofile() in (None, _on_event)
    if profile_hook_is_free and trace_hook is not _ignore_new_calls:
        sys.setprofile(_on_event)
        return True
    if trace_hook not in (None, _ignore_new_calls):
        return False
    for frame in calls:
        frame.f_trace = _on_event
        frame.f_trace_lines = False
    sys.settrace(_ignore_new_calls)
    return True


def _calls_from_user() -> list[FrameType]:
    """Returns the frames of xtensor's functions that the user's code has called."""
    calls = []
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if _is_ours(frame) and not _is_ours(caller):
            calls.append(frame)
        frame = caller
    return calls


def _release_hooks() -> None:
    if sys.getprofile() is _on_event:
        sys.setprofile(None)
    if sys.gettrace() is _ignore_new_calls:
        sys.settrace(None)
    _held.calls.clear()
    _held.blames.clear()


def _ignore_new_calls(frame: FrameType, event: str, argument: object) -> None:
    """Python calls a frame's own trace function only while the thread has one."""


def _is_ours(frame: FrameType) -> bool:
    return is_library_file(frame.f_code.co_filename)


def _on_event(frame: FrameType, event: str, result: object) -> None:
    if event != "return" or frame not in _held.calls:
        return
    _held.calls.remove(frame)
    try:
        _raise_if_held(result)
    except BaseException:
        _held.calls.clear()
        raise
    finally:
        if not _held.calls:
            _release_hooks()


def _raise_if_held(result: object) -> None:
    for leaf in tree.leaves(result):
        if type(leaf) is not Tensor:
            continue
        value = innermost(leaf._value)
        while type(value) is Batched:
            value = innermost(value.stacked)
        if not isinstance(value, Buffer):
            continue
        for hazard in (NAN, INFINITY):
            if blame := _held_blame(hazard, value):
                raise report(hazard, blame, "The result")
