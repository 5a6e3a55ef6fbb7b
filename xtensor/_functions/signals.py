"""Functions of sampled curves: interpolation, convolution and integration."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.expand.geometry import Geometry
from lowering.ir.checks import Requirement
from xtensor._core.context import as_library
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import keeps_integers, neighbour_differences
from xtensor._ops.arithmetic import complex_op
from xtensor._ops.base import to_axis
from xtensor._ops.checks import FINITE_NOT_ZERO, checked, checked_parameter
from xtensor._ops.convolution import conv_op
from xtensor._ops.matrices import widened
from xtensor._ops.primitives import cast, rounds_integers
from xtensor._ops.promote import joined, promoted
from xtensor._ops.shapes import operand
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["convolve", "interp", "trapezoid"]


@keeps_integers("x", "xp", "fp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """The line through the points `(xp, fp)`, at `x`. `xp` must rise, unless it repeats with a `period`.

    Outside `xp` the result is `left` and `right`, by default the nearest of `fp`.
    """
    x, xp, fp = (as_tensor(each, "interp") for each in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ShapeError(
            f"[interp] xp and fp must be vectors of one length, not empty, but are {xp.shape} and {fp.shape}."
        )
    if isinstance(period, int | float) and period == 0:
        raise ArgumentError("[interp] period must not be zero. Leave it out if the curve does not repeat.")
    joined("interp", x, xp, accepts="biuf")
    fp = promoted("interp", x, xp, fp, lift="f")[2]
    left, right, period = (None if each is None else as_tensor(each, "interp") for each in (left, right, period))
    if period is not None:
        period = checked_parameter("interp", "period", period, FINITE_NOT_ZERO)
    return _interpolated(x, xp, fp, left, right, period)


def _rising(xp: Tensor) -> Tensor:
    fix = "Sort xp, and fp with it, with xt.argsort."
    rule = Requirement("interp", "ArgumentError", "xp must rise, but it falls or is NaN at the value {}", fix)
    return checked(xp, rule, xp >= xt.concat([xp[:1], xp[:-1]]))


@fused()
def _interpolated(x: Tensor, xp: Tensor, fp: Tensor, left: Any, right: Any, period: Any) -> Tensor:
    element, fp = fp._value.type.element, widened(fp)
    x, xp = (cast(each, fp.dtype.component.strong) for each in (x, xp))
    if period is not None:
        x, xp, period = x % abs(period), xp % abs(period), abs(period)
        order = xt.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp, fp = xt.concat([xp[-1:] - period, xp, xp[:1] + period]), xt.concat([fp[-1:], fp, fp[:1]])
    xp = _rising(xp)
    after = xt.clip(xt.searchsorted(xp, x, side="right"), 1, xp.size - 1)
    (x0, x1), (y0, y1) = ([each.at[n].get(mode="clip") for n in (after - 1, after)] for each in (xp, fp))
    share, rise = xt.where(x1 > x0, (x - x0) / (x1 - x0), 1), y1 - y0
    ordinary = xt.where(share < 0.5, y0 + rise * share, y1 - rise * (1 - share))  # exact at both ends
    extreme = xt.where(share == 0, y0, xt.where(share == 1, y1, y0 * (1 - share) + y1 * share))
    found = xt.where(xt.isfinite(rise), ordinary, extreme)
    found = xt.where(
        x < xp[0], fp[0] if left is None else left, xt.where(x > xp[-1], fp[-1] if right is None else right, found)
    )
    return cast(xt.where(xt.isnan(x), math.nan, found), element)


@keeps_integers("a", "v", lift="")
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """The convolution of two vectors. `mode` keeps all of it, the longer one's length ("same"), or the "valid" part."""
    a, v = map(xt.atleast_1d, promoted("convolve", operand(a, "convolve"), operand(v, "convolve"), lift="i"))
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        raise ShapeError(
            f"[convolve] This takes two vectors that are not empty, but got shapes {a.shape} and {v.shape}."
        )
    a, v = (a, v) if a.size >= v.size else (v, a)
    paddings = {"full": (v.size - 1,) * 2, "same": (v.size // 2, (v.size - 1) // 2), "valid": (0, 0)}
    if not isinstance(mode, str) or mode not in paddings:
        raise ArgumentError(f"[convolve] mode is one of {list(paddings)}, not {mode!r}.")
    return _convolved(a, v, padding=paddings[mode])


@fused("padding")
def _convolved(a: Tensor, v: Tensor, padding: tuple[int, int]) -> Tensor:
    def real(a: Tensor, v: Tensor) -> Tensor:
        geometry = Geometry(a.shape, v.shape, (1,), (padding,), (1,), 1)
        return conv_op(a[None, :, None], v[::-1, None, None], geometry=geometry).ravel()

    def at_once(a: Tensor, v: Tensor) -> Tensor:
        if a.dtype.kind == "f":
            return real(a, v)
        return complex_op(real(a.real, v.real) - real(a.imag, v.imag), real(a.real, v.imag) + real(a.imag, v.real))

    def tap_by_tap(a: Tensor, v: Tensor) -> Tensor:
        def add(total: Tensor, tap: Any) -> tuple[Tensor, None]:
            part = xt.dynamic_slice(total, tap[:1], a.shape) + a * tap[1]
            return xt.dynamic_update_slice(total, part, tap[:1]), None

        whole = xt.scan(add, xt.zeros(a.size + v.size - 1, a.dtype), (xt.arange(v.size), v))[0]
        return whole[v.size - 1 - padding[0] : a.size + padding[1]]

    a, v = cast(a, a.dtype.strong), cast(v, a.dtype.strong)
    # `conv` would multiply an infinity by the zeros of its padding.
    return tap_by_tap(a, v) if a.dtype.kind in "iu" else xt.cond(xt.isfinite(v).all(), at_once, tap_by_tap, a, v)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral of samples by the trapezoidal rule. They are at the places `x`, or else `dx` apart."""
    y, spacing = operand(y, "trapezoid"), as_tensor(dx, "trapezoid") if x is None else operand(x, "trapezoid")
    element = local.state.settings.promotion.settled(joined("trapezoid", y, spacing, lift="f"))
    working = element.dtype.accumulator
    if rounds_integers(working, [y._value.type, spacing._value.type]):
        working = dtypes.sized(working.kind, 64)
    with as_library():
        axis = to_axis("trapezoid", axis, y.ndim) - y.ndim
        if x is not None:
            places = spacing.reshape(-1, *[1] * (-axis - 1)) if spacing.ndim == 1 else spacing
            spacing = neighbour_differences(places, working, axis)
        heights = xt.moveaxis(cast(y, working.strong), axis, 0)
        areas = cast(spacing, working.strong) * xt.moveaxis(heights[1:] / 2 + heights[:-1] / 2, 0, axis)
        return cast(areas.sum(axis), element)
