"""Describes wrong elements for a report: their kind, their number and a few examples."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from lowering.ir.graph import Node
from xtensor._records.archive import JsonObject
from xtensor._reference.table import Arrays
from xtensor._verdict.elements import KINDS, kind_numbers

MOST_EXAMPLES = 3
_LARGEST_SHOWN_OPERAND = 4  # elements


@dataclasses.dataclass(frozen=True)
class Example:
    """One element that differs. Numbers are text that reads back to the same bits."""

    index: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: dict[str, str]  # by the label of the side that computed the element

    @classmethod
    def from_json(cls, data: JsonObject) -> Example:
        return cls(tuple(data["index"]), tuple(data["inputs"]), dict(data["outputs"]))


@dataclasses.dataclass(frozen=True)
class Fault:
    """A difference in `count` of `size` elements. The examples are all of the given `kind`."""

    kind: str
    count: int
    size: int
    dtype: str
    examples: tuple[Example, ...]

    @classmethod
    def from_json(cls, data: JsonObject) -> Fault:
        examples = tuple(map(Example.from_json, data["examples"]))
        return cls(
            kind=str(data["kind"]),
            count=int(data["count"]),
            size=int(data["size"]),
            dtype=str(data["dtype"]),
            examples=examples,
        )


def shown(element: np.ndarray | np.generic) -> str:
    """Returns the shortest text that tells an element from its neighbours."""
    if element.dtype.name == "bfloat16":
        return format(float(element.item()), ".4g")
    return str(element)


def index_at(flat_position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_position, shape)))


def _shown_whole(x: np.ndarray) -> str:
    if x.ndim == 0:
        return shown(x[()])
    return f"[{', '.join(map(shown, x.flat))}] of shape {x.shape}"


def _inputs_at(index: tuple[int, ...], node: Node | None, operands: Arrays) -> tuple[str, ...]:
    """Returns the values behind one element of a result, or nothing if there are too many, as for a product."""
    if node is not None and node.instruction.op.elementwise:
        return tuple(shown(x[index]) for x in operands)
    if any(x.size > _LARGEST_SHOWN_OPERAND for x in operands):
        return ()
    return tuple(map(_shown_whole, operands))


def examples_at(
    positions: np.ndarray, outputs: Mapping[str, np.ndarray], node: Node | None, operands: Arrays
) -> tuple[Example, ...]:
    """Returns an example for each of the first few flat `positions`."""
    shape = next(iter(outputs.values())).shape
    examples = []
    for position in positions[:MOST_EXAMPLES]:
        index = index_at(position, shape)
        values = {label: shown(x[index]) for label, x in outputs.items()}
        examples.append(Example(index, _inputs_at(index, node, operands), values))
    return tuple(examples)


def fault_at(
    wrong: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    kind: str | None = None,
    node: Node | None = None,
    operands: Arrays = (),
) -> Fault:
    """Describes how the first two of `outputs` differ in the elements that `wrong` marks.

    If the outputs are the results of an op, `node` and its promoted `operands` give the examples their inputs.
    """
    actual, expected, *_ = outputs.values()
    positions = np.flatnonzero(wrong)
    if kind is None:
        kinds = kind_numbers(actual.flat[positions], expected.flat[positions])
        kind = KINDS[kinds.min()]
        positions = positions[kinds == kinds.min()]
    examples = examples_at(positions, outputs, node, operands)
    return Fault(kind, int(wrong.sum()), wrong.size, actual.dtype.name, examples)
