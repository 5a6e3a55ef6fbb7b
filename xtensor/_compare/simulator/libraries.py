"""Models of cuBLAS, cuDNN and cuFFT. Each keeps the precision that its call asks for, but sums in its own order."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xtensor._pjrt.hlo_text import Instruction, integers
from xtensor.errors import SimulationError

_TF32_SPARE_BITS = 13
_INPUT, _KERNEL, _OUTPUT = range(3)  # the roles of a convolution's arrays
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **dict.fromkeys(("DEFAULT", "BIAS", "kNone"), lambda x: x),
    **dict.fromkeys(("RELU", "BIAS_RELU", "kRelu"), lambda x: np.fmax(x, 0)),  # which may lose NaN
    **dict.fromkeys(
        ("GELU", "BIAS_GELU"), lambda x: x / 2 * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))
    ),
}


def _widened(x: np.ndarray) -> np.ndarray:
    return x.astype(np.result_type(x.dtype, np.int32 if x.dtype.kind in "biu" else np.float32))


def _as_fed(x: np.ndarray, precision: object) -> np.ndarray:
    """A factor in the dtype of the sum. Unless the highest precision is asked for, float32 is rounded to TF32."""
    if x.dtype not in (np.float32, np.complex64) or "highest" in str(precision).lower():
        return _widened(x)
    parts = np.array(x, order="C", ndmin=1).view(np.float32)
    bits = (parts.view(np.uint32) + (1 << _TF32_SPARE_BITS - 1)) >> _TF32_SPARE_BITS << _TF32_SPARE_BITS
    return np.where(np.isfinite(parts), bits.view(np.float32), parts).view(x.dtype).reshape(x.shape)


def _activated(x: np.ndarray, name: str) -> np.ndarray:
    if name not in _ACTIVATIONS:
        raise SimulationError(f"The simulator has no model of the fused step {name}, after a product.")
    return _ACTIVATIONS[name](x)


def _product(factors: Sequence[np.ndarray], batch: Sequence[Any], summed: Sequence[Any], precision: object) -> Any:
    matrices, kept = [], []
    for x, shared, inner in zip(factors, batch, summed):
        free = [axis for axis in range(x.ndim) if axis not in (*shared, *inner)]
        lengths = [[x.shape[axis] for axis in axes] for axes in (shared, free, inner)]
        matrices.append(_as_fed(x, precision).transpose(*shared, *free, *inner).reshape(list(map(math.prod, lengths))))
        kept += lengths[1]
    return (matrices[0] @ matrices[1].swapaxes(1, 2)).reshape(lengths[0] + kept)


def dot(instruction: Instruction, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    batch, summed = (
        [integers(instruction.attribute(f"{side}_{kind}_dims")) for side in ("lhs", "rhs")]
        for kind in ("batch", "contracting")
    )
    return _product((x, y), batch, summed, instruction.attribute("operand_precision"))


def _matmul(instruction: Instruction, x: np.ndarray, y: np.ndarray, *addends: np.ndarray) -> list[np.ndarray]:
    config = instruction.config["gemm_backend_config"]
    batch, summed = (
        [list(map(int, config["dot_dimension_numbers"][f"{side}_{kind}_dimensions"])) for side in ("lhs", "rhs")]
        for kind in ("batch", "contracting")
    )
    result = _product((x, y), batch, summed, config["precision_config"]["operand_precision"])
    alpha = complex(config["alpha_real"], config["alpha_imag"]) if config["alpha_imag"] else config["alpha_real"]
    if alpha != 1:
        result = alpha * result
    if config["beta"]:
        result = result + config["beta"] * _widened(addends[0])
    if "BIAS" in config["epilogue"]:
        shape = instruction.shape[0] if isinstance(instruction.shape, list) else instruction.shape
        result = result + _along(addends[-1], shape.major_to_minor[-1], result.ndim)
    return [_activated(result, config["epilogue"])]


def _along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    return _widened(vector).reshape([-1 if n == axis else 1 for n in range(rank)])


class _Convolution:
    """The geometry of the forward convolution, which cuDNN's backward calls state too.

    The methods work on an input (batch, *spatial, group, in), a kernel (*spatial, in, group, out) and an output
    (batch, *spatial, group, out), and sum in float64, since no one order is cuDNN's.
    """

    def __init__(self, instruction: Instruction) -> None:
        window = dict(part.split("=") for part in instruction.attribute("window").split())
        self._window = integers(window["size"])
        rank = len(self._window)
        self._stride, self._dilation = (integers(window.get(name, "1 " * rank)) for name in ("stride", "rhs_dilate"))
        self._padding = [integers(pair) for pair in window.get("pad", "x".join(["0_0"] * rank)).split("x")]
        self._reversed = tuple(np.flatnonzero(integers(window.get("rhs_reversal", ""))).tolist())
        if "lhs_dilate" in window or instruction.attribute("batch_group_count") or np.min(self._padding) < 0:
            raise SimulationError(f"The simulator has no model of the convolution {instruction.attributes[2:200]}.")
        self._groups = int(instruction.attribute("feature_group_count", "1"))
        self._precision = instruction.attribute("operand_precision")
        spatial, labels = string.digits[:rank], re.split("_|->", instruction.attribute("dim_labels"))
        wanted = (f"b{spatial}f", f"{spatial}io", f"b{spatial}f")
        self.orders = [[given.index(letter) for letter in order] for given, order in zip(labels, wanted)]

    def taken(self, x: np.ndarray, role: int) -> np.ndarray:
        x = _as_fed(x, self._precision).astype(np.float64).transpose(self.orders[role])
        return np.flip(x, self._reversed if role == _KERNEL else ()).reshape(*x.shape[:-1], self._groups, -1)

    def given(self, x: np.ndarray, role: int) -> np.ndarray:
        x = np.flip(x, self._reversed if role == _KERNEL else ())
        return x.reshape(*x.shape[:-2], -1).transpose(np.argsort(self.orders[role]))

    def padded(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, 0), *self._padding, (0, 0), (0, 0)])

    def unpadded(self, x: np.ndarray) -> np.ndarray:
        return x[:, *[slice(low, n - high) for n, (low, high) in zip(x.shape[1:], self._padding)]]

    def taps(self, output: np.ndarray) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Each position in the window, and the part of the padded input that it meets."""
        for tap in itertools.product(*map(range, self._window)):
            steps = zip(tap, self._dilation, self._stride, output.shape[1:])
            yield tap, (slice(None), *[slice(n * gap, n * gap + count * step, step) for n, gap, step, count in steps])


def _convolve(role: int, instruction: Instruction, *operands: np.ndarray) -> list[np.ndarray]:
    """Gives the output, or the gradient of the input or of the kernel."""
    conv, config = _Convolution(instruction), instruction.config["cudnn_conv_backend_config"]
    zeros, (first, second, *addends) = np.zeros(instruction.shape[0].dimensions), operands
    arrays = [(zeros, second, first), (first, zeros, second), (first, second, zeros)][role]
    x, w, y = map(conv.taken, arrays, range(3))
    x = conv.padded(x)
    for tap, part in conv.taps(y):
        if role == _INPUT:
            x[part] += np.einsum("...go,igo->...gi", y, w[tap])
        elif role == _KERNEL:
            w[tap] = np.einsum("ngi,ngo->igo", *(each.reshape(-1, *each.shape[-2:]) for each in (x[part], y)))
        else:
            y += np.einsum("...gi,igo->...go", x[part], w[tap])
    result = config["conv_result_scale"] * conv.given((conv.unpadded(x), w, y)[role], role)
    if addends:
        result += _along(addends[0], conv.orders[_OUTPUT][-1], result.ndim)
        result += sum(config["side_input_scale"] * _widened(side) for side in addends[1:])
    return [_activated(result, config["activation_mode"])]


def fft(instruction: Instruction, x: np.ndarray) -> np.ndarray:
    lengths = integers(instruction.attribute("fft_length"))
    return getattr(np.fft, f"{instruction.attribute('fft_type').lower()}n")(x, lengths, range(-len(lengths), 0))


CALLS: dict[str, tuple[str, Callable[..., list[Any]]]] = {
    "__cublas$gemm": ("cuBLAS", _matmul),
    "__cublas$lt$matmul": ("cuBLAS", _matmul),
    "__cudnn$convBackwardInput": ("cuDNN", functools.partial(_convolve, _INPUT)),
    "__cudnn$convBackwardFilter": ("cuDNN", functools.partial(_convolve, _KERNEL)),
    "__cudnn$convForward": ("cuDNN", functools.partial(_convolve, _OUTPUT)),
    "__cudnn$convBiasActivationForward": ("cuDNN", functools.partial(_convolve, _OUTPUT)),
}
