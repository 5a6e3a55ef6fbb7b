"""The tensors that an object has captured."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Iterable, Sequence
from typing import Any

from xtensor import tree
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer
from xtensor._transforms.statics import attributes_of, is_plain_object
from xtensor._transforms.watching.contents import holds_data
from xtensor._transforms.watching.guards import Place, Watch
from xtensor._transforms.watching.notes import Before, Found, named
from xtensor._transforms.watching.owners import package_of
from xtensor._transforms.watching.reach import Reach
from xtensor._transforms.watching.whole import ATOMS


def is_traced(item: object) -> bool:
    return type(item) is Tensor and isinstance(item._value, Tracer) and item._value.context.alive


class TensorSearch:
    """Finds the traced tensors that a function with a custom rule may read.

    Tracing could find them only by running the rules, which may never be needed, and which usually call themselves.
    """

    def __init__(self) -> None:
        # If the last search met no tensor, this watches all that it went through. While that holds, none is needed.
        self._fruitless: Watch | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the function starts afresh, since the guards hold what cannot be copied."""
        return TensorSearch, ()

    def traced_tensors(self, function: object, others: Sequence[object]) -> list[Tensor]:
        """Returns the traced tensors that can be reached from `function` or from the objects `others`."""
        others = [item for item in others if type(item) not in ATOMS]
        earlier = self._fruitless
        if not others and earlier is not None and earlier.holds():
            return []
        notes = _WithoutData()
        reach = Reach(notes, home=package_of(getattr(function, "__module__", None)))
        reach.escape(*[named(item, "") for item in (function, *others)])
        reach.finish()
        if reach.whole.tensors or others:
            self._fruitless = None
        else:
            self._fruitless = Watch(notes.read_guards.values())
        return list(filter(is_traced, reach.whole.tensors))


class _WithoutData(Before):
    """Notes that skip the data of arrays, which can lead to no tensor."""

    def watch(self, place: Place, found: Found) -> None:
        if not holds_data(place):
            super().watch(place, found)

    def remember(self, place: Place) -> None:
        pass


def holds_state(root: object) -> bool:
    """Whether `root` has a tensor or a module in a closure, a container or an attribute."""
    pending = [root]
    seen = {}  # it keeps each object alive, so that no other takes its id
    while pending:
        item = pending.pop()
        kind = type(item)
        if kind is Tensor or (hasattr(kind, "_watched_attributes") and tree._registry.is_node(kind)):
            return True
        if id(item) not in seen:
            seen[id(item)] = item
            pending += _parts(item)
    return False


def _parts(item: Any) -> Iterable[object]:
    if isinstance(item, types.FunctionType):
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
    if isinstance(item, types.CellType | types.MethodType):
        return gc.get_referents(item)
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if hasattr(type(item), "_watched_attributes"):
        return [getattr(item, name) for name in item._watched_attributes]
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, tuple | list):
        return item
    return attributes_of(item).values() if is_plain_object(item) else ()
