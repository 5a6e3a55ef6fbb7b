"""Says why a jitted function is being traced yet again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lowering.dtypes import TensorType
from xtensor import tree
from xtensor._core.lengths import NeedsExactSize, varies
from xtensor._core.settings import Settings
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.signature import FunctionSignature, StaticKey
from xtensor.errors import RecompileWarning, _warn_once


class TraceKey(NamedTuple):
    in_tree: PyTreeDef
    statics: StaticKey
    types: tuple[TensorType, ...]
    settings: Settings

    def varies(self) -> bool:
        return any(varies(length) for type_ in self.types for length in type_.shape)


def warn_of_recompiles(signature: FunctionSignature, earlier: Sequence[TraceKey], new: TraceKey) -> None:
    nearest = min((list(_changes(signature, old, new)) for old in reversed(earlier)), key=len)
    varying = _varying_option(signature, [key for key in (*earlier, new) if key.in_tree == new.in_tree])
    if varying:
        fix = f"To compile once for each bucket of sizes, pass varying={varying!r} to xt.jit."
    else:
        fix = "Keep to a few shapes and dtypes, and pass numbers that change as traced arguments."
    cause = "; ".join(nearest[:3])
    _warn_once(
        f"[jit] {signature.name} is compiling for the {len(earlier) + 1}th time, because {cause}. {fix}",
        RecompileWarning,
    )


def _varying_option(signature: FunctionSignature, keys: Sequence[TraceKey]) -> dict[str | int, object]:
    """Names each axis whose length has changed. Axes that have always had one length get one name."""
    names: dict[tuple[int, ...], str] = {}

    def axes_of(leaf: int) -> tuple[str | None, ...]:
        types = [key.types[leaf] for key in keys]
        shapes = [type_.shape for type_ in types if type_.ndim == types[-1].ndim]
        axes: list[str | None] = []
        for lengths in zip(*shapes):
            has_changed = len(set(lengths)) > 1
            axes.append(names.setdefault(lengths, f"n{len(names) + 1}") if has_changed else None)
        while axes and axes[-1] is None:
            axes.pop()
        return tuple(axes)

    def option_for(leaves: object) -> object:
        found = {axes_of(leaf) for leaf in tree.leaves(leaves)}
        if len(found) <= 1:
            return next(iter(found), ())
        children, _ = tree.flatten_with_path(leaves, lambda node: node is not leaves)
        return {tree._step_of(path[0]): option for path, child in children if (option := option_for(child))}

    in_tree = keys[-1].in_tree
    args, kwargs = in_tree.unflatten(range(in_tree.num_leaves))
    arguments = {signature.label(n) if n < len(signature.positional) else n: x for n, x in enumerate(args)} | kwargs
    return {name: option for name, leaves in arguments.items() if (option := option_for(leaves))}


def warn_of_exact_sizes(name: str, obstacle: NeedsExactSize) -> None:
    _warn_once(
        f"[{name}] This is compiled for each exact size, because {obstacle.cause}, at {obstacle.source.quoted()}\n"
        "The results are right. For one program in each bucket, keep lengths in shapes and in xtensor's functions: "
        "write x.shape[0] for len(x), xt.sqrt(n) for math.sqrt(n), and xt.scan for a loop over range(n).",
        RecompileWarning,
    )


def warn_of_changed_captures(signature: FunctionSignature, count: int, name: str) -> None:
    _warn_once(
        f"[jit] {signature.name} is tracing for the {count}th time, because {name}, which it captured, has changed. "
        "Pass what changes as an argument. If the function does not read it, give it only the parts that it does read.",
        RecompileWarning,
    )


def warn_of_costly_watch(signature: FunctionSignature, variable: str) -> None:
    _warn_once(
        f"[jit] {signature.name} compares all of {variable} at each call, which is slow, since it may read any part. "
        "Pass it as an argument, convert an array once with xt.asarray, or capture only the part that is needed."
    )


def _changes(signature: FunctionSignature, old: TraceKey, new: TraceKey) -> Iterator[str]:
    before = dict(old.statics)
    for slot, key in new.statics:
        if before.get(slot) != key:
            yield f"the static argument {signature.label(slot)} changed"
    if old.in_tree == new.in_tree:
        for (_, label), was, now in zip(signature.leaf_slots(new.in_tree), old.types, new.types):
            if was is not now:
                yield f"{_changed_axes(was, now)}the argument {label} changed from {was} to {now}"
    else:
        was_shaped = _structures(old.in_tree)
        now_shaped = _structures(new.in_tree)
        for slot in was_shaped | now_shaped:
            if slot not in was_shaped or slot not in now_shaped:
                yield f"the argument {signature.label(slot)} was {'added' if slot in now_shaped else 'left out'}"
            elif was_shaped[slot] != now_shaped[slot]:
                yield f"the structure of the argument {signature.label(slot)} changed"
    for name, value in new.settings.values.items():
        if old.settings.values[name] != value:
            yield f"the setting {name} changed"


def _changed_axes(was: TensorType, now: TensorType) -> str:
    """The start of a clause, if only the lengths of some axes have changed."""
    if was.element is not now.element or was.ndim != now.ndim:
        return ""
    axes = [str(axis) for axis in range(now.ndim) if was.shape[axis] != now.shape[axis]]
    return f"{'axis' if len(axes) == 1 else 'axes'} {' and '.join(axes)} of "


def _structures(in_tree: PyTreeDef) -> dict[Any, PyTreeDef]:
    args, kwargs = in_tree.children()
    names: Any = kwargs.node_data()
    return dict(enumerate(args.children())) | dict(zip(sorted(names[1]), kwargs.children()))
