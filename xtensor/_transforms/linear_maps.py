"""The functions that `vjp` and `linearize` return. They are pytrees of their residuals, so they can cross a `jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir.graph import Graph
from xtensor import tree
from xtensor._core.operands import OPERAND_TYPES, to_value
from xtensor._core.stage import replay, trace
from xtensor._core.tensor import read, wrap
from xtensor._core.values import Tracer, Value, innermost
from xtensor._ops.primitives import cast
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.flat import leaf_path, settled_type, to_tree
from xtensor._transforms.forward import Tangents, is_inexact, or_zeros, tangent_type
from xtensor._transforms.graphs import computing
from xtensor.errors import ArgumentError, DTypeError, ShapeError


def read_tangents(name: str, what: str, given: object, treedef: PyTreeDef, types: Sequence[TensorType]) -> Tangents:
    """Checks a pytree of tangents or cotangents against the primals' types. None marks one that is absent."""
    try:
        leaves = treedef.flatten_up_to(given)
    except ValueError:
        raise ArgumentError(
            f"[{name}] The {what}s must have the structure {treedef}, but have {tree.structure(given)}."
        ) from None

    def subject(n: int) -> str:
        return f"[{name}] The {what}{leaf_path(treedef, n)}"

    return [
        _read_tangent(name, leaf, type_, functools.partial(subject, n))
        for n, (leaf, type_) in enumerate(zip(leaves, types))
    ]


def _may_be_nonzero(name: str, value: Value) -> bool:
    """For the tangent of an integer. A traced tangent cannot be read, and counts as nonzero if it is a float."""
    if value.type.dtype is dtypes.float0:
        return False
    known = innermost(value)
    if isinstance(known, Tracer):
        return is_inexact(value.type)
    return bool(read(name, known).any())


def _read_tangent(name: str, leaf: object, primal: TensorType, subject: Callable[[], str]) -> Value | None:
    if leaf is None:
        return None
    if not isinstance(leaf, OPERAND_TYPES):
        raise ArgumentError(f"{subject()} is a {type(leaf).__name__}. It must be a tensor or a number.")
    value = to_value(leaf, name)
    type_ = value.type
    if type_.shape != primal.shape and (is_inexact(primal) or not type_.scalar):
        raise ShapeError(f"{subject()} has shape {type_.shape}, but must have its primal's, {primal.shape}.")
    if not is_inexact(primal):
        if _may_be_nonzero(name, value):
            raise DTypeError(
                f"{subject()} is not zero, but its primal is {settled_type(primal).dtype}, which has no derivative. "
                "Pass None, or cast the primal to a float."
            )
        return None
    loses_imaginary_part = type_.dtype.kind == "c" and primal.dtype.kind != "c"
    adapts = (type_.weak or primal.weak) and not loses_imaginary_part
    if type_.dtype is dtypes.float0 or (type_.dtype is not primal.dtype and not adapts):
        raise DTypeError(
            f"{subject()} is {settled_type(type_).dtype}, but must have its primal's dtype. "
            f"Cast it with xt.astype(t, xt.{settled_type(primal).dtype})."
        )
    return cast(wrap(value), primal.element)._value


class MapSignature(NamedTuple):
    name: str  # "vjp" or "linearize"
    in_tree: PyTreeDef
    primals: tuple[TensorType, ...]  # the types of the values whose tangents or cotangents the map takes
    out_tree: PyTreeDef


class LinearMap:
    def __init__(self, signature: MapSignature, apply: Callable[[Tangents], Sequence[Value]]) -> None:
        self._signature = signature
        self._apply = apply

    def __call__(self, *tangents: Any) -> Any:
        name, in_tree, primals, out_tree = self._signature
        what = "cotangent" if name == "vjp" else "tangent"
        given = tangents[0] if name == "vjp" and len(tangents) == 1 else tangents
        return to_tree(out_tree, self._apply(read_tangents(name, what, given, in_tree, primals)))

    @functools.cached_property
    def _parts(self) -> tuple[list[object], tuple[MapSignature, Graph]]:
        """The map as a pytree: its residuals, and as static data the graph that takes them and then the tangents."""
        name = self._signature.name
        primals = self._signature.primals

        def flat(*values: Value) -> Sequence[Value]:
            return self._apply([x if x.type is primal else None for x, primal in zip(values, primals)])

        graph, residuals = trace(name, flat, map(tangent_type, primals))
        return list(map(wrap, residuals)), (self._signature, computing(graph, graph.outputs))


def _from_parts(static: tuple[MapSignature, Graph], residuals: Sequence[object]) -> LinearMap:
    signature, graph = static

    def apply(tangents: Tangents) -> Sequence[Value]:
        saved = [to_value(x, signature.name) for x in residuals]
        if [x.type.shape for x in saved] != [x.shape for x in graph.input_types[: len(saved)]]:
            raise ShapeError(f"[{signature.name}] This function's residuals have a batch axis. Call it under vmap.")
        return replay(graph, saved + list(map(or_zeros, tangents, signature.primals)))

    result = LinearMap(signature, apply)
    result._parts = list(residuals), static
    return result


tree._register_own(LinearMap, lambda function: function._parts, _from_parts)
