"""References of convolution and its transposes, one tap of the window at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xtensor._compare.reference.sums import sum_bound, term_sizes
from xtensor._compare.reference.table import Table, widened

reference = Table()


def _taps(g: Any) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each position in the window, and the elements of the padded input that meet it."""
    for tap in np.ndindex(*g.window):
        spans = zip(tap, g.dilation, g.stride, g.output_lengths)
        yield tap, (slice(None), *[slice(n * gap, n * gap + (out - 1) * step + 1, step) for n, gap, step, out in spans])


def _grouped(x: np.ndarray, g: Any) -> np.ndarray:
    return widened(x).reshape(*x.shape[:-1], g.groups, x.shape[-1] // g.groups)


def _ungrouped(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1])


def _padded(x: np.ndarray, g: Any) -> np.ndarray:
    return _grouped(np.pad(widened(x), ((0, 0), *g.padding, (0, 0))), g)


def _forward(x: np.ndarray, w: np.ndarray, g: Any) -> np.ndarray:
    x, w = _padded(x, g), _grouped(w, g)
    return _ungrouped(np.asarray(sum(np.einsum("...gi,igo->...go", x[met], w[tap]) for tap, met in _taps(g))))


def _input_gradient(w: np.ndarray, y: np.ndarray, g: Any) -> np.ndarray:
    x, w, y = _padded(np.zeros((len(y), *g.lengths, w.shape[-2] * g.groups)), g), _grouped(w, g), _grouped(y, g)
    for tap, met in _taps(g):
        spread = np.zeros(x.shape[:-1] + y.shape[-1:])  # the zeros around and between the outputs are multiplied too
        spread[met] = y
        x += np.einsum("...go,igo->...gi", spread, w[tap])
    return _ungrouped(x[(slice(None), *[slice(low, low + n) for (low, _), n in zip(g.padding, g.lengths)])])


def _kernel_gradient(x: np.ndarray, y: np.ndarray, g: Any) -> np.ndarray:
    x, y, positions = _padded(x, g), _grouped(y, g), "bxyz"[: x.ndim - 1]
    taps = np.stack([np.einsum(f"{positions}gi,{positions}go->igo", x[met], y) for _, met in _taps(g)])
    return _ungrouped(taps.reshape(*g.window, *taps.shape[1:]))


def _register(op: str, evaluate: Callable[..., np.ndarray]) -> None:
    def tolerance(expected: np.ndarray, *operands: np.ndarray, geometry: Any) -> Any:
        count = evaluate(*[np.ones(x.shape) for x in operands], geometry)
        tiny = float(np.finfo(np.float64 if expected.itemsize == 8 else np.float32).smallest_subnormal)
        return sum_bound(expected, count, evaluate(*map(term_sizes, operands), geometry)) + count * tiny

    reference(op, tolerance)(lambda first, second, geometry: evaluate(first, second, geometry))


_register("conv", _forward)
_register("conv_input_gradient", _input_gradient)
_register("conv_kernel_gradient", _kernel_gradient)
