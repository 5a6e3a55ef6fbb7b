"""`compare` and `record`. Their machinery is imported at the first call, to keep `import xtensor` quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from xtensor._compare.target import Target  # stored pickles look for it here

__all__ = ["Target", "compare", "record"]

if TYPE_CHECKING:
    from xtensor._verdict.report import Report


def compare(
    f: Callable[..., Any],
    /,
    *args: Any,
    on: Sequence[Any] = ("cpu", "cuda"),
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> Report:
    """Runs `f(*args)` as `jit` would on two sides, and reports the first op where they part.

    A side is a device, "cuda-sim" (CUDA's kernels, run on the CPU), "reference" (NumPy, op by op), a `Target`, or the
    path of a record. The sides agree if their outputs have the same bits, or if every op is within its bound and no
    NaN, infinity, integer or bool in the outputs differs. `rtol` and `atol` bound the outputs as well, and `exact`
    demands equal bits. With `kinds=("nan", "inf")`, no other kind of difference counts or is searched for.

    The report has `ok`, `first` (with `op`, `filename`, `lineno` and `kind`), `differences` (the first of each kind),
    `largest` (the largest difference of each output), a readable `str` and `to_json()`.

    >>> xt.compare(xt.sqrt, xt.ones(2), on=("cpu", "reference")).ok
    True
    """
    from xtensor._compare import session
    from xtensor._verdict import demands

    return session.compare(f, args, on, demands.to_demands("compare", rtol, atol, exact, kinds))


def record(
    f: Callable[..., Any],
    /,
    *args: Any,
    path: str | os.PathLike[str],
    device: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
    kinds: Collection[str] | None = None,
) -> None:
    """Stores a run of `f(*args)` at `path`, for `compare` or `xtensor diff` to use as a side on another machine.

    `device` is a device, "cuda-sim", "reference" or a `Target`. The record holds the arguments and captured tensors,
    the outputs, the source line of each op, and each op's checksum and verdict. It keeps `rtol`, `atol`, `exact`
    and `kinds` for a comparison that is given none.
    """
    from xtensor._compare import session
    from xtensor._verdict import demands

    session.record(f, args, path, device, demands.to_demands("record", rtol, atol, exact, kinds))
