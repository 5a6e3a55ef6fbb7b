"""What a function reaches besides its arguments. `jit` watches that for changes, and a custom rule takes the traced
tensors in it as operands. Tracing could not find those without running rules that may never be needed."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from xtensor import tree
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer
from xtensor._transforms.statics import attributes_of, is_library, is_plain_object, static_key

_NUMBERS = (int, float, complex, str, np.generic, type(None))
_LARGEST_COMPARED = 2**16  # bytes of a captured NumPy array, which is compared at each call
_LONGEST_FOLLOWED = 10_000  # items of a container
_AN_ITEM = "[]"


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


def is_traced(item: Any) -> bool:
    return type(item) is Tensor and isinstance(item._value, Tracer) and item._value.context.alive


def _is_users_source(module_name: str) -> bool:
    """An installed package is too large to search, and is not where users keep their settings."""
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or ""
    return not is_library(module_name) and "-packages" not in file


class Reach:
    """Follows closures, globals, containers, and the attributes that some function on the way names."""

    def __init__(self, *roots: Any, follow_globals: bool = True) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[Any] = []  # of `nn`
        self.containers: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.assigned: set[str] = set()
        # A name, its value, and how to read that again: a function, a holder and a key.
        self.variables: list[tuple[str, Any, tuple[Any, Any, str]]] = []
        self._follow_globals = follow_globals
        self._used: set[Any] = {"__call__", "__getitem__"}
        self._unnamed: list[tuple[Any, dict[str, Any]]] = []  # attributes with their owners, and methods with None
        seen, pending = {}, list(roots)
        while pending:
            item = pending.pop()
            if id(item) not in seen:
                seen[id(item)] = item
                pending += self._visit(item)
            pending = pending or list(self._newly_named())

    def _newly_named(self) -> Iterator[Any]:
        for owner, members in self._unnamed:
            for name in sorted(self._used & members.keys()):
                value = members.pop(name)
                if owner is not None:
                    self.variables.append((name, value, (getattr, owner, name)))
                yield value

    def _visit(self, item: Any) -> Iterator[Any]:
        if type(item) is Tensor:
            self.tensors.append(item)
        elif type(item) is np.ndarray:
            self.arrays.append(item)
        elif isinstance(item, types.FunctionType):
            yield from self._visit_function(item)
        elif isinstance(item, types.MethodType):
            yield from (item.__func__, item.__self__)
        elif isinstance(item, staticmethod | classmethod | property):
            yield item.fget if isinstance(item, property) else item.__func__
        elif isinstance(item, functools.partial):
            yield from (item.func, *item.args, *item.keywords.values())
        elif hasattr(type(item), "_closes_over"):
            yield from item._closes_over()
        elif isinstance(item, tuple):
            yield from item[:_LONGEST_FOLLOWED]
        elif isinstance(item, dict | list) and len(item) <= _LONGEST_FOLLOWED:
            self.containers.append(item)
            yield from item.values() if isinstance(item, dict) else item
        elif hasattr(type(item), "_watched_attributes"):
            self.modules.append(item)
            yield from [getattr(item, name) for name in item._watched_attributes()]
            self._add_members(item, type(item), {})
        elif isinstance(item, types.ModuleType):
            if self._follow_globals and _is_users_source(item.__name__):
                self._unnamed.append((item, dict(vars(item))))
        elif isinstance(item, type):
            if self._follow_globals and _is_users_source(item.__module__):
                self._add_members(item, item, {})
        elif is_plain_object(item):
            attributes = attributes_of(item)
            if tree._registry.is_node(type(item)):  # `tree.map` reads them without naming them
                self._used.update(attributes)
            self._add_members(item, type(item), attributes)
            yield from filter(is_traced, attributes.values()) if self._follow_globals else attributes.values()

    def _add_members(self, owner: Any, kind: type, own: dict[str, Any]) -> None:
        members = {name: x for base in reversed(kind.__mro__[:-1]) for name, x in vars(base).items()}
        members.pop("__init__", None)  # its assignments were made before the trace
        methods = {name: members.pop(name) for name in list(members) if hasattr(type(members[name]), "__get__")}
        self._unnamed += [(owner, members | own), (None, methods)]

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        code, scope = function.__code__, function.__globals__
        is_users = not is_library(scope.get("__name__"))
        read, used, assigned = _names_in(code) if is_users else (frozenset(),) * 3
        self._used |= used
        self.assigned |= assigned
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                self.variables += [(name, cell.cell_contents, (getattr, cell, "cell_contents"))] * is_users
                yield cell.cell_contents
        for name in sorted(read & scope.keys()) if self._follow_globals else ():
            if not isinstance(scope[name], types.ModuleType):
                self.variables.append((name, scope[name], (operator.getitem, scope, name)))
            yield scope[name]
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


def holds_state(item: Any) -> bool:
    """Whether it has a tensor or a module in a closure, a container or an attribute."""
    reach = Reach(item, follow_globals=False)
    return bool(reach.tensors or reach.modules)


class Captures:
    """What a function reaches, as that is now.

    What the function changes itself, such as a count of its traces, is not watched. Nor are containers and arrays if it
    `calls_back`, since each run may then change them.
    """

    def __init__(self, function: Any, calls_back: bool) -> None:
        reach = Reach(function)
        own = {id(value) for name, value, _ in reach.variables if name in reach.assigned}

        def is_own(container: Any) -> bool:
            values = container.values() if isinstance(container, dict) else container
            return id(container) in own or (_AN_ITEM in reach.assigned and all(type(x) is int for x in values))

        self._containers = [x for x in reach.containers if not calls_back and not is_own(x)]
        self._arrays = [x for x in reach.arrays if not calls_back and x.nbytes <= _LARGEST_COMPARED]
        places: list[tuple[Any, Any, Any]] = [place for name, _, place in reach.variables if name not in reach.assigned]
        places += [(getattr, tensor, "_value") for tensor in reach.tensors]
        places += [(getattr, module, name) for module in reach.modules for name in module._watched_attributes()]
        for x in self._containers:
            places += [(operator.getitem, x, key) for key in (x if isinstance(x, dict) else range(len(x)))]
        self._groups: list[Any] = [
            (read, *zip(*group))
            for read in (operator.getitem, getattr)
            if (group := [(holder, key, read(holder, key)) for how, holder, key in places if how is read])
        ]
        self._summary = self._summarize()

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


def _same(now: Any, before: Any) -> bool:
    return now is before or (isinstance(before, _NUMBERS) and static_key(now) == static_key(before))
