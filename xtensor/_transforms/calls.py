"""The ops that call a graph: a nested `jit`, and `checkpoint`, which recomputes in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Params
from lowering.ir.ops import TracedOp
from lowering.ir.promotion import Promotion
from xtensor._core.context import apply
from xtensor._core.op import Call, Op, Typing
from xtensor._core.stage import replay, trace
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Value
from xtensor._transforms.batch import batch_size
from xtensor._transforms.flat import (
    FlatFunction,
    P,
    R,
    flatten_values,
    name_of,
    positions,
    require_callable,
    to_tree,
    types_of,
    with_others_fixed,
)
from xtensor._transforms.forward import Tangents
from xtensor._transforms.graphs import (
    Flags,
    chosen,
    computing,
    derived,
    divide,
    passing_on,
    present,
    scattered,
    trace_closed,
    with_batch,
    with_tangents,
)
from xtensor._transforms.split import Forms, forms_of, pack, packed_types, split, unpack
from xtensor._transforms.tape import Cotangents, OrderedStep, Step


@derived
def _has_custom_rule(graph: Graph) -> bool:
    return any(node.instruction.op is control.custom_op for node in graph.walk())


class GraphOp(Op):
    """An op that holds graphs. By default its results are those of the first."""

    multiple_results = True

    def __init__(self, traced: TracedOp) -> None:
        super().__init__(traced)
        self.calls.limit = 512

    def resolve(self, values: Sequence[Value], params: Params) -> Call:
        """A graph with a custom rule equals no other, so it holds its own calls, and they are freed with it."""
        owner = next(filter(_has_custom_rule, params["graphs"]), None)
        if owner is None:
            return super().resolve(values, params)
        settings, types = local.state.settings, types_of(values)
        key = (self, settings, *params.items(), *types)
        return owner.derived.get(key) or owner.derived.setdefault(key, Call(self, params, types, settings))

    def infer(self, promotion: Promotion, *operands: TensorType, graphs: Sequence[Graph], **_: Any) -> Typing:
        return Typing(graphs[0].output_types)


class OnceThrough(GraphOp):
    """It runs one of its graphs once, on its last operands."""

    carries_mask = True

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedStep:
        count, skipped = len(call.results), len(primals) - len(call.subgraphs[0].inputs)
        active = [twin == n for n, twin in enumerate(twins)]
        passed = chosen(range(len(active)), active)
        reads = tuple([n if twin is None else twin - skipped for n, twin in enumerate(twins[skipped:])])
        graphs = tuple([passing_on(graph, reads, tuple([n - skipped for n in passed])) for graph in call.subgraphs])
        results, live, pullback = self.record_on_tape(
            self.resolve(primals, call.params | {"graphs": graphs}), primals, active
        )

        def adding(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            return pullback([*cotangents[:count], *chosen(cotangents[count:], active)], wants_mask)

        positions = [*range(count), *[count + n for n in passed]]
        found = zip(range(count), *[split(graph, tuple(active[skipped:])).twins for graph in graphs])
        same = [positions[each[0]] if len(set(each)) == 1 else n for n, *each in found]
        return (results[:count], live[:count], adding), same


class _Call(OnceThrough):
    def _again(self, call: Call, graph: Graph, operands: Sequence[Value]) -> Sequence[Value]:
        return self.bind(operands, **(call.params | {"graphs": (graph,)}))

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> Any:
        graph, outgoing = with_tangents(call.subgraphs[0], present(tangents))
        given = [tangent for tangent in tangents if tangent is not None]
        results, found = divide(self._again(call, graph, [*primals, *given]), len(outgoing))
        return results, scattered(found, outgoing)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> Step:
        parts = split(call.subgraphs[0], tuple(active))
        results, computed = divide(self._again(call, parts.forward, primals), len(call.results))
        residuals = chosen(primals, parts.kept_inputs) + computed

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            graph, forms = parts.backward(forms_of(cotangents), tuple(wants_mask))
            return unpack(forms, self._again(call, graph, residuals + pack(cotangents)))

        return results, parts.active_outputs, pullback

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        graph, have_axis = with_batch(call.subgraphs[0], tuple(batched), batch_size(values, batched))
        return self._again(call, graph, values), have_axis


class _Checkpoint(_Call):
    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> Step:
        graph, flags = call.subgraphs[0], tuple(active)

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            backward, forms = _recomputing(graph, flags, forms_of(cotangents), tuple(wants_mask))
            return unpack(forms, call_op.bind([*primals, *pack(cotangents)], graphs=(backward,)))

        return apply(call, primals), split(graph, flags).active_outputs, pullback


@derived
def _recomputing(graph: Graph, active: Flags, forms: Forms, wants_mask: Flags) -> tuple[Graph, Forms]:
    parts = split(graph, active)
    backward, outgoing = parts.backward(forms, wants_mask)
    recompute = computing(parts.forward, parts.forward.outputs[len(graph.outputs) :])

    def pulled(*values: Value) -> list[Value]:
        primals, cotangents = divide(values, len(active))
        delayed = barrier_op.bind(values, waiting=len(primals))
        return replay(backward, chosen(primals, parts.kept_inputs) + replay(recompute, delayed) + cotangents)

    return trace_closed(pulled, graph.input_types + packed_types(forms, graph.output_types)), outgoing


class _Barrier(Op):
    """Gives its first `waiting` operands, once all are ready, and hides from the compiler that they are the same."""

    multiple_results = True

    def infer(self, promotion: Promotion, *operands: TensorType, waiting: int) -> Typing:
        return Typing(operands[:waiting])

    def jvp(self, tangents: Sequence[Tensor | None], out: Any, *primals: Tensor, waiting: int) -> Any:
        return tangents[:waiting]

    def vjp(self, cotangents: Sequence[Tensor | None], *_: Any, waiting: int) -> Any:
        return cotangents

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        return self.bind(values, **call.params), batched[: len(call.results)]


call_op = _Call(control.call_op)
checkpoint_op = _Checkpoint(control.checkpoint_op)
barrier_op = _Barrier(control.barrier_op)


@overload
def checkpoint(fun: Callable[P, R], *, prevent_cse: bool = True, static_argnums: Any = ()) -> Callable[P, R]: ...


@overload
def checkpoint(*, prevent_cse: bool = True, static_argnums: Any = ()) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def checkpoint(
    fun: Callable[..., Any] | None = None, *, prevent_cse: bool = True, static_argnums: Any = ()
) -> Callable[..., Any]:
    """Makes reverse mode keep only the arguments of `fun`, and compute it again in the backward pass.

    `prevent_cse` is accepted for JAX's sake, and changes nothing.

    >>> xt.grad(xt.checkpoint(xt.square))(3.0).item()
    6.0
    """
    if fun is None:
        return functools.partial(checkpoint, static_argnums=static_argnums)
    require_callable("checkpoint", fun)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        static = positions("checkpoint", "static_argnums", static_argnums, len(args))
        free = [n for n in range(len(args)) if n not in static]
        values, in_tree = flatten_values("checkpoint", "Argument ", ([args[n] for n in free], kwargs))
        flat = FlatFunction(
            "checkpoint", lambda given, named: with_others_fixed(fun, args, free, named)(*given), in_tree
        )
        graph, captured = trace(f"checkpoint({name_of(fun)})", flat, types_of(values))
        return to_tree(flat.out_tree, checkpoint_op.bind(captured + values, graphs=(graph,)))

    return checkpointed
