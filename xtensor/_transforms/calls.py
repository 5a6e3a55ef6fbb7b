"""The ops that hold graphs, and the one that calls its graph: a nested `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Params
from lowering.ir.ops import TracedOp
from lowering.ir.promotion import Promotion
from xtensor._core.op import Call, Op, Typing
from xtensor._core.state import local
from xtensor._core.values import Value
from xtensor._transforms.batch import batch_size
from xtensor._transforms.flat import types_of
from xtensor._transforms.forward import Tangents
from xtensor._transforms.graphs import (
    chosen,
    custom_rules,
    divide,
    passing_on,
    present,
    scattered,
    with_batch,
    with_tangents,
)
from xtensor._transforms.split import forms_of, pack, split, unpack
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall


class GraphOp(Op):
    """An op that holds graphs. By default its results are those of the first."""

    multiple_results = True

    def __init__(self, traced: TracedOp) -> None:
        super().__init__(traced)
        self.calls.limit = 512

    def resolve(self, values: Sequence[Value], params: Params) -> Call:
        """A graph with a custom rule equals no other, so it holds its own calls, and they are freed with it."""
        owner = next(filter(custom_rules, params["graphs"]), None)
        if owner is None:
            return super().resolve(values, params)
        settings = local.state.settings
        types = types_of(values)
        key = (self, settings, *params.items(), *types)
        known = owner.derived.get(key)
        return known or owner.derived.setdefault(key, Call(self, params, types, settings))

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **_: Any) -> Typing:
        return Typing(graphs[0].output_types)


class OnceThrough(GraphOp):
    """It runs one of its graphs once, on its last operands."""

    carries_mask = True

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        raise NotImplementedError

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        count = len(call.results)
        skipped = len(primals) - len(call.subgraphs[0].inputs)  # such as a branch's index, which no graph takes
        active = [twin == n for n, twin in enumerate(twins)]
        passed = chosen(range(len(active)), active)
        reads = tuple([n if twin is None else twin - skipped for n, twin in enumerate(twins[skipped:])])
        passed_inputs = tuple([n - skipped for n in passed])
        graphs = tuple([passing_on(graph, reads, passed_inputs) for graph in call.subgraphs])
        passing_call = self.resolve(primals, call.params | {"graphs": graphs})
        results, live, pullback = self.record_on_tape(passing_call, primals, active)

        def adding(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            return pullback([*cotangents[:count], *chosen(cotangents[count:], active)], wants_mask)

        positions = [*range(count), *[count + n for n in passed]]
        twins_by_graph = [split(graph, tuple(active[skipped:])).twins for graph in graphs]
        same = []
        for result in range(count):
            found = {of_graph[result] for of_graph in twins_by_graph}
            same.append(positions[found.pop()] if len(found) == 1 else result)  # only if every graph agrees
        return (results[:count], live[:count], adding), same


class CallOp(OnceThrough):
    def again(self, call: Call, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        return self.bind(operands, **(call.params | {"graphs": (graph,)}))

    def push_forward(
        self, call: Call, primals: Sequence[Value], tangents: Tangents
    ) -> tuple[Sequence[Value], Tangents]:
        graph, outgoing = with_tangents(call.subgraphs[0], present(tangents))
        given = [tangent for tangent in tangents if tangent is not None]
        results, found = divide(self.again(call, graph, [*primals, *given]), len(outgoing))
        return results, scattered(found, outgoing)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        parts = split(call.subgraphs[0], tuple(active))
        results, computed = divide(self.again(call, parts.forward, primals), len(call.results))
        residuals = chosen(primals, parts.kept_inputs) + computed

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            graph, forms = parts.backward(forms_of(cotangents), tuple(wants_mask))
            return unpack(forms, self.again(call, graph, residuals + pack(cotangents)))

        return results, parts.active_outputs, pullback

    def batch_call(
        self, call: Call, values: Sequence[Value], batched: Sequence[bool]
    ) -> tuple[Sequence[Value], Sequence[bool]]:
        graph, have_axis = with_batch(call.subgraphs[0], tuple(batched), batch_size(values, batched))
        return self.again(call, graph, values), have_axis


call_op = CallOp(control.call_op)
