"""Says why a jitted function is being traced yet again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lowering.dtypes import TensorType
from xtensor._core.settings import Settings
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.signature import FunctionSignature, StaticKey
from xtensor.errors import RecompileWarning, _warn_once


class TraceKey(NamedTuple):
    in_tree: PyTreeDef
    statics: StaticKey
    types: tuple[TensorType, ...]
    settings: Settings


def warn_of_recompiles(signature: FunctionSignature, earlier: Sequence[TraceKey], new: TraceKey) -> None:
    nearest = min((list(_changes(signature, old, new)) for old in reversed(earlier)), key=len)
    _warn_once(
        f"[jit] {signature.name} is compiling for the {len(earlier) + 1}th time, because {'; '.join(nearest[:3])}. "
        "Pad data to a few shapes, and pass numbers that change as traced arguments.",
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
                yield f"the argument {label} changed from {was} to {now}"
    else:
        was_shaped, now_shaped = _structures(old.in_tree), _structures(new.in_tree)
        for slot in was_shaped | now_shaped:
            if slot not in was_shaped or slot not in now_shaped:
                yield f"the argument {signature.label(slot)} was {'added' if slot in now_shaped else 'left out'}"
            elif was_shaped[slot] != now_shaped[slot]:
                yield f"the structure of the argument {signature.label(slot)} changed"
    for name, value in new.settings.values.items():
        if old.settings.values[name] != value:
            yield f"the setting {name} changed"


def _structures(in_tree: PyTreeDef) -> dict[Any, PyTreeDef]:
    args, kwargs = in_tree.children()
    names: Any = kwargs.node_data()
    return dict(enumerate(args.children())) | dict(zip(sorted(names[1]), kwargs.children()))
