"""Follows one step of a path through a real object, as Python would, but without running any of its code."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from xtensor._transforms.watching.contents import attribute_of_thread, class_namespace, native_base
from xtensor._transforms.watching.guards import ATTRIBUTE, CALL, INDEX, ITEM, MISSING, Guard, Place
from xtensor._transforms.watching.notes import Found, Notes, named
from xtensor._transforms.watching.owners import Owner, owner_of
from xtensor._transforms.watching.whole import ATOMS, Whole, item_suffix

_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)


class Code(Protocol):
    """What `Paths` needs of the search through code."""

    def watches(self, namespace: Mapping[str, object]) -> bool: ...

    def watches_class(self, kind: type) -> bool: ...

    def call(self, callee: Found | None, args: Sequence[Found | None]) -> None: ...


def of_package(value: object, name: str) -> Found | None:
    """Returns a package's variable, which is not watched, if it is code: that may be given the user's data."""
    if type(value) is types.FunctionType and owner_of(value.__globals__) is Owner.XTENSOR:
        return None
    if issubclass(type(value), _CODE) or value is sys.modules:
        return named(value, name)
    return None


def _defines(kind: type, name: str) -> bool:
    return any(name in base.__dict__ for base in kind.__mro__)


def _subclasses(kind: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(kind))


def _is_data_descriptor(member: object) -> bool:
    return _defines(type(member), "__set__") or _defines(type(member), "__delete__")


class Paths:
    """Takes the steps of paths, and notes the places that they read.

    A step returns None where nothing is left to follow, because its result is watched whole or needs no watch.
    """

    def __init__(self, notes: Notes, whole: Whole, code: Code) -> None:
        self.notes = notes
        self.whole = whole
        self.code = code
        self._members: dict[tuple[int, str], Found | None] = {}
        self._methods: dict[tuple[int, int], types.MethodType] = {}

    def read(self, place: Place, name: str, is_certain: bool = True) -> Found:
        value = self.notes.read(place, named(None, name))
        return named(value, name, is_certain and not self.notes.is_assigned(place))

    def attribute(self, holder: Found, key: str) -> Found | None:
        value = holder.value
        name = f"{holder.name}.{key}"
        kind = type(value)
        if issubclass(kind, type):
            return self._class_attribute(holder, key)
        if type(value) is types.MethodType and not _defines(kind, key):
            return self.attribute(holder._replace(value=value.__func__), key)
        if kind is super:
            return self._inherited(holder, key)
        if issubclass(kind, types.ModuleType) and not self.code.watches(vars(value)):
            return of_package(vars(value).get(key), name)
        if type(self._method(holder, "__getattribute__")) is not types.WrapperDescriptorType:
            return self._give_up(holder)
        if issubclass(kind, threading.local):
            if _defines(kind, key) or _defines(kind, "__getattr__"):
                return self._give_up(holder)
            return self.read(attribute_of_thread(value, key), name, holder.is_certain)
        own = self._own_attributes(value)
        if key in own and not _defines(kind, key):  # the usual case, which one guard covers
            entry = Place(ITEM, own, key)
            self.notes.remember(entry)
            place = entry if self.notes.is_written(entry) else Place(ATTRIBUTE, value, key)
            return self.read(place, name, holder.is_certain)
        member = self._member(kind, key)
        if member is None:
            return self._give_up(holder)
        if kind.__dictoffset__ and not _is_data_descriptor(member.value):
            self.notes.watch(Place(ATTRIBUTE, value, "__dict__"), holder)
            found = self.read(Place(ITEM, own, key), name, holder.is_certain)
            if found.value is not MISSING:
                return found
        if member.value is not MISSING:
            return self._as_bound(named(member.value, name, holder.is_certain and member.is_certain), holder, key)
        if issubclass(kind, types.ModuleType):
            self.code.call(self.read(Place(ITEM, own, "__getattr__"), name), [])
        elif not self._call_method(holder, "__getattr__") and native_base(kind) not in (object, types.SimpleNamespace):
            self.whole.watch(holder)
        return None

    def item(self, holder: Found, key: Any) -> Found | None:
        value: Any = holder.value
        name = holder.name + item_suffix(key)
        if value is sys.modules:
            return named(value.get(key), name)
        method = self._method(holder, "__getitem__")
        if method is dict.__getitem__ and type(key) is not slice:
            found = self.read(Place(ITEM, value, key), name, holder.is_certain)
            if found.value is MISSING and _defines(type(value), "__missing__"):
                return self._give_up(holder)
            return found
        if type(value) is list and type(key) is int:
            return self.read(Place(INDEX, value, key), name, holder.is_certain)
        if type(value) is tuple and type(key) is int:
            return named(value[key], name, holder.is_certain) if -len(value) <= key < len(value) else None
        if self._call_method(holder, "__getitem__"):
            return None
        return self._give_up(holder)

    def length(self, holder: Found) -> None:
        method = self._method(holder, "__len__")
        if type(method) is types.WrapperDescriptorType:
            self.notes.watch(Place(CALL, holder.value, len), named(None, f"len({holder.name})"))
        elif not self._call_method(holder, "__len__"):
            self.whole.watch(holder)

    def truth(self, holder: Found) -> None:
        if self._method(holder, "__bool__") is not MISSING:
            if not self._call_method(holder, "__bool__"):
                self.whole.watch(holder)
        elif self._method(holder, "__len__") is not MISSING:
            self.length(holder)

    def assign_attribute(self, holder: Found, key: str) -> None:
        value = holder.value
        kind = type(value)
        if issubclass(kind, type):
            self.notes.allow_write(Place(ITEM, class_namespace(value), key))  # type: ignore[arg-type]
            return
        setters = [self._method(holder, name) for name in ("__setattr__", "__delattr__")]
        member = self._method(holder, key)
        is_plain = member is MISSING or type(member) is types.MemberDescriptorType or not _is_data_descriptor(member)
        if not is_plain or not all(map(_only_stores, setters)):
            self.whole.watch(holder)
        elif issubclass(kind, threading.local):
            self.notes.allow_write(attribute_of_thread(value, key))
        else:
            self.notes.allow_write(Place(ITEM, self._own_attributes(value), key))
            if member is MISSING or type(member) is types.MemberDescriptorType:
                self.notes.allow_write(Place(ATTRIBUTE, value, key))

    def assign_item(self, holder: Found) -> None:
        if all(_only_stores(self._method(holder, name)) for name in ("__setitem__", "__delitem__")):
            self.whole.allow_writes(holder)
        else:
            self.whole.watch(holder)

    def callable_of(self, holder: Found) -> Found | None:
        """Returns the bound `__call__` of an instance, if that method is written in Python."""
        method = self._method(holder, "__call__")
        if type(method) is not types.FunctionType or issubclass(type(holder.value), type):
            return None
        return holder._replace(value=self._method_of(method, holder.value))

    def _give_up(self, holder: Found) -> Found | None:
        """Watches `holder` whole, for a step that cannot be followed."""
        self.whole.watch(holder)
        return None

    def _own_attributes(self, value: object) -> dict[str, object]:
        own: Any = Place(ATTRIBUTE, value, "__dict__").read() if type(value).__dictoffset__ else None
        return own if issubclass(type(own), dict) else {}

    def _member(self, kind: type, key: str) -> Found | None:
        """Returns what the class or one of its bases defines as `key`, or MISSING. None if the function changes it."""
        if (id(kind), key) not in self._members:
            self._members[id(kind), key] = self._find_member(kind, kind.__mro__, key)
        return self._members[id(kind), key]

    def _find_member(self, kind: type, bases: Sequence[type], key: str) -> Found | None:
        if self.code.watches_class(kind):
            self.notes.watch(Place(ATTRIBUTE, kind, "__mro__"), named(None, f"{kind.__name__}.__bases__"))
        for base in bases:
            namespace = class_namespace(base)
            name = f"{base.__name__}.{key}"
            if self.code.watches_class(base):
                place = Place(ITEM, namespace, key)
                found = self.read(place, name)
                if self.notes.is_written(place):
                    self.whole.watch(found)
                    return None
                if found.value is not MISSING:
                    return found
            elif key in namespace:
                return named(namespace[key], name)
        return named(MISSING, key)

    def _method(self, holder: Found, key: str) -> object:
        """Returns what Python would look up on the class of an instance, or None if the function changes it."""
        kind = type(holder.value)
        if self.code.watches_class(kind):
            self.notes.watch(Place(CALL, holder.value, type), holder)
        member = self._member(kind, key)
        return None if member is None else member.value

    def _call_method(self, holder: Found, key: str) -> bool:
        """Follows a call of a special method if that method is written in Python, and returns whether it is."""
        method = self._method(holder, key)
        if type(method) is types.FunctionType:
            self.code.call(named(method, f"{holder.name}.{key}"), [holder])
        return type(method) is types.FunctionType

    def _inherited(self, holder: Found, key: str) -> Found | None:
        """Follows an attribute of what `super()` returns."""
        proxy: Any = holder.value
        instance = holder._replace(value=proxy.__self__)
        kind = type(instance.value)
        if proxy.__self_class__ is not kind:  # it is in a class method
            return self._give_up(holder)
        self.notes.watch(Place(CALL, instance.value, type), instance)
        later_bases = kind.__mro__[kind.__mro__.index(proxy.__thisclass__) + 1 :]
        member = self._find_member(kind, later_bases, key)
        if member is None or type(member.value) not in (types.FunctionType, property):
            return self._give_up(holder)
        is_certain = holder.is_certain and member.is_certain
        return self._as_bound(named(member.value, f"{holder.name}.{key}", is_certain), instance, key)

    def _class_attribute(self, holder: Found, key: str) -> Found | None:
        kind: Any = holder.value
        if key in ("__name__", "__qualname__"):
            if self.code.watches_class(kind):
                self.read(Place(ATTRIBUTE, kind, key), f"{holder.name}.{key}")
            return None
        if key == "__subclasses__":
            self.whole.watch(self.read(Place(CALL, kind, _subclasses), f"{holder.name}.{key}()"))
            return None
        member = None if _defines(type(kind), key) else self._member(kind, key)
        if member is None or member.value is MISSING:
            return self._give_up(holder)
        value: Any = member.value
        found = named(value, f"{holder.name}.{key}", holder.is_certain and member.is_certain)
        if type(value) is classmethod:
            return found._replace(value=self._method_of(value.__func__, kind))
        if type(value) is staticmethod:
            return found._replace(value=value.__func__)
        if type(value) is types.FunctionType or not _defines(type(value), "__get__"):
            return found
        return self._give_up(holder)

    def _as_bound(self, member: Found, holder: Found, key: str) -> Found | None:
        """Returns what an instance gives for a member of its class."""
        value: Any = member.value
        kind = type(value)
        if kind in ATOMS or not _defines(kind, "__get__"):
            return member
        if kind is types.FunctionType:
            return member._replace(value=self._method_of(value, holder.value))
        if kind is classmethod:
            return member._replace(value=self._method_of(value.__func__, type(holder.value)))
        if kind is staticmethod:
            return member._replace(value=value.__func__)
        if kind is property:
            self.code.call(member._replace(value=value.fget), [holder])
            return None
        if kind in _NATIVE_METHODS:
            return member._replace(value=value.__get__(holder.value, type(holder.value)))
        if native_base(kind) is kind and _is_data_descriptor(value):  # a slot, or an attribute such as `shape`
            place = Place(ATTRIBUTE, holder.value, key)
            is_stable = Guard.unnamed(place, place.read()).holds()  # an array's `T`, say, is a new object each time
            if is_stable:
                return self.read(place, member.name, member.is_certain)
        self.whole.watch(member)
        return self._give_up(holder)

    def _method_of(self, function: object, instance: object) -> object:
        """Returns the same bound method each time, so that a search through recursive code ends."""
        if not callable(function):
            return function
        return self._methods.setdefault((id(function), id(instance)), types.MethodType(function, instance))


def _only_stores(method: object) -> bool:
    """Whether a method such as `__setattr__` is Python's own or ours, and so reads nothing."""
    if type(method) is types.FunctionType:
        return owner_of(method.__globals__) is Owner.XTENSOR
    return method is MISSING or type(method) is types.WrapperDescriptorType
