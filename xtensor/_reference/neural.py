"""References of activations, softmax and normalization. Each bound adds up the roundings of the op's steps."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lowering.dtypes import Shape
from xtensor._reference.bounds import roundings
from xtensor._reference.sums import count_along
from xtensor._reference.table import Table, widened

reference = Table()

reference("relu")(lambda x: np.where(x <= 0, np.zeros_like(x), x))
reference("finite_part")(lambda x: np.where(np.isfinite(x), x, np.zeros_like(x)))


def _bound(expected: np.ndarray, errors: Any, underflows: Any = 1) -> np.ndarray:
    """So many `errors` of one eps, and `underflows` exponentials lost below the normal range."""
    info = np.finfo(expected.dtype)
    bound = errors * float(info.eps) + underflows * float(info.smallest_normal)
    return widened(np.where(np.isfinite(bound), bound, 0))


def _two_steps(expected: np.ndarray) -> float:
    """Between subnormals, as a share of the smallest normal number."""
    return 2 * float(np.finfo(expected.dtype).eps)


def _gate_parts(x: np.ndarray, linear: float, cubic: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sigmoid, one less it, and `x` times the slope of its argument."""
    wider = np.longdouble if x.itemsize == 8 else np.float64  # in which the sigmoid does not underflow first
    x = np.clip(widened(x), -1e4, 1e4).astype(wider)
    cubed = cubic * (x * x * x)
    u = linear * x + cubed
    return 1 / (1 + np.exp(-u)), 1 / (1 + np.exp(u)), u + 2 * cubed


def _gate_tolerance(expected: np.ndarray, x: np.ndarray, **shape: float) -> np.ndarray:
    _, closed, steepness = _gate_parts(x, **shape)
    return _bound(expected, np.abs(widened(expected)) * (6 + 3 * np.abs(steepness) * closed), _two_steps(expected))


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
    return np.where(masked & np.isneginf(x).all(axis, keepdims=True), 0, np.exp(_log_softmax(x, axis)))


def _log_softmax_tolerance(expected: np.ndarray, x: np.ndarray, axis: int) -> np.ndarray:
    return _bound(expected, roundings(x.shape[axis]) + 8 + 4 * np.abs(widened(expected)))


@reference("log_softmax", _log_softmax_tolerance)
def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = _shifted(x, axis)
    ones = shifted == 0
    return shifted - np.log1p((np.exp(shifted) - ones).sum(axis, keepdims=True) + (ones.sum(axis, keepdims=True) - 1))


@reference(
    "cross_entropy", lambda expected, x, labels: _bound(expected, roundings(x.shape[-1]) + 8 + 4 * widened(expected))
)
def _cross_entropy(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    chosen = labels[..., None] == np.arange(x.shape[-1])
    return np.where(labels < 0, np.nan, 0 - np.where(chosen, _log_softmax(x, -1), 0).sum(-1))


def _standardize_tolerance(expected: Any, x: np.ndarray, axes: Shape, eps: float, center: bool) -> list[np.ndarray]:
    y, gain = (np.abs(widened(result)) for result in expected)
    info, count = np.finfo(x.dtype), count_along(x, axes)
    rounding, least = float(info.eps), float(info.smallest_subnormal)
    size, gain = np.abs(x.astype(np.longdouble)).sum(axes, keepdims=True), gain.astype(np.longdouble)
    shift = center * (size * (roundings(count) / max(count, 1) * rounding) + least) * gain  # the error of the mean
    relative = (roundings(count) + 6) * rounding + shift * shift + least * gain * gain
    bounds = y * relative + shift + least, gain * relative + least
    return [np.nan_to_num(widened(bound), posinf=np.inf) for bound in bounds]


@reference("standardize", _standardize_tolerance)
def _standardize(x: np.ndarray, axes: Shape, eps: float, center: bool) -> list[np.ndarray]:
    count = count_along(x, axes)
    deviations = x.astype(np.longdouble)
    for _ in range(2 * center):
        deviations = deviations - deviations.sum(axes, keepdims=True) / count
    size = np.abs(deviations).max(axes, keepdims=True, initial=0)
    ratios = deviations / np.where(size == 0, 1, size)
    gain = 1 / np.hypot(size * np.sqrt(np.square(ratios).sum(axes, keepdims=True) / count), math.sqrt(eps))
    return [(deviations * gain).astype(np.float64), gain.astype(np.float64)]
