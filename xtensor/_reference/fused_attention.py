"""References of cuDNN's attention, which rounds its weights to 16 bits before it sums with them."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from xtensor._reference.table import Arrays, Table, widened

reference = Table()


def _weights(q: np.ndarray, k: np.ndarray, bias: Arrays, scale: float, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attention weights, and the log-sum-exp of each query's scores. `bias` has one array or none."""
    scores = widened(q) @ widened(k).mT * scale + sum(map(widened, bias))
    if causal:
        visible = np.tril(np.ones(scores.shape[2:], bool))
        scores = np.where(visible, scores, -np.inf)
    log_sums = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return np.exp(scores - log_sums), log_sums[..., 0]


def _tolerance(expected: list[np.ndarray], first: np.ndarray, *_: object, **params: object) -> list[np.ndarray]:
    """cuDNN states no bound, so this allows a few roundings of each result's largest element."""
    eps = float(ml_dtypes.finfo(first.dtype).eps)
    largest = [np.abs(widened(x)).max(initial=0, where=np.isfinite(x)) for x in expected]
    return [np.full(x.shape, 8 * eps * size) for x, size in zip(expected, largest)]


@reference("cudnn_attention", _tolerance)
def _forward(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, *bias: np.ndarray, scale: float, causal: bool
) -> list[np.ndarray]:
    group = q.shape[1] // k.shape[1]
    weights, log_sums = _weights(q, k.repeat(group, 1), bias, scale, causal)
    return [weights @ widened(v).repeat(group, 1), log_sums]


@reference("cudnn_attention_gradient", _tolerance)
def _backward(*operands: np.ndarray, scale: float, causal: bool, of_bias: bool) -> list[np.ndarray]:
    out, _, cotangent, q, k, v, *bias = map(widened, operands)
    group = q.shape[1] // k.shape[1]
    weights, _ = _weights(q, k.repeat(group, 1), bias, scale, causal)

    def summed_over_group(x: np.ndarray) -> np.ndarray:
        return x.reshape(*k.shape[:2], group, *k.shape[2:]).sum(2)

    weights_grad = cotangent @ v.repeat(group, 1).mT
    scores_grad = weights * (weights_grad - (cotangent * out).sum(-1, keepdims=True))
    gradients = [
        scores_grad @ k.repeat(group, 1) * scale,
        summed_over_group(scores_grad.mT @ q * scale),
        summed_over_group(weights.mT @ cotangent),
    ]
    if of_bias:
        broadcast_axes = tuple(axis for axis in (0, 1) if bias[0].shape[axis] == 1)
        gradients.append(scores_grad.sum(broadcast_axes, keepdims=True))
    return gradients
