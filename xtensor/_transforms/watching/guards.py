"""Places in memory, and guards that say what each held when it was read."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from xtensor._pjrt import native

# The kinds of place, as native/guards.cc numbers them.
ITEM = 0  # `holder[key]` of a dict, without any method of a subclass
INDEX = 1  # `holder[key]` of a list
ATTRIBUTE = 2  # `object.__getattribute__(holder, key)`
CALL = 3  # `key(holder)`
ENTRIES = 4  # all the keys and values of a dict
BYTES = 5  # the data of a C-contiguous array, whose shape is `key`

MISSING = object()  # what a place holds if it cannot be read
_BYTES_FOR_A_VALUE = 256  # comparing that many takes about as long as checking one guard
_COSTLY_VALUES = 4096

native.bind_guards(MISSING, np.number)


class Place(NamedTuple):
    """Somewhere in memory that holds a value. Its `kind` says how `holder` and `key` lead there."""

    kind: int
    holder: Any
    key: Any = None

    @property
    def identity(self) -> Hashable:
        """A key for this place. It has the holder's id, since the holder may be unhashable, or equal to another."""
        return self.kind, id(self.holder), self.key

    def read(self) -> object:
        if self.kind == ENTRIES:
            return tuple(itertools.chain.from_iterable(dict.items(self.holder)))
        if self.kind == BYTES:
            return np.ndarray.tobytes(self.holder)
        return native.read_place(self)


class Guard(NamedTuple):
    """A place, and the value that it is expected to hold.

    Numbers, strings and tuples are compared by type and bits, and anything else by identity.
    """

    kind: int
    holder: Any
    key: Any
    expected: Any
    name: str  # how the user's code reaches the place, as in `run['rate']`
    variable: str  # the part of `name` that the code spells out

    @classmethod
    def unnamed(cls, place: Place, expected: object) -> Guard:
        """Returns a guard that no message will mention."""
        return cls(*place, expected, name="", variable="")

    @property
    def place(self) -> Place:
        return Place(self.kind, self.holder, self.key)

    def holds(self) -> bool:
        return native.guards_hold((self,))

    def cost(self) -> int:
        """Returns about how many values a check of this guard compares."""
        if self.kind in (BYTES, CALL) and type(self.expected) is bytes:
            return 1 + getattr(self.holder, "nbytes", len(self.expected)) // _BYTES_FOR_A_VALUE
        if self.kind in (ENTRIES, CALL) and type(self.expected) is tuple:
            return 1 + len(self.expected) // 4
        return 1


class Watch:
    """The guards of one trace, and the places that the traced function changed itself."""

    __slots__ = ("costly_variable", "guards", "written")

    def __init__(self, guards: Iterable[Guard] = (), written: Iterable[Place] = ()) -> None:
        self.guards = tuple(guards)
        self.written = tuple(written)
        self.costly_variable = _costly_variable(self.guards)

    def holds(self) -> bool:
        return native.guards_hold(self.guards)

    def changed_name(self) -> str:
        return next((guard.name for guard in self.guards if not guard.holds()), "a value")


def _costly_variable(guards: Iterable[Guard]) -> str | None:
    """Returns the variable whose guards cost the most, if checking all guards takes longer than a small call does."""
    costs: dict[str, int] = {}
    for guard in guards:
        costs[guard.variable] = costs.get(guard.variable, 0) + guard.cost()
    if sum(costs.values()) <= _COSTLY_VALUES:
        return None
    return max(costs, key=lambda variable: costs[variable])
