"""Holds signals back while a call donates. In between, the old state is gone and the new one has no name yet.

Python's handlers are wrapped and stay so: putting one back would leave a gap before the caller assigns the result.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # the enums of `signal` would cost more than the call itself
import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM), int(signal.SIGUSR1))
_SECONDS_TO_ASSIGN = 0.02

_held: list[int] = []
_running = False
_way_back: tuple[Any, ...] = ()  # the code of the frames that a result passes, then the caller's and its offset


class _Patient:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        returning = frame and (frame.f_code in _way_back[:2] or (frame.f_code, frame.f_lasti) == _way_back[2:])
        if not (_running or returning):
            return self.handler(number, frame)
        _held.append(number)
        threading.Timer(_SECONDS_TO_ASSIGN, _deliver).start()


def _deliver() -> None:
    with contextlib.suppress(IndexError):  # the timer and the next call both come here
        signal.pthread_kill(threading.main_thread().ident or 0, _held.pop())


def uninterrupted(function: Callable[..., Any], *args: Any) -> Any:
    """For the function that the user called. A signal's handler runs once the user's code has the result."""
    global _running, _way_back
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    for _ in range(len(_held)):
        _deliver()
    for number in _SIGNALS:
        if type(handler := _signal.getsignal(number)) is not _Patient and callable(handler):
            _signal.signal(number, _Patient(handler))
    called = sys._getframe(1)
    caller = called.f_back or called
    _way_back = uninterrupted.__code__, called.f_code, caller.f_code, caller.f_lasti
    try:
        _running = True
        return function(*args)
    finally:
        _running = False
