"""How NVIDIA's tensor cores round a matrix product.

A tensor core takes a few products at a time, each exact, together with the float32 running sum. It aligns them all to
the largest exponent among them, drops the bits that fall off, adds the rest exactly, and rounds the sum toward zero.
A product's exponent is the sum of its factors' exponents, so a subnormal factor counts as the smallest normal number.

The model and its figures are those of MMA-Sim (Xie, Wang, Yang and Yang, arXiv 2511.10909).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from xtensor import _pjrt

_TF32_SPARE_BITS = 13
_ZERO_EXPONENT = -126  # in every format
_COLUMNS = 32  # native/tensor_cores.cc takes this many at a time


class _Adder(NamedTuple):
    terms: int  # products that it adds in one step
    aligned_bits: int  # fraction bits that each summand keeps, below the largest exponent of the step
    result_bits: int = 23  # fraction bits that the sum keeps


# By the bits of an operand, where 32 stands for TF32. Ampere has no float8, so XLA gives it float16 instead.
_AMPERE = {32: _Adder(4, 24), 16: _Adder(8, 24)}
_HOPPER = {32: _Adder(8, 25), 16: _Adder(16, 25), 8: _Adder(32, 13, 13)}
_BLACKWELL = _HOPPER | {8: _Adder(32, 25)}
_ADDERS = {
    "sm_80": _AMPERE,
    "sm_86": _AMPERE,
    "sm_89": _AMPERE | {8: _Adder(16, 13, 13)},
    "sm_90": _HOPPER,
    "sm_100": _BLACKWELL,
    "sm_120": _BLACKWELL,
}


def rounded_to_tf32(x: np.ndarray) -> np.ndarray:
    """Rounds float32 or complex64 to 10 fraction bits, with ties away from zero, as `cvt.rna.tf32.f32` does."""
    parts = np.array(x, order="C", ndmin=1).view(np.float32)
    half = 1 << (_TF32_SPARE_BITS - 1)
    bits = (parts.view(np.uint32) + half) >> _TF32_SPARE_BITS << _TF32_SPARE_BITS
    rounded = np.where(np.isfinite(parts), bits.view(np.float32), parts)
    return rounded.view(x.dtype).reshape(x.shape)


def _split(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the significand and the exponent of each element, as its format stores them."""
    wide = np.ascontiguousarray(rounded_to_tf32(x) if x.dtype == np.float32 else x, np.float32)
    least_exponent = ml_dtypes.finfo(x.dtype).minexp
    exponents = np.maximum(np.frexp(wide)[1] - 1, least_exponent, dtype=np.int32)
    exponents[wide == 0] = _ZERO_EXPONENT
    return np.ldexp(wide, -exponents), exponents


@np.errstate(all="ignore")
def product(x: np.ndarray, y: np.ndarray, target: str) -> np.ndarray:
    """Returns `x @ y` in float32, as the tensor cores of the architecture `target` give it.

    `x` and `y` are matrices, or stacks of one shape, of a 16-bit or 8-bit float, or of float32, which is rounded to
    TF32. Each element of the result is one running sum, over the terms in their order.
    """
    *stack, rows, depth = x.shape
    columns = y.shape[-1]
    if y.shape != (*stack, depth, columns) or x.dtype.itemsize != y.dtype.itemsize:
        raise ValueError(f"Tensor cores cannot multiply {x.dtype}{list(x.shape)} by {y.dtype}{list(y.shape)}.")
    adder = _ADDERS[target][8 * x.dtype.itemsize]

    padded = np.zeros((*stack, depth, columns + -columns % _COLUMNS), y.dtype)
    padded[..., :columns] = y
    result = np.zeros((*stack, rows, padded.shape[-1]), np.float32)
    left = _split(x)
    right = _split(padded)
    _pjrt.native.tensor_core_product(
        adder,
        [part.ctypes.data for part in left],
        [part.ctypes.data for part in right],
        result.ctypes.data,
        (math.prod(stack), rows, depth, padded.shape[-1]),
    )
    return result[..., :columns]
