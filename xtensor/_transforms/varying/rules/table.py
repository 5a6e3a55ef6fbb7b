"""The table of rules, and what a rule is told about its node."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from lowering.dtypes import Shape
from lowering.ir.graph import Graph, Params
from lowering.ir.ops import TracedOp
from xtensor._core.context import Scope
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._transforms.varying.padding import Padded, Padding


@dataclasses.dataclass(frozen=True)
class PaddedCall:
    """The first argument of each rule. The operands follow, and then the op's parameters, whose lengths may vary.

    A rule's own ops are unchecked. It may give its results any layouts.
    """

    call: Call
    padding: Padding
    replay: Callable[[Padding, Graph, Sequence[Padded]], list[Padded]]  # pads a subgraph's nodes

    @property
    def shape(self) -> Shape:
        """The true shape of the first result."""
        return self.call.results[0].shape

    def unchecked(self) -> PaddedCall:
        call = self.call
        return dataclasses.replace(self, call=Call(call.record, call.params, call.operands, call.settings.unchecked))

    def apply_all(self, *operands: Tensor, **changes: object) -> list[Tensor]:
        """Applies the node's op as it was traced, with its promotion, policy and checks, but with other parameters."""
        params: Params = self.call.params | changes
        state = local.state
        with Scope(state.context, self.call.settings, state.source):
            return [wrap(value) for value in self.call.record.bind([x._value for x in operands], **params)]

    def apply(self, *operands: Tensor, **changes: object) -> Tensor:
        return self.apply_all(*operands, **changes)[0]


PaddingRule = Callable[..., Padded | list[Padded]]
_Function = TypeVar("_Function", bound=PaddingRule)

RULES: dict[TracedOp, PaddingRule] = {}


def rule(*ops: TracedOp) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return add
