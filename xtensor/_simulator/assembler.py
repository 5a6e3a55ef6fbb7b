"""Builds the tables that native/ptx.cc runs: instructions, a thread's registers, and regions of memory."""

from __future__ import annotations

import collections
import enum
import functools
import itertools
import re
from collections.abc import Hashable

from xtensor import _pjrt
from xtensor._simulator.ptx_text import Statement, Variable, number
from xtensor.errors import SimulationError

# Each type's kind and bits, as native/ptx_floats.h numbers them.
TYPES = {
    "pred": (0, 1),
    **{f"{letter}{bits}": (1 if letter == "s" else 0, bits) for letter in "bus" for bits in (8, 16, 32, 64)},
    "f16": (2, 16),
    "bf16": (3, 16),
    "f32": (4, 32),
    "f64": (5, 64),
}
# The interpreter sets the special registers for each thread. The launch sets the registers of its shape.
SPECIAL = [f"%{name}.{axis}" for name in ("tid", "ctaid") for axis in "xyz"] + ["%laneid"]
LAUNCH_SHAPE = [f"%{name}.{axis}" for name in ("nctaid", "ntid") for axis in "xyz"]
MODE = 5  # the column of an instruction that holds a branch's target
# A region's address is its number, shifted left by this many bits.
VARIABLE_SHIFT = 24
BUFFER_SHIFT = 40

PtxOperand = str | int  # as PTX spells it, or the number of a register


class Flag(enum.IntEnum):
    FLUSH_SOURCE = 1
    FLUSH_RESULT = 2  # once it is rounded
    SATURATE = 4
    KEEP_NAN = 8
    UNLESS = 16
    FLUSH_EXACT = 32  # the result, before it is rounded


@functools.cache
def _operations() -> dict[str, int]:
    return {name: n for n, name in enumerate(_pjrt.native.ptx_operations().split())}


class Assembler:
    def __init__(self) -> None:
        self.rows: list[list[int]] = []
        self.sources: list[Statement] = []  # the statement that each row came from
        self.registers: dict[Hashable, int] = {}
        self.constants: dict[int, int] = {}  # by register
        self.variables: list[Variable] = []  # the regions from 1 on
        # What each name means here. A declaration such as `%r<9>` is under its prefix.
        self.names: collections.ChainMap[str, Hashable] = collections.ChainMap()
        self.modelled: set[str] = set()
        self.cooperates = False  # whether threads wait for each other
        self.has_atomics = False
        self.statement = Statement("")
        # A pragma's mask of the bytes that the next load needs. That load was widened to include other bytes.
        self.used_bytes: int | None = None
        self._known: dict[str, int] = {}
        self._temporaries = itertools.count()
        for name in SPECIAL + LAUNCH_SHAPE:
            self.names[name] = self.register(name)
        self._zero = self.constant(0)
        self._guard = self._always = self.constant(1)

    def register(self, key: Hashable) -> int:
        return self.registers.setdefault(key, len(self.registers))

    def constant(self, value: int) -> int:
        register = self.register(("constant", value % 2**64))
        self.constants[register] = value % 2**64
        return register

    def temporary(self) -> int:
        """A register that is free until the next statement."""
        return self.register(("temporary", next(self._temporaries)))

    def rescope(self, names: collections.ChainMap[str, Hashable]) -> None:
        self.names = names
        self._known = {}

    def declare(self, variable: Variable) -> None:
        self.variables.append(variable)
        if len(self.variables) << VARIABLE_SHIFT >= 2**32:
            raise SimulationError("The simulator has no room for the variables of this kernel.")
        self.names[variable.name] = self.constant(len(self.variables) << VARIABLE_SHIFT)

    def declare_registers(self, declaration: str) -> None:
        for name, numbered in re.findall(r"[\s,]([%a-zA-Z_$][\w$]*)(<)?", declaration):
            self.names[name + numbered] = object() if numbered else self.register(object())
        self._known = {}

    def resolve(self, operand: PtxOperand) -> int:
        if isinstance(operand, int):
            return operand
        if (register := self._known.get(operand)) is None:
            register = self._known[operand] = self._look_up(operand)
        return register

    def _look_up(self, name: str) -> int:
        if name[0] in "-0123456789":
            return self.constant(number(name))
        if name == "_":
            return self.register("_")
        prefix = name.rstrip("0123456789") + "<"
        for scope in self.names.maps:
            if isinstance(register := scope.get(name), int):
                return register
            if prefix in scope:
                return self.register((scope[prefix], name))
        raise SimulationError(f"The simulator does not know `{name}`, in `{self.statement}`.")

    def begin(self, statement: Statement) -> None:
        self.statement = statement
        self._temporaries = itertools.count()
        self._guard = self._always if statement.guard is None else self.resolve(statement.guard)

    def emit(
        self,
        op: str,
        type_: str,
        d: PtxOperand | None,
        *operands: PtxOperand,
        source: str = "",
        mode: int = 0,
        flags: int = 0,
    ) -> int:
        """Appends `d = op(operands)` under the statement's guard, and returns `d`. None stands for a new temporary."""
        d = self.temporary() if d is None else self.resolve(d)
        if self.statement.negated:
            flags |= Flag.UNLESS
        read = [self.resolve(operand) for operand in operands]
        read = (read + [self._zero] * 3)[:3]  # every row has three operands
        types = *TYPES[type_], *TYPES[source or type_]
        self.rows.append([_operations()[op], *types, mode, flags, self._guard, d, *read])
        self.sources.append(self.statement)
        return d

    def wait(self, op: str) -> None:
        self.cooperates = True
        self.emit(op, "b32", "_")
