"""Python's own arithmetic, which a graph with dynamic shapes does on lengths, and the ops that read those."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import xtensor as xt
from xtensor import Tensor
from xtensor._core.lengths import larger, smaller
from xtensor.torch._nodes import depends_on_data
from xtensor.torch._rules.operands import cast
from xtensor.torch._rules.table import AtenCall, NodeValue, Operand, UnsupportedArguments, rule

_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "and_", "or_", "xor", "lshift"),
    *("rshift", "not_", "eq", "ne", "lt", "le", "gt", "ge", "getitem"),
)
# These need a number that is known while the program is traced, which `item()` of a float tensor is not.
_OF_KNOWN_NUMBERS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "sym_int": int,
    "sym_not": operator.not_,
    "sym_sum": sum,
    "sym_ite": lambda condition, if_true, if_false: if_true if condition else if_false,
}
# These have one function for numbers, and one for a float that has stayed a tensor.
_OF_FLOATS: dict[str, tuple[Callable[..., NodeValue], Callable[..., NodeValue]]] = {
    "sym_float": (lambda number: number * 1.0, xt.positive),
    "sym_max": (larger, xt.maximum),
    "sym_min": (smaller, xt.minimum),
}
_ELEMENTARY = ("sqrt", "log2", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")


def _python_rule(function: Callable[..., NodeValue], takes_tensors: bool) -> Callable[..., NodeValue]:
    def apply(call: AtenCall, *operands: NodeValue) -> NodeValue:
        if not takes_tensors and any(isinstance(x, Tensor) for x in operands):
            raise UnsupportedArguments("It would need the value of a tensor's item() before the program runs.")
        return function(*operands)

    return apply


def _float_rule(of_numbers: Callable[..., NodeValue], of_tensors: Callable[..., NodeValue]) -> Callable[..., NodeValue]:
    def apply(call: AtenCall, *operands: NodeValue) -> NodeValue:
        return (of_tensors if any(isinstance(x, Tensor) for x in operands) else of_numbers)(*operands)

    return apply


for _name, _functions in _OF_FLOATS.items():
    rule(f"python::{_name}")(_float_rule(*_functions))
for _name in _ELEMENTARY:
    rule(f"python::{_name}", f"python::_sym_{_name}")(_float_rule(getattr(math, _name), getattr(xt, _name)))
for _name in _OPERATORS:
    rule(f"python::{_name}", keeps_traced_types=False)(_python_rule(getattr(operator, _name), takes_tensors=True))
for _name, _function in _OF_KNOWN_NUMBERS.items():
    rule(f"python::{_name}")(_python_rule(_function, takes_tensors=False))


@rule("sym_size.int")
def _size(call: AtenCall, x: Tensor, dim: int) -> int:
    return x.shape[dim]


@rule("sym_numel")
def _count(call: AtenCall, x: Tensor) -> int:
    return x.size


@rule("_local_scalar_dense")
def _item(call: AtenCall, x: Tensor) -> Operand:
    """A float stays a tensor, so that a learning rate which changes compiles nothing."""
    return x.item() if depends_on_data(call.node) else cast(x.reshape(()), xt.float64)
