"""Source locations, kept as raw code offsets until someone reads them."""

from __future__ import annotations

import linecache
from types import CodeType


class Source:
    """Where an op was written. A backward op carries its forward op's line."""

    __slots__ = ("backward", "code", "offset")

    def __init__(self, code: CodeType, offset: int, backward: bool = False) -> None:
        self.code = code
        self.offset = offset
        self.backward = backward

    @property
    def filename(self) -> str:
        return self.code.co_filename

    @property
    def lineno(self) -> int:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end and line)
        return next(lines, self.code.co_firstlineno)

    @property
    def text(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    def as_backward(self) -> Source:
        return Source(self.code, self.offset, True)

    def quoted(self) -> str:
        return f"{self}: {self.text}" if self.text else str(self)

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}"
