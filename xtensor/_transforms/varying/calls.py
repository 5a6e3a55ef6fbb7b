"""A bucket's graph as one op, for `grad`, `jvp` and `vmap` outside any `jit`.

They derive graphs from the one whose lengths vary, so a derivative too is traced and compiled once for a bucket.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph
from lowering.ir.promotion import Promotion
from xtensor._core.lengths import Lengths, NeedsExactSize
from xtensor._core.op import Call, Typing
from xtensor._core.values import Value
from xtensor._transforms.calls import CallOp, call_op
from xtensor._transforms.composite import is_staged
from xtensor._transforms.forward import Tangents
from xtensor._transforms.graphs import derived
from xtensor._transforms.recompiles import warn_of_exact_sizes
from xtensor._transforms.split import CotangentForm, split
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall
from xtensor._transforms.varying.graphs import exact_graph, type_at
from xtensor._transforms.varying.programs import PaddedProgram


class AtSizes(NamedTuple):
    """What the op holds besides its graph."""

    name: str
    lengths: Lengths
    sizes: tuple[tuple[str, int], ...]


@derived
def padded_program(graph: Graph, name: str, lengths: Lengths) -> PaddedProgram:
    return PaddedProgram.of(name, graph, lengths)


def _exactly(call: Call, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
    at = call.params["at"]
    return call_op.bind(
        operands, graphs=(exact_graph(graph, at.lengths, dict(at.sizes)),), device=call.params["device"]
    )


class _VaryingCall(CallOp):
    """Its operands and results have the true sizes. A step that needs them in its graph raises `NeedsExactSize`."""

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **params: AtSizes) -> Typing:
        return Typing([type_at(type_, dict(params["at"].sizes)) for type_ in graphs[0].output_types])

    def run_eagerly(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        at = call.params["at"]
        program = padded_program(call.subgraphs[0], at.name, at.lengths)
        padded = program.padded(operands)
        sized = program.sized_for(padded, dict(at.sizes), call.settings, call.params["device"])
        results = program.run(sized, padded)
        if sized.hazard_in(results) is not None:  # the program for the exact sizes explains the NaN
            return _exactly(call, call.subgraphs[0], operands)
        return results

    def push_forward(
        self, call: Call, primals: Sequence[Value], tangents: Tangents
    ) -> tuple[Sequence[Value], Tangents]:
        with _deriving(call):
            return super().push_forward(call, primals, tangents)

    def batch_call(
        self, call: Call, values: Sequence[Value], batched: Sequence[bool]
    ) -> tuple[Sequence[Value], Sequence[bool]]:
        with _deriving(call):
            return super().batch_call(call, values, batched)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        with _deriving(call):
            return super().record_in_order(call, primals, twins)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        with _deriving(call):
            # The way back is tried now, while the caller can still turn to the exact sizes.
            parts = split(call.subgraphs[0], tuple(active))
            forms = [CotangentForm.PLAIN if on else CotangentForm.ABSENT for on in parts.active_outputs]
            parts.backward(tuple(forms), (False,) * len(active))
            results, live, pullback = super().record_on_tape(call, primals, active)

        def pull_back(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            with _deriving(call):
                return pullback(cotangents, wants_mask)

        return results, live, pull_back

    def again(self, call: Call, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        if not is_staged():
            try:
                return super().again(call, graph, operands)
            except NeedsExactSize as obstacle:
                warn_of_exact_sizes(call.params["at"].name, obstacle)
        return _exactly(call, graph, operands)


def _deriving(call: Call) -> contextlib.AbstractContextManager[None]:
    at: AtSizes = call.params["at"]
    return at.lengths.in_use()


varying_call_op = _VaryingCall(control.call_op)
