"""Reads the text of an optimized HLO module."""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering import dtypes

_DTYPES: dict[str, Any] = {
    **{f"{letter}{8 * size}": f"{kind}{size}" for letter, kind in ("si", "uu") for size in (1, 2, 4, 8)},
    **{dtype.mlir.lower(): dtype.dtype for dtype in (*dtypes.FLOATS, *dtypes.FLOAT8S)},
    **{"pred": bool, "c64": "c8", "c128": "c16", "token": "V0"},
}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)+)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"  (ROOT )?%(\S+) = (.*?[\]})]) ([a-z][\w-]*)\((.*?)\)(, [a-z_-]+=.*)?")
_SHAPE_PART = re.compile(r"[()]|(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?")
_NUMBER = re.compile(r"true|false|-?nan(?:\(\w+\))?|-?inf|-?\d[\d.e+-]*")


class ArrayShape(NamedTuple):
    dtype: np.dtype
    dimensions: tuple[int, ...]
    major_to_minor: tuple[int, ...]

    def view(self, data: np.ndarray) -> np.ndarray:
        """The array that the bytes `data` hold."""
        stored = data.view(self.dtype).reshape([self.dimensions[axis] for axis in self.major_to_minor])
        return stored.transpose(np.argsort(self.major_to_minor))

    def bytes_of(self, array: np.ndarray) -> np.ndarray:
        return np.array(np.transpose(array, self.major_to_minor), self.dtype, order="C").reshape(-1).view(np.uint8)


HloShape = ArrayShape | list["HloShape"]


def _parse_shape(text: str) -> HloShape:
    open_tuples: list[list[HloShape]] = [[]]
    for part in _SHAPE_PART.finditer(text):
        if part[0] == "(":
            open_tuples.append([])
        elif part[0] == ")":
            open_tuples[-2].append(open_tuples.pop())
        else:
            dimensions, layout = (tuple(integers(part[n] or "")) for n in (2, 3))
            open_tuples[-1].append(ArrayShape(np.dtype(_DTYPES[part[1]]), dimensions, layout[::-1]))
    return open_tuples[0][0]


def integers(text: str) -> list[int]:
    return list(map(int, re.findall(r"-?\d+", text)))


@dataclasses.dataclass(frozen=True, eq=False)
class HloInstruction:
    name: str
    shape: Any  # a `Shape`
    opcode: str
    arguments: str  # what stands in its parentheses
    attributes: str

    @functools.cached_property
    def operands(self) -> list[tuple[str, list[int]]]:
        """Each operand's name, and the path into its tuple, which later versions write as `%name#1`."""
        return [(name, integers(path)) for name, path in re.findall(r"%([\w.-]+)((?:#\d+)*)", self.arguments)]

    def attribute(self, name: str, default: str = "") -> str:
        found = re.search(rf', {name}=(?:\{{([^}}]*)\}}|"([^"]*)"|([^,]*))', self.attributes)
        return default if found is None else found[1] or found[2] or found[3] or ""

    def called(self, name: str) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.attribute(name))

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The backend's own settings, which are JSON, or an MLIR dictionary for an FFI call."""
        text = self.attributes.partition("backend_config=")[2] or "{}"
        if text.startswith('{"'):
            return json.JSONDecoder().raw_decode(text)[0]
        return {name: json.loads(value) for name, value in re.findall(r"(\w+) = (true|false|\d+)", text)}

    @functools.cached_property
    def literal(self) -> np.ndarray:
        """A constant's value."""
        dtype, words = self.shape.dtype, _NUMBER.findall(re.sub(r"/\*.*?\*/", "", self.arguments))
        if dtype.kind in "biu":
            values = np.array([word == "true" if dtype.kind == "b" else int(word) for word in words], dtype)
        else:
            values = np.array([float(word.partition("(")[0]) for word in words])
        return (values.view(complex) if dtype.kind == "c" else values).astype(dtype).reshape(self.shape.dimensions)


class Computation(NamedTuple):
    instructions: list[HloInstruction]  # in the order in which they run
    root: HloInstruction

    def evaluate(self, arguments: Sequence[Any], step: Callable[[HloInstruction, list[Any], list[Any]], Any]) -> Any:
        """The root's value. `step` takes an instruction, its operands and their shapes. A tuple is a list."""
        values: dict[str, Any] = {}
        shapes = {instruction.name: instruction.shape for instruction in self.instructions}
        for instruction in self.instructions:
            operands, operand_shapes = (
                [functools.reduce(operator.getitem, path, known[name]) for name, path in instruction.operands]
                for known in (values, shapes)
            )
            match instruction.opcode:
                case "parameter":
                    value = arguments[int(instruction.arguments)]
                case "tuple":
                    value = operands
                case "get-tuple-element":
                    value = operands[0][int(instruction.attribute("index"))]
                case _:
                    value = step(instruction, operands, operand_shapes)
            values[instruction.name] = value
        return values[self.root.name]


class HloModule:
    """Most computations are the bodies of kernels, so each is parsed only when it is asked for."""

    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(text)
        self.entry: str = next(name for is_entry, name, _ in found if is_entry)
        self._texts = {name: body for _, name, body in found}
        self._parsed: dict[str, Computation] = {}

    def __getitem__(self, name: str) -> Computation:
        if name not in self._parsed:
            instructions = []
            for line in self._texts[name].splitlines():
                match = _INSTRUCTION.fullmatch(line)
                assert match is not None, line
                instructions.append(
                    HloInstruction(match[2], _parse_shape(match[3]), match[4], match[5], match[6] or "")
                )
                if match[1]:
                    root = instructions[-1]
            self._parsed[name] = Computation(instructions, root)
        return self._parsed[name]
