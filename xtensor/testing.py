"""Assertions for tests: that two devices agree, that two pytrees are close, and that derivatives are right."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from xtensor import tree
from xtensor._base.arrays import is_inexact
from xtensor._compare import suite_records
from xtensor._compare.api import compare, record
from xtensor._compare.gradients import check_grads
from xtensor._compare.target import simulated_target
from xtensor._core.config import config
from xtensor._core.tensor import Tensor
from xtensor._reference.table import widened
from xtensor._verdict.demands import to_demands
from xtensor._verdict.elements import bits_differ, outcomes_differ, parts_of
from xtensor._verdict.faults import fault_at
from xtensor._verdict.report import example_lines
from xtensor.errors import ArgumentError

__all__ = ["assert_close", "assert_same", "check_grads", "digest"]

_DEFAULT_TOLERANCES = {"bfloat16": 2e-2, "float16": 2e-3, "float32": 1e-5, "float64": 1e-12}


def assert_same(
    f: Callable[..., Any],
    /,
    *args: Any,
    on: Sequence[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> None:
    """Raises `AssertionError`, with the report of `xt.compare`, unless `f(*args)` agrees on two sides.

    Without `on`, a GPU that is the default device is compared with the CPU, and the CPU with the reference. Under
    pytest's `--xt-record` this writes a record instead, and under `--xt-against` it compares with one. Under
    `--xt-devices cuda-sim` it compares the CPU with the simulator.
    """
    __tracebackhide__ = True
    device, demands = config.device, to_demands("assert_same", rtol, atol, exact, kinds)._asdict()
    usual = (device, "reference") if device.kind == "cpu" else ("cpu", device)
    pairs = [usual if on is None else on]
    if suite_records.running:
        test = suite_records.running[-1]
        stem, devices = test.next_stem(), test.sides
        simulated = list(filter(simulated_target, devices))
        uses_records = test.against is not None or test.record is not None
        if on is None:
            real = [] if simulated == devices else [usual]
            pairs = [] if uses_records else [*real, *[("cpu", name) for name in simulated]]
        test.simulated |= on is None or uses_records
        if test.against is not None:
            paths = sorted(test.against.glob(suite_records.file_name(stem, "*")))
            if not paths:
                raise AssertionError(f"{test.against} has no record {stem} for this test. Write it with --xt-record.")
            pairs = [(name, path) for name in devices for path in paths] + pairs
        if test.record is not None:
            for name in devices:
                record(f, *args, path=test.record / suite_records.file_name(stem, name), device=name, **demands)
    for pair in pairs:
        report = compare(f, *args, on=pair, **demands)
        if not report.ok:
            raise AssertionError(str(report))


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    check_dtype: bool = False,
) -> None:
    """Raises `AssertionError` unless `abs(actual - expected) <= atol + rtol * abs(expected)` in every leaf.

    Structures and shapes must match, and so must integers, bools and the places of NaN and infinities. A list of
    numbers may stand for a tensor. Both tolerances default to that of the narrower dtype: 2e-2 for bfloat16, 2e-3 for
    float16, 1e-5 for float32 and 1e-12 for float64. If only one is given, the other is 0.
    """
    __tracebackhide__ = True
    to_demands("assert_close", rtol, atol)
    if isinstance(actual, list | tuple) and isinstance(expected, Tensor | np.ndarray):
        actual = np.asarray(actual)
    leaves, structure = tree.flatten_with_path(actual)
    try:
        others = structure.flatten_up_to(expected)
    except ValueError:
        raise AssertionError(f"The structures differ: {structure} and {tree.structure(expected)}.") from None
    for (path, leaf), other in zip(leaves, others):
        problem = _how_far(np.asarray(leaf), np.asarray(other), rtol, atol, equal_nan, check_dtype)
        if problem is not None:
            raise AssertionError(f"actual{tree.keystr(path)} {problem}")


def digest(values: Any) -> str:
    """A SHA-256 of the dtype, shape and bits of each leaf of a pytree, in order. Every NaN counts as the same one.

    >>> xt.testing.digest({"w": xt.ones(2)}) == xt.testing.digest({"w": xt.zeros(2) + 1})
    True
    """
    found = hashlib.sha256()
    for path, leaf in tree.flatten_with_path(values)[0]:
        x = np.asarray(leaf)
        if x.dtype.kind in "OSU":
            raise ArgumentError(
                f"[digest] values{tree.keystr(path)} is {type(leaf).__name__}. Pass only tensors and numbers."
            )
        found.update(f"{x.dtype.name}{x.shape}".encode())
        for part in parts_of(x):
            found.update((np.where(part == part, part, part.dtype.type(np.nan)) if is_inexact(x) else part).tobytes())
    return found.hexdigest()


@np.errstate(all="ignore")
def _how_far(a: np.ndarray, e: np.ndarray, rtol: Any, atol: Any, equal_nan: bool, check_dtype: bool) -> str | None:
    if any(x.dtype.kind in "OSU" for x in (a, e)):
        return None if np.array_equal(a, e) else f"is {a}, but {e} was expected."
    if a.shape != e.shape:
        return f"has shape {a.shape}, but {e.shape} was expected."
    if a.dtype != e.dtype and (check_dtype or not (a.dtype.itemsize and e.dtype.itemsize)):
        return f"has dtype {a.dtype}, but {e.dtype} was expected."
    inexact = [ml_dtypes.finfo(x.dtype).dtype.name for x in (a, e) if is_inexact(x)]
    if not inexact and rtol is None and atol is None:
        wrong, bound = np.asarray(bits_differ(a, e)), "differ"
    else:
        if rtol is None and atol is None:
            rtol = atol = max(_DEFAULT_TOLERANCES.get(name, 0) for name in inexact)
        rtol, atol = rtol or 0, atol or 0
        wide = np.result_type(widened(a), widened(e), np.float64)
        x, y = a.astype(wide), e.astype(wide)
        error = np.abs(x - y)
        wrong = np.asarray((error > atol + rtol * np.abs(y)) | outcomes_differ(x, y))
        wrong |= np.isnan(x) & (not equal_nan)
        bound = f"are not within rtol={rtol}, atol={atol}; the largest error is {error[wrong].max(initial=0):.3g}"
    if not wrong.any():
        return None
    fault = fault_at(wrong, {"actual": a, "expected": e}, "value")
    return "\n".join([f"is not close: {fault.count} of {fault.size} elements {bound}.", *example_lines(fault.examples)])
