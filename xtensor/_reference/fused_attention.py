"""References of cuDNN's attention, which rounds its weights to 16 bits before it sums with them."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from xtensor._reference.table import Table, widened

reference = Table()


def _weights(q: np.ndarray, k: np.ndarray, bias: Any, scale: float, causal: bool) -> tuple[np.ndarray, np.ndarray]:
    scores = widened(q) @ widened(k).mT * scale + sum(map(widened, bias))
    scores = np.where(np.tril(np.ones(scores.shape[2:], bool)) | (not causal), scores, -np.inf)
    log_sums = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return np.exp(scores - log_sums), log_sums[..., 0]


def _tolerance(expected: list[np.ndarray], first: np.ndarray, *_: Any, **params: Any) -> list[Any]:
    """cuDNN states no bound, so this allows a few roundings of each result's largest element."""
    eps = float(ml_dtypes.finfo(first.dtype).eps)
    return [np.full(x.shape, 8 * eps * np.abs(widened(x)).max(initial=0, where=np.isfinite(x))) for x in expected]


@reference("cudnn_attention", _tolerance)
def _forward(q: np.ndarray, k: np.ndarray, v: np.ndarray, *bias: np.ndarray, **params: Any) -> list[np.ndarray]:
    group = q.shape[1] // k.shape[1]
    weights, log_sums = _weights(q, k.repeat(group, 1), bias, **params)
    return [weights @ widened(v).repeat(group, 1), log_sums]


@reference("cudnn_attention_gradient", _tolerance)
def _backward(*operands: np.ndarray, scale: float, causal: bool, of_bias: bool) -> list[np.ndarray]:
    out, _, cotangent, q, k, v, *bias = map(widened, operands)
    group = q.shape[1] // k.shape[1]
    weights, _ = _weights(q, k.repeat(group, 1), bias, scale, causal)
    of_scores = weights * (cotangent @ v.repeat(group, 1).mT - (cotangent * out).sum(-1, keepdims=True))
    of_k, of_v = (
        x.reshape(*k.shape[:2], group, *k.shape[2:]).sum(2) for x in (of_scores.mT @ q * scale, weights.mT @ cotangent)
    )
    found = [of_scores @ k.repeat(group, 1) * scale, of_k, of_v]
    if of_bias:
        found.append(of_scores.sum(tuple(axis for axis in (0, 1) if bias[0].shape[axis] == 1), keepdims=True))
    return found
