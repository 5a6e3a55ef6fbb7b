"""The table of rules, and what a rule is told about its op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

import xtensor as xt
from lowering.dtypes import DType
from xtensor import Tensor
from xtensor.torch._dtypes import from_torch_dtype
from xtensor.torch._layouts import Transposes
from xtensor.torch._nodes import name_of

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Tensor | Number
NodeValue: TypeAlias = "Operand | GraphModule | Sequence[NodeValue] | None"
_Function = TypeVar("_Function", bound=Callable[..., object])


class UnsupportedArguments(Exception):
    """A rule raises this, with one sentence, for arguments that it cannot handle. The error adds the op and line."""


@dataclasses.dataclass(frozen=True)
class AtenCall:
    """The first argument of each rule. The op's own arguments follow, with xtensor's tensors in place of PyTorch's."""

    node: Node
    name: str
    traced: object  # the result as PyTorch traced it: its dtypes are right, but its lengths may be symbolic
    transposes: Transposes
    random_key: Tensor | None
    run_graph: Callable[
        [GraphModule, Sequence[NodeValue], Tensor | None], list[NodeValue]
    ]  # the last is its random key
    values: Mapping[Node, NodeValue]  # what the earlier nodes of the program gave

    @property
    def dtype(self) -> DType:
        """The dtype of the result, or of the first of several. Whatever a rule returns is rounded to the traced one."""
        results = self.traced if isinstance(self.traced, tuple | list) else [self.traced]
        return from_torch_dtype(next(x for x in results if isinstance(x, torch.Tensor)).dtype)

    @property
    def op(self) -> str:
        """The name without library and overload, for an error."""
        return self.name.split(".")[1]

    @property
    def key(self) -> Tensor:
        assert self.random_key is not None, "only a rule that is marked as random has a key"
        if self.node.kwargs.get("generator") is not None:
            raise UnsupportedArguments("It draws from PyTorch's default generator, and takes no other.")
        return self.random_key

    def delegate(self, op: object, traced: object, *args: object, **kwargs: object) -> NodeValue:
        """Applies the rule of another op, or of the op with this name, whose result PyTorch traced as `traced`."""
        name = op if isinstance(op, str) else name_of(op)
        found = RULES.get(name) or RULES.get(name.rpartition(".")[0])
        if found is None:
            raise UnsupportedArguments(f"xtensor has no rule for {name}.")
        return as_traced(found.apply(dataclasses.replace(self, name=name, traced=traced), *args, **kwargs), traced)


class AtenRule(NamedTuple):
    apply: Callable[..., NodeValue]
    is_random: bool
    keeps_traced_types: bool


RULES: dict[str, AtenRule] = {}


def rule(*names: str, random: bool = False, keeps_traced_types: bool = True) -> Callable[[_Function], _Function]:
    """Lists a rule. "add" stands for each overload of `aten.add` that writes to no operand, and "add.Tensor" for one.

    An op of another library has a name such as "prims::iota", "python::floordiv" or "higher_order::cond".
    """

    def add(function: _Function) -> _Function:
        for name in names:
            full_name = name.replace("::", ".") if "::" in name else f"aten.{name}"
            assert full_name not in RULES, f"{full_name} has two rules"
            RULES[full_name] = AtenRule(function, random, keeps_traced_types)  # type: ignore[arg-type]
        return function

    return add


def listed_name(target: object) -> str | None:
    name = name_of(target)
    if name in RULES:
        return name
    every_overload = name.rpartition(".")[0]
    is_functional = isinstance(target, OpOverload) and not target._schema.is_mutable
    return every_overload if is_functional and every_overload in RULES else None


def find(target: object) -> AtenRule | None:
    name = listed_name(target)
    return None if name is None else RULES[name]


def as_traced(result: NodeValue, traced: object) -> NodeValue:
    """Rounds a rule's results to the dtypes that PyTorch traced, and refuses one of another shape."""
    if isinstance(traced, tuple | list) and isinstance(result, tuple | list):
        return [as_traced(each, expected) for each, expected in zip(result, traced, strict=True)]
    if not isinstance(traced, torch.Tensor) or not isinstance(result, Tensor):
        return result
    lengths = zip(result.shape, traced.shape)
    if result.ndim != traced.ndim or any(isinstance(theirs, int) and ours != theirs for ours, theirs in lengths):
        raise UnsupportedArguments(f"Its rule gave the shape {result.shape}, where PyTorch has {tuple(traced.shape)}.")
    dtype = from_torch_dtype(traced.dtype)
    return result if result.dtype is dtype and not result.weak_type else xt.astype(result, dtype, copy=False)
