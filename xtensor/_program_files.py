"""`export` and `load_program`. What they run on is imported when one is first called."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xtensor._export.loading import LoadedProgram
    from xtensor._transforms.varying.axes import VaryingOption
    from xtensor._transforms.varying.buckets import BucketsOption


__all__ = ["export", "load_program"]


def export(
    f: Callable[..., Any],
    /,
    *args: Any,
    path: str | os.PathLike[str],
    devices: Sequence[str] = ("cpu", "cuda"),
    varying: VaryingOption | None = None,
    buckets: BucketsOption | None = None,
) -> None:
    """Writes `f`, as `jit` would compile it for arguments like `args`, to one file with the tensors that it captures.

    An argument may be a `ShapeDtypeStruct`. Exporting for "cuda" needs no GPU. `f` may also be a program from
    `torch.export`, for which `args` default to its own example inputs.

    With `varying`, as for `jit`, the file holds a program for each bucket and one copy of the tensors. An axis that
    `buckets` leaves out has the powers of two, up to its length in `args`.

    >>> xt.export(xt.square, xt.ones(2), path="square.xtr")
    >>> xt.load_program("square.xtr")(xt.asarray([2.0, 3.0])).tolist()
    [4.0, 9.0]
    """
    from xtensor._export.writing import write_program

    torch_export = sys.modules.get("torch.export")  # whoever has such a program has imported this
    if torch_export is not None and isinstance(f, torch_export.ExportedProgram):
        from xtensor.torch._exported import example_inputs, from_exported

        args = args or tuple(example_inputs(f))
        f = from_exported(f)
    write_program(f, args, path, devices, varying, buckets)


def load_program(path: str | os.PathLike[str], device: Any = None) -> LoadedProgram:
    """The function that `export` wrote, with the numerics and run-time checks of `jit`. It needs none of its source.

    It runs on `device`, or else where its arguments are. Its `signature` says what it takes and gives.
    """
    from xtensor._export.loading import read_program

    return read_program(path, device)
