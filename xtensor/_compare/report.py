"""What `compare` returns."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from xtensor._compare.judge import Example, Fault
from xtensor._compare.sides import Provenance
from xtensor._core.sites import Site, located

_JSON_VERSION = 1
_SHOWN_OUTPUTS = 8


@dataclasses.dataclass(frozen=True)
class Difference:
    """The op where two sides part.

    `kind` is "nan", "inf", "signed_zero", "subnormal", "value" or "rounding". `count` of its `size` elements differ;
    both are None where a record does not hold the op's values. `side` names the side that is outside the op's bound,
    if one is, and `fused` says that it is so only when compiled with its neighbours. A `backward` op has the line of
    its forward op. `iteration` is that of the innermost loop, and `turns` lists every enclosing loop and branch.
    """

    op: str
    filename: str
    lineno: int
    text: str
    backward: bool
    kind: str
    side: str | None
    fused: bool
    iteration: int | None
    turns: tuple[tuple[Site, int], ...]
    dtype: str | None = None
    count: int | None = None
    size: int | None = None
    examples: tuple[Example, ...] = ()

    def __str__(self) -> str:
        site = Site(self.op, self.filename, self.lineno, self.text, self.backward)
        lines = [f"First difference ({self.kind}): {site}", *located(site, self.turns)]
        elements = f"{self.count} of {self.size} {self.dtype} elements"
        if self.side is not None:
            lines.append(f"  {elements} are outside this op's bound on {self.side}.")
        elif self.count is not None:
            lines.append(f"  {elements} differ.")
        if self.fused:
            lines.append("  That happens only when the op is fused with its neighbours or rewritten.")
        if self.kind == "rounding":
            lines.append("  Every op is within its bound. Here legal rounding first changes the outcome.")
        return "\n".join(lines + example_lines(self.examples))


def example_lines(examples: Sequence[Example]) -> list[str]:
    lines = []
    for example in examples:
        inputs = f"inputs {', '.join(example.inputs)} -> " if example.inputs else ""
        outputs = "; ".join(f"{who}: {value}" for who, value in example.outputs.items())
        lines.append(f"    {f'at {list(example.index)}: ' * bool(example.index)}{inputs}{outputs}")
    return lines


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict of a comparison. `first` is None if the sides agree. `outputs` describes those whose bits differ."""

    function: str
    sides: tuple[Provenance, Provenance]
    first: Difference | None
    outputs: dict[str, Fault]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        """The whole report, as JSON text."""
        return json.dumps({"version": _JSON_VERSION, "ok": self.ok} | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        subject = f"{self.function}: {self.sides[0].label} and {self.sides[1].label}"
        if self.first is not None:
            lines = [f"{subject} differ.", str(self.first)]
        else:
            lines = [f"{subject} agree{': every op is within its bound' if self.outputs else ' bit for bit'}."]
        for name, fault in list(self.outputs.items())[:_SHOWN_OUTPUTS]:
            lines.append(f"{name}: {fault.count} of {fault.size} {fault.dtype} elements have other bits.")
            lines += example_lines(fault.examples[:1])
        if len(self.outputs) > _SHOWN_OUTPUTS:
            lines.append(f"So do {len(self.outputs) - _SHOWN_OUTPUTS} more outputs.")
        return "\n".join([*lines, *self.notes, *self.sides[0].caveats, *self.sides[1].caveats])

    __repr__ = __str__
