"""Samples of the ops that sort, search, accumulate and average."""

from __future__ import annotations

import xtensor as xt
from xtensor._reference.samples.sample import Sample

_MATRIX = ((3, 4),)
_LONG = ((2, 19),)  # more than one block of the plain scan

SAMPLES = [
    Sample("sort", lambda x: xt.sort(x, axis=0), _MATRIX, "biuf"),
    Sample("argsort", lambda x: xt.argsort(x, descending=True), _MATRIX, "biuf"),
    Sample("searchsorted", lambda x, y: xt.searchsorted(xt.sort(x), y, side="right"), ((5,), (2, 3)), "biuf"),
    Sample("true_positions", lambda x: xt.flatnonzero(x > 0, size=12), _MATRIX, "biuf"),
    Sample("cumulative_sum", lambda x: xt.cumulative_sum(x, axis=1), _LONG),
    Sample("cumulative_prod", lambda x: xt.cumulative_prod(x, axis=0), _MATRIX),
    Sample("cummax", lambda x: xt.cummax(x, axis=0), _MATRIX, "biuf"),
    Sample("cummin", lambda x: xt.cummin(x, axis=1), _MATRIX, "biuf"),
    Sample("mean", lambda x: xt.nanmean(x, axis=1), _MATRIX, "fc"),
    Sample("mean_square", lambda x: (xt.var(x, axis=0), xt.std(x, correction=1)), _MATRIX, "fc"),
]
