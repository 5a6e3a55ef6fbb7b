"""Decides whether two runs agree, and writes the report."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xtensor._verdict.demands import Demands, strictest
from xtensor._verdict.elements import NON_FINITE, bits_differ, identical, largest_difference
from xtensor._verdict.faults import fault_at
from xtensor._verdict.live import LiveRun
from xtensor._verdict.report import Difference, Report
from xtensor._verdict.run import Run
from xtensor._verdict.search import BlameSearch
from xtensor.errors import RecordError

_REORDERED = (
    "On {}, reading the results of ops changed the order of some sums. Each op was checked in that run, and the plain "
    "run is as close to it as other orders allow."
)


def _require_same_work(a: Run, b: Run) -> None:
    if a.fingerprint != b.fingerprint:
        raise RecordError(
            f"[compare] {a.origin.label} and {b.origin.label} did not run the same computation: {a.name} and {b.name} "
            "differ in their ops, shapes or dtypes. Record both with the same function and the same xtensor version."
        )
    if not identical(a.inputs, b.inputs):
        raise RecordError(
            f"[compare] {a.origin.label} and {b.origin.label} ran {a.name} on different inputs or captured tensors. "
            "Make them the same on both sides, for example with a seeded NumPy generator."
        )


def _make_labels_distinct(a: Run, b: Run) -> None:
    if a.origin.label == b.origin.label:
        for n, run in enumerate((a, b), 1):
            run.origin = dataclasses.replace(run.origin, label=f"{run.origin.label} (side {n})")


def _differences(search: BlameSearch, demands: Demands) -> tuple[Difference | None, list[Difference]]:
    """Returns the first difference that counts under `demands`, and the first difference of each kind."""
    differences = search.first_of_each_kind()
    first = next((each for each in differences if demands.counts(each.kind)), None)
    if first is None or first.kind == "unchecked":
        first = search.beyond(demands) or first
    if first is None:
        return None, differences
    others = [each for each in differences if each.kind != first.kind]
    return first, sorted([first, *others], key=lambda each: each.kind not in NON_FINITE)


def decide(a: Run, b: Run, demands: Demands, notes: Sequence[str] = ()) -> Report:
    """Compares two runs. If nothing is demanded, the demands that the runs were recorded with hold."""
    _require_same_work(a, b)
    recorded = [run for run in (a, b) if not isinstance(run, LiveRun)]
    if demands == Demands():
        demands = strictest([run.demands for run in recorded])
    _make_labels_distinct(a, b)

    pairs = dict(zip(a.outputs, zip(a.outputs.values(), b.outputs.values())))
    largest = {name: largest_difference(*pair) for name, pair in pairs.items()}
    unequal = {}
    for name, (x, y) in pairs.items():
        wrong = bits_differ(x, y)
        if wrong.any():
            unequal[name] = fault_at(wrong, {a.origin.label: x, b.origin.label: y})
    if not unequal:
        return Report(a.name, (a.origin, b.origin), first=None, outputs={}, notes=tuple(notes), largest=largest)

    # A live side can do a narrower search, unless the outputs are too far apart and so need explaining anyway.
    has_live_side = len(recorded) < 2
    too_far_apart = demands.exact or any(demands.exceeded(*pair) for pair in pairs.values())
    only_non_finite = demands.only_non_finite and has_live_side and not too_far_apart
    search = BlameSearch(a, b, only_non_finite)
    first, differences = _differences(search, demands)
    reordered = [_REORDERED.format(label) for label, survey in zip(search.labels, search.surveys) if survey.reordered]
    return Report(
        function=a.name,
        sides=(a.origin, b.origin),
        first=first,
        outputs=unequal,
        notes=(*notes, *reordered),
        differences=tuple(differences),
        largest=largest,
        only_non_finite=only_non_finite,
    )
