"""The places in which an object keeps its state, apart from its attributes."""

from __future__ import annotations

import collections
import contextvars
import functools
import gc
import hashlib
import io
import mmap
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from xtensor._core.operands import ForeignArray, host_array
from xtensor._transforms.watching.guards import ATTRIBUTE, BYTES, CALL, ENTRIES, Place

_LARGEST_COPY = 2**26  # bytes; of a larger array only a digest is kept
# Flags of a type, from Python's object.h.
IMMUTABLE_TYPE = 1 << 8
_HAS_REFERENTS = 1 << 14


def native_base(kind: type) -> type:
    """Returns the first class in the MRO of `kind` that is not written in Python."""
    return next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE)


def class_namespace(kind: type) -> dict[str, object]:
    """Returns the dict behind the read-only `vars(kind)`."""
    (namespace,) = gc.get_referents(type.__dict__["__dict__"].__get__(kind))
    return namespace


def attribute_of_thread(holder: object, name: str) -> Place:
    """Returns the place of an attribute of a `threading.local`, as the thread that checks it sees it."""
    return Place(CALL, holder, _attribute_getter(name))


def content_places(value: Any) -> list[Place]:
    """Returns the places of the contents of `value`. Each place holds bytes, an object, or a tuple of objects."""
    kind = type(value)
    base = native_base(kind)
    if kind in (list, set, collections.deque):
        return [Place(CALL, value, tuple)]
    if base is dict:
        return [Place(ENTRIES, value)]
    if issubclass(kind, dict):  # an OrderedDict also has an order, and a defaultdict a factory
        return [Place(ENTRIES, value), Place(CALL, value, _referents)]
    if issubclass(kind, np.ndarray):
        return _array_places(value)
    if hasattr(kind, "__dlpack__") and issubclass(kind, ForeignArray):
        return [Place(CALL, value, _foreign_data), Place(CALL, value, _shape_and_dtype)]
    if base is contextvars.ContextVar:
        return [Place(CALL, value, contextvars.ContextVar.get)]
    if base is weakref.ref:
        return [Place(CALL, value, weakref.ref.__call__)]
    if base in weakref.ProxyTypes:
        return [Place(CALL, value, _behind_proxy)]
    if base in (io.StringIO, io.BytesIO):
        return [Place(CALL, value, base.getvalue)]  # type: ignore[attr-defined]
    if base is object or issubclass(kind, io.IOBase):  # a file's contents are not in memory
        return []
    if hasattr(base, "__next__"):
        return _iterator_places(value, base)
    if _has_buffer(value):
        return [Place(CALL, value, _buffer_data)]
    return [Place(CALL, value, _referents)] if base.__flags__ & _HAS_REFERENTS else []


def holds_data(place: Place) -> bool:
    """Whether the place holds only bytes, which lead to no other object."""
    return place.kind == BYTES or place.key in (_array_data, _foreign_data, _buffer_data)


def _array_places(array: np.ndarray) -> list[Place]:
    if _is_read_only_file(array):
        return []
    dtype = Place(ATTRIBUTE, array, "dtype")
    if array.dtype.hasobject:
        return [dtype, Place(ATTRIBUTE, array, "shape"), Place(CALL, array, _array_objects)]
    if array.flags.c_contiguous and array.nbytes <= _LARGEST_COPY:
        return [dtype, Place(BYTES, array, array.shape)]
    return [dtype, Place(ATTRIBUTE, array, "shape"), Place(CALL, array, _array_data)]


def _iterator_places(iterator: object, base: type) -> list[Place]:
    """Returns the places of the objects that an iterator draws from, and of how many items are left, if it tells."""
    places = [Place(CALL, iterator, _referents)]
    if hasattr(base, "__length_hint__"):
        places.append(Place(CALL, iterator, base.__length_hint__))
    return places


def _is_read_only_file(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap) and memoryview(array).readonly


def _array_data(array: np.ndarray) -> bytes:
    if array.nbytes <= _LARGEST_COPY:
        return np.ndarray.tobytes(array)
    flat_bytes = np.asarray(array).ravel().view(np.uint8)
    return hashlib.sha256(flat_bytes.data).digest()


def _array_objects(array: np.ndarray) -> tuple[object, ...]:
    return tuple(np.asarray(array).ravel().tolist())


def _foreign_data(array: object) -> bytes:
    return _array_data(host_array(array))


def _shape_and_dtype(array: Any) -> tuple[object, ...]:
    return tuple(array.shape), str(array.dtype)


def _has_buffer(value: Any) -> bool:
    try:
        with memoryview(value):
            return True
    except (TypeError, ValueError, BufferError):
        return False


def _buffer_data(value: Any) -> bytes:
    with memoryview(value) as view:
        return view.tobytes()


def _behind_proxy(proxy: object) -> object:
    """Returns the target of a weak proxy, which is the `__self__` of any method that the proxy forwards."""
    return proxy.__sizeof__.__self__  # type: ignore[attr-defined]


def _referents(value: object) -> tuple[object, ...]:
    return tuple(gc.get_referents(value))


@functools.lru_cache(maxsize=4096)
def _attribute_getter(name: str) -> Callable[[object], object]:
    return operator.attrgetter(name)
