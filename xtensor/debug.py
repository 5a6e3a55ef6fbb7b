"""Printing from compiled code, and saying where ops come from."""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.source import Source
from xtensor import tree
from xtensor._core.context import Scope
from xtensor._core.lengths import at_most, varies
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.callback import HostFunction, call_host
from xtensor.errors import ArgumentError

__all__ = ["print", "written_at"]


@dataclasses.dataclass(frozen=True, eq=False)
class _Printer:
    """`leaves` has None in the place of each tensor."""

    fmt: str
    structure: PyTreeDef
    leaves: list[Any]

    __name__ = "debug.print"

    def text(self, *arrays: np.ndarray) -> str:
        given = (x[()] if x.ndim == 0 else x for x in arrays)
        args, kwargs = self.structure.unflatten([next(given) if x is None else x for x in self.leaves])
        return self.fmt.format(*args, **kwargs)

    def __call__(self, *arrays: np.ndarray) -> None:
        builtins.print(self.text(*arrays), flush=True)


def _stand_in(type_: TensorType) -> np.ndarray:
    """Zeros of this type, which take no memory. An axis that varies has its largest length."""
    shape = tuple(map(at_most, type_.shape))
    zero = np.zeros((), type_.dtype.dtype)
    return np.broadcast_to(zero, shape)


def print(fmt: str, /, *args: Any, ordered: bool = True, **kwargs: Any) -> None:
    """Prints `fmt.format(*args, **kwargs)` each time the program reaches this line, also in compiled code.

    Tensors, in any pytree, are shown as NumPy arrays. Lines come in program order: one for each iteration of a loop
    and each lane of a `vmap`. `ordered` is accepted for JAX's sake, and changes nothing.
    """
    if not isinstance(fmt, str):
        raise ArgumentError(f'[debug.print] The format is a {type(fmt).__name__}. Write xt.debug.print("{{}}", x).')
    leaves, structure = tree.flatten((args, kwargs))
    leaves = [np.asarray(x) if type(x) is Tensor and x.dtype is float0 else x for x in leaves]
    leaves = [as_tensor(x, "debug.print") if varies(x) else x for x in leaves]
    values = [x._value for x in leaves if type(x) is Tensor]
    printer = _Printer(fmt, structure, [None if type(x) is Tensor else x for x in leaves])
    try:  # an error inside a running program would not point here
        printer.text(*[_stand_in(x.type) for x in values])
    except (LookupError, ValueError, TypeError, AttributeError) as problem:
        raise ArgumentError(
            f"[debug.print] {fmt!r} does not fit its arguments ({type(problem).__name__}: {problem}). "
            "Write it as for str.format, without an f before the quotes."
        ) from None
    call_host(HostFunction(printer, tree.structure(((0,) * len(values), {})), ()), values, True, "sequential")


def written_at(
    filename: str, lineno: int, *, module: str = "", backward: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Inside this block, errors and reports give ops this line, and not that of the Python code which makes them.

    It is for code that builds ops from another description of a program. `module` is the path of the model's part
    that holds the ops, and `backward` says that they belong to the gradient of what that line computes.
    """
    if not (isinstance(filename, str) and isinstance(lineno, int) and isinstance(module, str)):
        raise ArgumentError(
            f"[debug.written_at] It takes a file's name, a line's number and a module's path as text, but got "
            f"{filename!r}, {lineno!r} and {module!r}."
        )
    state = local.state
    return Scope(state.context, state.settings, Source(filename, lineno, bool(backward), module))
