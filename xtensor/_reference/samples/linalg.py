"""Samples of linear algebra and Fourier transforms. Their matrices are well conditioned, with distinct spectra."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import xtensor as xt
from xtensor._ops.ratios import ratio_op
from xtensor._reference.samples.sample import Sample, elementwise


def _separated(x: xt.Tensor) -> xt.Tensor:
    """Adds a growing diagonal, which makes the matrix well conditioned and moves its eigenvalues apart."""
    steps = np.eye(x.shape[-2], x.shape[-1]) * 4 * np.arange(1, x.shape[-1] + 1)
    return x + xt.asarray(steps, dtype=x.dtype)


def _matrix(name: str, *shapes: tuple[int, ...], **options: Any) -> Sample:
    def function(a: xt.Tensor, *others: xt.Tensor) -> Any:
        return getattr(xt.linalg, name)(_separated(a), *others, **options)

    return _floating(name, function, *shapes)


def _floating(name: str, function: Callable[..., Any], *shapes: tuple[int, ...]) -> Sample:
    return Sample(name, function, shapes, "fc", (-1.0, 1.0), any_values=False)


SAMPLES = [
    elementwise(lambda x, y: ratio_op(x, y), 2, "f", name="ratio", domain=(0.5, 2.0)),
    _matrix("solve", (3, 3), (3, 2)),
    _matrix("solve_triangular", (3, 3), (3, 2)),
    _matrix("det", (3, 3)),
    _matrix("slogdet", (3, 3)),
    _matrix("lu_factor", (3, 3)),
    _matrix("cholesky", (3, 3)),
    _matrix("qr", (3, 2)),
    _matrix("eigh", (3, 3)),
    _matrix("eig", (3, 3)),
    _matrix("svd", (3, 2), full_matrices=False),
    _floating("vector_norm", lambda x: xt.linalg.vector_norm(x, axis=1), (2, 3)),
    _floating("fft", lambda x: xt.fft.ifft(xt.fft.fftn(x), n=4), (2, 3)),
    Sample("rfft", lambda x: xt.fft.irfftn(xt.fft.rfftn(x), s=(2, 6)), ((3, 4),), "f", any_values=False),
]
