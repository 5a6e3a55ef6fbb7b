"""A model of cuDNN's convolutions, as the worst engine that cuDNN could pick for each call.

XLA takes any engine that cuDNN suggests. The FFT and Winograd engines take no dilation, and no stride above 2. Of those
two the FFT is the worse: it spreads a NaN over a whole image where Winograd spreads it over a tile, it turns an
infinity into NaN, and its errors follow the largest values of the image and not those of the window. So each call that
they could take is computed by an FFT. Any other is summed directly, in halves that are rounded to the result's dtype.
"""

from __future__ import annotations

import functools
import itertools
import re
import string
from collections.abc import Iterator

import numpy as np

from xtensor._pjrt.hlo_text import HloInstruction, integers
from xtensor._simulator.libraries import LibraryCalls, activated, along, as_fed, in_sum_dtype
from xtensor.errors import SimulationError

_INPUT, _KERNEL, _OUTPUT = range(3)  # the roles of a convolution's arrays
_LARGEST_STRIDE_OF_AN_FFT = 2
_ENGINE = "the worst convolution engine of cuDNN"


class _CudnnConvolution:
    """The geometry of the forward convolution, which cuDNN's backward calls state too.

    The methods work on an input (batch, *spatial, group, in), a kernel (*spatial, in, group, out) and an output
    (batch, *spatial, group, out).
    """

    def __init__(self, instruction: HloInstruction) -> None:
        window = dict(part.split("=") for part in instruction.attribute("window").split())
        self._window = integers(window["size"])
        rank = len(self._window)
        self._stride = integers(window.get("stride", "1 " * rank))
        self._dilation = integers(window.get("rhs_dilate", "1 " * rank))
        pads = window["pad"].split("x") if "pad" in window else ["0_0"] * rank
        self._padding = [integers(pair) for pair in pads]
        self._reversed = tuple(np.flatnonzero(integers(window.get("rhs_reversal", ""))).tolist())
        if "lhs_dilate" in window or instruction.attribute("batch_group_count") or np.min(self._padding) < 0:
            raise SimulationError(f"The simulator has no model of the convolution {instruction.attributes[2:200]}.")
        self._groups = int(instruction.attribute("feature_group_count", "1"))
        self._precision = instruction.attribute("operand_precision")
        spatial = string.digits[:rank]
        labels = re.split("_|->", instruction.attribute("dim_labels"))
        wanted = (f"b{spatial}f", f"{spatial}io", f"b{spatial}f")
        self.orders = [[given.index(letter) for letter in order] for given, order in zip(labels, wanted)]

    def from_xla_layout(self, x: np.ndarray, role: int) -> np.ndarray:
        x = as_fed(x, self._precision).astype(np.float64).transpose(self.orders[role])
        if role == _KERNEL:
            x = np.flip(x, self._reversed)
        return x.reshape(*x.shape[:-1], self._groups, -1)

    def to_xla_layout(self, x: np.ndarray, role: int) -> np.ndarray:
        if role == _KERNEL:
            x = np.flip(x, self._reversed)
        return x.reshape(*x.shape[:-2], -1).transpose(np.argsort(self.orders[role]))

    def padded(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, [(0, 0), *self._padding, (0, 0), (0, 0)])

    def unpadded(self, x: np.ndarray) -> np.ndarray:
        axes = zip(x.shape[1:], self._padding)
        return x[:, *[slice(low, n - high) for n, (low, high) in axes]]

    def taps(self, output: np.ndarray) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Yields each position in the window, and the part of the padded input that it meets."""
        for tap in itertools.product(*map(range, self._window)):
            steps = zip(tap, self._dilation, self._stride, output.shape[1:])
            met = [slice(n * gap, n * gap + count * step, step) for n, gap, step, count in steps]
            yield tap, (slice(None), *met)

    @property
    def allows_an_fft(self) -> bool:
        return max(self._dilation) == 1 and max(self._stride) <= _LARGEST_STRIDE_OF_AN_FFT

    def by_fft(self, role: int, x: np.ndarray, w: np.ndarray, y: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Computes the array in `role` from the other two. `x` is padded, and the transforms work in `dtype`."""
        lengths = x.shape[1:-2]
        kernel_axes = tuple(range(len(lengths)))
        image_axes = tuple(axis + 1 for axis in kernel_axes)
        strided = [slice(0, n * step, step) for n, step in zip(y.shape[1:], self._stride)]
        outputs = (slice(None), *strided)
        unstrided = np.zeros((len(y), *lengths, *y.shape[-2:]))
        unstrided[outputs] = y
        x_spectrum = np.fft.rfftn(x.astype(dtype), lengths, image_axes)
        w_spectrum = np.fft.rfftn(w.astype(dtype), lengths, kernel_axes)
        y_spectrum = np.fft.rfftn(unstrided.astype(dtype), lengths, image_axes)
        if role == _INPUT:
            return np.fft.irfftn(np.einsum("n...go,...igo->n...gi", y_spectrum, w_spectrum), lengths, image_axes)
        if role == _KERNEL:
            spectrum = np.einsum("n...gi,n...go->...igo", x_spectrum, y_spectrum.conj())
            return np.fft.irfftn(spectrum, lengths, kernel_axes)[tuple(map(slice, self._window))]
        spectrum = np.einsum("n...gi,...igo->n...go", x_spectrum, w_spectrum.conj())
        return np.fft.irfftn(spectrum, lengths, image_axes)[outputs]

    def directly(self, role: int, x: np.ndarray, w: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Computes the array in `role` by direct sums. They are in float64, since cuDNN has no one order of summing."""
        result = np.zeros_like((x, w, y)[role])
        for tap, part in self.taps(y):
            if role == _INPUT:
                result[part] += np.einsum("...go,igo->...gi", y, w[tap])
            elif role == _KERNEL:
                rows, columns = (each.reshape(-1, *each.shape[-2:]) for each in (x[part], y))
                result[tap] = np.einsum("ngi,ngo->igo", rows, columns)
            else:
                result += np.einsum("...gi,igo->...go", x[part], w[tap])
        return result


def _in_halves(
    conv: _CudnnConvolution, role: int, x: np.ndarray, w: np.ndarray, y: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """An engine may split the summed channels or examples, and keep each part in the dtype of the result."""
    parts = []
    for half in range(2):
        if role == _INPUT:
            arrays = x, _half_of(w, -1, half), _half_of(y, -1, half)
        elif role == _KERNEL:
            arrays = _half_of(x, 0, half), w, _half_of(y, 0, half)
        else:
            arrays = _half_of(x, -1, half), _half_of(w, -3, half), y
        parts.append(in_sum_dtype(conv.directly(role, *arrays).astype(dtype)))
    return parts[0] + parts[1]


def _half_of(x: np.ndarray, axis: int, half: int) -> np.ndarray:
    return np.array_split(x, 2, axis)[half]


def _convolve(role: int, instruction: HloInstruction, *operands: np.ndarray) -> list[np.ndarray]:
    """Gives the output, or the gradient of the input or of the kernel."""
    conv = _CudnnConvolution(instruction)
    config = instruction.config["cudnn_conv_backend_config"]
    first, second, *addends = operands
    dtype = instruction.shape[0].dtype
    zeros = np.zeros(instruction.shape[0].dimensions)  # in the place of the array to compute
    by_role = {
        _INPUT: (zeros, second, first),
        _KERNEL: (first, zeros, second),
        _OUTPUT: (first, second, zeros),
    }
    x, w, y = map(conv.from_xla_layout, by_role[role], (_INPUT, _KERNEL, _OUTPUT))
    x = conv.padded(x)
    if conv.allows_an_fft:
        result = conv.by_fft(role, x, w, y, np.result_type(dtype, np.float32))
    else:
        result = _in_halves(conv, role, x, w, y, dtype)
    if role == _INPUT:
        result = conv.unpadded(result)
    result = config["conv_result_scale"] * conv.to_xla_layout(result, role)
    if addends:
        result += along(addends[0], conv.orders[_OUTPUT][-1], result.ndim)
        result += sum(config["side_input_scale"] * in_sum_dtype(side) for side in addends[1:])
    return [activated(result, config["activation_mode"])]


CALLS: LibraryCalls = {
    "__cudnn$convBackwardInput": (_ENGINE, functools.partial(_convolve, _INPUT)),
    "__cudnn$convBackwardFilter": (_ENGINE, functools.partial(_convolve, _KERNEL)),
    "__cudnn$convForward": (_ENGINE, functools.partial(_convolve, _OUTPUT)),
    "__cudnn$convBiasActivationForward": (_ENGINE, functools.partial(_convolve, _OUTPUT)),
}
