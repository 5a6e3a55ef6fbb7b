"""The op of the discrete Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand import fourier
from lowering.ir.promotion import Promotion
from xtensor._core.op import Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import conj, real
from xtensor._ops.base import LinearOp, Stackable
from xtensor._ops.primitives import cast, where_op
from xtensor._ops.ranges import iota
from xtensor._ops.windows import spread

MAX_AXES = 3  # XLA's limit for one transform


class _Fourier(LinearOp, Stackable):
    """Transforms the last axes, whose `lengths` are those of the signal. `kind` is "fft", "ifft", "rfft" or
    "irfft", scaled as in NumPy. The operand is real for "rfft" alone, and has at least 32 bits."""

    def infer(self, promotion: Promotion, x: TensorType, kind: str, lengths: Shape) -> Typing:
        last = lengths[-1] // 2 + 1 if kind == "rfft" else lengths[-1]
        dtype = x.dtype.component if kind == "irfft" else dtypes.complex_of(x.dtype)
        return Typing([tensor_type((*x.shape[:-1], last), dtype.strong)])

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, kind: str, lengths: Shape) -> Any:
        cotangent = cast(cotangent, out.dtype.strong)
        if kind == "rfft":
            whole = spread(cotangent, x.shape, (0,) * x.ndim, (1,) * x.ndim)
            return [real(self(whole, kind="fft", lengths=lengths))]
        if kind == "irfft":
            spectrum = conj(self(cotangent, kind="rfft", lengths=lengths)) / math.prod(lengths)
            frequency = iota(x.shape[-1:], dtypes.int32)
            unpaired = (frequency == 0) | (frequency == (lengths[-1] + 1) // 2)
            return [where_op(unpaired, spectrum, spectrum + spectrum)]
        return [self(cotangent, kind=kind, lengths=lengths)]  # the matrix is symmetric


fft_op = _Fourier(fourier.fft_op)
