"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor._ops.special import logistic_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError
from xtensor.nn._checks import floats, like, positive, require_features, wide
from xtensor.nn._initial import uniform_parameters
from xtensor.nn._layers import affine
from xtensor.nn._module import Module

_State = tuple[Tensor, Tensor]


def _with_slope(function: Callable[[Tensor], Tensor], slope: Callable[[Tensor], Tensor]) -> Any:
    """`function`, with a slope taken from its result. The general rules spend another exponential, and keep the
    operand of every step, for digits that a saturated gate has no use for."""
    custom = xt.custom_jvp(lambda x: function(x))

    @custom.defjvp
    def rule(primals: tuple[Tensor], tangents: tuple[Tensor]) -> tuple[Tensor, Tensor]:
        y = custom(*primals)
        return y, tangents[0] * slope(y)

    return custom


_sigmoid = _with_slope(logistic_op, lambda y: y * (1 - y))
_tanh = _with_slope(xt.tanh, lambda y: 1 - y * y)


class LSTM(Module):
    """One LSTM layer. `lstm(x, state=None)` takes `(batch, time, in_features)` and gives `outputs, (h, c)`.

    The last axis of `input_weight`, `hidden_weight` and `bias` holds the input, forget, cell and output gates, in
    that order. With `reverse`, it reads from the last step to the first.
    """

    def __init__(
        self, in_features: int, features: int, bias: bool = True, *, reverse: bool = False, key: Any, dtype: Any = None
    ) -> None:
        inputs, features = positive("LSTM", "in_features", in_features), positive("LSTM", "features", features)
        shapes = (inputs, 4 * features), (features, 4 * features), (4 * features,) if bias else None
        self.input_weight, self.hidden_weight, self.bias = uniform_parameters("LSTM", key, dtype, features, *shapes)
        self.reverse = bool(reverse)

    def __call__(self, x: Any, state: Any = None) -> tuple[Tensor, _State]:
        if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
            raise ArgumentError("[LSTM] The state is the pair (h, c) that an earlier call gave, or None.")
        parameters = self.input_weight, self.hidden_weight, self.bias
        x, input_weight, hidden_weight, bias, h, c = floats("LSTM", x, *parameters, *state or (None, None))
        if x.ndim != 3:
            raise ShapeError(f"[LSTM] The input is (batch, time, features), but has shape {x.shape}.")
        require_features("LSTM", x, input_weight.shape[0])
        shape = x.shape[0], hidden_weight.shape[0]
        if state is not None and not h.shape == c.shape == shape:
            raise ShapeError(f"[LSTM] h and c must have shape {shape}, but have {h.shape} and {c.shape}.")
        return _run(x, input_weight, hidden_weight, bias, None if state is None else (h, c), reverse=self.reverse)


@fused("reverse")
def _run(
    x: Tensor, input_weight: Tensor, hidden_weight: Tensor, bias: Tensor | None, state: _State | None, reverse: bool
) -> tuple[Tensor, _State]:
    size = hidden_weight.shape[0]

    def step(state: _State, projected: Tensor) -> tuple[_State, Tensor]:
        h, c = state
        gates = wide(projected) + wide(h @ hidden_weight)
        input_gate, forget_gate, cell_gate, output_gate = (gates[:, n * size : (n + 1) * size] for n in range(4))
        c = _sigmoid(forget_gate) * c + _sigmoid(input_gate) * _tanh(cell_gate)
        h = like(_sigmoid(output_gate) * _tanh(c), h)
        return (h, c), h

    h, c = state or [xt.zeros((x.shape[0], size), x.dtype)] * 2
    # One large product for all steps, here and in the gradient, is faster than a small one in each.
    projected = affine(xt.swapaxes(x, 0, 1), input_weight, bias)
    (h, c), outputs = xt.scan(step, (h, wide(c)), projected, reverse=reverse)
    return xt.swapaxes(outputs, 0, 1), (h, like(c, h))
