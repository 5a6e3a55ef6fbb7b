"""Samples of the ops behind `xt.nn`."""

from __future__ import annotations

import numpy as np

import xtensor as xt
from xtensor._ops.neural import finite_part_op
from xtensor._reference.samples.sample import Sample, elementwise

_LABELS = np.array([2, -100, 0])
_MASK = np.array([[True, False, True, True], [False] * 4, [True] * 4])
_MATRIX = ((3, 4),)


def _conv_and_transposes(x: xt.Tensor, w: xt.Tensor) -> object:
    y, pullback = xt.vjp(lambda x, w: xt.nn.conv(x, w, stride=2, groups=2), x, w)
    return y, pullback(y)


SAMPLES = [
    elementwise(lambda x: finite_part_op(x), 1, "f", name="finite_part"),
    elementwise(xt.nn.relu, 1, "iuf"),
    elementwise(lambda x: xt.jvp(xt.nn.gelu, (x,), (xt.ones_like(x),)), 1, "f", name="gelu and its slope"),
    Sample("softmax", lambda x: (xt.nn.softmax(x, where=_MASK), xt.nn.log_softmax(x, 0)), _MATRIX, "f"),
    Sample("cross_entropy", lambda x: xt.nn.cross_entropy(x, _LABELS, ignore_index=-100), _MATRIX, "f"),
    Sample("layer_norm", lambda x: (xt.nn.layer_norm(x), xt.nn.rms_norm(x)), _MATRIX, "f"),
    Sample("max_pool", lambda x: xt.nn.max_pool(x, 2), ((1, 4, 2, 2),), "iuf"),
    Sample("conv", _conv_and_transposes, ((2, 5, 4), (2, 2, 2)), "f", domain=(-1.0, 1.0)),
]
