"""Tracing a loop's body until the types of its carry hold still."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering.dtypes import TensorType
from xtensor._core.stage import Closure, trace
from xtensor._core.values import Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.branches import with_outputs_cast, yields_to
from xtensor._transforms.flat import flatten_values, leaf_path, settled_type, types_of
from xtensor._transforms.graphs import cast_to
from xtensor.errors import ArgumentError, DTypeError, ShapeError, _held_warnings


def next_carry(name: str, entering: PyTreeDef, returned: object) -> list[Value]:
    """Returns the leaves of the carry that a body `returned`, which must have the structure that entered it."""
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
    """Traces `body(*carry, *others)`, whose first results are the next carry.

    A weak carry takes the type that the body gives it, so this also returns the initial carry, cast to that type.
    """
    types = [settled_type(type_) for type_ in types_of(carry)]
    while True:
        warnings: list[Callable[[], None]] = []
        token = _held_warnings.set(warnings)
        try:
            graph, captured = trace(f"the body of {name}", body, [*types, *others])
        finally:
            _held_warnings.reset(token)
        results = graph.output_types
        next_types = [
            _next_type(name, carry_tree, n, entering, leaving)
            for n, (entering, leaving) in enumerate(zip(types, results))
        ]
        # A Python scalar was only tried at the default width. It loses no digits, so such a trace's warnings are false.
        retypes_a_scalar = any(x.type.scalar and new is not old for x, new, old in zip(carry, next_types, types))
        if not retypes_a_scalar:
            for warn in warnings:
                warn()
        if next_types == types:
            other_results = [settled_type(t) if t.scalar else t for t in results[len(types) :]]
            graph = with_outputs_cast(graph, (*types, *other_results))
            return Closure(graph, captured), cast_to(carry, types)
        types = next_types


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
