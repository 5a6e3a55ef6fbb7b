"""Tracing a loop's body until the types of its carry hold still."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering.dtypes import TensorType
from xtensor._core.stage import Closure, trace
from xtensor._core.values import Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.branches import with_outputs_cast, yields_to
from xtensor._transforms.flat import flatten_values, leaf_path, settled_type, types_of
from xtensor._transforms.graphs import cast_to
from xtensor.errors import ArgumentError, DTypeError, ShapeError, _held_warnings


def next_carry(name: str, entering: PyTreeDef, returned: Any) -> list[Value]:
    values, leaving = flatten_values(name, "The carry", returned)
    if entering != leaving:
        raise ArgumentError(
            f"[{name}] The carry enters the body as {entering}, but leaves as {leaving}. Return the same structure."
        )
    return values


def trace_body(
    name: str,
    body: Callable[..., Sequence[Value]],
    carry: Sequence[Value],
    carry_tree: PyTreeDef,
    others: Sequence[TensorType] = (),
) -> tuple[Closure, list[Value]]:
    """Traces `body(*carry, *others)`, whose first results are the next carry. A weak carry takes the type that the
    body gives it, so this also returns the initial values, cast."""
    types = [settled_type(type_) for type_ in types_of(carry)]
    while True:
        held: list[Callable[[], None]] = []
        token = _held_warnings.set(held)
        try:
            graph, captured = trace(f"the body of {name}", body, [*types, *others])
        finally:
            _held_warnings.reset(token)
        results = graph.output_types
        firmer = [_next_type(name, carry_tree, n, *pair) for n, pair in enumerate(zip(types, results))]
        # A Python scalar was only tried at the default width, so none of its digits are lost.
        if not any(x.type.scalar and new is not old for x, new, old in zip(carry, firmer, types)):
            for warn in held:
                warn()
        if firmer == types:
            wanted = (*types, *[settled_type(t) if t.scalar else t for t in results[len(types) :]])
            return Closure(with_outputs_cast(graph, wanted), captured), cast_to(carry, types)
        types = firmer


def _next_type(name: str, carry_tree: PyTreeDef, index: int, entering: TensorType, leaving: TensorType) -> TensorType:
    if yields_to(leaving, entering) and (leaving.weak or not entering.weak):
        return entering
    if yields_to(entering, settled_type(leaving)):
        return settled_type(leaving)
    error = DTypeError if entering.shape == leaving.shape else ShapeError
    raise error(
        f"[{name}] The carry{leaf_path(carry_tree, index)} enters the body as {entering}, but leaves as "
        f"{settled_type(leaving)}. Start it with that shape and dtype, or cast it back at the end of the body."
    )
