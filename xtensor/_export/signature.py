"""What a loaded program takes, and how a call's arguments are matched with that."""

from __future__ import annotations

import collections
import difflib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowering.dtypes import TensorType
from lowering.ir import scalars
from xtensor import tree
from xtensor._core.cache import BoundedCache
from xtensor._core.operands import to_value
from xtensor._core.tensor import check_fits
from xtensor._core.values import Constant, Value
from xtensor._export.format import leaf_paths
from xtensor._export.statics import LeafPath, Statics, first_difference, statics_of
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.flat import ShapeDtypeStruct
from xtensor._transforms.varying.resizing import value_to_pad
from xtensor.errors import ArgumentError

_STRUCTURES_KEPT = 64


class Signature(NamedTuple):
    """A name is the argument's position, then the leaf's name in a checkpoint, as in "0.layers.1.weight"."""

    arguments: dict[str, ShapeDtypeStruct]
    static: dict[str, str]  # the static attributes of the modules among the arguments, as text
    results: object  # a tree like the program's result, of `ShapeDtypeStruct`s


def dotted(path: LeafPath) -> str:
    return ".".join(path)


def _spelled(type_: TensorType, names: Sequence[str | None]) -> str:
    """The type, with the name of each axis that varies in place of its length."""
    lengths = [name or str(length) for name, length in itertools.zip_longest(names[: type_.ndim], type_.shape)]
    return f"{type_.dtype}[{','.join(lengths)}]"


class Parameters:
    """`statics` is None for a file of version 1, which does not have them."""

    def __init__(
        self,
        name: str,
        types: Mapping[LeafPath, TensorType],
        statics: Statics | None,
        axis_names: Mapping[LeafPath, tuple[str | None, ...]],
    ) -> None:
        self.name = name
        self.types = types
        self.statics = statics
        self.axis_names = axis_names  # of the leading axes of the leaves that vary

        self._orders: BoundedCache[PyTreeDef, list[int]] = BoundedCache(_STRUCTURES_KEPT)

    def values_of(self, args: Sequence[object]) -> list[Value]:
        """The leaves of `args`, in the order and with the types of the export."""
        leaves, structure = tree.flatten(args)
        order = self._orders.get(structure)
        if order is None:
            order = self._orders.store(structure, self._match(args))
        ordered = [leaves[n] for n in order]
        return [self._value(path, leaf, self.types[path]) for path, leaf in zip(self.types, ordered)]

    def _match(self, args: Sequence[object]) -> list[int]:
        paths = leaf_paths(args)
        if self.statics is not None and (difference := first_difference(self.statics, statics_of(args), set(paths))):
            raise ArgumentError(
                f"[{self.name}] {difference}. The program holds the exported value, and cannot be traced again. "
                "Pass arguments like the exported ones, or export the function for these."
            )
        if sorted(paths) == sorted(self.types):
            positions = {path: n for n, path in enumerate(paths)}
            return [positions[path] for path in self.types]
        # A flat dict, as `xt.load` gives, has each leaf under its dotted name.
        given = list(map(dotted, paths))
        wanted = list(map(dotted, self.types))
        self._require_same_names(given, wanted)
        named = {name: n for n, name in enumerate(given)}
        return [named[name] for name in wanted]

    def _require_same_names(self, given: Sequence[str], wanted: Sequence[str]) -> None:
        missing = sorted(set(wanted) - set(given))
        extra = sorted(set(given) - set(wanted))
        repeated = [name for name, count in collections.Counter(given).items() if count > 1]
        if missing:
            close = difflib.get_close_matches(missing[0], extra, 1)
            problem = f"{missing[0]}, which is missing" + (f" (they have {close[0]})" if close else "")
        elif extra:
            problem = f"{extra[0]}, which the export does not have"
        elif repeated or len(given) != len(wanted):
            problem = "leaves whose names read alike"
        else:
            return
        raise ArgumentError(
            f"[{self.name}] The arguments differ from the exported ones at {problem}. "
            "Pass, by position, those that the program's .signature lists."
        )

    def _value(self, path: LeafPath, leaf: object, wanted: TensorType) -> Value:
        names = self.axis_names.get(path, ())
        value = value_to_pad(leaf, self.name) if names else to_value(leaf, self.name)
        type_ = value.type
        if (type_.shape, type_.dtype) == (wanted.shape, wanted.dtype):
            return value
        if names and (_spelled(type_, names), type_.ndim) == (_spelled(wanted, names), wanted.ndim):
            return value
        if isinstance(value, Constant) and type_.scalar and not wanted.shape and type_.dtype.rank <= wanted.dtype.rank:
            check_fits(self.name, value.number, wanted.dtype)
            return Constant(wanted, scalars.cast(value.number, wanted.dtype))
        exported = _spelled(wanted, names) if names else wanted
        raise ArgumentError(
            f"[{self.name}] The argument {dotted(path)} is {type_}, but this was exported for {exported}. "
            "Cast or reshape it, or export the function again."
        )
