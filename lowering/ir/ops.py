"""What an op is. `lowering.expand` declares the traced ops, and `lowering.stablehlo.ops` those of StableHLO."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.ir import type_rules
from lowering.ir.graph import Instruction, Node
from lowering.ir.type_rules import TypeRule


@dataclasses.dataclass(eq=False, repr=False)
class Operation:
    """Passes tell ops apart by identity. The name is for people."""

    name: str
    types: TypeRule

    def __repr__(self) -> str:
        return self.name


class Inferred(Instruction["TracedOp"]):
    """An instruction whose types the front end has worked out."""

    __slots__ = ("operands", "results")
    operands: Sequence[TensorType]
    results: Sequence[TensorType]


def _as_inferred(node: Node) -> bool:
    """The default type rule, which trusts the front end. An op that passes build needs a rule of its own."""
    return isinstance(node.instruction, Inferred)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class TracedOp(Operation):
    """An op of the traced IR, with its traits. Leaving a trait out can cost speed, but never makes a result wrong.

    `expand(builder, *operands, **params)` builds the op from StableHLO's. Its operands are promoted and broadcast.
    """

    types: TypeRule = _as_inferred
    expand: Callable[..., Any]
    elementwise: bool = False  # it broadcasts all its operands
    inlined: bool = False  # it matters only to transforms, and equals its subgraph or else its operand
    moves: bool = False  # it computes nothing, so its fast-math policy has no say in the compile options
    takes_float8: bool = False  # it accepts float8 operands; `moves` implies this
    keeps_bounds: bool = False  # each element of its result is an element of its first operand
    updates: bool = False  # its result is a new version of its first operand, and is split the same way on a mesh


def traced_op(types: TypeRule = _as_inferred, **traits: bool) -> Callable[[Callable[..., Any]], TracedOp]:
    """Declares an op by its expansion. The function `sum_op` makes the op `sum`."""

    def declare(expand: Callable[..., Any]) -> TracedOp:
        name = expand.__name__.removesuffix("_op")
        return TracedOp(name, types=types, expand=expand, **traits)

    return declare


def elementwise(name: str, expand: Callable[..., Any]) -> TracedOp:
    return TracedOp(name, types=type_rules.broadcasts, expand=expand, elementwise=True)


def elementwise_op(expand: Callable[..., Any]) -> TracedOp:
    return elementwise(expand.__name__.removesuffix("_op"), expand)
