"""The checks that the functions share, and the rule that they compute in at least 32 bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lowering.dtypes import DType
from xtensor import tree
from xtensor._core.tensor import Tensor
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import cast
from xtensor._ops.promote import promoted
from xtensor._transforms.jit import fused
from xtensor.errors import ShapeError


def require_matrices(name: str, x: Tensor, square: bool = False) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"[{name}] A matrix needs two axes, but the shape is {x.shape}. Add one with x[..., None].")
    if square and x.shape[-1] != x.shape[-2]:
        raise ShapeError(f"[{name}] The last two axes must have one length, but the shape is {x.shape}.")
    return x


def matrices(name: str, x: Any, square: bool = False) -> Tensor:
    """A stack of floating matrices. Integers and bools become the default float."""
    return require_matrices(name, promoted(name, x, lift="f")[0], square)


def in_working_precision(*static_argnames: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `fused`. If the first argument is a 16-bit float, it is widened, and real results are rounded back."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return tree.map(lambda y: _rounded(y, x.dtype), function(widened(x), *args, **kwargs))

        return fused(*static_argnames)(wrapper)

    return decorate


def _rounded(result: Tensor, given: DType) -> Tensor:
    return cast(result, given.component.strong) if result.dtype.kind == "f" else result
