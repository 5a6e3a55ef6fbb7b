"""The `_foreach` ops, with which PyTorch's optimizers apply one op to each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from xtensor import Tensor
from xtensor.torch._rules.table import AtenCall, NodeValue, rule

_SAME_NAME = (
    *("abs", "acos", "add", "asin", "atan", "ceil", "clamp_max", "clamp_min", "copy", "cos", "cosh", "div", "erf"),
    *("erfc", "exp", "expm1", "floor", "lerp", "lgamma", "log", "log10", "log1p", "log2", "maximum", "minimum", "mul"),
    *("neg", "pow", "reciprocal", "round", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh"),
    *("trunc", "zero", "max", "addcmul", "addcdiv", "frac", "clone"),
)


def _for_each(name: str) -> Callable[..., list[NodeValue]]:
    def apply(call: AtenCall, *args: NodeValue, **kwargs: NodeValue) -> list[NodeValue]:
        assert isinstance(call.traced, Sequence)
        if call.name in ("aten._foreach_addcmul.Tensor", "aten._foreach_addcdiv.Tensor"):
            *args, factors = args  # type: ignore[assignment]
            assert isinstance(factors, Tensor)  # it has one element for each tensor
            args = (*args, list(factors))
        return [
            call.delegate(name, traced, *[x[n] if isinstance(x, Sequence) else x for x in args], **kwargs)
            for n, traced in enumerate(call.traced)
        ]

    return apply


for _name in _SAME_NAME:
    rule(f"_foreach_{_name}")(_for_each(f"aten.{_name}.default"))


@rule("_foreach_norm")
def _norms(
    call: AtenCall, tensors: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None
) -> list[NodeValue]:
    return _for_each("aten.linalg_vector_norm.default")(call, tensors, ord)
