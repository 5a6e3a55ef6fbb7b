"""Samples of the ops that move, index, reduce and multiply."""

from __future__ import annotations

import numpy as np

import xtensor as xt
from xtensor._ops.windows import spread
from xtensor._reference.samples.sample import Sample

_ROWS = np.array([2, 0, 2, -1])
_COLUMNS = np.array([[1, 0], [3, 3], [2, 1]])
_CUBE = ((2, 3, 4),)
_MATRIX = ((3, 4),)

SAMPLES = [
    Sample("reshape", lambda x: xt.reshape(x, (4, 6)), _CUBE),
    Sample("transpose", lambda x: xt.permute_dims(x, (2, 0, 1)), _CUBE),
    Sample("broadcast_to", lambda x: xt.broadcast_to(x, (2, 3, 4)), ((3, 1),)),
    Sample("flip", lambda x: xt.flip(x, axis=(0, 2)), _CUBE),
    Sample("concat", lambda x, y: xt.concat([x, y, x], axis=1), ((2, 3), (2, 1))),
    Sample("fill", lambda x: x * xt.ones_like(x) + xt.astype(xt.arange(4), x.dtype), _MATRIX),
    Sample("slice", lambda x: x[1, ::-2, 1::2], _CUBE),
    Sample("pad", lambda x: spread(x, (7, 6), (1, 2), (2, 1)), _MATRIX),
    Sample("dynamic_slice", lambda x: xt.dynamic_slice(x, (1, -3), (2, 2)), _MATRIX),
    Sample("dynamic_update_slice", lambda x, y: xt.dynamic_update_slice(x, y, (1, 1)), ((3, 4), (2, 2))),
    Sample("gather", lambda x: x[:, _ROWS], _CUBE),
    Sample("take_along_axis", lambda x: xt.take_along_axis(x, _COLUMNS, axis=1), _MATRIX),
    Sample("scatter set", lambda x, y: x.at[_ROWS].set(y), ((3, 2), (4, 2))),
    Sample("scatter add", lambda x, y: x.at[_ROWS].add(y), ((3, 2), (4, 2))),
    Sample("scatter multiply", lambda x, y: x.at[_ROWS].multiply(y), ((3, 2), (4, 2))),
    Sample("scatter min", lambda x, y: x.at[_ROWS].min(y), ((3, 2), (4, 2)), "biuf"),
    Sample("scatter max", lambda x, y: x.at[_ROWS].max(y), ((3, 2), (4, 2)), "biuf"),
    Sample("sum", lambda x: xt.sum(x, axis=(0, 2)), _CUBE),
    Sample("prod", lambda x: xt.prod(x, axis=1), _CUBE),
    Sample("max", lambda x: xt.max(x, axis=1), _CUBE, "biuf"),
    Sample("min", lambda x: xt.min(x, axis=(1, 2)), _CUBE, "biuf"),
    Sample("argmax", lambda x: xt.argmax(x, axis=2), _CUBE, "biuf"),
    Sample("argmin", lambda x: xt.argmin(x, axis=0), _CUBE, "biuf"),
    Sample("matmul", xt.matmul, ((3, 4), (4, 2))),
    Sample("matmul batched", xt.matmul, ((2, 3, 4), (2, 4, 2))),
    Sample("matmul vector", xt.matmul, ((4,), (2, 4, 3))),
]
