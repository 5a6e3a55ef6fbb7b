"""`checkpoint`, which computes a function again in the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, overload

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
from xtensor._transforms.batch import BatchedCall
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
from xtensor._transforms.split import (
    BackwardGraph,
    CotangentForms,
    SplitGraph,
    forms_of,
    pack,
    packed_types,
    split,
    unpack,
)
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall, Twins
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
    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        def record(call: Call, saving: Saving) -> OrderedTapedCall:
            if saving is Saving.EVERY:  # nothing is computed again, so this is an ordinary call
                ordinary = call_op.resolve(primals, {"graphs": call.subgraphs})
                return call_op.record_in_order(ordinary, primals, twins)
            return CallOp.record_in_order(self, call, primals, twins)

        return recorded_as_needed(call, record)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        (graph,) = call.subgraphs
        flags = tuple(active)
        policy = call.params["policy"]
        forward = _under_policy(graph, flags, policy).forward
        saves_results = len(forward.outputs) > len(graph.outputs)
        found = self.again(call, forward, primals) if saves_results else apply(call, primals)
        results, saved = divide(found, len(call.results))

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            backward, forms = _recomputing(graph, flags, policy, forms_of(cotangents), tuple(wants_mask))
            return unpack(forms, call_op.bind([*primals, *saved, *pack(cotangents)], graphs=(backward,)))

        return results, _lean_split(graph, flags).active_outputs, pullback


class _Recomputation(NamedTuple):
    forward: Graph  # the checkpointed graph, with the values that the policy saves as more outputs
    residuals: Graph  # computes the residuals from the inputs and those saved values


def _saves(policy: SavingPolicy, instruction: Instruction) -> bool:
    return policy(instruction.op.name) if callable(policy) else _POLICIES[policy](instruction)


@derived
def _under_policy(graph: Graph, active: Flags, policy: SavingPolicy) -> _Recomputation:
    whole = _lean_split(graph, active).forward
    count = len(graph.outputs)
    if policy is None:
        return _Recomputation(graph, computing(whole, whole.outputs[count:]))
    whole = written_out(whole, (control.call_op,))  # so that a policy sees the ops of an inner `jit`
    results, residuals = divide(whole.outputs, count)
    unsaved = [node for node in whole.nodes if not _saves(policy, node.instruction)]
    recompute = computing(Graph(whole.inputs, unsaved, ()), residuals)
    read = recompute.use_counts()
    dropped = set(unsaved)
    saved = []
    for node in whole.nodes:
        if node not in dropped:
            saved += [var for var in node.outputs if var in read]
    forward = remove_dead_code(Graph(whole.inputs, whole.nodes, results + saved))
    return _Recomputation(forward, Graph([*whole.inputs, *saved], recompute.nodes, recompute.outputs))


@derived
def _recomputing(
    graph: Graph, active: Flags, policy: SavingPolicy, forms: CotangentForms, wants_mask: Flags
) -> BackwardGraph:
    """Returns a backward graph that takes the inputs and the saved values, and computes the residuals itself."""
    parts = _lean_split(graph, active)
    recompute = _under_policy(graph, active, policy).residuals
    backward, outgoing = parts.backward(forms, wants_mask)

    def pulled(*values: Value) -> list[Value]:
        kept, cotangents = divide(values, len(recompute.inputs))
        delayed = barrier_op.bind(values, waiting=len(kept))
        residuals = chosen(kept, parts.kept_inputs) + replay(recompute, delayed)
        return replay(backward, residuals + cotangents)

    types = recompute.input_types + packed_types(forms, graph.output_types)
    return BackwardGraph(trace_closed(pulled, types), outgoing)


class _Barrier(Op):
    """Returns its first `waiting` operands once all its operands are ready. The compiler takes them for new values."""

    multiple_results = True

    def infer(self, promotion: Promotion, *operands: TensorType, waiting: int) -> Typing:
        return Typing(operands[:waiting])

    def jvp(
        self, tangents: Sequence[Tensor | None], out: object, *primals: Tensor, waiting: int
    ) -> Sequence[Tensor | None]:
        return tangents[:waiting]

    def vjp(self, cotangents: Sequence[Tensor | None], *_: object, waiting: int) -> Sequence[Tensor | None]:
        return cotangents

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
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
    def checkpointed(*args: object, **kwargs: object) -> object:
        static = positions("checkpoint", "static_argnums", static_argnums, len(args))
        free = [n for n in range(len(args)) if n not in static]
        values, in_tree = flatten_values("checkpoint", "Argument ", ([args[n] for n in free], kwargs))

        def of_traced(given: Sequence[object], named: Mapping[str, object]) -> object:
            return with_others_fixed(fun, args, free, named)(*given)

        flat = FlatFunction("checkpoint", of_traced, in_tree)
        graph, captured = trace(f"checkpoint({name_of(fun)})", flat, types_of(values))
        return to_tree(flat.out_tree, checkpoint_op.bind(captured + values, graphs=(graph,), policy=policy))

    return checkpointed
