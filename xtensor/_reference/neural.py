"""References of activations, softmax and normalization. Each bound adds up the roundings of the op's steps."""

from __future__ import annotations

import math

import numpy as np

from lowering.dtypes import Shape
from xtensor._reference.bounds import roundings
from xtensor._reference.sums import count_along
from xtensor._reference.table import Table, widened

reference = Table()

reference("relu")(lambda x: np.where(x <= 0, np.zeros_like(x), x))
reference("finite_part")(lambda x: np.where(np.isfinite(x), x, np.zeros_like(x)))


def _bound(expected: np.ndarray, errors: np.ndarray, underflows: float = 1) -> np.ndarray:
    """Allows `errors` times eps, and the loss of `underflows` exponentials below the normal range."""
    info = np.finfo(expected.dtype)
    bound = errors * float(info.eps) + underflows * float(info.smallest_normal)
    return widened(np.where(np.isfinite(bound), bound, 0))


def _two_steps(expected: np.ndarray) -> float:
    """Returns twice the spacing of subnormals, as a share of the smallest normal number."""
    return 2 * float(np.finfo(expected.dtype).eps)


def _gate_parts(x: np.ndarray, linear: float, cubic: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns `sigmoid(u)`, `1 - sigmoid(u)` and `x * du/dx`, where `u = linear * x + cubic * x**3`."""
    wider = np.longdouble if x.itemsize == 8 else np.float64  # so that the sigmoid does not underflow before the result
    x = np.clip(widened(x), -1e4, 1e4).astype(wider)
    cubed = cubic * (x * x * x)
    u = linear * x + cubed
    return 1 / (1 + np.exp(-u)), 1 / (1 + np.exp(u)), u + 2 * cubed


def _gate_tolerance(expected: np.ndarray, x: np.ndarray, **shape: float) -> np.ndarray:
    _, closed, steepness = _gate_parts(x, **shape)
    relative = 6 + 3 * np.abs(steepness) * closed
    return _bound(expected, np.abs(widened(expected)) * relative, _two_steps(expected))


@reference("gate", _gate_tolerance)
def _gate(x: np.ndarray, **shape: float) -> np.ndarray:
    return widened(np.maximum(widened(x), -1e4) * _gate_parts(x, **shape)[0])


def _gate_slope_tolerance(expected: np.ndarray, x: np.ndarray, **shape: float) -> np.ndarray:
    opened, closed, steepness = _gate_parts(x, **shape)
    steepness = np.minimum(np.abs(steepness), 3e3)
    return _bound(expected, opened * (1 + steepness) * (8 + 3 * steepness * closed), _two_steps(expected))


@reference("gate_slope", _gate_slope_tolerance)
def _gate_slope(x: np.ndarray, **shape: float) -> np.ndarray:
    opened, closed, steepness = _gate_parts(x, **shape)
    return widened(opened * (1 + steepness * closed))


def _shifted(x: np.ndarray, axis: int) -> np.ndarray:
    return widened(x) - np.max(widened(x), axis, keepdims=True, initial=-np.inf)


def _softmax_tolerance(expected: np.ndarray, x: np.ndarray, axis: int, masked: bool) -> np.ndarray:
    return _bound(expected, expected * (roundings(x.shape[axis]) + 8 - _shifted(x, axis)))


@reference("softmax", _softmax_tolerance)
def _softmax(x: np.ndarray, axis: int, masked: bool) -> np.ndarray:
    all_masked = masked & np.isneginf(x).all(axis, keepdims=True)
    return np.where(all_masked, 0, np.exp(_log_softmax(x, axis)))


def _log_softmax_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    return _bound(expected, roundings(x.shape[axis]) + 8 + 4 * np.abs(widened(expected)))


@reference("log_softmax", _log_softmax_tolerance)
def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = _shifted(x, axis)
    # The largest element's exponential is 1. Leaving that 1 to log1p keeps the digits of the other terms.
    is_largest = shifted == 0
    others = (np.exp(shifted) - is_largest).sum(axis, keepdims=True)
    ties = is_largest.sum(axis, keepdims=True) - 1
    return shifted - np.log1p(others + ties)


def _cross_entropy_tolerance(expected: np.ndarray, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return _bound(expected, roundings(x.shape[-1]) + 8 + 4 * widened(expected))


@reference("cross_entropy", _cross_entropy_tolerance)
def _cross_entropy(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    chosen = labels[..., None] == np.arange(x.shape[-1])
    log_probability = np.where(chosen, _log_softmax(x, -1), 0).sum(-1)
    return np.where(labels < 0, np.nan, 0 - log_probability)


def _standardize_tolerance(
    expected: list[np.ndarray], x: np.ndarray, axes: Shape, eps: float, center: bool
) -> list[np.ndarray]:
    y, gain = (np.abs(widened(result)) for result in expected)
    gain = gain.astype(np.longdouble)
    count = count_along(x, axes)
    rounding = float(np.finfo(x.dtype).eps)
    least = float(np.finfo(x.dtype).smallest_subnormal)
    size = np.abs(x.astype(np.longdouble)).sum(axes, keepdims=True)
    mean_error = size * (roundings(count) / max(count, 1) * rounding) + least
    shift = float(center) * mean_error * gain  # without centering, no mean is subtracted
    relative = (roundings(count) + 6) * rounding + shift * shift + least * gain * gain
    bounds = y * relative + shift + least, gain * relative + least
    return [np.nan_to_num(widened(bound), posinf=np.inf) for bound in bounds]


@reference("standardize", _standardize_tolerance)
def _standardize(x: np.ndarray, axes: Shape, eps: float, center: bool) -> list[np.ndarray]:
    count = count_along(x, axes)
    deviations = x.astype(np.longdouble)
    if center:
        for _ in range(2):  # the second pass removes the rounding of the first mean
            deviations = deviations - deviations.sum(axes, keepdims=True) / count
    size = np.abs(deviations).max(axes, keepdims=True, initial=0)
    ratios = deviations / np.where(size == 0, 1, size)
    root_mean_square = size * np.sqrt(np.square(ratios).sum(axes, keepdims=True) / count)
    gain = 1 / np.hypot(root_mean_square, math.sqrt(eps))
    return [(deviations * gain).astype(np.float64), gain.astype(np.float64)]
