"""Splits PTX into functions, declarations and statements."""

from __future__ import annotations

import re
from typing import NamedTuple

from xtensor.errors import SimulationError

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEADER = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*\(([^)]*)\)[^{;]*([{;])")
_BRACE = re.compile(r"[{}]")
# A brace that opens a statement is a scope's. Those of a vector are inside one.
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


class Function(NamedTuple):
    results: list[str]
    parameters: list[str]
    body: str

    def statements(self) -> list[Statement]:
        found, at = [], 0
        while match := _STATEMENT.match(self.body, at):
            brace, label, negated, guard, mnemonic, rest = match.groups()
            found.append(
                Statement(mnemonic, rest, guard, bool(negated)) if mnemonic else Statement(brace or ":", label)
            )
            at = match.end()
        if unread := self.body[at:].strip():
            raise SimulationError(f"The simulator cannot read the PTX `{unread[:60]}`.")
        return found


class Module(NamedTuple):
    functions: dict[str, Function]
    variables: list[Variable]


def variables_in(text: str) -> list[Variable]:
    found = []
    for space, bits, name, count, initial in (match.groups() for match in _VARIABLE.finditer(text)):
        width = int(bits) // 8
        contents = b"".join(number(x).to_bytes(8, "little")[:width] for x in initial.split(",")) if initial else b""
        found.append(Variable(space, name, None if count == "" else width * int(count or 1), contents))
    return found


def number(text: str) -> int:
    """The 64 bits of an immediate."""
    text = text.strip()
    try:
        value = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)
    except ValueError:
        raise SimulationError(f"The simulator cannot read the PTX `{text}` as a number.") from None
    return value % 2**64


def parse(text: str) -> Module:
    text = _COMMENT.sub("", text)
    functions, outside, at = {}, "", 0
    while header := _HEADER.search(text, at):
        outside += text[at : header.start()]
        at = header.end()
        if header[4] == "{":
            depth = 1
            for brace in _BRACE.finditer(text, at):
                depth += 1 if brace[0] == "{" else -1
                if depth == 0:
                    break
            results, parameters = (re.findall(r"([\w$]+)(?:\[\d+\])?\s*(?:,|$)", header[n] or "") for n in (1, 3))
            functions[header[2]], at = Function(results, parameters, text[at : brace.start()]), brace.end()
    return Module(functions, variables_in(outside + text[at:]))
