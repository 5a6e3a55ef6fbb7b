"""Carries the run-time checks of programs that may still be running, to whatever reads their results."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.ir.checks import SCRAMBLE, Check
from lowering.ir.source import Source
from xtensor import _pjrt, errors
from xtensor._checks.sites import SITE, Origin, Site

_IN_FLIGHT = 32  # PJRT runs no further ahead than this many programs, so an older record can be read without waiting


class Failure:
    """A check that failed. It is `unread` from when it is found until its error has been raised."""

    def __init__(self, error: type[errors.XtensorError], origin: Origin) -> None:
        self.error = error
        self.origin = origin
        self.unread = False

    def __del__(self) -> None:
        # No result is left to read. Only one failure is reported at exit, so no more are kept.
        if self.unread and not _abandoned:
            _abandoned.append(str(self))

    def __str__(self) -> str:
        return f"{self.error.__name__}: {self.origin}"


class CheckedRun(NamedTuple):
    """One run of a program with `checks`. `caller` stands in for a check that has no line."""

    record: Any
    checks: Sequence[Check]
    caller: Source

    def failure(self) -> Failure | None:
        try:
            record = _pjrt.download(self.record).tolist()
        except _pjrt.XlaError:  # the program did not finish, and each of its results says why
            return None
        if not record[0]:
            return None
        rule, source, kind, turns = self.checks[record[0] - 1]
        value = np.uint64(record[1] ^ SCRAMBLE).view("f8" if kind in "fc" else "u8" if kind == "u" else "i8").item()
        numbered = [
            (Site.at(op, line or self.caller), start if slot is None else abs(start - record[slot]))
            for op, line, start, slot in turns
        ]
        story = f"[{rule.op}] {rule.problem.format(value)}, in {SITE}"
        origin = Origin(story, Site.at(rule.op, source or self.caller), tuple(numbered), rule.fix)
        return Failure(getattr(errors, rule.error), origin)


class PendingChecks:
    """The checks that a value rests on: those of the run that made it, and those that the run's arguments rest on."""

    __slots__ = ("_open", "failure", "passed")

    def __init__(self, earlier: Sequence[PendingChecks], run: CheckedRun | None) -> None:
        self._open: tuple[Sequence[PendingChecks], CheckedRun | None] | None = earlier, run
        self.failure: Failure | None = None
        self.passed = False

    def settle(self) -> None:
        """Waits for the checks, and raises the first that failed."""
        self._resolve()
        if self.failure is not None:
            self.failure.unread = False
            raise self.failure.origin.error(self.failure.error)

    def _resolve(self) -> None:
        stack = [self]
        while stack:
            if (waiting := stack[-1]._open) is None:
                stack.pop()
            elif unresolved := [pending for pending in waiting[0] if pending._open is not None]:
                stack += unresolved
            elif (inherited := stack[-1]._inherited()) or waiting[1] is None:
                stack[-1]._close(inherited)
            else:
                stack[-1]._close(waiting[1].failure(), is_own=True)

    def _inherited(self) -> Failure | None:
        earlier, _ = self._open or ((), None)
        return next((pending.failure for pending in earlier if pending.failure), self.failure)

    def _close(self, failure: Failure | None, is_own: bool = False) -> None:
        """Several threads may read one run's record at once. The first to finish decides, so a check fails once."""
        with _closing:
            if self._open is None:
                return
            if failure is not None and is_own:
                failure.unread = True
                _failures[id(failure)] = failure
            self.failure = failure
            self.passed = failure is None
            self._open = None

    def _has_run(self) -> bool:
        _, run = self._open or ((), None)
        return run is None or run.record.is_ready()


_recent: collections.deque[PendingChecks] = collections.deque()
_failures: weakref.WeakValueDictionary[int, Failure] = weakref.WeakValueDictionary()  # in the order of discovery
_abandoned: list[str] = []
_closing = threading.RLock()


def pending_after(earlier: Sequence[PendingChecks], run: CheckedRun | None) -> PendingChecks | None:
    """That of a program's results. Old ones are resolved on the way, so that a loop which reads nothing stops too."""
    if run is None and len(earlier) < 2:
        return earlier[0] if earlier else None
    pending = PendingChecks(earlier, run)
    _recent.append(pending)
    while len(_recent) > _IN_FLIGHT and (oldest := _take_oldest_if_run()):
        oldest._resolve()
        if oldest.failure is not None:
            for later in list(_recent):
                if failure := later._inherited():
                    later._close(failure)
    return pending


def _take_oldest_if_run() -> PendingChecks | None:
    """It is taken before it is looked at, so that no thread waits for the program of another."""
    try:
        oldest = _recent.popleft()
    except IndexError:  # other threads have taken them all
        return None
    if oldest._has_run():
        return oldest
    _recent.appendleft(oldest)
    return None


@atexit.register
def _report_unread() -> None:
    if getattr(sys, "last_type", None) is not KeyboardInterrupt:
        for pending in list(_recent):
            pending._resolve()
    with _closing:
        unread = [*_abandoned, *[failure for failure in _failures.values() if failure.unread]]
    if unread:
        print(f"A check failed, and nothing read its result.\n{unread[0]}", file=sys.stderr)
        _pjrt.native.fail_at_exit()


def _forget_in_child() -> None:
    """The parent reports its own failures. One of its other threads may have held the lock."""
    global _closing
    _closing = threading.RLock()
    for failure in _failures.values():
        failure.unread = False
    _abandoned.clear()
    _recent.clear()


os.register_at_fork(after_in_child=_forget_in_child)
