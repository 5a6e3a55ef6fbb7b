"""How `jit` divides a call into static and traced arguments, and how it names them in messages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

from xtensor import tree
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.flat import as_tuple, name_of
from xtensor._transforms.statics import static_key
from xtensor.errors import ArgumentError

_Parameter = inspect.Parameter
StaticKey = tuple[tuple[int | str, Hashable], ...]


class ArgumentSelection:
    """Arguments picked by position or by name. Either finds the argument however a call passes it."""

    def __init__(self, signature: FunctionSignature, option: str, numbers: Any, names: Any) -> None:
        self.numbers = set(as_tuple("jit", f"{option}_argnums", numbers, int))
        self.names = set(as_tuple("jit", f"{option}_argnames", names, str))
        positional = signature.positional
        unknown = [n for n in self.numbers if not signature.any_count and not -len(positional) <= n < len(positional)]
        unknown += [name for name in self.names if not signature.any_name and name not in signature.names]
        if unknown:
            raise ArgumentError(
                f"[jit] {signature.name}({', '.join(signature.names)}) has no argument {unknown[0]!r}. "
                f"Correct {option}_argnums or {option}_argnames."
            )
        if not signature.any_count:
            self.numbers = {n % len(positional) for n in self.numbers}
        self.names |= {name for n, name in enumerate(positional) if n in self.numbers}
        self.numbers |= {n for n, name in enumerate(positional) if name in self.names}

    def __bool__(self) -> bool:
        return bool(self.numbers or self.names)

    def has(self, slot: int | str, count: int) -> bool:
        """`count` is the number of positional arguments in the call."""
        return slot in self.names if isinstance(slot, str) else slot in self.numbers or slot - count in self.numbers


class FunctionSignature:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # some builtins have no signature
            parameters = [_Parameter("args", _Parameter.VAR_POSITIONAL), _Parameter("kwargs", _Parameter.VAR_KEYWORD)]
        self.positional = [p.name for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self.names = self.positional + [p.name for p in parameters if p.kind is _Parameter.KEYWORD_ONLY]
        self.any_count = any(p.kind is _Parameter.VAR_POSITIONAL for p in parameters)
        self.any_name = any(p.kind is _Parameter.VAR_KEYWORD for p in parameters)

    def label(self, slot: int | str) -> str:
        return slot if isinstance(slot, str) else self.positional[slot] if slot < len(self.positional) else f"#{slot}"

    def leaf_slots(self, in_tree: PyTreeDef) -> list[tuple[int | str, str]]:
        """For each leaf of `(args, kwargs)`, its argument's position or keyword, and its name in a message."""
        args, kwargs = (part.unflatten([object()] * part.num_leaves) for part in in_tree.children())
        return [
            (slot, self.label(slot) + tree.keystr(path))
            for slot, argument in (*enumerate(args), *sorted(kwargs.items()))
            for path, _ in tree.flatten_with_path(argument)[0]
        ]

    def leaf_names(self, in_tree: PyTreeDef) -> list[str]:
        return [name for _, name in self.leaf_slots(in_tree)]

    def without_statics(
        self, static: ArgumentSelection, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[tuple[Any, ...], dict[str, Any]], dict[int | str, Any], StaticKey]:
        """The arguments with None for each static one, the static ones, and a cache key for those."""
        count = len(args)
        taken: dict[int | str, Any] = {n: x for n, x in enumerate(args) if static.has(n, count)}
        taken.update({name: kwargs[name] for name in sorted(kwargs) if name in static.names})
        for slot, value in taken.items():
            try:
                hash(value)
            except TypeError:
                raise ArgumentError(
                    f"[jit] The static argument {self.label(slot)} of {self.name} is an unhashable "
                    f"{type(value).__name__}. Pass a tuple, a frozen dataclass or a number, or make it not static."
                ) from None
        traced = tuple([None if n in taken else x for n, x in enumerate(args)])
        named = {name: x for name, x in kwargs.items() if name not in taken}
        key = tuple([(slot, static_key(value, trusts_eq=False)) for slot, value in taken.items()])
        return (traced, named), taken, key
