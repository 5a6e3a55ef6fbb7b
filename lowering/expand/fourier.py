"""Discrete Fourier transforms."""

from __future__ import annotations

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term


@traced_op()
def fft_op(b: Builder, x: Term, kind: str, lengths: Shape) -> Term:
    if kind == "irfft" and b.backend == "cuda":
        # cuFFT's result is undefined unless the spectrum is that of a real signal. NumPy's is not: it inverts the
        # other axes first, and then ignores the imaginary parts of the constant and Nyquist terms.
        last = x.ndim - 1
        if len(lengths) > 1:
            x = x.transpose([last, *range(last)])
            x = b.emit(hlo.fft, [x], x.shape, x.dtype, kind="ifft", lengths=lengths[:-1])
            x = x.transpose([*range(1, last + 1), 0])
        lengths = lengths[-1:]
        frequency = b.iota(x.shape, dtypes.int64, last)
        real = x.real
        is_constant_or_nyquist = frequency.eq(0) | (frequency * 2).eq(lengths[0])
        x = b.complex(real, b.select(is_constant_or_nyquist, 0, x.imag))
    return b.emit(hlo.fft, [x], b.result.shape, b.result.dtype, kind=kind, lengths=lengths)
