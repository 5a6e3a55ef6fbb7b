"""What `xtensor diff` finds: an outcome for each cell of a conformance grid, or for each recorded function."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from xtensor._base.files import user_path
from xtensor._conformance import recorded as grids
from xtensor._conformance.cell import Cell
from xtensor._conformance.recorded import Conformance
from xtensor._records.archive import SUFFIX, read_record
from xtensor._sides.side import Provenance
from xtensor._verdict import recorded as functions
from xtensor._verdict.demands import ALL_KINDS, Demands
from xtensor._verdict.judge import bits_differ, fault_at
from xtensor._verdict.report import example_lines, example_text
from xtensor._verdict.run import Run
from xtensor._verdict.verdict import decide
from xtensor.errors import RecordError

_READERS: dict[str, Any] = {functions.KIND: functions.read_run, grids.KIND: grids.read_conformance}
_UNMATCHED = ("missing", "incomparable")
_ORDER = (*ALL_KINDS, "unchecked", "error", *_UNMATCHED)
_NOBODY = Provenance("no record", "none could be read", {})


class Status(enum.Enum):
    IDENTICAL = "identical"
    WITHIN_BOUNDS = "within bounds"
    DIFFERS = "different"


class Outcome(NamedTuple):
    row: str
    column: str
    status: Status
    kind: str = ""
    elements: str = ""
    summary: str = ""
    detail: str = ""
    also: tuple[str, ...] = ()  # further kinds that count

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind, *self.also) if self.kind else ()


@dataclasses.dataclass
class Diff:
    sides: tuple[Provenance, Provenance]
    outcomes: list[Outcome]
    left_out: int = 0
    is_grid: bool = False

    @property
    def differences(self) -> list[Outcome]:
        found = [outcome for outcome in self.outcomes if outcome.status is Status.DIFFERS]
        return sorted(found, key=lambda outcome: _ORDER.index(outcome.kind))

    @property
    def by_kind(self) -> dict[str, int]:
        counts = {kind: sum(kind in outcome.kinds for outcome in self.outcomes) for kind in _ORDER}
        return {kind: count for kind, count in counts.items() if count}

    @property
    def tally(self) -> str:
        counts = [f"{sum(o.status is status for o in self.outcomes)} {status.value}" for status in Status]
        return ", ".join(counts + [f"{self.left_out} not on both sides"] * bool(self.left_out))


def diff_paths(a: Path, b: Path, common: bool, demands: Demands) -> Diff:
    for path in (a, b):
        if not user_path(path).exists():
            raise RecordError(f"Cannot read {path}: No such file or directory.")
    if a.is_dir() and b.is_dir():
        diff = _diff_folders(a, b, demands)
    else:
        first, second = read_record(a, _READERS), read_record(b, _READERS)
        if isinstance(first, Conformance) and isinstance(second, Conformance):
            diff = _diff_grids(first, second, demands)
        elif isinstance(first, Run) and isinstance(second, Run):
            outcome = _function_outcome(first.name, first, second, demands)
            diff = Diff((first.origin, second.origin), [outcome])
        else:
            raise RecordError(
                f"Of {a} and {b}, one is a conformance record and one is of a function. Give two of one kind."
            )
    if common:
        kept = [outcome for outcome in diff.outcomes if outcome.kind not in _UNMATCHED]
        diff.outcomes, diff.left_out = kept, len(diff.outcomes) - len(kept)
    if not diff.outcomes:
        raise RecordError("The two sides have no work in common. Give two records, or folders, of the same work.")
    return diff


def _failure(row: str, column: str, kind: str, summary: str, more: str = "") -> Outcome:
    return Outcome(row, column, Status.DIFFERS, kind, "", summary, f"{row}: {summary}. {more}".strip())


def _missing(row: str, column: str, on_first: bool) -> Outcome:
    return _failure(row, column, "missing", f"only {'A' if on_first else 'B'} has it", "Record it, or pass --common.")


def _function_outcome(name: str, first: Run, second: Run, demands: Demands) -> Outcome:
    try:
        report = decide(first, second, demands)
    except RecordError as error:
        return _failure(name, "result", "incomparable", "the records are not of the same work", error.args[0])
    found = report.first
    if found is None:
        return Outcome(name, "result", Status.WITHIN_BOUNDS if report.outputs else Status.IDENTICAL, detail=str(report))
    elements = "" if found.count is None else f"{found.count} of {found.size}"
    summary = f"{found.op} at {found.filename}:{found.lineno}"
    also = tuple(each.kind for each in report.differences if each is not found and demands.counts(each.kind))
    return Outcome(name, "result", Status.DIFFERS, found.kind, elements, summary, str(report), also)


def _joined(earlier: Provenance, latest: Provenance) -> Provenance:
    """A folder's side keeps the caveats of all its records."""
    named = earlier if earlier.simulated and not latest.simulated else latest
    return dataclasses.replace(named, modelled=tuple(sorted({*earlier.modelled, *latest.modelled})))


def _diff_folders(a: Path, b: Path, demands: Demands) -> Diff:
    def by_test(folder: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in sorted(folder.glob(f"*{SUFFIX}")):
            found.setdefault(path.stem.partition("@")[0], []).append(path)  # the device follows the @
        return found

    first, second = by_test(a), by_test(b)
    diff = Diff((_NOBODY, _NOBODY), [])
    for name in sorted({*first, *second}):
        if name not in first or name not in second:
            diff.outcomes.append(_missing(name, "result", name in first))
        for pair in itertools.product(first.get(name, ()), second.get(name, ())):
            row = name if len(first[name]) == len(second[name]) == 1 else f"{pair[0].stem} and {pair[1].stem}"
            try:
                ours, theirs = (read_record(path, {functions.KIND: functions.read_run}) for path in pair)
            except RecordError as error:
                diff.outcomes.append(_failure(row, "result", "error", "a record cannot be read", error.args[0]))
            else:
                diff.outcomes.append(_function_outcome(row, ours, theirs, demands))
                diff.sides = _joined(diff.sides[0], ours.origin), _joined(diff.sides[1], theirs.origin)
    return diff


def _diff_grids(a: Conformance, b: Conformance, demands: Demands) -> Diff:
    first, second = ({(cell.name, cell.dtype): cell for cell in run.cells} for run in (a, b))
    outcomes = [
        _cell_outcome(first[key], second[key], demands)
        if key in first and key in second
        else _missing(*key, key in first)
        for key in first | second
    ]
    return Diff((a.origin, b.origin), outcomes, is_grid=True)


def _cell_outcome(a: Cell, b: Cell, demands: Demands) -> Outcome:
    types = [[(array.shape, array.dtype) for array in cell.outputs] for cell in (a, b)]
    if a.inputs != b.inputs or not (a.error or b.error or types[0] == types[1]):
        return _failure(a.name, a.dtype, "incomparable", "the inputs differ", "Record both with one xtensor version.")
    for side, cell in zip("AB", (a, b)):
        if cell.error:
            return _failure(a.name, a.dtype, "error", f"{side} could not run it", cell.error)
    masks = [bits_differ(x, y) for x, y in zip(a.outputs, b.outputs)]
    unequal = [fault_at(mask, {"A": x, "B": y}) for mask, x, y in zip(masks, a.outputs, b.outputs) if mask.any()]
    if not unequal:
        return Outcome(a.name, a.dtype, Status.IDENTICAL)
    elements = f"{sum(fault.count for fault in unequal)} of {sum(mask.size for mask in masks)}"
    lines: list[str] = []
    summaries: dict[str, str] = {}
    for side, cell in zip("AB", (a, b)):
        for op, fault in cell.faults:
            lines.append(f"On {side}, {fault.count} results of {op} are outside its bound ({fault.kind}).")
            lines += example_lines(fault.examples)
            if demands.counts(fault.kind):
                summaries.setdefault(fault.kind, f"{op}: " * (op != cell.name) + example_text(fault.examples[0]))
    lines += [f"{elements} stored elements have other bits.", *example_lines(unequal[0].examples)]
    if demands.exact and not summaries:
        summaries[unequal[0].kind] = example_text(unequal[0].examples[0])
    kind, *also = sorted(summaries, key=_ORDER.index) or [""]
    status = Status.DIFFERS if kind else Status.WITHIN_BOUNDS
    return Outcome(a.name, a.dtype, status, kind, elements, summaries.get(kind, ""), "\n".join(lines), tuple(also))
