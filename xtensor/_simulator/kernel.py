"""One kernel: decoded once, and launched on buffers of the host."""

from __future__ import annotations

import collections
import enum
import functools
import math
import re
from collections.abc import Hashable, Sequence

import numpy as np

from xtensor import _pjrt
from xtensor._simulator import ptx_text
from xtensor._simulator.assembler import BUFFER_SHIFT, LAUNCH_SHAPE, MODE, Assembler
from xtensor._simulator.instructions import ROUNDINGS, assemble, parse_mnemonic
from xtensor._simulator.ptx_text import Statement, Variable
from xtensor.errors import SimulationError


class MemorySpace(enum.IntEnum):
    """The kinds of memory, as native/ptx.cc numbers them."""

    READ_ONLY = 0
    READ_PAST_END = 1
    GLOBAL = 2
    SHARED = 3
    LOCAL = 4


_SPACES = {
    "const": MemorySpace.READ_ONLY,
    "global": MemorySpace.GLOBAL,
    "shared": MemorySpace.SHARED,
    "local": MemorySpace.LOCAL,
    "param": MemorySpace.LOCAL,
}
_TENSOR_CORES = re.compile(r"\b(?:w?g?mma|tcgen05)\.")
_EXIT = "exit"  # the label after a function's last statement

Dimensions = tuple[int, int, int]


def uses_tensor_cores(ptx: str) -> bool:
    return _TENSOR_CORES.search(ptx) is not None


class PtxKernel:
    """A decoded kernel.

    ptxas may fuse a product and a sum that have no rounding mode. If the kernel has such a pair, `contractible`
    quotes it.
    """

    def __init__(self, ptx: str, name: str) -> None:
        self.name = name
        self.contractible: str | None = None
        self._module = ptx_text.parse(ptx)
        asm = Assembler()
        for variable in self._module.variables:
            asm.declare(variable)
        entry = self._module.functions[name]
        self._parameters = {parameter: asm.register(parameter) for parameter in entry.parameters}
        self._inline(asm, entry, asm.names.new_child())
        asm.begin(Statement("exit"))
        asm.emit("exit", "b32", "_")
        self.modelled = frozenset(asm.modelled)
        self._cooperates = asm.cooperates
        self.threads_interact = asm.cooperates or asm.has_atomics
        self._code = np.array(asm.rows, np.int32)
        self._sources = asm.sources
        self._variables = asm.variables
        self._frame = np.zeros(len(asm.registers), np.uint64)
        self._frame[list(asm.constants)] = np.array(list(asm.constants.values()), np.uint64)
        self._shape_registers = [asm.registers[name] for name in LAUNCH_SHAPE]

    @property
    def arity(self) -> int:
        return len(self._parameters)

    def _inline(
        self, asm: Assembler, function: ptx_text.PtxFunction, names: collections.ChainMap[str, Hashable]
    ) -> None:
        """Appends the statements of `function`. No kernel recurses, so each call can have its own copy."""
        names_of_caller = asm.names
        labels = {}
        branches = []
        products: dict[str, Statement] = {}
        asm.rescope(names)
        for statement in function.statements():
            mnemonic = statement.mnemonic
            form = parse_mnemonic(mnemonic)
            asm.begin(statement)
            if mnemonic in ("{", "}"):
                asm.rescope(asm.names.new_child() if mnemonic == "{" else asm.names.parents)
            elif mnemonic == ":":
                labels[statement.rest] = len(asm.rows)
            elif mnemonic.startswith(".reg"):
                asm.declare_registers(statement.rest)
            elif mnemonic in (".local", ".shared", ".param"):
                asm.declare(*ptx_text.variables_in(str(statement)))
            elif form.name in ("bra", "ret"):
                branches.append((len(asm.rows), statement.rest.strip() or _EXIT))
                asm.emit("branch", "b32", "_")
            elif form.name == "call" and statement.guard is None:
                self._call(asm, statement)
            elif form.name == "ld" and (address := statement.operands[1].strip("[] ")) in self._parameters:
                asm.emit("move", form.type, statement.operands[0], self._parameters[address])
            elif mnemonic == ".pragma":
                mask = re.search(r"used_bytes_mask (\w+)", statement.rest)
                asm.used_bytes = int(mask[1], 0) if mask else None
            else:
                assemble(asm)
                if form.is_float and form.name in ("mul", "add", "sub") and not form.among(ROUNDINGS):
                    self._note_contractible(statement, form.name, products)
        labels[_EXIT] = len(asm.rows)
        for row, label in branches:
            asm.rows[row][MODE] = labels[label]
        asm.rescope(names_of_caller)

    def _note_contractible(self, statement: Statement, op: str, products: dict[str, Statement]) -> None:
        """Takes a product or a sum that has no rounding mode. `products` has the earlier ones, by their registers."""
        result, *operands = statement.operands
        if op == "mul":
            products[result] = statement
        elif from_products := products.keys() & operands:
            self.contractible = f"`{products[from_products.pop()]}` and `{statement}`"

    def _call(self, asm: Assembler, statement: Statement) -> None:
        name = next(x for x in statement.operands if x[0] != "(")
        if name not in self._module.functions:
            raise SimulationError(f"The simulator does not know the function {name}, which {self.name} calls.")
        function = self._module.functions[name]
        given = [asm.resolve(x) for x in re.findall(r"[\w$]+", statement.rest) if x != name]
        passed: dict[str, Hashable] = dict(zip(function.results + function.parameters, given, strict=True))
        self._inline(asm, function, collections.ChainMap(passed, asm.names.maps[-1]))

    def launch(
        self,
        grid: Dimensions,
        block: Dimensions,
        shared_bytes: int,
        buffers: Sequence[np.ndarray],
        spaces: Sequence[MemorySpace],
        second_order: bool = False,
    ) -> None:
        """Runs the kernel on `buffers`, which are bytes.

        With `second_order`, threads and blocks run in reverse, and undefined values are zeros in place of ones.
        """
        memories = [_memory(variable, shared_bytes, math.prod(block)) for variable in self._variables]
        regions = [(0, 0, MemorySpace.READ_ONLY)]
        for memory, variable in zip(memories, self._variables):
            regions.append((memory.ctypes.data, memory.shape[1], _SPACES[variable.space]))
        frame = self._frame.copy()
        frame[self._shape_registers] = *grid, *block
        for register, buffer, space in zip(self._parameters.values(), buffers, spaces, strict=True):
            frame[register] = len(regions) << BUFFER_SHIFT
            regions.append((buffer.ctypes.data, buffer.size, space))
        table = np.array(regions, np.uint64)
        tables = self._code.ctypes.data, frame.ctypes.data, len(frame), table.ctypes.data, len(table)
        if fault := _pjrt.native.ptx_launch(*tables, grid, block, self._cooperates, second_order):
            problem, row, address = fault
            where = f", at address {address:#x}" if address else ""
            raise SimulationError(f"In the simulated kernel {self.name}, `{self._sources[row]}` {problem}{where}.")


def _memory(variable: Variable, shared_bytes: int, threads: int) -> np.ndarray:
    size = shared_bytes if variable.size is None else variable.size
    copies = threads if _SPACES[variable.space] is MemorySpace.LOCAL else 1
    memory = np.zeros((copies, size), np.uint8)
    memory[:, : len(variable.contents)] = np.frombuffer(variable.contents, np.uint8)
    return memory


kernel_in = functools.lru_cache(maxsize=1024)(PtxKernel)
