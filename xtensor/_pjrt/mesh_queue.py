"""Keeps the host from running far ahead of a mesh of CPU devices.

Once a device has 32 programs in flight, XLA blocks a thread of its pool on each further one. The collectives of the
earlier programs need those threads, so they would never finish.
"""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from xtensor._pjrt.bindings import RawArray, XlaError

_MOST_IN_FLIGHT = 8
_tokens: collections.deque[Any] = collections.deque()  # each is ready once its program has run on every device


def execute_in_turn(execute: Callable[..., Any], arrays: Sequence[RawArray]) -> Any:
    while len(_tokens) >= _MOST_IN_FLIGHT:
        # Another thread may have taken the last token. A program that failed says so through its results.
        with contextlib.suppress(IndexError, XlaError):
            _tokens.popleft().block_until_ready()
    results = execute(arrays, with_tokens=True)
    _tokens.append(results.consume_token())
    return results


os.register_at_fork(after_in_child=_tokens.clear)
