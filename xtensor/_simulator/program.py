"""Runs a whole CUDA program, in the buffers and the order that XLA gave it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xtensor._pjrt.cuda_schedule import Launch, LaunchSchedule
from xtensor._pjrt.hlo_text import HloInstruction, HloShape
from xtensor._simulator.hlo_model import HloModel
from xtensor._simulator.kernel import MemorySpace, kernel_in, uses_tensor_cores
from xtensor.errors import SimulationError

_UNWRITTEN = 0xFF  # a NaN in every float format
_WORD = 4
_KNOWN_THUNKS = (
    *("Kernel", "CustomKernel", "Copy", "Memzero", "Memset32BitValue"),
    *("CublasLtMatmul", "Gemm", "Convolution", "Fft", "TriangularSolve", "CustomCall"),
)

Buffers = Any  # the bytes of an array, or a list of Buffers


def _leaves(tree: object) -> Iterator[Any]:
    if isinstance(tree, list):
        for item in tree:
            yield from _leaves(item)
    else:
        yield tree


class Simulation:
    """One run of a program. `modelled` gathers the names of the parts that were modelled and not executed."""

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
        self._schedule = schedule
        self._may_contract = may_contract
        self._may_race = may_race
        self._model = HloModel(schedule.module, target, callbacks, self.modelled)
        self._allocations: dict[int, np.ndarray] = {}

    def run(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        module = self._schedule.module
        entry = module[module.entry]
        parameters = {int(i.arguments): i for i in entry.instructions if i.opcode == "parameter"}
        given = [self._store(parameters[n], x) for n, x in enumerate(arguments)]
        results = self._compute(module.entry, given)
        shapes = _leaves(entry.root.shape)
        return [np.array(shape.view(data), order="C") for shape, data in zip(shapes, _leaves(results))]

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

    def _store(self, instruction: HloInstruction, values: object) -> Buffers:
        """Writes `values` to the instruction's buffers, and returns those. A value of None is scratch space."""
        buffers = self._buffers_of(instruction)
        for shape, buffer, value in zip(_leaves(instruction.shape), _leaves(buffers), _leaves(values)):
            if value is not None and buffer.size:
                shape.view(buffer)[...] = value
        return buffers

    def _compute(self, name: str, arguments: Sequence[Buffers]) -> Buffers:
        return self._schedule.module[name].evaluate(arguments, self._step)

    def _step(self, instruction: HloInstruction, operands: list[Buffers], shapes: list[HloShape]) -> Buffers:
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
                (index_shape,) = _leaves(shapes[0])
                index = int(index_shape.view(operands[0]))
                return self._branch(instruction, operands, index)
        return self._work(instruction, operands, shapes)

    def _branch(self, instruction: HloInstruction, operands: list[Buffers], index: int) -> Buffers:
        branches = instruction.called("branch_computations")
        if not branches:  # the index is a predicate, and the true branch comes first
            branches = instruction.called("true_computation") + instruction.called("false_computation")
            index = 1 - index
        if not 0 <= index < len(branches):
            index = len(branches) - 1
        return self._compute(branches[index], [operands[1 + index]])

    def _work(self, instruction: HloInstruction, operands: list[Buffers], shapes: list[HloShape]) -> Buffers:
        """Runs an instruction that computes something: by its kernels if they can be executed, or else by a model."""
        thunks = self._schedule.thunks.get(instruction.name, [])
        for thunk in thunks:
            if thunk.kind not in _KNOWN_THUNKS or ("Kernel" in thunk.kind and thunk.launch is None):
                raise SimulationError(f"The simulator does not know the {thunk.kind} thunk of {instruction.name}.")
        launches = [thunk.launch for thunk in thunks if thunk.launch]
        results = self._buffers_of(instruction)
        inputs = list(_leaves(operands))
        outputs = list(_leaves(results))
        on_tensor_cores = any(uses_tensor_cores(self._schedule.ptx[launch.kernel]) for launch in launches)
        if on_tensor_cores:
            self.modelled.add("tensor-core kernels")
        if launches and not on_tensor_cores:
            self._execute(instruction, launches, inputs, outputs)
        elif any(x.size for x in outputs) or instruction.opcode == "custom-call":
            input_shapes = list(_leaves(shapes))
            arrays = [shape.view(x) for shape, x in zip(input_shapes, inputs)]
            self._store(instruction, self._model.apply(instruction, arrays, input_shapes))
        return results

    def _execute(
        self, instruction: HloInstruction, launches: list[Launch], inputs: list[np.ndarray], outputs: list[np.ndarray]
    ) -> None:
        body = None
        if instruction.opcode == "fusion":
            body = self._schedule.module[instruction.called("calls")[0]]
        root = instruction if body is None else body.root
        if root.opcode == "sort":  # its kernels work in place, on copies of the operands
            if body is None:
                given = {name: x for (name, _), x in zip(root.operands, inputs)}
            else:
                given = {i.name: inputs[int(i.arguments)] for i in body.instructions if i.opcode == "parameter"}
            for output, (name, _) in zip(outputs, root.operands):
                output[:] = given.get(name, output)
        for launch in launches:
            self._launch(launch, inputs, outputs, root.opcode)

    def _launch(self, launch: Launch, inputs: list[np.ndarray], outputs: list[np.ndarray], opcode: str) -> None:
        kernel = kernel_in(self._schedule.ptx[launch.kernel], launch.kernel)
        buffers = inputs + outputs
        if kernel.arity != len(buffers):
            raise SimulationError(f"The simulator does not know which buffers the kernel {kernel.name} takes.")
        if kernel.contractible:
            is_users_kernel = opcode == "custom-call"
            if not (self._may_contract or is_users_kernel):
                raise SimulationError(f"In the kernel {kernel.name}, ptxas may fuse {kernel.contractible} into an FMA.")
            self.modelled.add("products and sums that ptxas may fuse")
        self.modelled |= kernel.modelled

        is_scatter = opcode == "scatter"
        in_place = [any(np.may_share_memory(x, y) for y in outputs) for x in inputs]
        # XLA's scatter lets its spare threads read an index past the end, and then ignores them.
        reading = MemorySpace.READ_PAST_END if is_scatter else MemorySpace.READ_ONLY
        spaces = [MemorySpace.GLOBAL if is_written else reading for is_written in in_place]
        spaces += [MemorySpace.GLOBAL] * len(outputs)
        if is_scatter:  # it updates a narrow element through the whole word that holds the element
            buffers = [_in_whole_words(x) if space is MemorySpace.GLOBAL else x for x, space in zip(buffers, spaces)]
        run = functools.partial(kernel.launch, launch.grid, launch.block, launch.shared_bytes, buffers, spaces)
        if is_scatter or any(in_place) or kernel.threads_interact:
            self._run_in_both_orders(kernel.name, run, outputs)
        else:
            run()

    def _run_in_both_orders(self, name: str, run: Callable[..., None], outputs: list[np.ndarray]) -> None:
        """Runs a kernel with its threads backwards and then forwards, to find out whether they race."""
        before = [x.copy() for x in outputs]
        run(second_order=True)
        from_backwards = [x.copy() for x in outputs]
        for output, saved in zip(outputs, before):
            output[:] = saved
        run()
        if all(map(np.array_equal, outputs, from_backwards)):
            return
        if not self._may_race:
            raise SimulationError(
                f"The result of the kernel {name} depends on the order of its threads, or on an undefined value."
            )
        self.modelled.add("one of many orders of atomic updates")


def _in_whole_words(buffer: np.ndarray) -> np.ndarray:
    """Extends a buffer to the end of its last word. Every allocation has a spare word for this."""
    padding = -buffer.size % _WORD
    return np.lib.stride_tricks.as_strided(buffer, (buffer.size + padding,))
