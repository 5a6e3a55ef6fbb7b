"""Discrete Fourier transforms."""

from __future__ import annotations

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.stablehlo.builder import Builder, Term, expansion


def _transform(x: Term, kind: str, lengths: Shape, shape: Shape, dtype: DType) -> Term:
    attributes = (
        f"fft_type = #stablehlo<fft_type {kind.upper()}>, fft_length = array<i64: {', '.join(map(str, lengths))}>"
    )
    return x.builder.emit("fft", [x], shape, dtype, attributes=attributes)


@expansion("fft")
def _fft(b: Builder, x: Term, kind: str, lengths: Shape) -> Term:
    if kind == "irfft" and b.backend == "cuda":
        # cuFFT's result is undefined unless the spectrum is that of a real signal. NumPy's is not: it inverts the
        # other axes first, and then ignores the imaginary parts of the constant and Nyquist terms.
        last = len(x.shape) - 1
        if len(lengths) > 1:
            x = x.transpose([last, *range(last)])
            x = _transform(x, "ifft", lengths[:-1], x.shape, x.dtype).transpose([*range(1, last + 1), 0])
        lengths = lengths[-1:]
        frequency = b.iota(x.shape, dtypes.int64, last)
        x = b.complex(x.real, b.select(frequency.eq(0) | (frequency * 2).eq(lengths[0]), 0, x.imag))
    return _transform(x, kind, lengths, b.result.shape, b.result.dtype)
