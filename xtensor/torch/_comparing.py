"""Compares and records each program that xtensor runs for one step of a PyTorch model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeGuard

import xtensor as xt
from xtensor import Tensor
from xtensor._compare import suite_records
from xtensor._records.archive import SUFFIX
from xtensor._verdict.report import Difference, Report
from xtensor.errors import ArgumentError, DeviceError, RecordError
from xtensor.torch import _calls
from xtensor.torch._executors import run_directly
from xtensor.torch._programs import PieceProgram

_Judge = Callable[[Callable[..., list[Tensor]], list[Tensor]], object]
_RECORDS = f"program-*{SUFFIX}"


@dataclasses.dataclass(frozen=True, repr=False)
class StepReport:
    """The verdict on a step. `reports` has one `Report` for each program, in the order that they ran."""

    reports: tuple[Report, ...]

    @property
    def first(self) -> Difference | None:
        """The op where the two sides first part, with its `filename`, `lineno` and `module`."""
        return next((report.first for report in self.reports if not report.ok), None)

    @property
    def ok(self) -> bool:
        return self.first is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        failed = [report for report in self.reports if not report.ok]
        if failed:
            return f"{len(failed)} of the step's {len(self.reports)} programs differ. This is the first.\n{failed[0]}"
        first, second = self.reports[0].sides
        caveats = dict.fromkeys(line for report in self.reports for side in report.sides for line in side.caveats)
        verdict = f"{first.label} and {second.label} agree on each of the step's {len(self.reports)} programs."
        return "\n".join([verdict, *caveats])

    __repr__ = __str__


def compare(
    step: Callable[..., object],
    /,
    *args: object,
    on: Sequence[object] = ("cpu", "cuda"),
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> StepReport:
    """Runs `step(*args)` once, and gives `xt.compare` each program that its compiled graphs run, forward and backward.

    A side may also be a folder that `record` wrote. This judges xtensor's run of the program, not PyTorch's kernels.
    """
    if not isinstance(on, tuple | list) or len(on) != 2:
        raise ArgumentError(f'[torch.compare] on= takes two sides, such as ("cpu", "cuda-sim"), not {on!r}.')
    folders = [Path(side).expanduser() for side in on if _is_folder(side)]
    reports: list[Report] = []

    def compare_program(function: Callable[..., list[Tensor]], operands: list[Tensor]) -> None:
        sides = [_record_in(Path(side).expanduser(), len(reports)) if _is_folder(side) else side for side in on]
        reports.append(xt.compare(function, *operands, on=sides, rtol=rtol, atol=atol, exact=exact, kinds=kinds))

    _judge_each_program("torch.compare", step, args, compare_program, uses_records=bool(folders))
    for folder in folders:
        if _record_in(folder, len(reports)).exists():
            raise RecordError(f"[torch.compare] {folder} holds more than this step's {len(reports)} programs.")
    return StepReport(tuple(reports))


def record(
    step: Callable[..., object],
    /,
    *args: object,
    path: str | os.PathLike[str],
    device: object = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> None:
    """Runs `step(*args)` once, and stores an `xt.record` of each of its programs in the folder `path`.

    `compare` takes the folder as a side, and `xtensor diff` takes two such folders.
    """
    folder = Path(path).expanduser()
    if folder.is_file():
        raise RecordError(f"[torch.record] {folder} is a file. Name a folder, since each program has its own record.")
    folder.mkdir(parents=True, exist_ok=True)
    written: list[Path] = []

    def record_program(function: Callable[..., list[Tensor]], operands: list[Tensor]) -> None:
        written.append(_record_in(folder, len(written)))
        xt.record(function, *operands, path=written[-1], device=device, rtol=rtol, atol=atol, exact=exact, kinds=kinds)

    _judge_each_program("torch.record", step, args, record_program, uses_records=True)
    for earlier in set(folder.glob(_RECORDS)) - set(written):
        earlier.unlink()


def assert_same(
    step: Callable[..., object],
    /,
    *args: object,
    on: Sequence[object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> None:
    """`xt.testing.assert_same` for each program of `step(*args)`, so it follows the pytest plugin's options."""
    __tracebackhide__ = True

    def assert_program(function: Callable[..., list[Tensor]], operands: list[Tensor]) -> None:
        __tracebackhide__ = True
        xt.testing.assert_same(function, *operands, on=on, rtol=rtol, atol=atol, exact=exact, kinds=kinds)

    uses_records = any(test.record or test.against for test in suite_records.running)
    _judge_each_program("torch.assert_same", step, args, assert_program, uses_records)


def _is_folder(side: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(side, os.PathLike) or (isinstance(side, str) and os.path.isdir(os.path.expanduser(side)))


def _record_in(folder: Path, number: int) -> Path:
    return folder / _RECORDS.replace("*", f"{number:04}")


def _judge_each_program(
    name: str, step: Callable[..., object], args: Sequence[object], judge: _Judge, uses_records: bool
) -> None:
    if not callable(step):
        raise ArgumentError(f"[{name}] The first argument is a function that runs one step, not {type(step).__name__}.")
    judged = 0

    def judge_and_run(program: PieceProgram, operands: list[Tensor]) -> list[Tensor]:
        nonlocal judged
        results = _run_alike_everywhere(program, operands) if uses_records else run_directly(program, operands)
        if results and not program.piece.is_eager:
            judged += 1
            judge(program.function, operands)
        return results

    token = _calls.judge.set(judge_and_run)
    try:
        step(*args)
    finally:
        _calls.judge.reset(token)
    if not judged:
        raise ArgumentError(
            f'[{name}] The step ran no graph on xtensor. Have it call torch.compile(model, backend="xtensor").'
        )


def _run_alike_everywhere(program: PieceProgram, operands: list[Tensor]) -> list[Tensor]:
    """The step goes on from reproducible results, so that each machine's record of a program has the same inputs."""
    try:
        with xt.config.override(reproducible=True):
            return run_directly(program, operands)
    except DeviceError:  # that mode refuses a factorization or an FFT
        return run_directly(program, operands)
