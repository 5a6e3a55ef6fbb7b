"""`checkpoint`, which computes a function again in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Instruction
from lowering.ir.promotion import Promotion
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.context import apply
from xtensor._core.op import Call, Op, Typing
from xtensor._core.stage import replay, trace
from xtensor._core.tensor import Tensor
from xtensor._core.values import Value
from xtensor._transforms.calls import CallOp, call_op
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
from xtensor._transforms.graphs import Flags, chosen, computing, derived, divide, trace_closed, written_out
from xtensor._transforms.saving import Saving, recorded_as_needed
from xtensor._transforms.split import CotangentForms, SplitGraph, forms_of, pack, packed_types, split, unpack
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall
from xtensor.errors import ArgumentError

SavingPolicy = str | Callable[[str], bool] | None
_POLICIES: dict[SavingPolicy, Callable[[Instruction], bool]] = {
    "nothing_saveable": lambda _: False,
    "everything_saveable": lambda _: True,
    "dots_saveable": lambda instruction: instruction.op.name in ("dot", "conv"),
    "dots_with_no_batch_dims_saveable": lambda instruction: (
        instruction.op.name == "dot" and not instruction.params["batch"][0]
    ),
}


def _lean_split(graph: Graph, active: Flags) -> SplitGraph:
    return split(graph, active, Saving.FEWEST)


class _Checkpoint(CallOp):
    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        def record(call: Call, saving: Saving) -> OrderedTapedCall:
            if saving is Saving.EVERY:
                return call_op.record_in_order(call_op.resolve(primals, {"graphs": call.subgraphs}), primals, twins)
            return CallOp.record_in_order(self, call, primals, twins)

        return recorded_as_needed(call, record)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        graph, flags, policy = call.subgraphs[0], tuple(active), call.params["policy"]
        forward, _ = _saving(graph, flags, policy)
        saves = len(forward.outputs) > len(graph.outputs)
        results, saved = divide(
            self.again(call, forward, primals) if saves else apply(call, primals), len(call.results)
        )

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            backward, forms = _recomputing(graph, flags, policy, forms_of(cotangents), tuple(wants_mask))
            return unpack(forms, call_op.bind([*primals, *saved, *pack(cotangents)], graphs=(backward,)))

        return results, _lean_split(graph, flags).active_outputs, pullback


@derived
def _saving(graph: Graph, active: Flags, policy: SavingPolicy) -> tuple[Graph, Graph]:
    """`graph` with what the policy saves as more outputs, and the residuals as a graph of the inputs and those."""
    whole, count = _lean_split(graph, active).forward, len(graph.outputs)
    if policy is None:
        return graph, computing(whole, whole.outputs[count:])
    whole = written_out(whole, (control.call_op,))  # so that a policy sees the ops of an inner `jit`
    keeps = (lambda instruction: policy(instruction.op.name)) if callable(policy) else _POLICIES[policy]
    others = [node for node in whole.nodes if not keeps(node.instruction)]
    rest = computing(Graph(whole.inputs, others, ()), whole.outputs[count:])
    read, dropped = rest.use_counts(), set(others)
    saved = [var for node in whole.nodes if node not in dropped for var in node.outputs if var in read]
    forward = remove_dead_code(Graph(whole.inputs, whole.nodes, [*whole.outputs[:count], *saved]))
    return forward, Graph([*whole.inputs, *saved], rest.nodes, rest.outputs)


@derived
def _recomputing(
    graph: Graph, active: Flags, policy: SavingPolicy, forms: CotangentForms, wants_mask: Flags
) -> tuple[Graph, CotangentForms]:
    parts, (_, recompute) = _lean_split(graph, active), _saving(graph, active, policy)
    backward, outgoing = parts.backward(forms, wants_mask)

    def pulled(*values: Value) -> list[Value]:
        kept, cotangents = divide(values, len(recompute.inputs))
        delayed = barrier_op.bind(values, waiting=len(kept))
        return replay(backward, chosen(kept, parts.kept_inputs) + replay(recompute, delayed) + cotangents)

    return trace_closed(pulled, recompute.input_types + packed_types(forms, graph.output_types)), outgoing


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


checkpoint_op = _Checkpoint(control.checkpoint_op)
barrier_op = _Barrier(control.barrier_op)


@overload
def checkpoint(
    fun: Callable[P, R], *, prevent_cse: bool = True, policy: SavingPolicy = None, static_argnums: Any = ()
) -> Callable[P, R]: ...


@overload
def checkpoint(
    *, prevent_cse: bool = True, policy: SavingPolicy = None, static_argnums: Any = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def checkpoint(
    fun: Callable[..., Any] | None = None,
    *,
    prevent_cse: bool = True,
    policy: SavingPolicy = None,
    static_argnums: Any = (),
) -> Callable[..., Any]:
    """Makes reverse mode keep only the arguments of `fun`, and compute it again in the backward pass.

    `policy` keeps some results too: "dots_saveable" those of products and convolutions, or
    "dots_with_no_batch_dims_saveable", "everything_saveable", "nothing_saveable", or a function that is true of the
    name of an op. `prevent_cse` is accepted for JAX's sake, and changes nothing.

    >>> xt.grad(xt.checkpoint(xt.square))(3.0).item()
    6.0
    """
    if not (policy is None or callable(policy) or (isinstance(policy, str) and policy in _POLICIES)):
        raise ArgumentError(
            f"[checkpoint] policy is a function of an op's name, or one of {list(_POLICIES)}, not {policy!r}."
        )
    if fun is None:
        return functools.partial(checkpoint, policy=policy, static_argnums=static_argnums)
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
        return to_tree(flat.out_tree, checkpoint_op.bind(captured + values, graphs=(graph,), policy=policy))

    return checkpointed
