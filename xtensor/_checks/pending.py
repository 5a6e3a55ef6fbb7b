"""Carries the run-time checks of programs that may still be running, to whatever reads their results."""

from __future__ import annotations

import atexit
import collections
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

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
    """One run of a program that has `checks`."""

    record: _pjrt.RawArray  # the result in which the program reports its first failed check
    checks: Sequence[Check]
    caller: Source  # the line to blame for a check that has none of its own

    def failure(self) -> Failure | None:
        """Waits for the record, and decodes it as `lowering.ir.checks` describes."""
        try:
            record = _pjrt.download(self.record).tolist()
        except _pjrt.XlaError:  # the program did not finish, and each of its results says why
            return None
        number = record[0]
        if number == 0:
            return None
        rule, source, kind, enclosures = self.checks[number - 1]
        value = _unscrambled(record[1], kind)
        turns = []
        for op, line, start, slot in enclosures:
            turn = start if slot is None else abs(start - record[slot])
            turns.append((Site.at(op, line or self.caller), turn))
        story = f"[{rule.op}] {rule.problem.format(value)}, in {SITE}"
        origin = Origin(story, Site.at(rule.op, source or self.caller), tuple(turns), rule.fix)
        return Failure(getattr(errors, rule.error), origin)


def _unscrambled(word: int, kind: str) -> float:
    """Returns the value that failed a check, given its word in the record and the kind of its dtype."""
    bits = np.uint64(word ^ SCRAMBLE)
    if kind in "fc":
        return bits.view(np.float64).item()
    if kind == "u":
        return bits.item()
    return bits.view(np.int64).item()


class PendingChecks:
    """The checks that a value depends on: the checks of the run that made it, and those pending on its arguments.

    They are open until they are resolved. Then either they have `passed`, or `failure` is the first that failed.
    """

    __slots__ = ("_open", "failure", "passed")

    def __init__(self, earlier: Sequence[PendingChecks], run: CheckedRun | None) -> None:
        # One attribute holds both, so that a thread never sees half of them while another thread closes these checks.
        self._open: tuple[Sequence[PendingChecks], CheckedRun | None] | None = (earlier, run)
        self.failure: Failure | None = None
        self.passed = False

    def settle(self) -> None:
        """Waits for the checks, and raises the first that failed."""
        self._resolve()
        if self.failure is not None:
            self.failure.unread = False
            raise self.failure.origin.error(self.failure.error)

    def _resolve(self) -> None:
        """Closes the earlier checks and then these. A long chain of calls would be too deep for recursion."""
        stack = [self]
        while stack:
            top = stack[-1]
            waiting = top._open
            if waiting is None:
                stack.pop()
                continue
            earlier, run = waiting
            unresolved = [pending for pending in earlier if pending._open is not None]
            if unresolved:
                stack += unresolved
                continue
            inherited = top._inherited()
            if inherited is None and run is not None:
                top._close(run.failure(), is_own=True)
            else:
                top._close(inherited)

    def _inherited(self) -> Failure | None:
        """Returns the first known failure among the earlier checks, or this object's own once it is closed."""
        waiting = self._open
        if waiting is not None:
            earlier, _ = waiting
            for pending in earlier:
                if pending.failure is not None:
                    return pending.failure
        return self.failure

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
        waiting = self._open
        if waiting is None:
            return True
        _, run = waiting
        return run is None or run.record.is_ready()


_recent: collections.deque[PendingChecks] = collections.deque()
_failures: weakref.WeakValueDictionary[int, Failure] = weakref.WeakValueDictionary()  # in the order of discovery
_abandoned: list[str] = []
_closing = threading.RLock()


def pending_after(earlier: Sequence[PendingChecks], run: CheckedRun | None) -> PendingChecks | None:
    """Returns the pending checks of a program's results.

    It also resolves the checks of old runs, so that a loop which reads no result still stops at a failure.
    """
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
    """Removes and returns the oldest pending checks, if their program has finished.

    They are removed before they are looked at, so that no thread waits for the program of another.
    """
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
    """Drops the failures, which the parent reports itself, and the lock, which another of its threads may have held."""
    global _closing
    _closing = threading.RLock()
    for failure in _failures.values():
        failure.unread = False
    _abandoned.clear()
    _recent.clear()


os.register_at_fork(after_in_child=_forget_in_child)
