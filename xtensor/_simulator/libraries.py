"""Models of cuBLAS and cuFFT. Each keeps the precision that its call asks for, but sums in an order of its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xtensor._pjrt.hlo_text import HloInstruction, integers
from xtensor._simulator import tensor_cores
from xtensor.errors import SimulationError


def _gelu(x: np.ndarray) -> np.ndarray:
    inner = (2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)
    return x / 2 * (1 + np.tanh(inner))


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **dict.fromkeys(("DEFAULT", "BIAS", "kNone"), lambda x: x),
    **dict.fromkeys(("RELU", "BIAS_RELU", "kRelu"), lambda x: np.fmax(x, 0)),  # the libraries' ReLU may lose a NaN
    **dict.fromkeys(("GELU", "BIAS_GELU"), _gelu),
}
# For each custom call, the name of its library and a function of the instruction and its operands.
LibraryCalls = dict[str, tuple[str, Callable[..., list[Any]]]]


def in_sum_dtype(x: np.ndarray) -> np.ndarray:
    """Returns `x` in the dtype that a library sums it in, which has at least 32 bits."""
    return x.astype(np.result_type(x.dtype, np.int32 if x.dtype.kind in "biu" else np.float32))


def _takes_tf32(x: np.ndarray, precision: object) -> bool:
    return x.dtype in (np.float32, np.complex64) and "highest" not in str(precision).lower()


def as_fed(x: np.ndarray, precision: object) -> np.ndarray:
    """Returns a factor as a library reads it. Float32 is rounded to TF32 unless the highest precision is asked for."""
    return tensor_cores.rounded_to_tf32(x) if _takes_tf32(x, precision) else in_sum_dtype(x)


def matrix_product(x: np.ndarray, y: np.ndarray, precision: object, target: str) -> np.ndarray:
    """Returns `x @ y` as a library gives it: on tensor cores for narrow floats and TF32, and else in NumPy's order."""
    is_narrow_float = x.dtype.kind not in "biu" and x.dtype.itemsize <= 2
    if is_narrow_float or (x.dtype == np.float32 and _takes_tf32(x, precision)):
        return tensor_cores.product(x, y, target)
    return as_fed(x, precision) @ as_fed(y, precision)


def activated(x: np.ndarray, name: str) -> np.ndarray:
    if name not in _ACTIVATIONS:
        raise SimulationError(f"The simulator has no model of the fused step {name}, after a product.")
    return _ACTIVATIONS[name](x)


def _product(
    factors: Sequence[np.ndarray],
    batch: Sequence[Sequence[int]],
    summed: Sequence[Sequence[int]],
    precision: object,
    target: str,
) -> np.ndarray:
    """Contracts two factors. `batch` and `summed` list the batch axes and the contracted axes of each factor."""
    matrices = []
    kept = []
    for x, shared, inner in zip(factors, batch, summed):
        free = [axis for axis in range(x.ndim) if axis not in (*shared, *inner)]
        lengths = [[x.shape[axis] for axis in axes] for axes in (shared, free, inner)]
        matrices.append(x.transpose(*shared, *free, *inner).reshape(list(map(math.prod, lengths))))
        kept += lengths[1]
    return matrix_product(matrices[0], matrices[1].mT, precision, target).reshape(lengths[0] + kept)


def dot(target: str, instruction: HloInstruction, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    batch = [integers(instruction.attribute(f"{side}_batch_dims")) for side in ("lhs", "rhs")]
    summed = [integers(instruction.attribute(f"{side}_contracting_dims")) for side in ("lhs", "rhs")]
    return _product((x, y), batch, summed, instruction.attribute("operand_precision"), target)


def _matmul(
    target: str, instruction: HloInstruction, x: np.ndarray, y: np.ndarray, *addends: np.ndarray, scale: float = 1
) -> list[np.ndarray]:
    config = instruction.config["gemm_backend_config"]

    def axes(kind: str) -> list[list[int]]:
        numbers = config["dot_dimension_numbers"]
        return [list(map(int, numbers[f"{side}_{kind}_dimensions"])) for side in ("lhs", "rhs")]

    result = _product(
        (x, y), axes("batch"), axes("contracting"), config["precision_config"]["operand_precision"], target
    )
    alpha = complex(config["alpha_real"], config["alpha_imag"]) if config["alpha_imag"] else config["alpha_real"]
    if alpha * scale != 1:
        result = alpha * scale * result
    if config["beta"]:
        result = result + config["beta"] * in_sum_dtype(addends[0])
    if "BIAS" in config["epilogue"]:
        shape = instruction.shape[0] if isinstance(instruction.shape, list) else instruction.shape
        axis = shape.major_to_minor[-1]
        # XLA pads a product for the tensor cores but not its bias, and drops the results that read past the end.
        bias = in_sum_dtype(addends[-1]).reshape(-1)
        if addends[-1].ndim:
            bias = np.pad(bias, (0, result.shape[axis] - len(bias)), constant_values=np.nan)
        result = result + along(bias, axis, result.ndim)
    epilogue = config["epilogue"]
    if epilogue.endswith("_AUX"):  # the second result is what went into the activation
        return [activated(result, epilogue.removesuffix("_AUX")), result]
    return [activated(result, epilogue)]


def _float8_matmul(
    target: str, instruction: HloInstruction, x: np.ndarray, y: np.ndarray, *others: np.ndarray
) -> list[np.ndarray]:
    """After the factors come a matrix to add if there is one, the factors' scales, and a bias if there is one."""
    config = instruction.config["gemm_backend_config"]
    first_scale = 1 if config["beta"] else 0
    end_of_scales = len(others) - 1 if "BIAS" in config["epilogue"] else len(others)
    scales = others[first_scale:end_of_scales]
    if len(scales) != 2 or config["damax_output"] or instruction.shape[0].dtype.itemsize == 1:
        raise SimulationError(
            f"The simulator has no model of a float8 product that scales its result, in {instruction.name}."
        )
    addends = [*others[:first_scale], *others[end_of_scales:]]
    return _matmul(target, instruction, x, y, *addends, scale=(scales[0] * scales[1]).item())


def along(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Reshapes `vector` to broadcast along `axis` of an array with `rank` axes."""
    return in_sum_dtype(vector).reshape([-1 if n == axis else 1 for n in range(rank)])


def fft(instruction: HloInstruction, x: np.ndarray) -> np.ndarray:
    lengths = integers(instruction.attribute("fft_length"))
    transform = getattr(np.fft, f"{instruction.attribute('fft_type').lower()}n")
    return transform(x, lengths, range(-len(lengths), 0))


def calls_on(target: str) -> LibraryCalls:
    """Returns the library and the model of each custom call, on the architecture `target`."""
    models = {"__cublas$gemm": _matmul, "__cublas$lt$matmul": _matmul, "__cublas$lt$matmul$f8": _float8_matmul}
    return {name: ("cuBLAS", functools.partial(model, target)) for name, model in models.items()}
