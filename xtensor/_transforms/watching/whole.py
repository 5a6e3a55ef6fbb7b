"""Watches an object whole: everything that any code could read from it."""

from __future__ import annotations

import collections
import copyreg
import functools
import gc
import importlib
import logging
import re
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer
from xtensor._transforms.watching.contents import (
    attribute_of_thread,
    class_namespace,
    content_places,
    holds_data,
    native_base,
)
from xtensor._transforms.watching.guards import ATTRIBUTE, CALL, ENTRIES, INDEX, ITEM, Place
from xtensor._transforms.watching.notes import Found, Notes, named
from xtensor._transforms.watching.owners import Owner, namespace_of, owner_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, type(...)})
# What cannot change, and what belongs to the process's own machinery rather than to its data.
_WITHOUT_STATE = (
    np.number,
    np.bool_,
    np.dtype,
    np.ufunc,
    re.Pattern,
    types.CodeType,
    types.FrameType,
    types.TracebackType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
_RECORDS_OF_LOGGING = ("manager", "handlers", "_cache")  # these attributes of a logger change whenever anyone logs
# Under these names Python keeps its own records of a class or a module.
_RECORDS_OF_PYTHON = frozenset({
    "__annotations__", "__builtins__", "__dataclass_fields__", "__dataclass_params__", "__loader__", "__orig_bases__",
    "__parameters__", "__slotnames__", "__spec__", "__warningregistry__", "_abc_impl",
})  # fmt: skip
# What each kind of function holds. Code that only calls it never sees these.
_INSIDES: dict[type, frozenset[str]] = {
    types.FunctionType: frozenset({"__closure__", "__defaults__", "__kwdefaults__", "__globals__"}),
    types.MethodType: frozenset({"__self__", "__func__"}),
    functools.partial: frozenset({"func", "args", "keywords"}),
}
_ALL_INSIDES = frozenset().union(*_INSIDES.values())
_IMMUTABLE_HOLDERS = (frozenset, property, staticmethod, classmethod, slice, types.MappingProxyType)
_BUILTIN_CONTAINERS = (list, dict, set, collections.deque)
# These methods of the builtin containers tell their caller nothing about what the container holds.
_WRITING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "add", "discard", "update", "clear"})
_CACHED_FUNCTION = type(functools.cache(len))
_LONGEST_NAME = 200


class Code(Protocol):
    """What `Whole` needs of the search through code."""

    def watches(self, namespace: Mapping[str, object]) -> bool: ...

    def watches_class(self, kind: type) -> bool: ...

    def may_call(self, callee: Found) -> None: ...


def item_suffix(key: object) -> str:
    return f"[{key!r}]" if type(key) in ATOMS else "[...]"


class Whole:
    """Watches objects whole, without running any of their code. `tensors` collects the tensors that it meets."""

    def __init__(self, notes: Notes, code: Code) -> None:
        self.notes = notes
        self.code = code
        self.tensors: list[Tensor] = []
        self._seen: dict[int, object] = {}
        self._functions: list[Found] = []
        self._insides_read: frozenset[str] = frozenset()

    def watch(self, root: Found) -> None:
        pending = [root]
        while pending:
            found = pending.pop()
            value = found.value
            if type(value) in ATOMS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            self.notes.allow_writes(value)
            if len(found.name) > _LONGEST_NAME:
                found = found._replace(name=found.variable + "...")
            pending += self._visit(found)

    def allow_writes(self, found: Found) -> None:
        """Notes that the code writes into a container, and reads nothing of it."""
        self.notes.allow_writes(found.value)
        for place in content_places(found.value):
            self.notes.remember(place)

    def look_inside_functions(self, attributes: frozenset[str]) -> list[Found]:
        """Notes that code reads these attributes, perhaps of a function that is watched whole.

        Returns the objects that the code may find there.
        """
        names = (attributes & _ALL_INSIDES) - self._insides_read
        if not names:
            return []
        self._insides_read |= names
        return [part for function in self._functions for part in self._insides(function, names)]

    def _insides(self, found: Found, names: frozenset[str]) -> Iterator[Found]:
        return self._attributes(found, sorted(names & _INSIDES[type(found.value)]))

    def _visit(self, found: Found) -> Iterable[Found]:
        """Notes the object's own places, and returns the objects in them."""
        value: Any = found.value
        kind = type(value)
        if kind is Tensor:
            self.tensors.append(value)
            if not isinstance(value._value, Tracer):
                self.notes.watch(Place(ATTRIBUTE, value, "_value"), found)
            return ()
        if kind is tuple:
            return self._items(found, value)
        if kind is dict and value is not sys.modules:
            return self._dict(found)
        if kind in _INSIDES:
            return self._function(found)
        if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            return self._builtin(found)
        if kind is _CACHED_FUNCTION:
            return self._cached_function(found)
        if kind in _IMMUTABLE_HOLDERS:
            parts = gc.get_referents(value)
            if kind is staticmethod:
                parts = [part for part in parts if callable(part)]
            return [found.part(part, "") for part in parts]
        if issubclass(kind, _WITHOUT_STATE):
            return ()
        if issubclass(kind, logging.Logger):
            settings = [name for name in vars(value) if name not in _RECORDS_OF_LOGGING]
            self.notes.watch(Place(CALL, vars(value), len), found)
            return [*self._class_of(found), *self._attributes(found, settings)]
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, types.ModuleType):
            return [found.part(vars(value), ".__dict__")] if self.code.watches(vars(value)) else ()
        if value is sys.modules:
            self.notes.remember(Place(CALL, value, len))
            return [named(module, name) for name, module in list(value.items())]
        if hasattr(kind, "_watched_attributes"):
            return [*self._class_of(found), *self._attributes(found, kind._watched_attributes)]
        if owner_of(namespace_of(kind)) is Owner.XTENSOR:
            return self._of_xtensor(found)
        return self._instance(found)

    def _items(self, found: Found, items: Iterable[object]) -> list[Found]:
        return [found.part(item, f"[{n}]") for n, item in enumerate(items) if type(item) not in ATOMS]

    def _read(self, place: Place, found: Found, suffix: str) -> Found:
        return found.part(self.notes.read(place, found.part(None, suffix)), suffix)

    def _attributes(self, found: Found, names: Iterable[str]) -> Iterator[Found]:
        for name in names:
            yield self._read(Place(ATTRIBUTE, found.value, name), found, f".{name}")

    def _function(self, found: Found) -> Iterator[Found]:
        function: Any = found.value
        self.code.may_call(found)
        self._functions.append(found)
        yield from self._insides(found, self._insides_read)
        is_watched = type(function) is types.FunctionType and self.code.watches(function.__globals__)
        if function is importlib.import_module:
            yield named(sys.modules, "sys.modules")
        elif is_watched or type(function) is functools.partial:
            yield found.part(vars(function), ".__dict__")

    def _builtin(self, found: Found) -> Iterator[Found]:
        method: Any = found.value
        suffix = f".{method.__name__}"
        holder = found._replace(
            value=method.__self__, name=found.name.removesuffix(suffix), variable=found.variable.removesuffix(suffix)
        )
        if method is __import__:
            yield named(sys.modules, "sys.modules")
        elif issubclass(type(holder.value), _BUILTIN_CONTAINERS) and method.__name__ in _WRITING_METHODS:
            self.allow_writes(holder)
        else:
            yield holder

    def _cached_function(self, found: Found) -> Iterator[Found]:
        """Watches the results that an `lru_cache` holds. It may gain other results, or reorder them, unnoticed."""
        function = found.value
        parts = [part for part in gc.get_referents(function) if part is not vars(function)]
        cache = next(part for part in reversed(parts) if type(part) is dict)
        self.allow_writes(found.part(cache, ""))
        keys = list(cache)
        for key in keys:
            yield self._read(Place(ITEM, cache, key), found, "(...)")
        skipped = {id(cache), *map(id, keys)}
        yield from (found.part(part, "(...)") for part in parts if id(part) not in skipped)

    def _class(self, kind: type) -> Iterator[Found]:
        if not self.code.watches_class(kind):
            return
        yield from (named(base, base.__name__) for base in (type(kind), *kind.__bases__))
        copyreg._slotnames(kind)  # type: ignore[attr-defined]  # or the first copy of an instance would add this entry
        namespace = class_namespace(kind)
        self.notes.allow_writes(namespace)
        found = named(kind, kind.__name__)
        self.notes.watch(Place(ATTRIBUTE, kind, "__mro__"), found)
        for name, member in self._entries(found, namespace):
            if name not in _RECORDS_OF_PYTHON and not self._is_record_of_package(kind, name, member):
                yield found.part(member, f".{name}")

    def _is_record_of_package(self, kind: type, name: object, member: object) -> bool:
        """Whether a member is data under a `__special__` name that a base class from a package has as well."""
        is_special = type(name) is str and name.startswith("__") and name.endswith("__")
        if not is_special or hasattr(type(member), "__get__") or callable(member):
            return False
        return any(name in class_namespace(base) and not self.code.watches_class(base) for base in kind.__mro__)

    def _entries(self, found: Found, mapping: dict[Any, object]) -> Iterable[tuple[object, object]]:
        """Watches a dict and returns its items. If the function changes the dict, each item gets a guard of its own."""
        whole = Place(ENTRIES, mapping)
        entries: Any = self.notes.read(whole, found)
        earlier_keys = entries[::2]
        if not self.notes.is_written(whole):
            return zip(earlier_keys, entries[1::2])
        if type(mapping) is dict:
            self.notes.watch(Place(CALL, mapping, tuple), found)
        keys = dict.fromkeys([*earlier_keys, *dict.keys(mapping)])
        return [(key, self._read(Place(ITEM, mapping, key), found, item_suffix(key)).value) for key in keys]

    def _of_xtensor(self, found: Found) -> Iterator[Found]:
        """An object of `nn` or `optim` never changes, but may hold the user's objects. Our other objects hold none."""
        value = found.value
        if type(value).__module__.startswith(("xtensor.nn", "xtensor.optim")):
            yield from (found.part(part, "") for part in _parts_of_record(value))

    def _class_of(self, found: Found) -> Iterator[Found]:
        kind = type(found.value)
        if self.code.watches_class(kind):
            self.notes.watch(Place(CALL, found.value, type), found)
            yield named(kind, kind.__name__)

    def _instance(self, found: Found) -> Iterator[Found]:
        value: Any = found.value
        kind = type(value)
        yield from self._class_of(found)
        if issubclass(kind, threading.local):
            self.notes.watch(Place(CALL, value, _names_in_thread), found)
            for name in _names_in_thread(value):
                yield self._read(attribute_of_thread(value, name), found, f".{name}")
            return
        if kind.__dictoffset__:
            yield from self._attributes(found, ["__dict__"])
        for base in kind.__mro__:
            if "__slots__" in (namespace := class_namespace(base)):
                slots = [name for name, member in namespace.items() if type(member) is types.MemberDescriptorType]
                yield from self._attributes(found, slots)
        if native_base(kind) is tuple:
            yield from self._items(found, tuple.__iter__(value))
        elif kind is not types.SimpleNamespace:
            yield from self._contents(found)

    def _contents(self, found: Found) -> Iterator[Found]:
        value = found.value
        for place in content_places(value):
            if place.kind == ENTRIES:
                yield from self._dict(found)
            elif holds_data(place):
                self.notes.watch(place, found)
            else:
                yield self._read(place, found, "")
                if type(value) is list and self.notes.is_written(place):  # its other items are still watched
                    self.notes.watch(Place(CALL, value, len), found)
                    yield from (self._read(Place(INDEX, value, n), found, f"[{n}]") for n in range(len(value)))

    def _dict(self, found: Found) -> Iterator[Found]:
        mapping: Any = found.value
        holds_attributes = found.name.endswith(".__dict__")
        found = found._replace(name=found.name.removesuffix(".__dict__"))
        is_module = dict.__contains__(mapping, "__builtins__") or dict.__contains__(mapping, "__spec__")
        for key, item in self._entries(found, mapping):
            if type(key) not in ATOMS:
                yield found.part(key, "")
            is_record_of_python = is_module and type(key) is str and key in _RECORDS_OF_PYTHON
            if type(item) not in ATOMS and not is_record_of_python:
                is_attribute = holds_attributes and type(key) is str
                yield found.part(item, f".{key}" if is_attribute else item_suffix(key))


def _names_in_thread(holder: threading.local) -> tuple[str, ...]:
    return tuple(vars(holder))


def _parts_of_record(value: object) -> list[object]:
    if isinstance(value, tuple):
        return list(value)
    slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]
