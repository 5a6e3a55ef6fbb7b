"""Turns the arguments of `compare` and `record` into runs."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from lowering.fast_math import Policy
from xtensor import _pjrt
from xtensor._base.arrays import is_inexact
from xtensor._compare.choice import side_for
from xtensor._compare.suite_records import note_simulated
from xtensor._compare.target import Target, parse_settings
from xtensor._core.state import local
from xtensor._records.archive import read_record, require_writable
from xtensor._reference.table import finite_size
from xtensor._sides.side import Side
from xtensor._sides.subject import Subject
from xtensor._verdict.demands import Demands
from xtensor._verdict.elements import identical, outside
from xtensor._verdict.live import LiveRun
from xtensor._verdict.recorded import KIND, RecordedRun, read_run, write_run
from xtensor._verdict.report import Report
from xtensor._verdict.run import Run
from xtensor._verdict.verdict import decide
from xtensor.errors import ArgumentError

_SIDES = 'A side is a device, "cuda-sim", "reference", an xt.Target or the path of a record'
_ROUNDED_INPUTS = "The inputs differ from the recorded ones in their last digits, so the recorded ones were used."
_INPUT_SLACK = 64  # in eps; enough for the rounding of a random draw or an initializer
_LIVE_SIDE_NAME = re.compile(r"reference|(cpu|cuda)(:\d+)?|cuda-sim(:\w*)?")


class _LiveSide(NamedTuple):
    """A side that runs the function in this process, and the policy that the function is traced under for it."""

    side: Side
    policy: Policy


def _live_side(spec: object, all_specs: Sequence[object] = ()) -> _LiveSide:
    changes: dict[str, Any] = {}
    if any(isinstance(other, Target) and other.reproducible for other in all_specs):
        changes["reproducible"] = True
    device = spec
    if isinstance(spec, Target):
        changes |= parse_settings(spec)
        device = spec.device
    policy = local.state.settings.replace(**changes).policy
    return _LiveSide(side_for(device, policy), policy)


def _resolve(spec: object, all_specs: Sequence[object]) -> _LiveSide | RecordedRun:
    """Turns one item of `on=` into a side, or reads the record that it names."""
    names_a_side = type(spec) is str and _LIVE_SIDE_NAME.fullmatch(spec)
    if names_a_side or isinstance(spec, Target | _pjrt.Device):
        return _live_side(spec, all_specs)
    if not isinstance(spec, str | os.PathLike):
        raise ArgumentError(f"[compare] {_SIDES}, not {spec!r}.")
    if isinstance(spec, str) and spec.isalnum() and not os.path.exists(spec):
        raise ArgumentError(f'[compare] {spec!r} is neither "cpu", "cuda" nor a file. {_SIDES}.')
    run = read_record(spec, {KIND: read_run})
    run.origin = dataclasses.replace(run.origin, label=f"{run.origin.label} (recorded)")
    return run


def compare(f: Callable[..., Any], args: Sequence[Any], on: object, demands: Demands) -> Report:
    if not isinstance(on, tuple | list) or len(on) != 2:
        raise ArgumentError(f'[compare] on= takes two sides, such as ("cpu", "cuda"), not {on!r}. {_SIDES}.')
    sides = [_resolve(spec, on) for spec in on]
    recorded = next((side for side in sides if isinstance(side, RecordedRun)), None)
    subjects: dict[Policy, Subject] = {}  # sides with one policy share one trace
    runs: list[Run] = []
    notes = []
    for side in sides:
        if isinstance(side, RecordedRun):
            runs.append(side)
            continue
        if side.policy not in subjects:
            subjects[side.policy] = Subject("compare", f, args, side.policy)
        subject = subjects[side.policy]
        if recorded and _differs_by_rounding(subject, recorded):
            subject = subject.with_inputs(recorded.inputs)
            notes.append(_ROUNDED_INPUTS)
        runs.append(LiveRun(subject, side.side))
    report = decide(runs[0], runs[1], demands, notes)
    note_simulated(report.sides)
    return report


def _nearly_equal(ours: np.ndarray, recorded: np.ndarray) -> bool:
    if not is_inexact(ours) or ours.size == 0:
        return identical([ours], [recorded])
    slack = _INPUT_SLACK if ours.dtype.itemsize > 2 else 1
    tolerance = slack * float(ml_dtypes.finfo(ours.dtype).eps) * finite_size(recorded)
    return not outside(ours, recorded, tolerance + np.mean(tolerance)).any()


def _differs_by_rounding(subject: Subject, recorded: Run) -> bool:
    """Whether the inputs differ from the recorded inputs, but only as inputs computed on another device would."""
    return (
        subject.fingerprint == recorded.fingerprint
        and not identical(subject.inputs, recorded.inputs)
        and all(map(_nearly_equal, subject.inputs, recorded.inputs))
    )


def record(f: Callable[..., Any], args: Sequence[Any], path: object, device: object, demands: Demands) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[record] path must be a path, not {path!r}.")
    require_writable(path)
    side, policy = _live_side(device)
    run = LiveRun(Subject("record", f, args, policy), side)
    write_run(path, run, demands)
    note_simulated([run.origin])
