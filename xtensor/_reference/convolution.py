"""References of convolution and its transposes. Each is a matrix product for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xtensor._reference.bounds import matrix_product_bound
from xtensor._reference.table import Table, widened

reference = Table()

_Product = tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]


def _taps(g: Any) -> Iterator[tuple[slice, ...]]:
    """For each position in the window, the elements of the padded input that meet it."""
    for tap in np.ndindex(*g.window):
        spans = zip(tap, g.dilation, g.stride, g.output_lengths)
        yield (slice(None), *[slice(n * gap, n * gap + (out - 1) * step + 1, step) for n, gap, step, out in spans])


def _patches(windows: list[np.ndarray], g: Any) -> np.ndarray:
    """From what each tap meets, a matrix for each group: positions by taps and channels."""
    x = np.stack(windows, -2)
    x = x.reshape(math.prod(x.shape[:-2]), len(windows), g.groups, x.shape[-1] // g.groups)
    return x.transpose(2, 0, 1, 3).reshape(g.groups, len(x), x.shape[1] * x.shape[3])


def _input_patches(x: np.ndarray, g: Any) -> np.ndarray:
    x = np.pad(widened(x), ((0, 0), *g.padding, (0, 0)))
    return _patches([x[met] for met in _taps(g)], g)


def _by_group(x: np.ndarray, g: Any) -> np.ndarray:
    return widened(x).reshape(math.prod(x.shape[:-1]), g.groups, x.shape[-1] // g.groups).swapaxes(0, 1)


def _joined(*leading: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda z: z.swapaxes(0, 1).reshape(*leading, z.shape[0] * z.shape[2])


def _forward(x: np.ndarray, w: np.ndarray, g: Any) -> _Product:
    return _input_patches(x, g), _by_group(w, g), _joined(len(x), *g.output_lengths)


def _kernel_gradient(x: np.ndarray, y: np.ndarray, g: Any) -> _Product:
    return _input_patches(x, g).mT, _by_group(y, g), _joined(*g.window, x.shape[-1] // g.groups)


def _input_gradient(w: np.ndarray, y: np.ndarray, g: Any) -> _Product:
    def spread(met: tuple[slice, ...]) -> np.ndarray:
        """The zeros around and between the outputs are multiplied too."""
        whole = np.zeros((len(y), *[n + sum(pads) for n, pads in zip(g.lengths, g.padding)], y.shape[-1]))
        whole[met] = widened(y)
        return whole[(slice(None), *[slice(low, low + n) for (low, _), n in zip(g.padding, g.lengths)])]

    taps, (inputs, outputs) = math.prod(g.window), w.shape[-2:]
    by_tap = _by_group(w, g).reshape(g.groups, taps, inputs, outputs // g.groups).mT
    weights = by_tap.reshape(g.groups, taps * outputs // g.groups, inputs)
    return _patches(list(map(spread, _taps(g))), g), weights, _joined(len(y), *g.lengths)


def _add(op: str, as_product: Callable[..., _Product]) -> None:
    def tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray, geometry: Any) -> np.ndarray:
        return matrix_product_bound(expected, x.dtype, *as_product(x, y, geometry))

    @reference(op, tolerance)
    def evaluate(x: np.ndarray, y: np.ndarray, geometry: Any) -> np.ndarray:
        left, right, arranged = as_product(x, y, geometry)
        return arranged(left @ right)


AS_PRODUCTS = {"conv": _forward, "conv_input_gradient": _input_gradient, "conv_kernel_gradient": _kernel_gradient}
for _op, _form in AS_PRODUCTS.items():
    _add(_op, _form)
