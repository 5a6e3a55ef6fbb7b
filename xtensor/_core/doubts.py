"""Carries the run-time checks of programs that may still be running, to whatever reads their results."""

from __future__ import annotations

import atexit
import collections
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.ir.checks import SCRAMBLE, Check
from lowering.ir.source import Source
from xtensor import _pjrt, errors
from xtensor._core.sites import SITE, Origin, Site

_IN_FLIGHT = 32  # PJRT runs no further ahead than this many programs, so an older record can be read without waiting


class Failure(NamedTuple):
    error: type[errors.XtensorError]
    origin: Origin


class Run(NamedTuple):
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
        failure = Failure(getattr(errors, rule.error), origin)
        _unreported[id(failure)] = failure
        return failure


class Doubt:
    """The checks that a value rests on: those of the run that made it, and the doubts of that run's arguments."""

    __slots__ = ("_open", "failure", "passed")

    def __init__(self, earlier: Sequence[Doubt], run: Run | None) -> None:
        self._open: tuple[Sequence[Doubt], Run | None] | None = earlier, run
        self.failure: Failure | None = None
        self.passed = False

    def settle(self) -> None:
        """Waits for the checks, and raises the first that failed."""
        self._resolve()
        if self.failure is not None:
            _unreported.pop(id(self.failure), None)
            raise self.failure.origin.error(self.failure.error)

    def _resolve(self) -> None:
        stack = [self]
        while stack:
            if (waiting := stack[-1]._open) is None:
                stack.pop()
            elif unresolved := [doubt for doubt in waiting[0] if doubt._open is not None]:
                stack += unresolved
            else:
                stack[-1]._close(stack[-1]._inherited() or (waiting[1] and waiting[1].failure()))

    def _inherited(self) -> Failure | None:
        earlier, _ = self._open or ((), None)
        return next((doubt.failure for doubt in earlier if doubt.failure), self.failure)

    def _close(self, failure: Failure | None) -> None:
        self.failure, self.passed, self._open = failure, failure is None, None

    def _has_run(self) -> bool:
        _, run = self._open or ((), None)
        return run is None or run.record.is_ready()


_recent: collections.deque[Doubt] = collections.deque()
_unreported: dict[int, Failure] = {}


def doubt_after(earlier: Sequence[Doubt], run: Run | None) -> Doubt | None:
    """That of a program's results. Old ones are resolved on the way, so that a loop which reads nothing stops too."""
    if run is None and len(earlier) < 2:
        return earlier[0] if earlier else None
    doubt = Doubt(earlier, run)
    _recent.append(doubt)
    while len(_recent) > _IN_FLIGHT and _recent[0]._has_run():
        oldest = _recent.popleft()
        oldest._resolve()
        if oldest.failure is not None:
            for later in list(_recent):
                if failure := later._inherited():
                    later._close(failure)
    return doubt


@atexit.register
def _report_unread() -> None:
    if getattr(sys, "last_type", None) is not KeyboardInterrupt:
        for doubt in list(_recent):
            doubt._resolve()
    if _unreported:
        error, origin = next(iter(_unreported.values()))
        print(f"A check failed, and nothing read its result.\n{error.__name__}: {origin}", file=sys.stderr)
        _pjrt.native.fail_at_exit()


os.register_at_fork(after_in_child=_recent.clear)
os.register_at_fork(after_in_child=_unreported.clear)
