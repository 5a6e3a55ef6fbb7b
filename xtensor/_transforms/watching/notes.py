"""What a search keeps of the places that it reads: their values before a trace, or guards after it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from xtensor._transforms.watching.guards import ATTRIBUTE, CALL, ENTRIES, INDEX, ITEM, MISSING, Guard, Place


class Found(NamedTuple):
    """An object that the code can reach."""

    value: object
    name: str  # how the user's code reaches the object, as in `run['rate']`
    variable: str  # the part of `name` that the code spells out
    is_certain: bool = True  # False if the code may have had another object in its stead

    def part(self, value: object, suffix: str) -> Found:
        """Returns an object inside this one, which the code does not name."""
        return Found(value, self.name + suffix, self.variable)


def named(value: object, name: str, is_certain: bool = True) -> Found:
    return Found(value, name, name, is_certain)


class Notes:
    """A search tells its notes of each place that it meets."""

    def read(self, place: Place, found: Found) -> object:
        """Returns the value at `place`, which the code may read. `found` names the place."""
        raise NotImplementedError

    def watch(self, place: Place, found: Found) -> None:
        """Like `read`, where the search needs no value."""
        self.read(place, found)

    def remember(self, place: Place) -> None:
        """Notes the value at a place, to tell later whether the function changed it."""

    def allow_writes(self, holder: object) -> None:
        """The code may change any place of `holder`."""

    def allow_write(self, place: Place) -> None:
        """The code may assign this place."""

    def is_written(self, place: Place) -> bool:
        """Whether the function has changed this place."""
        return False

    def is_assigned(self, place: Place) -> bool:
        """Whether the place may have held other values during the trace."""
        return False


class Before(Notes):
    """Notes each place before the code that reads or writes it runs."""

    def __init__(self) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.read_guards: dict[Hashable, Guard] = {}  # the guards whose places the code may read
        self.assigned: set[Hashable] = set()  # the places that the code may assign
        self.writable: dict[int, object] = {}  # the holders that the code may change, by their ids

    def read(self, place: Place, found: Found) -> object:
        identity = place.identity
        if identity not in self.read_guards:
            value = self.guards[identity].expected if identity in self.guards else place.read()
            guard = Guard(*place, value, found.name, found.variable)
            self.guards[identity] = guard
            self.read_guards[identity] = guard
        return self.read_guards[identity].expected

    def remember(self, place: Place) -> None:
        if place.identity not in self.guards:
            self.guards[place.identity] = Guard.unnamed(place, place.read())

    def allow_writes(self, holder: object) -> None:
        self.writable[id(holder)] = holder

    def allow_write(self, place: Place) -> None:
        self.remember(place)
        self.assigned.add(place.identity)

    def saw_no_write(self) -> bool:
        return not self.assigned and all(guard.holds() for guard in self.guards.values())


class After(Notes):
    """Makes a guard for each place that the function read, and did not change.

    A place that it changed has no guard, but is read as it was before, since the function may have used that object.

    Where a place changed though the function's code cannot write it, another thread did. The trace may hold the old
    value, so the guard does too, and the next call traces again.
    """

    def __init__(self, before: Before, written: Iterable[Place]) -> None:
        self.guards: dict[Hashable, Guard] = {}
        self.written = {place.identity: place for place in written}
        self._assigned = before.assigned
        self._earlier: dict[Hashable, object] = {}
        for identity, guard in before.guards.items():
            is_writable = identity in before.assigned or id(guard.holder) in before.writable
            if not is_writable or guard.holds():
                self._earlier[identity] = guard.expected
            elif not _was_empty(guard):
                for changed in (guard, *_changed_parts(guard)):
                    self.written[changed.place.identity] = changed.place
                    self._earlier[changed.place.identity] = changed.expected

    def read(self, place: Place, found: Found) -> object:
        identity = place.identity
        if identity not in self._earlier:
            self._earlier[identity] = place.read()
        value = self._earlier[identity]
        if identity not in self.guards and identity not in self.written:
            self.guards[identity] = Guard(*place, value, found.name, found.variable)
        return value

    def is_written(self, place: Place) -> bool:
        return place.identity in self.written

    def is_assigned(self, place: Place) -> bool:
        return place.identity in self._assigned or self.is_written(place)


def _was_empty(guard: Guard) -> bool:
    """Whether the place had no value. One that the function only fills in, such as a cached property, is watched."""
    return guard.kind in (ITEM, INDEX, ATTRIBUTE) and (guard.expected is MISSING or guard.expected is None)


def _changed_parts(guard: Guard) -> Iterator[Guard]:
    """Given a failed guard of a whole dict or list, yields the guards of its parts that would have failed."""
    holder = guard.holder
    before = guard.expected
    if guard.kind == ENTRIES:
        keys = before[::2]
        values = before[1::2]
        parts = [Guard.unnamed(Place(ITEM, holder, key), value) for key, value in zip(keys, values)]
        parts.append(Guard.unnamed(Place(CALL, holder, len), len(keys)))
        parts.append(Guard.unnamed(Place(CALL, holder, tuple), keys))
    elif type(holder) is list and guard.key is tuple:
        parts = [Guard.unnamed(Place(INDEX, holder, n), value) for n, value in enumerate(before)]
        parts.append(Guard.unnamed(Place(CALL, holder, len), len(before)))
        if len(holder) != len(before):
            # A change of length moves every negative index, and may fill indices past the old end.
            for n in (*range(-len(holder), 0), *range(len(before), len(holder))):
                item = before[n] if -len(before) <= n < 0 else MISSING
                yield Guard.unnamed(Place(INDEX, holder, n), item)
    else:
        return
    for part in parts:
        if not part.holds() and not _was_empty(part):
            yield part
