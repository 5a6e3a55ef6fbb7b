"""Runs a whole CUDA program, in the buffers and the order that XLA gave it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xtensor._pjrt.cuda_schedule import Launch, LaunchSchedule
from xtensor._pjrt.hlo_text import HloInstruction
from xtensor._simulator.hlo_model import HloModel
from xtensor._simulator.kernel import Space, kernel_in, uses_tensor_cores
from xtensor.errors import SimulationError

_UNWRITTEN = 0xFF  # a NaN in every float format
_WORD = 4
_KNOWN_THUNKS = (
    *("Kernel", "CustomKernel", "Copy", "Memzero", "Memset32BitValue"),
    *("CublasLtMatmul", "Gemm", "Convolution", "Fft", "TriangularSolve", "CustomCall"),
)

Buffers = Any  # the bytes of an array, or a list of Buffers


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list):
        for item in tree:
            yield from _leaves(item)
    else:
        yield tree


class Simulation:
    """One run. `modelled` gathers what was not executed."""

    def __init__(
        self,
        schedule: LaunchSchedule,
        target: str,
        callbacks: Sequence[Callable[..., Any]],
        *,
        may_contract: bool,
        may_race: bool,
    ) -> None:
        self.modelled: set[str] = set()
        self._schedule, self._may_contract, self._may_race = schedule, may_contract, may_race
        self._model = HloModel(schedule.module, target, callbacks, self.modelled)
        self._allocations: dict[int, np.ndarray] = {}

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        module = self._schedule.module
        entry = module[module.entry]
        parameters = {int(i.arguments): i for i in entry.instructions if i.opcode == "parameter"}
        given = [self._store(parameters[n], x) for n, x in enumerate(arguments)]
        results = self._compute(module.entry, given)
        return [np.array(s.view(x), order="C") for s, x in zip(_leaves(entry.root.shape), _leaves(results))]

    def _buffers_of(self, instruction: HloInstruction, path: tuple[int, ...] = ()) -> Buffers:
        shape = functools.reduce(operator.getitem, path, instruction.shape)
        if isinstance(shape, list):
            return [self._buffers_of(instruction, (*path, n)) for n in range(len(shape))]
        if shape.dtype.itemsize == 0 or 0 in shape.dimensions:
            return np.empty(0, np.uint8)
        number, offset, size = self._schedule.slices[instruction.name, path]
        if number not in self._allocations:
            self._allocations[number] = np.full(self._schedule.allocation_sizes[number] + _WORD, _UNWRITTEN, np.uint8)
        return self._allocations[number][offset : offset + size]

    def _store(self, instruction: HloInstruction, values: Any) -> Buffers:
        """A value of None is scratch space."""
        buffers = self._buffers_of(instruction)
        for shape, buffer, value in zip(_leaves(instruction.shape), _leaves(buffers), _leaves(values)):
            if value is not None and buffer.size:
                shape.view(buffer)[...] = value
        return buffers

    def _compute(self, name: str, arguments: Sequence[Buffers]) -> Buffers:
        return self._schedule.module[name].evaluate(arguments, self._step)

    def _step(self, instruction: HloInstruction, operands: list[Buffers], shapes: list[Any]) -> Buffers:
        match instruction.opcode:
            case "bitcast" | "add-dependency" | "opt-barrier":
                return operands[0]
            case "constant":
                return self._store(instruction, instruction.literal)
            case "call":
                return self._compute(instruction.called("to_apply")[0], operands)
            case "async-start":
                return [operands, self._compute(instruction.called("calls")[0], operands)]
            case "async-done":
                return operands[0][1]
            case "while":
                while self._compute(instruction.called("condition")[0], operands)[0]:
                    operands = [self._compute(instruction.called("body")[0], operands)]
                return operands[0]
            case "conditional":
                return self._branch(instruction, operands, int(shapes[0].view(operands[0])))
        return self._work(instruction, operands, shapes)

    def _branch(self, instruction: HloInstruction, operands: list[Buffers], index: int) -> Buffers:
        branches = instruction.called("branch_computations")
        if not branches:  # the index is a predicate, and the true branch comes first
            branches = instruction.called("true_computation") + instruction.called("false_computation")
            index = 1 - index
        index = index if 0 <= index < len(branches) else len(branches) - 1
        return self._compute(branches[index], [operands[1 + index]])

    def _work(self, instruction: HloInstruction, operands: list[Buffers], shapes: list[Any]) -> Buffers:
        thunks = self._schedule.thunks.get(instruction.name, [])
        for thunk in thunks:
            if thunk.kind not in _KNOWN_THUNKS or ("Kernel" in thunk.kind and thunk.launch is None):
                raise SimulationError(f"The simulator does not know the {thunk.kind} thunk of {instruction.name}.")
        launches, results = [thunk.launch for thunk in thunks if thunk.launch], self._buffers_of(instruction)
        inputs, outputs = list(_leaves(operands)), list(_leaves(results))
        if not launches or any(uses_tensor_cores(self._schedule.ptx[launch.kernel]) for launch in launches):
            if launches:
                self.modelled.add("tensor-core kernels")
            if any(x.size for x in outputs) or instruction.opcode == "custom-call":
                arrays = [shape.view(x) for shape, x in zip(_leaves(shapes), inputs)]
                self._store(instruction, self._model.apply(instruction, arrays, list(_leaves(shapes))))
            return results
        body = self._schedule.module[instruction.called("calls")[0]] if instruction.opcode == "fusion" else None
        root = instruction if body is None else body.root
        if root.opcode == "sort":  # its kernels work in place, on copies of the operands
            given = {name: x for (name, _), x in zip(root.operands, inputs)}
            if body is not None:
                given = {i.name: inputs[int(i.arguments)] for i in body.instructions if i.opcode == "parameter"}
            for output, (name, _) in zip(outputs, root.operands):
                output[:] = given.get(name, output)
        for launch in launches:
            self._launch(launch, inputs, outputs, root.opcode)
        return results

    def _launch(self, launch: Launch, inputs: list[np.ndarray], outputs: list[np.ndarray], opcode: str) -> None:
        scatters, is_users = opcode == "scatter", opcode == "custom-call"
        kernel = kernel_in(self._schedule.ptx[launch.kernel], launch.kernel)
        buffers = inputs + outputs
        if kernel.arity != len(buffers):
            raise SimulationError(f"The simulator does not know which buffers the kernel {kernel.name} takes.")
        if kernel.contractible:
            if not (self._may_contract or is_users):
                raise SimulationError(f"In the kernel {kernel.name}, ptxas may fuse {kernel.contractible} into an FMA.")
            self.modelled.add("products and sums that ptxas may fuse")
        self.modelled |= kernel.modelled
        in_place = [any(np.may_share_memory(x, y) for y in outputs) for x in inputs]
        # XLA's scatter lets its spare threads read an index past the end, and then ignores them.
        reading = Space.READ_PAST_END if scatters else Space.READ_ONLY
        spaces = [Space.GLOBAL if shared else reading for shared in in_place] + [Space.GLOBAL] * len(outputs)
        if scatters:  # it updates a narrow element through the whole word that holds it
            words = [np.lib.stride_tricks.as_strided(x, (x.size + -x.size % _WORD,)) for x in buffers]
            buffers = [word if space is Space.GLOBAL else x for x, word, space in zip(buffers, words, spaces)]
        run = functools.partial(kernel.launch, launch.grid, launch.block, launch.shared_bytes, buffers, spaces)
        if not (scatters or any(in_place) or kernel.threads_interact):
            run()
            return
        before = [x.copy() for x in outputs]
        run(second_order=True)
        backwards = [x.copy() for x in outputs]
        for output, saved in zip(outputs, before):
            output[:] = saved
        run()
        if not all(map(np.array_equal, outputs, backwards)):
            if not self._may_race:
                raise SimulationError(
                    f"The result of the kernel {kernel.name} depends on the order of its threads, "
                    "or on an undefined value."
                )
            self.modelled.add("one of many orders of atomic updates")
