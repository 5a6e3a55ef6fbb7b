"""Runs a function that traces, and returns the watch on what it read."""

from __future__ import annotations

import functools
import gc
import threading
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from xtensor._transforms.watching.bytecode import parameters
from xtensor._transforms.watching.frames import observe
from xtensor._transforms.watching.guards import Watch
from xtensor._transforms.watching.notes import After, Before, Found, named
from xtensor._transforms.watching.owners import package_of
from xtensor._transforms.watching.reach import Reach

_Result = TypeVar("_Result")
# The functions that hand work to another thread or wait for it, by module and qualified name.
_HANDOVERS = {
    ("threading", "Thread.start"),
    ("threading", "Condition.wait"),
    ("queue", "Queue.put"),
    ("concurrent.futures.thread", "ThreadPoolExecutor.submit"),
    ("multiprocessing.pool", "ApplyResult.__init__"),
    ("multiprocessing.pool", "IMapIterator.__init__"),
    ("asyncio.base_events", "BaseEventLoop.call_soon_threadsafe"),
}


class _Current(threading.local):
    log: ReadLog | None = None


_current = _Current()


class ReadLog:
    """Finds what a function reads while it is traced.

    A first search keeps ahead of the code as it runs, and so learns what the function changes. If the function changes
    anything, a second search from the same roots makes the guards.
    """

    def __init__(self, function: object = None) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._home = package_of(getattr(function, "__module__", None))
        self._before = Before()
        self._reach = Reach(self._before, self._home, wait=True)
        self._steps: list[Callable[[Reach], None]] = []  # what the first search was told, for the second
        self._nested: dict[int, Watch] = {}

    def add_call(self, callee: Found, args: Sequence[Found | None], kwargs: Mapping[str, Found | None]) -> None:
        self._tell(lambda reach: reach.call(callee, args, kwargs))

    def add_objects(self, objects: Iterable[Found]) -> None:
        """Adds objects that are watched whole."""
        listed = list(objects)
        self._tell(lambda reach: reach.escape(*listed))

    def run(self, function: Callable[[], _Result]) -> tuple[_Result, Watch]:
        """Calls `function`, and returns its result and the watch on what it read."""
        outer = _current.log
        _current.log = self
        try:
            result, saw_everything = observe(function, self._on_start)
        except BaseException:
            if outer is not None:  # Its function may catch the error, and go on in a way that depends on these reads.
                outer._tell(Reach.stop_waiting)
            raise
        finally:
            _current.log = outer
        if not saw_everything:
            self._tell(Reach.stop_waiting)
        watch = self._watch()
        depend_on(watch)
        return result, watch

    def _tell(self, step: Callable[[Reach], None]) -> None:
        self._steps.append(step)
        step(self._reach)
        self._reach.finish()

    def _on_start(self, frame: types.FrameType) -> None:
        code = frame.f_code
        namespace = frame.f_globals
        if (namespace.get("__name__"), code.co_qualname) in _HANDOVERS:
            self._tell(Reach.stop_waiting)
        if self._reach.watches(namespace) and not self._reach.expects(code):
            self._add_unexpected(frame)
        self._tell(lambda reach: reach.has_run(code))

    def _add_unexpected(self, frame: types.FrameType) -> None:
        """Adds user code that was reached in a way that the search did not see, as through a package's registry."""
        code = frame.f_code
        namespace = frame.f_globals
        self._tell(lambda reach: reach.add_code(code, namespace))
        if names := parameters(code):
            values = frame.f_locals
            self.add_objects(named(values.get(name), name) for name in names)
        if code.co_freevars:  # Only a function has the cells, and a frame does not lead to its function.
            functions = [item for item in gc.get_referrers(code) if type(item) is types.FunctionType]
            self.add_objects(named(function, code.co_name) for function in functions)

    def _watch(self) -> Watch:
        written_by_nested = [place for watch in self._nested.values() for place in watch.written]
        after = After(self._before, written_by_nested)
        if not after.written and self._before.saw_no_write():  # a second search would find the same
            after.guards = self._before.read_guards
        else:
            reach = Reach(after, self._home, wait=True)
            for step in self._steps:
                step(reach)
            reach.finish()
        for watch in self._nested.values():
            for guard in watch.guards:
                if guard.holds() and not after.is_written(guard.place):
                    after.guards.setdefault(guard.place.identity, guard)
                else:  # this function changed it around the nested call
                    after.watch(guard.place, Found(None, guard.name, guard.variable))
        return Watch(after.guards.values(), after.written.values())


def is_recording() -> bool:
    return _current.log is not None


def depend_on(watch: Watch) -> None:
    """Tells the trace that is being made, if any, that it uses another, whose code it has not seen run."""
    if _current.log is not None:
        _current.log._nested[id(watch)] = watch
