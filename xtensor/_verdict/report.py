"""What `compare` returns."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Sequence

from xtensor._checks.sites import Site, located
from xtensor._sides.provenance import Provenance
from xtensor._verdict.faults import Example, Fault

_JSON_VERSION = 1
_OUTPUTS_WITH_EXAMPLE = 4


@dataclasses.dataclass(frozen=True)
class Difference:
    """The op where two sides part.

    `kind` is "nan", "inf", "signed_zero", "subnormal", "value", "rounding" or "unchecked". `count` of its `size`
    elements differ; both are None where a record does not hold the op's values. `side` names the side that is outside
    the op's bound, if one is, and `fused` says that it is so only when compiled with its neighbours. A `backward` op
    has the line of its forward op. `iteration` is that of the innermost loop, and `turns` lists every enclosing loop
    and branch. `output` is the path of an output whose NaN or infinities differ because of this op.
    `module` is the path of the PyTorch module that holds the op, if there is one.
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
    output: str | None = None
    module: str = ""

    def __str__(self) -> str:
        site = Site(self.op, self.filename, self.lineno, self.text, self.backward, self.module)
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
        if self.kind == "unchecked":
            lines.append(
                "  Sums change their order whenever they are observed, so the fused ops here were not checked."
            )
            lines.append('  Compare a smaller part, withdraw `nondeterministic`, or ask only for kinds=("nan", "inf").')
        if self.output is not None:
            value = "a NaN" if self.kind == "nan" else "an infinity"
            lines.append(f"  As a result only one side has {value} in {self.output}.")
        return "\n".join(lines + example_lines(self.examples))


def example_text(example: Example) -> str:
    place = f"at {list(example.index)}: " if example.index else ""
    inputs = f"inputs {', '.join(example.inputs)} -> " if example.inputs else ""
    outputs = "; ".join(f"{label}: {value}" for label, value in example.outputs.items())
    return place + inputs + outputs


def example_lines(examples: Sequence[Example]) -> list[str]:
    return [f"    {example_text(example)}" for example in examples]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The verdict of a comparison. `first` is None if the sides agree.

    `differences` has the first of each kind, NaN and infinity first, whether or not `kinds` lets it count.
    `only_non_finite` says that no other kind than those two was searched for. `outputs` describes those whose bits
    differ, and `largest` gives the largest difference of every output.
    """

    function: str
    sides: tuple[Provenance, Provenance]
    first: Difference | None
    outputs: dict[str, Fault]
    notes: tuple[str, ...] = ()
    differences: tuple[Difference, ...] = ()
    largest: dict[str, float] = dataclasses.field(default_factory=dict)
    only_non_finite: bool = False

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def to_json(self) -> str:
        """The whole report, as JSON text."""
        largest = {name: gap if math.isfinite(gap) else "inf" for name, gap in self.largest.items()}
        fields = {"version": _JSON_VERSION, "ok": self.ok, **dataclasses.asdict(self), "largest": largest}
        return json.dumps(fields, indent=2)

    def _headline(self) -> str:
        subject = f"{self.function}: {self.sides[0].label} and {self.sides[1].label}"
        if self.first is not None:
            return f"{subject} differ."
        if self.differences or self.only_non_finite:
            return f"{subject} agree in the kinds that were asked about."
        if self.outputs:
            return f"{subject} agree: every op is within its bound."
        return f"{subject} agree bit for bit."

    def _output_lines(self) -> list[str]:
        lines = []
        furthest_first = sorted(self.outputs, key=lambda name: -self.largest[name])
        for n, name in enumerate(furthest_first):
            fault = self.outputs[name]
            elements = f"{fault.count} of {fault.size} {fault.dtype} elements"
            lines.append(f"{name}: {elements} have other bits. The largest difference is {self.largest[name]:.3g}.")
            if n < _OUTPUTS_WITH_EXAMPLE:
                lines += example_lines(fault.examples[:1])
        return lines

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.first is not None:
            lines.append(str(self.first))
        lines += [str(each) for each in self.differences if each is not self.first]
        lines += self._output_lines()
        lines += self.notes
        for side in self.sides:
            lines += side.caveats
        return "\n".join(lines)

    __repr__ = __str__
