"""Computes in NumPy the HLO instructions that have no PTX to execute: copies, library calls, tensor-core kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtensor._pjrt.hlo_text import ArrayShape, HloInstruction, HloModule, integers
from xtensor._reference import hlo_ops
from xtensor._simulator import convolutions, libraries, solvers
from xtensor.errors import SimulationError


def _window(x: np.ndarray, starts: Sequence[np.ndarray], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Returns the index of a window, moved so that it fits in `x`."""
    index = []
    for start, length, size in zip(starts, x.shape, sizes):
        first = min(max(int(start), 0), length - size)
        index.append(slice(first, first + size))
    return tuple(index)


class HloModel:
    def __init__(
        self, module: HloModule, target: str, callbacks: Sequence[Callable[..., Any]], modelled: set[str]
    ) -> None:
        self._module = module
        self._target = target
        self._callbacks = callbacks
        self._modelled = modelled
        self._calls = libraries.calls_on(target) | convolutions.CALLS | solvers.CALLS

    @np.errstate(all="ignore")
    def apply(self, instruction: HloInstruction, operands: Sequence[Any], shapes: Sequence[ArrayShape]) -> Any:
        """Returns the instruction's value: an array, or a list of arrays. None stands for scratch space."""
        result = self._apply(instruction, operands, shapes)
        if result is None or isinstance(result, list):
            return result
        return np.asarray(result).astype(instruction.shape.dtype)

    def _apply(self, instruction: HloInstruction, operands: Sequence[Any], shapes: Sequence[ArrayShape]) -> Any:
        shape = instruction.shape
        axes = integers(instruction.attribute("dimensions"))
        match instruction.opcode:
            case "compare":
                return _compare(instruction, *operands)
            case opcode if function := hlo_ops.ELEMENTWISE.get(opcode.replace("-", "_")):
                return function(*operands)
            case "copy":
                return operands[0]
            case "bitcast-convert":
                return hlo_ops.bitcast_convert(operands[0], shape.dimensions, shape.dtype)
            case "iota":
                return hlo_ops.iota(shape.dimensions, int(instruction.attribute("iota_dimension")))
            case "reverse":
                return np.flip(operands[0], tuple(axes))
            case "constant":
                return instruction.literal
            case "fusion":
                return self._module[instruction.called("calls")[0]].evaluate(operands, self.apply)
            case "bitcast":
                return shape.view(shapes[0].bytes_of(operands[0]))
            case "reshape":
                return np.reshape(operands[0], shape.dimensions)
            case "transpose":
                return np.transpose(operands[0], axes)
            case "concatenate":
                return np.concatenate(operands, axes[0])
            case "broadcast":
                return hlo_ops.broadcast_in_dim(operands[0], shape.dimensions, axes)
            case "slice":
                by_axis = instruction.attribute("slice").split(",")
                return operands[0][tuple(slice(*integers(part)) for part in by_axis)]
            case "dynamic-slice":
                return operands[0][_window(operands[0], operands[1:], shape.dimensions)]
            case "dynamic-update-slice":
                updated = np.array(operands[0])
                updated[_window(updated, operands[2:], operands[1].shape)] = operands[1]
                return updated
            case "pad" if all(len(pads) == 2 and min(pads) >= 0 for pads in _paddings(instruction)):
                return np.pad(operands[0], _paddings(instruction), constant_values=operands[1])
            case "dot":
                return libraries.dot(self._target, instruction, *operands)
            case "fft":
                self._modelled.add("cuFFT")
                return libraries.fft(instruction, *operands)
            case "custom-call":
                return self._call(instruction, operands)
        raise SimulationError(f"The simulator does not know the HLO op {instruction.opcode}, in {instruction.name}.")

    def _call(self, instruction: HloInstruction, operands: Sequence[np.ndarray]) -> Any:
        target = instruction.attribute("custom_call_target")
        if target == "AllocateBuffer":
            return None
        if target == "xla_ffi_python_gpu_callback":
            results = list(self._callbacks[instruction.config["index"]](*operands))
        elif target in self._calls:
            library, model = self._calls[target]
            self._modelled.add(library)
            results = model(instruction, *operands)
        else:
            raise SimulationError(f"The simulator has no model of the call {target}.")
        if not isinstance(instruction.shape, list):
            return results[0] if results else None
        values: list[np.ndarray | None] = [None] * len(instruction.shape)
        for n, (x, shape) in enumerate(zip(results, instruction.shape)):
            if x is not None:
                values[n] = np.asarray(x).astype(shape.dtype)
        return values


def _compare(instruction: HloInstruction, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if instruction.attribute("type") == "TOTALORDER":
        raise SimulationError(f"The simulator does not know the total order of floats, in {instruction.name}.")
    return hlo_ops.ELEMENTWISE["compare"](x, y, instruction.attribute("direction"))


def _paddings(pad: HloInstruction) -> list[tuple[int, ...]]:
    return [tuple(integers(part)) for part in pad.attribute("padding").split("x")]
