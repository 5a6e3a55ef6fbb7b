"""Losses. Each is computed and returned in at least float32."""

from __future__ import annotations

from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.ir.checks import Requirement
from xtensor._core.lengths import larger
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import in_64_bits, keeps_integers
from xtensor._ops.base import to_integer
from xtensor._ops.checks import checked
from xtensor._ops.neural import cross_entropy_op, log_softmax_op
from xtensor._ops.primitives import cast, rounds_integers, where_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError
from xtensor.nn._checks import floats, integers, like, number_within, wide

_REDUCTIONS = {"mean": xt.mean, "sum": xt.sum, "none": xt.positive}


def _reduction(name: str, reduction: Any) -> str:
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ArgumentError(f"[{name}] reduction is one of {list(_REDUCTIONS)}, not {reduction!r}.")
    return reduction


@keeps_integers("logits")
def cross_entropy(
    logits: Any, labels: Any, ignore_index: int | None = None, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """Minus the log-probability of each integer label, with the classes on the last axis of `logits`.

    A label equal to `ignore_index` counts for nothing, in the mean too. Any other label out of range raises.
    Soft labels are floats of the shape of `logits`, with a probability for each class. The result is at least float32.
    """
    name = "cross_entropy"
    (logits,), labels = floats(name, logits), as_tensor(labels, name)
    reduction, smoothing = _reduction(name, reduction), number_within(name, "label_smoothing", label_smoothing, 1)
    if labels.dtype.kind == "f" and labels.ndim and labels.shape == logits.shape:
        if ignore_index is not None:
            raise ArgumentError(f"[{name}] Soft labels have no index to ignore. Give such rows zeros instead.")
        return _soft_cross_entropy(logits, labels, reduction=reduction, smoothing=smoothing)
    labels = integers(name, "Labels, unless they have the shape of the logits,", labels)
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ShapeError(
            f"[{name}] Logits of shape {logits.shape} do not go with labels of shape {labels.shape}. "
            "Put the classes on the last axis of the logits, and give one class number for each row."
        )
    ignored = None if ignore_index is None else to_integer(name, "ignore_index", ignore_index)
    return _cross_entropy(logits, labels, ignored=ignored, reduction=reduction, smoothing=smoothing)


@fused("reduction", "smoothing")
def _soft_cross_entropy(logits: Tensor, labels: Tensor, reduction: str, smoothing: float) -> Tensor:
    logs = log_softmax_op(wide(logits), axis=logits.ndim - 1)
    shares = like(labels, logs) * (1 - smoothing) + smoothing / larger(logits.shape[-1], 1)
    return _REDUCTIONS[reduction](xt.sum(_weighted(shares, -logs), axis=-1))


def _weighted(shares: Tensor, losses: Tensor) -> Tensor:
    """A class that is masked with minus infinity costs nothing while it has no share."""
    return shares * where_op((shares == 0) & xt.isinf(losses), 0, losses)


@fused("ignored", "reduction", "smoothing")
def _cross_entropy(logits: Tensor, labels: Tensor, ignored: int | None, reduction: str, smoothing: float) -> Tensor:
    logits = wide(logits)
    count = logits.shape[-1]
    allowed = ((0, count - 1),) if ignored is None else ((0, count - 1), (ignored, ignored))
    problem = f"The label {{}} is out of range for {count} classes"
    fix = "Correct it, or pass it as ignore_index= if it marks rows to leave out."
    labels = checked(labels, Requirement("cross_entropy", "IndexingError", problem, fix, allowed))
    valid = (labels >= 0) & (labels < count)
    counted = None if ignored is None else labels != ignored
    classes = where_op(valid if counted is None else valid & counted, cast(labels, dtypes.int32.strong), -1)
    losses = cross_entropy_op(logits, classes)
    if smoothing:
        usable = where_op(classes[..., None] < 0, 0, logits)  # an ignored row may hold anything
        losses = (1 - smoothing) * losses - smoothing * xt.mean(log_softmax_op(usable, axis=labels.ndim), axis=-1)
    if counted is not None:
        losses = where_op(counted, losses, 0)
        if reduction == "mean":
            return xt.sum(losses) / like(xt.sum(counted), losses)
    return _REDUCTIONS[reduction](losses)


def _paired(name: str, predictions: Any, targets: Any) -> tuple[Tensor, Tensor]:
    predictions, targets = floats(name, predictions, targets)
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"[{name}] Predictions of shape {predictions.shape} and targets of shape {targets.shape} differ. "
            "Reshape one of them: broadcasting would compare every pair."
        )
    return predictions, targets


def binary_cross_entropy(logits: Any, targets: Any, reduction: str = "mean") -> Tensor:
    """The cross entropy of `sigmoid(logits)` against probabilities of the same shape, in at least float32."""
    name = "binary_cross_entropy"
    return _binary_cross_entropy(*_paired(name, logits, targets), reduction=_reduction(name, reduction))


@fused("reduction")
def _binary_cross_entropy(logits: Tensor, targets: Tensor, reduction: str) -> Tensor:
    z, p = wide(logits), wide(targets)
    if xt.config.reproducible:  # a target of 1 gives the bits of `log_sigmoid`, and one of 0 those of `softplus`
        return _REDUCTIONS[reduction](_weighted(p, xt.logaddexp(-z, 0)) + _weighted(1 - p, xt.logaddexp(z, 0)))
    positive = z > 0  # each side of zero has its own form, in which nothing cancels
    folded = where_op(positive, -z, z)
    wrong = where_op(positive, 1 - p, p)
    certain = xt.isinf(folded) & (wrong == 0)
    return _REDUCTIONS[reduction](xt.log1p(xt.exp(folded)) - where_op(certain, 0, folded) * wrong)


def mean_squared_error(predictions: Any, targets: Any, reduction: str = "mean") -> Tensor:
    """The squared differences of two tensors of one shape, in at least float32."""
    name = "mean_squared_error"
    given = as_tensor(predictions, name), as_tensor(targets, name)
    predictions, targets = _paired(name, *given)
    dtype = predictions.dtype.accumulator
    if rounds_integers(predictions.dtype, [x._value.type for x in given]):
        predictions, targets = map(in_64_bits, given)
    return _squared_error(predictions, targets, dtype=dtype, reduction=_reduction(name, reduction))


@fused("dtype", "reduction")
def _squared_error(predictions: Tensor, targets: Tensor, dtype: dtypes.DType, reduction: str) -> Tensor:
    errors = wide(predictions) - wide(targets)
    return _REDUCTIONS[reduction](xt.square(errors if errors.dtype is dtype else cast(errors, dtype.strong)))
