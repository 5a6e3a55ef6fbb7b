"""Turns the arguments of `compare` and `record` into runs."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from lowering.fast_math import Policy
from xtensor import _pjrt
from xtensor._compare.choice import side_for
from xtensor._compare.suite_records import note_simulated
from xtensor._compare.target import Target, parse_settings
from xtensor._core.state import local
from xtensor._records.archive import read_record, require_writable
from xtensor._reference.table import finite_size
from xtensor._sides.side import Side
from xtensor._sides.subject import Subject
from xtensor._verdict.demands import Demands
from xtensor._verdict.judge import identical, is_inexact, outside
from xtensor._verdict.recorded import KIND, RecordedRun, read_run, write_run
from xtensor._verdict.report import Report
from xtensor._verdict.run import LiveRun, Run
from xtensor._verdict.verdict import decide
from xtensor.errors import ArgumentError

_SIDES = 'A side is a device, "cuda-sim", "reference", an xt.Target or the path of a record'
_ROUNDED_INPUTS = "The inputs differ from the recorded ones in their last digits, so the recorded ones were used."
_INPUT_SLACK = 64  # in eps; enough for what a random draw or an initializer rounds


def _live(spec: Any, others: Sequence[Any] = ()) -> tuple[Side, Policy]:
    asked = any(isinstance(other, Target) and other.reproducible for other in others)
    changes: dict[str, Any] = {"reproducible": True} if asked else {}
    if isinstance(spec, Target):
        changes |= parse_settings(spec)
        spec = spec.device
    policy = local.state.settings.replace(**changes).policy
    return side_for(spec, policy), policy


def _resolve(spec: Any, others: Sequence[Any]) -> tuple[Side, Policy] | RecordedRun:
    if isinstance(spec, Target | _pjrt.Device) or (
        type(spec) is str and re.fullmatch(r"reference|(cpu|cuda)(:\d+)?|cuda-sim(:\w*)?", spec)
    ):
        return _live(spec, others)
    if not isinstance(spec, str | os.PathLike):
        raise ArgumentError(f"[compare] {_SIDES}, not {spec!r}.")
    if isinstance(spec, str) and spec.isalnum() and not os.path.exists(spec):
        raise ArgumentError(f'[compare] {spec!r} is neither "cpu", "cuda" nor a file. {_SIDES}.')
    run = read_record(spec, {KIND: read_run})
    run.origin = dataclasses.replace(run.origin, label=f"{run.origin.label} (recorded)")
    return run


def compare(f: Callable[..., Any], args: Sequence[Any], on: Any, demands: Demands) -> Report:
    if not isinstance(on, tuple | list) or len(on) != 2:
        raise ArgumentError(f'[compare] on= takes two sides, such as ("cpu", "cuda"), not {on!r}. {_SIDES}.')
    sides = [_resolve(spec, on) for spec in on]
    recorded = next((side for side in sides if isinstance(side, RecordedRun)), None)
    subjects: dict[Policy, Subject] = {}
    runs: list[Run] = []
    notes = []
    for side in sides:
        if isinstance(side, RecordedRun):
            runs.append(side)
            continue
        runner, policy = side
        if policy not in subjects:
            subjects[policy] = Subject("compare", f, args, policy)
        subject = subjects[policy]
        if recorded and _differs_by_rounding(subject, recorded):
            subject = subject.with_inputs(recorded.inputs)
            notes.append(_ROUNDED_INPUTS)
        runs.append(LiveRun(subject, runner))
    report = decide(runs[0], runs[1], demands, notes)
    note_simulated(report.sides)
    return report


def _differs_by_rounding(subject: Subject, recorded: Run) -> bool:
    """Inputs that were themselves computed, on another device, seldom have the same bits."""

    def near(ours: np.ndarray, theirs: np.ndarray) -> bool:
        if not is_inexact(ours):
            return identical([ours], [theirs])
        slack = _INPUT_SLACK if ours.dtype.itemsize > 2 else 1
        tolerance = slack * float(ml_dtypes.finfo(ours.dtype).eps) * finite_size(theirs)
        return not outside(ours, theirs, tolerance + np.mean(tolerance) if ours.size else None).any()

    return (
        subject.fingerprint == recorded.fingerprint
        and not identical(subject.inputs, recorded.inputs)
        and all(map(near, subject.inputs, recorded.inputs))
    )


def record(f: Callable[..., Any], args: Sequence[Any], path: Any, device: Any, demands: Demands) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[record] path must be a path, not {path!r}.")
    require_writable(path)
    side, policy = _live(device)
    run = LiveRun(Subject("record", f, args, policy), side)
    write_run(path, run, demands)
    note_simulated([run.origin])
