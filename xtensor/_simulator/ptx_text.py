"""Splits PTX into functions, declarations and statements."""

from __future__ import annotations

import re
from typing import NamedTuple

from xtensor._transforms.custom_kernel import PTX_COMMENT
from xtensor.errors import SimulationError

_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*([{;])")
_BRACE = re.compile(r"[{}]")
# A brace at the start of a statement belongs to a scope. The braces of a vector are inside a statement.
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):(?!:)|(?:@(!?)([%\w$]+)\s+)?([.\w:]+)([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|\[[^\]]*\]|[^,\s]+")
_VARIABLE = re.compile(
    r"\.(global|const|shared|local|param)\s+(?:\.align \d+\s+)?\.[a-z]+(\d+)\s+([\w$]+)(?:\s*\[(\d*)\])?"
    r"(?:\s*=\s*\{?([^;}]*))?"
)


class Statement(NamedTuple):
    """An instruction or a directive. A label has the mnemonic ":", and a scope's ends are "{" and "}"."""

    mnemonic: str
    rest: str = ""
    guard: str | None = None
    negated: bool = False

    @property
    def operands(self) -> list[str]:
        return _OPERAND.findall(self.rest)

    def __str__(self) -> str:
        return " ".join(f"{self.mnemonic} {self.rest}".split())


class Variable(NamedTuple):
    space: str
    name: str
    size: int | None  # in bytes; None for shared memory whose size the launch gives
    contents: bytes


class PtxFunction(NamedTuple):
    results: list[str]
    parameters: list[str]
    body: str

    def statements(self) -> list[Statement]:
        found = []
        at = 0
        while match := _STATEMENT.match(self.body, at):
            brace, label, negated, guard, mnemonic, rest = match.groups()
            if mnemonic:
                found.append(Statement(mnemonic, rest, guard, bool(negated)))
            else:
                found.append(Statement(brace or ":", label))
            at = match.end()
        if unread := self.body[at:].strip():
            raise SimulationError(f"The simulator cannot read the PTX `{unread[:60]}`.")
        return found


class PtxModule(NamedTuple):
    functions: dict[str, PtxFunction]
    variables: list[Variable]


def variables_in(text: str) -> list[Variable]:
    found = []
    for match in _VARIABLE.finditer(text):
        space, bits, name, count, initial = match.groups()
        width = int(bits) // 8
        values = initial.split(",") if initial else []
        contents = b"".join(number(x).to_bytes(8, "little")[:width] for x in values)
        size = None if count == "" else width * int(count or 1)
        found.append(Variable(space, name, size, contents))
    return found


def number(text: str) -> int:
    """Returns the 64 bits of an immediate."""
    text = text.strip()
    is_float = text[:2].lower() in ("0f", "0d")  # its bits follow, in hexadecimal
    try:
        value = int(text[2:], 16) if is_float else int(text.rstrip("U"), 0)
    except ValueError:
        raise SimulationError(f"The simulator cannot read the PTX `{text}` as a number.") from None
    return value % 2**64


def _end_of_body(text: str, start: int) -> int:
    """Returns the position of the brace that closes the body which begins at `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            break
    return brace.start()


def _names_in(declarations: str | None) -> list[str]:
    return re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", declarations or "")


def parse(text: str) -> PtxModule:
    text = PTX_COMMENT.sub("", text)
    functions = {}
    outside = ""  # the text between the functions, which declares the module's variables
    at = 0
    while header := _HEADER.search(text, at):
        results, name, parameters, ending = header.groups()
        outside += text[at : header.start()]
        at = header.end()
        if ending == "{":  # a definition, and not just a declaration
            end = _end_of_body(text, at)
            functions[name] = PtxFunction(_names_in(results), _names_in(parameters), text[at:end])
            at = end + 1
    return PtxModule(functions, variables_in(outside + text[at:]))
