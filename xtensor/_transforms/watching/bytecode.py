"""What a piece of code does with its variables.

It follows a value along constant attributes and keys, into a local variable that is assigned once, and into a call.
A value that any other instruction takes is used whole, so an instruction that is not known here loses no read.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple


class Root(enum.Enum):
    GLOBAL = enum.auto()
    LOCAL = enum.auto()  # a parameter, a local variable, or a variable of an enclosing function
    MODULE = enum.auto()  # what an import gives; its name has a leading dot for each level
    SUPER = enum.auto()  # what `super()` gives; its name is that of the method's first parameter


class Access(NamedTuple):
    """One step of a path: `.key` or `[key]`."""

    is_attribute: bool
    key: Any


class AccessPath(NamedTuple):
    """An expression such as `run.options["rate"]`."""

    root: Root
    name: str
    steps: tuple[Access, ...] = ()

    def attribute(self, name: str) -> AccessPath:
        return self._replace(steps=(*self.steps, Access(is_attribute=True, key=name)))

    def item(self, key: object) -> AccessPath:
        return self._replace(steps=(*self.steps, Access(is_attribute=False, key=key)))


class KnownConstant(NamedTuple):
    value: Any


StackOperand = AccessPath | KnownConstant | None  # None is any other value


class How(enum.Enum):
    """How the code uses the object at a path."""

    WHOLE = enum.auto()  # anything in it may be read or written
    IDENTITY = enum.auto()  # nothing in it is read
    TRUTH = enum.auto()
    ASSIGNED = enum.auto()  # the path itself is assigned or deleted
    ITEM_ASSIGNED = enum.auto()  # an item of it is assigned or deleted


class Use(NamedTuple):
    how: How
    path: AccessPath


class CallAccess(NamedTuple):
    """A call of the object at a path."""

    callee: AccessPath
    args: tuple[StackOperand, ...]
    kwargs: tuple[tuple[str, StackOperand], ...]


class Summary(NamedTuple):
    """What a piece of code does with its variables."""

    aliases: dict[str, AccessPath]  # the local variables that stand for a path, in the order of their assignments
    reassigned: frozenset[str]  # the local variables that may hold more than one value
    uses: tuple[Use | CallAccess, ...]
    attributes: frozenset[str]  # every attribute name that it reads, and its strings, which `getattr` may be given


_NO_SELF = KnownConstant(object())  # fills the other of the two slots that a callee takes on the stack
SUPER = AccessPath(Root.GLOBAL, "super")
OWN_CLASS = AccessPath(Root.LOCAL, "__class__")
_NO_EFFECT = {"RESUME", "NOP", "EXTENDED_ARG", "PRECALL", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN"}
_LOADS = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_STORES = {"STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF"}
_READERS_OF_NAMES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
# These replace their operands with one result, and leave the rest of the stack alone.
_ONE_RESULT = ("BINARY_", "UNARY_", "BUILD_", "FORMAT_", "COMPARE_OP", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")


class _Instruction(NamedTuple):
    name: str
    argument: Any
    original: dis.Instruction
    starts_block: bool

    @property
    def stack_effect(self) -> int:
        return dis.stack_effect(self.original.opcode, self.original.arg)


def nested_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def parameters(code: CodeType) -> tuple[str, ...]:
    count = code.co_argcount + code.co_kwonlyargcount
    for starred in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS):
        if code.co_flags & starred:
            count += 1
    return code.co_varnames[:count]


@functools.lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    return _Reader(code).summary()


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[_Instruction]:
    """Returns the instructions, with each fused pair of Python 3.13 and later split in two."""
    found = []
    for original in dis.get_instructions(code):
        if original.opname in _PAIRS:
            first, second = _PAIRS[original.opname]
            found.append(_Instruction(first, original.argval[0], original, original.is_jump_target))
            found.append(_Instruction(second, original.argval[1], original, False))
        else:
            found.append(_Instruction(original.opname, original.argval, original, original.is_jump_target))
    return found


def _assignments(code: CodeType) -> Iterator[str]:
    """Yields a variable's name for each instruction that assigns it, here or through `nonlocal`."""
    yield from (instruction.argument for instruction in _instructions(code) if instruction.name in _STORES)
    for inner in nested_code(code):
        if inner.co_freevars:
            yield from (name for name in _assignments(inner) if name in inner.co_freevars)


class _Reader:
    """Runs the instructions on a stack of paths. Below that stack lie values of which nothing is known."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.stack: list[StackOperand] = []
        self.uses: list[Use | CallAccess] = []
        self.aliases: dict[str, AccessPath] = {}
        self.keywords: tuple[str, ...] = ()
        self.given = (*parameters(code), *code.co_freevars)
        counts = collections.Counter([*self.given, *_assignments(code)])
        self.reassigned = frozenset(name for name, count in counts.items() if count > 1)

    def summary(self) -> Summary:
        for instruction in _instructions(self.code):
            if instruction.starts_block:
                self.forget_stack()
            if not (self.variable(instruction) or self.access(instruction) or self.other(instruction)):
                self.unknown(instruction)
        names = [each.argument for each in _instructions(self.code) if each.name in _READERS_OF_NAMES]
        attributes = frozenset(name for name in names if type(name) is str)
        distinct_uses = tuple(dict.fromkeys(self.uses))
        return Summary(self.aliases, self.reassigned, distinct_uses, attributes)

    def pop(self) -> StackOperand:
        return self.stack.pop() if self.stack else None

    def pop_many(self, count: int) -> list[StackOperand]:
        """Returns the top `count` operands, the deepest first."""
        operands = [self.pop() for _ in range(count)]
        operands.reverse()
        return operands

    def first_parameter(self, root: Root) -> AccessPath:
        return AccessPath(root, self.code.co_varnames[0] if self.code.co_argcount else "")

    def use(self, how: How, *operands: StackOperand) -> None:
        self.uses += [Use(how, operand) for operand in operands if isinstance(operand, AccessPath)]

    def forget_stack(self) -> None:
        self.use(How.WHOLE, *self.stack)
        self.stack.clear()

    def unknown(self, instruction: _Instruction) -> None:
        """Takes an instruction that is not known here to use the whole stack, and any variable that it names."""
        self.forget_stack()
        opcode = instruction.original.opcode
        if opcode in dis.haslocal or opcode in dis.hasfree:
            names = instruction.argument if isinstance(instruction.argument, tuple) else [instruction.argument]
            self.use(How.WHOLE, *[AccessPath(Root.LOCAL, name) for name in names])
        elif opcode in dis.hasname and instruction.name.startswith("LOAD_"):
            self.use(How.WHOLE, AccessPath(Root.GLOBAL, instruction.argument))

    def variable(self, instruction: _Instruction) -> bool:
        """Handles an instruction that loads or assigns a variable, and says whether it was one."""
        name = instruction.name
        argument = instruction.argument
        is_cell = name in _LOADS and argument in (*self.code.co_cellvars, *self.code.co_freevars)
        if name == "LOAD_CLOSURE" or is_cell:  # the nested code's own uses say what becomes of the variable
            self.stack.append(None)
        elif name in _LOADS or name == "LOAD_DEREF":
            self.stack.append(AccessPath(Root.LOCAL, argument))
        elif name == "LOAD_GLOBAL":
            if instruction.stack_effect == 2:
                self.stack.append(_NO_SELF)
            self.stack.append(AccessPath(Root.GLOBAL, argument))
        elif name in _STORES:
            self.assign_local(argument, self.pop() if name.startswith("STORE") else None)
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self.use(How.WHOLE, *self.pop_many(-instruction.stack_effect))
            self.use(How.ASSIGNED, AccessPath(Root.GLOBAL, argument))
        elif name == "IMPORT_NAME":
            level, names = self.pop_many(2)
            assert isinstance(level, KnownConstant) and isinstance(names, KnownConstant)
            module = argument if names.value else argument.partition(".")[0]
            self.stack.append(AccessPath(Root.MODULE, "." * level.value + module))
        else:
            return False
        return True

    def assign_local(self, name: str, value: StackOperand) -> None:
        if name in self.code.co_freevars:
            self.use(How.ASSIGNED, AccessPath(Root.LOCAL, name))
        if isinstance(value, AccessPath) and name not in self.reassigned and self.is_known_by_now(value):
            self.aliases[name] = value
        else:
            self.use(How.WHOLE, value)

    def is_known_by_now(self, path: AccessPath) -> bool:
        """Whether the path's root has been assigned yet. In a loop, a variable may be read above its assignment."""
        return path.root is not Root.LOCAL or path.name in self.given or path.name in self.aliases

    def access(self, instruction: _Instruction) -> bool:
        """Handles an instruction that reads or assigns an attribute or an item, and says whether it was one."""
        name = instruction.name
        if name == "LOAD_SUPER_ATTR" and self.stack[-3:] == [SUPER, OWN_CLASS, self.first_parameter(Root.LOCAL)]:
            self.pop_many(3)
            self.stack.append(self.first_parameter(Root.SUPER).attribute(instruction.argument))
            if instruction.stack_effect == -1:
                self.stack.append(_NO_SELF)
        elif name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
            holder = self.pop()
            if name == "IMPORT_FROM":
                self.stack.append(holder)
            self.stack.append(holder.attribute(instruction.argument) if isinstance(holder, AccessPath) else None)
            if name != "IMPORT_FROM" and instruction.stack_effect == 1:
                self.stack.append(_NO_SELF)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.original.argrepr == "[]"):
            holder, key = self.pop_many(2)
            if isinstance(holder, AccessPath) and isinstance(key, KnownConstant):
                self.stack.append(holder.item(key.value))
            else:
                self.use(How.WHOLE, holder, key)
                self.stack.append(None)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            *values, holder = self.pop_many(-instruction.stack_effect)
            self.use(How.WHOLE, *values)
            if isinstance(holder, AccessPath):
                self.use(How.ASSIGNED, holder.attribute(instruction.argument))
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *values, holder, key = self.pop_many(-instruction.stack_effect)
            self.use(How.WHOLE, *values, key)
            self.use(How.ITEM_ASSIGNED, holder)
        else:
            return False
        return True

    def other(self, instruction: _Instruction) -> bool:
        """Handles calls, tests and the instructions that only arrange the stack, and says whether it was one."""
        name = instruction.name
        argument = instruction.argument
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self.stack.append(KnownConstant(argument))
        elif name == "PUSH_NULL":
            self.stack.append(_NO_SELF)
        elif name == "KW_NAMES":
            self.keywords = self.code.co_consts[instruction.original.arg or 0]
        elif name == "CALL":
            self.call(argument)
        elif name == "CALL_KW" and self.stack and isinstance(keywords := self.stack[-1], KnownConstant):
            self.keywords = keywords.value
            self.pop()
            self.call(argument)
        elif name == "COPY":
            operands = self.pop_many(argument)
            self.stack += [*operands, operands[0]]
        elif name == "SWAP":
            deepest, *between, top = self.pop_many(argument)
            self.stack += [top, *between, deepest]
        elif name == "POP_TOP":
            self.use(How.IDENTITY, self.pop())
        elif name == "IS_OP":
            self.use(How.IDENTITY, *self.pop_many(2))
            self.stack.append(None)
        elif name in ("TO_BOOL", "UNARY_NOT"):
            self.use(How.TRUTH, self.pop())
            self.stack.append(None)
        elif name.startswith("POP_JUMP_"):
            self.use(How.IDENTITY if name.endswith("NONE") else How.TRUTH, self.pop())
            self.forget_stack()
        elif name == "CONTAINS_OP":
            key, holder = self.pop_many(2)
            if isinstance(holder, AccessPath):
                self.uses.append(CallAccess(holder.attribute("__contains__"), (key,), ()))
            else:
                self.use(How.WHOLE, key)
            self.stack.append(None)
        elif name.startswith(_ONE_RESULT):
            self.use(How.WHOLE, *self.pop_many(1 - instruction.stack_effect))
            self.stack.append(None)
        else:
            return name in _NO_EFFECT
        return True

    def call(self, count: int) -> None:
        first, second, *operands = self.pop_many(count + 2)
        # A callee and its `self` take two slots, in an order that depends on Python's version.
        if first is _NO_SELF:
            callee = second
        elif second is _NO_SELF:
            callee = first
        else:
            callee = None
        if callee == SUPER and not operands:
            self.stack.append(self.first_parameter(Root.SUPER))
            return
        if isinstance(callee, AccessPath):
            positional = count - len(self.keywords)
            named = zip(self.keywords, operands[positional:])
            self.uses.append(CallAccess(callee, tuple(operands[:positional]), tuple(named)))
        else:
            self.use(How.WHOLE, first, second, *operands)
        self.keywords = ()
        self.stack.append(None)
