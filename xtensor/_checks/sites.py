"""Where an op was written, and which turn of which loops it ran in."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from lowering.ir.graph import Node
from lowering.ir.source import Source
from xtensor.errors import XtensorError

SITE = "\0"  # a placeholder that no source line or argument's name can contain


@dataclasses.dataclass(frozen=True)
class Site:
    """An op and its line. A `backward` op has the line of the op that it differentiates."""

    op: str
    filename: str
    lineno: int
    text: str
    backward: bool
    module: str = ""

    @classmethod
    def at(cls, op: str, source: Source) -> Site:
        return cls(op, source.filename, source.lineno, source.text, source.backward, source.module)

    @classmethod
    def of(cls, node: Node, otherwise: Source) -> Site:
        return cls.at(node.instruction.op.name, node.source or otherwise)

    def __str__(self) -> str:
        subject = f"{self.op} in the gradient of the op" if self.backward else self.op
        module = f", in the module {self.module}" if self.module else ""
        return f"{subject} at {self.filename}:{self.lineno}{module}"


def located(site: Site, turns: Sequence[tuple[Site, int]]) -> list[str]:
    """Returns the indented lines that follow a message about `site`: its source, then its loops from the inside out."""
    lines = [f"    {site.text}"] if site.text else []
    for around, number in reversed(turns):
        what = "branch {} of the cond or switch" if around.op == "switch" else "iteration {} of the loop"
        lines.append(f"  in {what.format(number)} at {around.filename}:{around.lineno}")
    return lines


def iteration_of(turns: Sequence[tuple[Site, int]]) -> int | None:
    """Returns the iteration of the innermost loop, or None outside any loop."""
    return next((number for around, number in reversed(turns) if around.op != "switch"), None)


class Origin(NamedTuple):
    """Where something went wrong. In `story`, `SITE` stands for `site`.

    `turns` holds the enclosing loops and branches from the outside in, each with the number of its iteration or branch.
    """

    story: str
    site: Site
    turns: tuple[tuple[Site, int], ...] = ()
    detail: str = ""

    def error(self, kind: type[XtensorError], opening: str = "") -> XtensorError:
        """Returns an error whose `op`, `filename`, `lineno`, `module` and `iteration` are this origin's."""
        error = kind(f"{opening}{self}")
        site = self.site
        if (error.filename, error.lineno) == (site.filename, site.lineno):
            error._where = ""  # the story has quoted this line
        vars(error).update(
            op=site.op,
            filename=site.filename,
            lineno=site.lineno,
            module=site.module,
            iteration=iteration_of(self.turns),
        )
        return error

    def __str__(self) -> str:
        lines = [self.story.replace(SITE, str(self.site)), *located(self.site, self.turns)]
        if self.detail:
            lines.append(f"  {self.detail}")
        return "\n".join(lines)
