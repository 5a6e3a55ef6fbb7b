"""The `varying=` option: which axes of which arguments have which names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lowering.dtypes import Shape
from xtensor import tree
from xtensor._base.polynomials import Polynomial
from xtensor._core.cache import BoundedCache
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.signature import FunctionSignature
from xtensor.errors import ArgumentError, ShapeError

# The names of some leading axes, or for the parts of a container, a dict of such.
AxisNames: TypeAlias = "str | Sequence[str | Polynomial | None] | Mapping[str | int, AxisNames] | None"
VaryingOption = Mapping[str | int, AxisNames]
# The same, once it is read. The library's own callers may give a length as a polynomial in the named axes.
NamedLengths = tuple[Polynomial | None, ...]
_Spec: TypeAlias = "NamedLengths | dict[str, _Spec]"

_EXAMPLE = 'as in varying={"ids": ("batch", "length")}'


class VaryingLeaf(NamedTuple):
    position: int  # among the leaves of the call
    label: str
    lengths: NamedLengths
    group: str  # the argument, or the part of it, that these names were given for


class Axes:
    def __init__(self, caller: str, signature: FunctionSignature, given: VaryingOption) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"[{caller}] varying= is a dict from arguments to axis names, {_EXAMPLE}; not {given!r}."
            )
        self._caller = caller
        self._signature = signature
        self.by_argument = {self._label_of(argument): self._read(names) for argument, names in given.items()}
        self.names = sorted({name for spec in self.by_argument.values() for name in _names_in(spec)})
        self._leaves: BoundedCache[PyTreeDef, list[VaryingLeaf]] = BoundedCache(512)

    def _label_of(self, argument: str | int) -> str:
        signature = self._signature
        if type(argument) is int and argument >= 0 and (signature.any_count or argument < len(signature.positional)):
            return signature.label(argument)
        if type(argument) is str and (signature.any_name or argument in signature.names):
            return argument
        raise ArgumentError(
            f"[{self._caller}] {signature.name}({', '.join(signature.names)}) has no argument {argument!r}. "
            "Correct varying=."
        )

    def _read(self, names: AxisNames) -> _Spec:
        if isinstance(names, Mapping):
            return {str(part): self._read(inner) for part, inner in names.items()}
        listed = names if isinstance(names, tuple | list) else () if names is None else [names]
        return tuple(map(self._read_name, listed))

    def _read_name(self, name: object) -> Polynomial | None:
        if name is None or isinstance(name, Polynomial):
            return name
        if not isinstance(name, str) or not name.isidentifier():
            raise ArgumentError(
                f"[{self._caller}] In varying=, each leading axis has a name that could be a variable's, or None, "
                f"{_EXAMPLE}; not {name!r}."
            )
        return Polynomial.variable(name)

    def leaves(self, in_tree: PyTreeDef) -> list[VaryingLeaf]:
        """The leaves of `(args, kwargs)` that have a named axis."""
        found = self._leaves.get(in_tree)
        if found is None:
            args, kwargs = in_tree.unflatten(range(in_tree.num_leaves))
            arguments = {self._signature.label(slot): x for slot, x in (*enumerate(args), *kwargs.items())}
            given = [label for label in self.by_argument if label in arguments]
            found = [leaf for label in given for leaf in self._match(self.by_argument[label], arguments[label], label)]
            self._leaves.store(in_tree, found)
        return found

    def _match(self, spec: _Spec, indices: object, label: str) -> Iterator[VaryingLeaf]:
        """`indices` is an argument, or a part of one, with each leaf's index in its place."""
        if isinstance(spec, tuple):
            for path, index in tree.flatten_with_path(indices)[0] if any(spec) else ():
                yield VaryingLeaf(index, label + tree.keystr(path), spec, label)
            return
        children = tree.flatten_with_path(indices, lambda node: node is not indices)[0]
        parts = {tree._step_of(path[0]): (child, label + tree.keystr(path)) for path, child in children if path}
        for name, inner in spec.items():
            if name in parts:
                yield from self._match(inner, *parts[name])
            elif indices is not None:
                raise ArgumentError(
                    f"[{self._caller}] varying= names the part {name!r} of {label}, whose parts are {sorted(parts)}. "
                    "Use one of those, or give a tuple of axis names for the whole argument."
                )


def _names_in(spec: _Spec) -> set[str]:
    if isinstance(spec, dict):
        return set().union(*map(_names_in, spec.values()))
    return {name for length in spec if length is not None for name in length.variables}


def measure(caller: str, leaves: Sequence[VaryingLeaf], shapes: Sequence[Shape]) -> dict[str, int]:
    """The size of each named axis, in the order of the names. A leaf with fewer axes takes the first of its names."""
    sizes: dict[str, int] = {}
    firsts: dict[str, tuple[str, int]] = {}
    most_axes: dict[str, int] = {}
    for leaf, shape in zip(leaves, shapes):
        most_axes[leaf.group] = max(most_axes.get(leaf.group, 0), len(shape))
        for axis, (length, size) in enumerate(zip(leaf.lengths, shape)):
            name = None if length is None else length.as_variable
            if name is None:
                continue
            firsts.setdefault(name, (leaf.label, axis))
            if sizes.setdefault(name, size) != size:
                raise ShapeError(
                    f"[{caller}] The axis {name!r} has length {sizes[name]} in axis {firsts[name][1]} of "
                    f"{firsts[name][0]}, but {size} in axis {axis} of {leaf.label}. "
                    "Axes of one name must have one length. If these may differ, give them different names in varying=."
                )
    for leaf in leaves:
        if most_axes[leaf.group] < len(leaf.lengths):
            raise ShapeError(
                f"[{caller}] varying= names {len(leaf.lengths)} axes of {leaf.group}, which has only "
                f"{most_axes[leaf.group]}. Name fewer, or add the missing axis."
            )
    return dict(sorted(sizes.items()))
