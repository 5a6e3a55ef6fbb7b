"""Holds signals back while a call donates. In between, the old state is gone and the new one has no name yet."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # the enums of `signal` would cost more than the call itself
import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = (int(signal.SIGINT), int(signal.SIGTERM), int(signal.SIGUSR1))
_SECONDS_TO_ASSIGN = 0.02

_held: list[int] = []


def _hold(number: int, _: Any) -> None:
    _held.append(number)


def _deliver() -> None:
    with contextlib.suppress(IndexError):  # the timer and the next call both come here
        signal.pthread_kill(threading.main_thread().ident or 0, _held.pop())


def uninterrupted(function: Callable[..., Any], *args: Any) -> Any:
    """A signal that has a Python handler arrives once the caller has had time to assign the result."""
    if threading.current_thread() is not threading.main_thread():
        return function(*args)
    while _held:
        _deliver()
    handlers, finished = {}, False
    try:
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    handlers[number] = handler
                    _signal.signal(number, _hold)
            result, finished = function(*args), True
        finally:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
            for _ in list(_held):
                threading.Timer(_SECONDS_TO_ASSIGN, _deliver).start()
    except KeyboardInterrupt:  # it came as the handler was put back
        if not finished:
            raise
        _held.append(signal.SIGINT)
        threading.Timer(_SECONDS_TO_ASSIGN, _deliver).start()
    return result
