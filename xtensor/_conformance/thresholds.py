"""Cells at the lengths where a backend changes its kernel.

The thresholds are 16 (a vector, a fused sum, a block of a scan), 32 (a warp, a native search), 1024 (a GPU's block),
4096 (the CPU's libraries, and a GPU's columns), 16384 and 65536 (sums in blocks, and threads). The samples lie below
all the thresholds, and these cells lie between and above them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import xtensor as xt
from lowering.dtypes import Shape
from xtensor._reference.samples import linalg
from xtensor._reference.samples.sample import Sample

LARGE = 100_003  # elements
# Each is a shape and the axis to work along.
_LAYOUTS = (
    ((19,), 0),
    ((3, 67), 1),
    ((1031, 3), 0),
    ((4099, 2), 0),
    ((2, 16411), 1),
    ((LARGE,), 0),
)
_NEAR_ONE = (0.999, 1.001)


def _scatters(x: xt.Tensor, axis: int) -> object:
    rows = xt.moveaxis(x, axis, 0)
    at = rows[:7].at[np.arange(len(rows)) % 7]
    if x.dtype.kind == "f":
        return at.add(rows), at.max(rows), at.min(rows), at.set(rows)
    return at.add(rows), at.set(rows)


def _moves(x: xt.Tensor, axis: int) -> object:
    joined = xt.concat([xt.flip(x, axis=axis), x], axis=axis)
    starts = (0,) * x.ndim
    windows = xt.dynamic_slice(joined, starts, x.shape), xt.dynamic_update_slice(joined, x, starts), xt.pad(x, 1)
    twice = xt.broadcast_to(x.ravel(), (2, x.size))
    gathered = xt.take(x, np.arange(x.shape[axis])[::-1], axis=axis)
    return gathered, twice.T, twice.ravel(), twice[:, ::2], windows


def _softmaxes(x: xt.Tensor, axis: int) -> object:
    return xt.nn.softmax(x, axis), xt.nn.log_softmax(x, axis)


def _layer_norm(x: xt.Tensor, axis: int) -> object:
    return xt.nn.layer_norm(xt.moveaxis(x, axis, -1))


def _cross_entropy(x: xt.Tensor, axis: int) -> object:
    logits = xt.moveaxis(x, axis, -1)
    return xt.nn.cross_entropy(logits, np.ones(logits.shape[:-1], np.int32), reduction="none")


# Each row has a function of a tensor and an axis, the dtype kinds that it takes, and its domain.
_ALONG_AN_AXIS: dict[str, tuple[Callable[..., Any], str, tuple[float, float]]] = {
    "sum": (xt.sum, "fc", (-2, 2)),
    "prod": (xt.prod, "fc", _NEAR_ONE),
    "max": (xt.max, "f", (-2, 2)),
    "min": (xt.min, "f", (-2, 2)),
    "argmax": (xt.argmax, "f", (-2, 2)),
    "argmin": (xt.argmin, "f", (-2, 2)),
    "mean": (xt.mean, "fc", (-2, 2)),
    "mean_square": (xt.std, "fc", (-2, 2)),
    "cumulative_sum": (xt.cumulative_sum, "fc", (-2, 2)),
    "cumulative_prod": (xt.cumulative_prod, "fc", _NEAR_ONE),
    "cummax": (xt.cummax, "f", (-2, 2)),
    "cummin": (xt.cummin, "f", (-2, 2)),
    "sort": (xt.sort, "f", (-2, 2)),
    "softmax": (_softmaxes, "f", (-2, 2)),
    "cross_entropy": (_cross_entropy, "f", (-2, 2)),
    "layer_norm": (_layer_norm, "f", (-2, 2)),
    "scatter": (_scatters, "fc", (-2, 2)),
    "movement": (_moves, "fc", (-2, 2)),
}


def _search(x: xt.Tensor) -> object:
    return xt.argsort(x), xt.searchsorted(xt.sort(x), x[:: LARGE // 2])


def _convolution(x: xt.Tensor, w: xt.Tensor) -> object:
    y, pullback = xt.vjp(xt.nn.conv, x, w)
    return y, pullback(xt.ones_like(y))


def _named(name: str, *shapes: Shape) -> str:
    return f"{name} {' by '.join('x'.join(map(str, shape)) for shape in shapes)}"


def _cells() -> Iterator[Sample]:
    for name, (function, kinds, domain) in _ALONG_AN_AXIS.items():
        for shape, axis in _LAYOUTS:
            along = functools.partial(function, axis=axis)
            sorts = name in ("sort", "scatter") and shape[axis] > 100
            yield Sample(_named(name, shape), along, (shape,), kinds, domain, any_values=False, sorts=sorts)
    products = [
        ((19, 67), (67, 5)),
        ((64, 67), (67, 33)),
        ((3, 4099), (4099,)),
        ((9, 16411), (16411, 2)),
        ((LARGE,), (LARGE,)),
    ]
    for shapes in products:
        yield Sample(_named("matmul", *shapes), xt.matmul, shapes, "fc", any_values=False)
    convolutions = [
        ((2, 9, 9, 4), (3, 3, 4, 8)),
        ((1, 12501, 8), (3, 8, 2)),
        # These two have the batch and the channels at which cuDNN favours its Winograd and FFT engines.
        ((32, 4, 4, 64), (3, 3, 64, 32)),
        ((32, 4, 4, 64), (5, 5, 64, 32)),
    ]
    for shapes in convolutions:
        yield Sample(_named("conv", *shapes), _convolution, shapes, "f", any_values=False)
    yield Sample("max_pool 1x224x224x2", lambda x: xt.nn.max_pool(x, 2), ((1, 224, 224, 2),), "f", any_values=False)
    yield Sample("searchsorted 100003", _search, ((LARGE,),), "f", any_values=False, sorts=True)
    for sample in linalg.SAMPLES:  # past the size of cuSOLVER's batched kernels and of LAPACK's blocks
        if sample.shapes[0] in ((3, 3), (3, 2)):
            larger = ((70, 70), (70, 2))[: len(sample.shapes)]
            yield dataclasses.replace(
                sample, name=f"{sample.name} 70x70", shapes=larger, half_precision=False, domain=(-0.1, 0.1)
            )
    yield Sample("rfft 131072", xt.fft.rfft, ((2**17,),), "f", half_precision=False, any_values=False)
    yield Sample("fft 131072", xt.fft.fft, ((2**17,),), "c", any_values=False)


AT_THRESHOLDS = tuple(_cells())
