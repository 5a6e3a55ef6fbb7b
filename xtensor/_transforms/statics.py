"""Cache keys for static values: the Python objects that a trace depends on."""

from __future__ import annotations

import dataclasses
import enum
import sys
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from lowering.ir import scalars
from xtensor._core.tensor import Tensor

_SIMPLE = frozenset({int, bool, str, bytes, type(None)})
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "torch", "jax", "pytest", "_pytest", "xtensor", "lowering"}


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_plain_object(value: object) -> bool:
    """Whether `value` is an instance of a user's class, whose attributes can change while it stays equal to itself."""
    kind = type(value)
    if kind is types.SimpleNamespace or kind.__name__ == "Namespace":
        return True
    has_attributes = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return has_attributes and not is_library(kind.__module__) and not isinstance(value, type | enum.Enum)


def attributes_of(value: object) -> dict[str, object]:
    """Like `vars`, with slots too."""
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def static_key(value: Any, trusts_eq: bool = True, within: tuple[int, ...] = ()) -> Hashable:
    """Returns a key that tells apart values which Python calls equal, but which trace differently.

    Examples are 1, 1.0 and True, 0.0 and -0.0, and one object before and after a change. Unless `trusts_eq`, the key
    also holds the attributes that a class's own `==` leaves out. `within` has the ids of the enclosing objects.
    """
    kind: Any = type(value)
    if kind in _SIMPLE:
        return kind, value
    if isinstance(value, float | complex | np.inexact):
        return kind, scalars.identity(complex(value))
    if id(value) in within:
        return None
    within = (*within, id(value))
    if isinstance(value, tuple | list):
        return kind, tuple([static_key(item, trusts_eq, within) for item in value])
    if isinstance(value, set | frozenset):
        return kind, frozenset([static_key(item, trusts_eq, within) for item in value])
    if isinstance(value, dict):
        return kind, static_key(tuple(value.items()), trusts_eq, within)
    if kind is Tensor:
        return value._value
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.eq:
        if trusts_eq:
            compared = [getattr(value, field.name) for field in dataclasses.fields(kind) if field.compare]
            return kind, static_key(compared, trusts_eq, within)
        fields = {name: getattr(value, name, None) for name in kind.__dataclass_fields__}
        fields |= getattr(value, "__dict__", {})
        return kind, tuple(fields), static_key(list(fields.values()), trusts_eq, within)
    if not isinstance(value, Hashable):
        return id(value)
    if kind.__eq__ is object.__eq__ and is_plain_object(value):
        return kind, value, static_key(attributes_of(value), trusts_eq, within)
    if trusts_eq or not is_plain_object(value):
        return kind, value, None
    attributes = attributes_of(value)
    data = [_data_of(attribute) for attribute in attributes.values()]
    return kind, value, tuple(attributes), static_key(data, trusts_eq, within)


def _data_of(value: object) -> object:
    """Objects that their own `__eq__` calls equal may each have an array, so an array counts by its data."""
    return (value.dtype, value.shape, value.tobytes()) if type(value) is np.ndarray else value


def may_change(value: Any) -> bool:
    """Whether the `static_key` of `value` can change."""
    if isinstance(value, tuple | frozenset):
        return any(map(may_change, value))
    dataclass_params = getattr(type(value), "__dataclass_params__", None)
    if getattr(dataclass_params, "frozen", False):
        return any(may_change(getattr(value, field.name)) for field in dataclasses.fields(value))
    return isinstance(value, list | dict | set) or is_plain_object(value)
