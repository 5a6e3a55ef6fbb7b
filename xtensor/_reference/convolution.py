"""References of convolution and its transposes. Each is a matrix product for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from lowering.expand.geometry import Geometry
from xtensor._reference.bounds import MatrixProduct, matrix_product_bound
from xtensor._reference.table import Table, widened

reference = Table()


def _taps(geometry: Geometry) -> Iterator[tuple[slice, ...]]:
    """For each position in the window, yields the index of the elements of the padded input that meet it."""
    for tap in np.ndindex(*geometry.window):
        index = [slice(None)]
        for n, gap, step, length in zip(tap, geometry.dilation, geometry.stride, geometry.output_lengths):
            first = n * gap
            last = first + (length - 1) * step
            index.append(slice(first, last + 1, step))
        yield tuple(index)


def _patches(by_tap: list[np.ndarray], groups: int) -> np.ndarray:
    """Turns what each tap meets into a matrix for each group. Its rows are positions, its columns taps and channels."""
    x = np.stack(by_tap, -2)
    positions = math.prod(x.shape[:-2])
    channels = x.shape[-1] // groups
    x = x.reshape(positions, len(by_tap), groups, channels)
    return x.transpose(2, 0, 1, 3).reshape(groups, positions, len(by_tap) * channels)


def _input_patches(x: np.ndarray, geometry: Geometry) -> np.ndarray:
    x = np.pad(widened(x), ((0, 0), *geometry.padding, (0, 0)))
    return _patches([x[met] for met in _taps(geometry)], geometry.groups)


def _by_group(x: np.ndarray, groups: int) -> np.ndarray:
    """Returns a matrix for each group, whose columns are the group's share of the last axis."""
    rows = math.prod(x.shape[:-1])
    return widened(x).reshape(rows, groups, x.shape[-1] // groups).swapaxes(0, 1)


def _joined(*leading: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the inverse of `_by_group`, for an array with these `leading` lengths."""
    return lambda z: z.swapaxes(0, 1).reshape(*leading, z.shape[0] * z.shape[2])


def _forward(x: np.ndarray, w: np.ndarray, geometry: Geometry) -> MatrixProduct:
    arranged = _joined(len(x), *geometry.output_lengths)
    return MatrixProduct(_input_patches(x, geometry), _by_group(w, geometry.groups), arranged)


def _kernel_gradient(x: np.ndarray, y: np.ndarray, geometry: Geometry) -> MatrixProduct:
    arranged = _joined(*geometry.window, x.shape[-1] // geometry.groups)
    return MatrixProduct(_input_patches(x, geometry).mT, _by_group(y, geometry.groups), arranged)


def _input_gradient(w: np.ndarray, y: np.ndarray, geometry: Geometry) -> MatrixProduct:
    axes = list(zip(geometry.lengths, geometry.padding))
    padded_lengths = [length + sum(pads) for length, pads in axes]
    unpadded = [slice(low, low + length) for length, (low, _) in axes]

    def spread(met: tuple[slice, ...]) -> np.ndarray:
        """Puts the outputs where one tap met the input. The zeros around and between them are multiplied too."""
        whole = np.zeros((len(y), *padded_lengths, y.shape[-1]))
        whole[met] = widened(y)
        return whole[(slice(None), *unpadded)]

    groups = geometry.groups
    taps = math.prod(geometry.window)
    inputs, outputs = w.shape[-2:]
    by_tap = _by_group(w, groups).reshape(groups, taps, inputs, outputs // groups).mT
    weights = by_tap.reshape(groups, taps * outputs // groups, inputs)
    patches = _patches([spread(met) for met in _taps(geometry)], groups)
    return MatrixProduct(patches, weights, _joined(len(y), *geometry.lengths))


def _register(op: str, as_product: Callable[[np.ndarray, np.ndarray, Geometry], MatrixProduct]) -> None:
    def tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray, geometry: Geometry) -> np.ndarray:
        return matrix_product_bound(expected, x.dtype, as_product(x, y, geometry))

    @reference(op, tolerance)
    def evaluate(x: np.ndarray, y: np.ndarray, geometry: Geometry) -> np.ndarray:
        left, right, arranged = as_product(x, y, geometry)
        return arranged(left @ right)


AS_PRODUCTS = {"conv": _forward, "conv_input_gradient": _input_gradient, "conv_kernel_gradient": _kernel_gradient}
for _op, _as_product in AS_PRODUCTS.items():
    _register(_op, _as_product)
