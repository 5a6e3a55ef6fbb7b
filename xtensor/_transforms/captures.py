"""What a trace depends on besides its tensor arguments: static values, and whatever its function can reach."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import enum
import functools
import itertools
import operator
import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from lowering.ir import scalars
from xtensor._base.source import is_library_file
from xtensor._core.tensor import Tensor

_SIMPLE = frozenset({int, bool, str, bytes, type(None)})
_NUMBERS = (int, float, complex, str, np.generic, type(None))
_FOREIGN = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "torch", "jax", "pytest", "_pytest"})
_LARGEST_COMPARED = 2**16  # bytes of a captured NumPy array, which is compared at each call
_LONGEST_FOLLOWED = 10_000  # items of a container
_AN_ITEM = "[]"


def is_plain_object(value: Any) -> bool:
    """An instance of a user's class, whose attributes can change while it stays equal to itself."""
    kind = type(value)
    if kind is types.SimpleNamespace or kind.__name__ == "Namespace":
        return True
    package = str(kind.__module__).partition(".")[0]
    ours = package in _FOREIGN or package in ("xtensor", "lowering")
    return not ours and hasattr(value, "__dict__") and not isinstance(value, type | enum.Enum)


def static_key(value: Any, within: tuple[int, ...] = ()) -> Hashable:
    """Tells apart what Python calls equal but traces differently: 1, 1.0 and True, 0.0 and -0.0, or one object before
    and after a change."""
    kind: Any = type(value)
    if kind in _SIMPLE:
        return kind, value
    if isinstance(value, float | complex | np.inexact):
        return kind, scalars.identity(complex(value))
    if id(value) in within:
        return None
    within = (*within, id(value))
    if isinstance(value, tuple | list):
        return kind, tuple([static_key(item, within) for item in value])
    if isinstance(value, set | frozenset):
        return kind, frozenset([static_key(item, within) for item in value])
    if isinstance(value, dict):
        return kind, static_key(tuple(value.items()), within)
    if kind is Tensor:
        return value._value
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.eq:
        compared = [getattr(value, field.name) for field in dataclasses.fields(kind) if field.compare]
        return kind, static_key(compared, within)
    if not isinstance(value, Hashable):
        return id(value)
    by_identity = kind.__eq__ is object.__eq__ and is_plain_object(value)
    return kind, value, static_key(vars(value), within) if by_identity else None


def may_change(value: Any) -> bool:
    """Whether its `static_key` can."""
    if isinstance(value, tuple | frozenset):
        return any(map(may_change, value))
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return any(may_change(getattr(value, field.name)) for field in dataclasses.fields(value))
    return isinstance(value, list | dict | set) or is_plain_object(value)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[Any], frozenset[str]]:
    """The globals that it reads, the attributes and keys that it may read, and the names that it assigns or grows."""
    read, assigned = set(), set()
    used: set[Any] = {*code.co_names, *[x for x in code.co_consts if isinstance(x, str)]}
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            read.add(step.argval)
        outside = step.opname.endswith(("_GLOBAL", "_ATTR")) or step.argval in code.co_freevars
        if outside and (step.opname.startswith("STORE") or following.argval in ("append", "extend")):
            assigned.add(step.argval)
        elif step.opname == "STORE_SUBSCR":
            assigned.add(_AN_ITEM)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip((read, used, assigned), _names_in(inner)):
                names.update(more)
    return frozenset(read), frozenset(used), frozenset(assigned)


def _methods_of(kind: type) -> Mapping[str, Any]:
    members = {name: x for base in reversed(kind.__mro__[:-1]) for name, x in vars(base).items()}
    members.pop("__init__", None)  # whose assignments are over
    return types.MappingProxyType({name: x.fget if isinstance(x, property) else x for name, x in members.items()})


class Captures:
    """What a function reaches through closures, globals, containers and attributes, as that is now.

    What the function changes itself, such as a count of its traces, is not watched. Nor are containers and arrays if it
    `calls_back`, since each run may then change them.
    """

    def __init__(self, function: Any, follow_globals: bool = True, calls_back: bool = False) -> None:
        self.has_state = False  # it reaches a tensor or a module
        self._follow_globals = follow_globals
        self._attributes: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._variables: list[tuple[Any, str]] = []  # a cell, or a dict of globals, and a name
        self._objects: list[Any] = []  # attributes and methods by name, which count only if some function names them
        self._used: set[Any] = {"__call__", "__getitem__"}
        self._assigned: set[str] = set()
        seen, pending = {}, [function]
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._visit(item)
            if not pending:
                named = [holder[name] for holder in self._objects for name in self._used & holder.keys()]
                pending = [x for x in named if id(x) not in seen]
        self._take_snapshot(calls_back)

    def _take_snapshot(self, calls_back: bool) -> None:
        entries, own = [], set()
        for holder, name in self._variables + [(x, name) for x in self._objects for name in self._used & x.keys()]:
            value = holder.cell_contents if type(holder) is types.CellType else holder[name]
            if name in self._assigned:
                own.add(id(value))
            elif type(holder) is types.CellType:
                self._attributes.append((holder, "cell_contents"))
            elif type(holder) is dict:
                entries.append((holder, name))
        if calls_back:
            self._containers, self._arrays = [], []
        self._containers = [x for x in self._containers if id(x) not in own and not self._may_be_a_count(x)]
        entries += [(x, key) for x in self._containers for key in (x if isinstance(x, dict) else range(len(x)))]
        self._groups: list[Any] = [
            (read, *zip(*[(holder, key, read(holder, key)) for holder, key in edges]))
            for read, edges in ((operator.getitem, entries), (getattr, self._attributes))
            if edges
        ]
        self._summary = self._summarize()

    def _may_be_a_count(self, container: Any) -> bool:
        values = container.values() if isinstance(container, dict) else container
        return _AN_ITEM in self._assigned and all(type(value) is int for value in values)

    def __bool__(self) -> bool:
        return bool(self._groups or self._summary)

    def _summarize(self) -> list[Any]:
        return [*map(len, self._containers), *map(np.ndarray.tobytes, self._arrays)]

    def unchanged(self) -> bool:
        try:
            for read, holders, keys, values in self._groups:
                identical = all(map(operator.is_, map(read, holders, keys), values))
                if not identical and not all(map(_same, map(read, holders, keys), values)):
                    return False
        except (LookupError, AttributeError, ValueError):  # it was deleted
            return False
        return not self._summary or self._summarize() == self._summary

    def _visit(self, item: Any) -> Iterator[Any]:
        if type(item) is Tensor:
            self.has_state = True
            self._attributes.append((item, "_value"))
        elif type(item) is np.ndarray:
            self._arrays += [item] * (item.nbytes <= _LARGEST_COMPARED)
        elif isinstance(item, types.FunctionType):
            yield from self._visit_function(item)
        elif isinstance(item, types.MethodType):
            yield from (item.__func__, item.__self__)
        elif isinstance(item, functools.partial):
            yield from (item.func, *item.args, *item.keywords.values())
        elif hasattr(type(item), "_closes_over"):
            yield from item._closes_over()
        elif isinstance(item, tuple):
            yield from item[:_LONGEST_FOLLOWED]
        elif isinstance(item, dict | list) and len(item) <= _LONGEST_FOLLOWED:
            self._containers.append(item)
            yield from item.values() if isinstance(item, dict) else item
        elif hasattr(type(item), "_watched_attributes"):
            self.has_state = True
            for name in item._watched_attributes():
                self._attributes.append((item, name))
                yield getattr(item, name)
            self._objects.append(_methods_of(type(item)))
        elif is_plain_object(item):
            self._objects.append(vars(item))
            self._objects.append(_methods_of(type(item)))
            yield from vars(item).values() if not self._follow_globals else ()

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        code, is_users = function.__code__, not is_library_file(function.__code__.co_filename)
        is_users &= str(function.__globals__.get("__name__")).partition(".")[0] not in _FOREIGN
        read, used, assigned = _names_in(code) if is_users else (frozenset(),) * 3
        self._used |= used
        self._assigned |= assigned
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                value = cell.cell_contents
                self._variables += [(cell, name)] * is_users
                yield value
        for name in read & function.__globals__.keys() if self._follow_globals else ():
            value = function.__globals__[name]
            if not isinstance(value, types.ModuleType):
                self._variables.append((function.__globals__, name))
                yield value
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(before, _NUMBERS) and static_key(now) == static_key(before))
