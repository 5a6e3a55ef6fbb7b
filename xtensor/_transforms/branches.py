"""`cond` and `switch`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.checks import Requirement
from lowering.ir.graph import Graph, Literal, Var
from xtensor._core.context import as_library
from xtensor._core.op import Call
from xtensor._core.operands import as_tensor
from xtensor._core.stage import Closure, replay, trace
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops import reductions
from xtensor._ops.arithmetic import clip
from xtensor._ops.checks import checked
from xtensor._ops.primitives import cast, filled, reshaped, where_op
from xtensor._ops.windows import dynamic_slice
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.autodiff import stand_in_op
from xtensor._transforms.batch import BatchedCall, batch_size, stacked_type
from xtensor._transforms.calls import OnceThrough
from xtensor._transforms.flat import (
    FlatFunction,
    flatten_values,
    leaf_path,
    require_callable,
    settled_type,
    to_tree,
    types_of,
)
from xtensor._transforms.forward import PushedCall, Tangents, is_inexact
from xtensor._transforms.graphs import (
    Flags,
    cast_to,
    chosen,
    derived,
    divide,
    either,
    not_none,
    present,
    scattered,
    trace_closed,
    with_batch,
    with_tangents,
)
from xtensor._transforms.saving import Saving, recorded_as_needed
from xtensor._transforms.split import forms_of, pack, pack_as, split, unpack, widest
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall, Twins
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["cond", "switch"]


def yields_to(weak: TensorType, other: TensorType) -> bool:
    """Whether a value of the type `weak` may silently take the type `other`, where two paths of control flow meet."""
    if weak.shape != other.shape:
        return False
    return weak.dtype is other.dtype or (weak.weak and weak.dtype.rank <= other.dtype.rank)


@derived
def with_outputs_cast(graph: Graph, types: tuple[TensorType, ...]) -> Graph:
    if tuple(graph.output_types) == types:
        return graph
    return trace_closed(lambda *values: cast_to(replay(graph, values), types), graph.input_types)


def sharing_captured(closures: Sequence[Closure]) -> tuple[tuple[Graph, ...], list[Value]]:
    """Gives every graph the values that any of them captured, so that all take the same operands."""
    shared = list(dict.fromkeys(value for closure in closures for value in closure.captured))
    graphs = []
    for graph, captured in closures:
        own = dict(zip(captured, graph.inputs))
        captured_inputs = [own[value] if value in own else Var(value.type) for value in shared]
        arguments = graph.inputs[len(captured) :]
        graphs.append(Graph([*captured_inputs, *arguments], graph.nodes, graph.outputs))
    return tuple(graphs), shared


def _zero(type_: TensorType) -> Literal:
    return Literal(type_, False if type_.dtype.kind == "b" else 0)


class _Switch(OnceThrough):
    """Runs the graph that its first operand, an int32 in range, picks."""

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        given = present(tangents[1:])
        outgoing = either(*[with_tangents(graph, given).outputs for graph in call.subgraphs])
        graphs = tuple([with_tangents(graph, given, outgoing).graph for graph in call.subgraphs])
        found = self.bind([*primals, *not_none(tangents)], graphs=graphs)
        results, out_tangents = divide(found, len(outgoing))
        return results, scattered(out_tangents, outgoing)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Twins) -> OrderedTapedCall:
        def record(call: Call, saving: Saving) -> OrderedTapedCall:
            return OnceThrough.record_in_order(self, call, primals, twins)

        return recorded_as_needed(call, record)

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        """Every forward branch returns the residuals of all branches, with zeros for those of the other branches."""
        index, *operands = primals
        count = len(call.results)
        splits = [split(graph, tuple(active[1:])) for graph in call.subgraphs]
        saved = [(parts, var) for parts in splits for var in parts.forward.outputs[count:]]
        forwards = []
        for parts in splits:
            slots = [var if owner is parts else _zero(var.type) for owner, var in saved]
            forward = parts.forward
            forwards.append(Graph(forward.inputs, forward.nodes, [*forward.outputs[:count], *slots]))
        results, residuals = divide(self.bind(primals, graphs=tuple(forwards)), count)

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            backwards = [parts.backward(forms_of(cotangents), tuple(wants_mask[1:])) for parts in splits]
            wanted = widest(*[each.forms for each in backwards])
            given = [*operands, *residuals, *pack(cotangents)]

            def backward(branch: int) -> Graph:
                def pulled(*values: Value) -> list[Value]:
                    inputs, slots, packed = divide(values, len(operands), len(saved))
                    parts = splits[branch]
                    is_own = [owner is parts for owner, _ in saved]
                    own_residuals = chosen(inputs, parts.kept_inputs) + chosen(slots, is_own)
                    graph, forms = backwards[branch]
                    of_inputs = unpack(forms, replay(graph, own_residuals + packed))
                    return pack_as(wanted, of_inputs, types_of(inputs))

                return trace_closed(pulled, types_of(given))

            graphs = tuple(map(backward, range(len(splits))))
            return [None, *unpack(wanted, self.bind([index, *given], graphs=graphs))]

        return results, either(*[parts.active_outputs for parts in splits]), pullback

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        index, *operands = values
        given = tuple(batched[1:])
        if batched[0]:
            selected = _select_lanes(call.subgraphs, wrap(index), operands, given)
            shared = [_shared_result(call.subgraphs, n, operands, given) for n in range(len(selected))]
            results = [own if same is None else same for same, own in zip(shared, selected)]
            return results, [same is None for same in shared]
        size = batch_size(values, batched)
        have_axis = either(*[with_batch(graph, given, size).outputs for graph in call.subgraphs])
        graphs = tuple([with_batch(graph, given, size, have_axis).graph for graph in call.subgraphs])
        return self.bind(values, graphs=graphs), have_axis


switch_op = _Switch(control.switch_op)


def _shared_result(graphs: Sequence[Graph], n: int, operands: Sequence[Value], batched: Flags) -> Value | None:
    """Returns the operand without a batch axis that every branch passes through as result `n`, if there is one."""
    passed = set()
    for graph in graphs:
        output = graph.outputs[n]
        if output not in graph.inputs:
            return None
        position = graph.inputs.index(output)
        if batched[position]:
            return None
        passed.add(operands[position])
    return passed.pop() if len(passed) == 1 else None


def _select_lanes(graphs: Sequence[Graph], index: Tensor, operands: Sequence[Value], batched: Flags) -> list[Value]:
    """Runs each branch that some lane takes, and selects each lane's results.

    The lanes that do not take a branch are given the operands of the first lane that does. So a branch never sees the
    values that its condition guards against, which could hang a loop or put NaN in a shared gradient.
    """
    size = index.shape[0]
    types = [stacked_type(type_, size) for type_ in graphs[0].output_types]
    results = [filled(type_, 0)._value for type_ in types]
    if size == 0:
        return results

    def choose(taken: Tensor, new: Value, old: Value) -> Value:
        if new.type.dtype is dtypes.float0:
            return new
        lanes = reshaped(taken, (size,) + (1,) * (new.type.ndim - 1))
        return cast(where_op(lanes, wrap(new), wrap(old)), new.type.element)._value

    for branch, graph in enumerate(graphs):
        taken = index == branch
        first = reductions.argmax(taken)
        guarded = list(operands)
        for n in chosen(range(len(operands)), batched):
            x = wrap(operands[n])
            if is_inexact(operands[n].type):
                x = stand_in_op(x)
            if x.dtype is not dtypes.float0:
                starts = (first,) + (0,) * (x.ndim - 1)
                lane = dynamic_slice(x, starts, (1, *x.shape[1:]), mode="clip")
                guarded[n] = choose(taken, operands[n], lane._value)
        run = with_batch(graph, batched, size, (True,) * len(types)).graph
        skip = Graph([Var(type_) for type_ in run.input_types], [], [_zero(type_) for type_ in types])
        is_needed = as_index(reductions.any(taken))
        found = switch_op.bind([is_needed, *guarded], graphs=(skip, run))
        if branch > 0:
            found = [choose(taken, new, old) for new, old in zip(found, results)]
        results = list(found)
    return results


def as_index(x: Tensor) -> Value:
    return cast(x, dtypes.int32.strong)._value


def _common_types(name: str, labels: Sequence[str], graphs: Sequence[Graph], out_tree: PyTreeDef) -> list[TensorType]:
    """Returns the type that each result takes in every branch: the strongest, and then the widest, among them."""
    common = []
    for n, types in enumerate(zip(*[graph.output_types for graph in graphs])):
        firmest = max(types, key=lambda t: (not t.weak, t.dtype.rank, not t.scalar))
        result = settled_type(firmest)
        for label, type_ in zip(labels, types):
            if not yields_to(type_, result):
                error = DTypeError if type_.shape == result.shape else ShapeError
                raise error(
                    f"[{name}] The result{leaf_path(out_tree, n)} is {result} from {labels[types.index(firmest)]}, "
                    f"but {settled_type(type_)} from {label}. Cast or reshape one to match the other."
                )
        common.append(result)
    return common


def _branch(name: str, index: Value, branches: dict[str, Callable[..., object]], operands: tuple[object, ...]) -> Any:
    """Traces the `branches`, which are keyed by their labels in errors, and runs the branch at `index`."""
    values, in_tree = flatten_values(name, "operands", operands)
    labels = list(branches)
    out_tree = None
    closures = []
    for label, function in branches.items():
        require_callable(name, function)
        flat = FlatFunction(name, function, in_tree)
        closures.append(trace(f"{label} of {name}", flat, types_of(values)))
        if out_tree is None:
            out_tree = flat.out_tree
        elif flat.out_tree != out_tree:
            raise ArgumentError(
                f"[{name}] {labels[0]} returns {out_tree}, but {label} returns "
                f"{flat.out_tree}. Every branch must return the same structure."
            )
    graphs, captured = sharing_captured(closures)
    types = tuple(_common_types(name, labels, graphs, out_tree))
    graphs = tuple([with_outputs_cast(graph, types) for graph in graphs])
    return to_tree(out_tree, switch_op.bind([index, *captured, *values], graphs=graphs))


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a traced `pred`. Both are traced; one runs.

    >>> xt.cond(xt.asarray(False), xt.square, xt.negative, 3.0).item()
    -3.0
    """
    pred = as_tensor(pred, "cond")
    if pred.ndim:
        raise ShapeError(f"[cond] pred must be a scalar, but has shape {pred.shape}. Use xt.where, or xt.any.")
    index = as_index(cast(pred, dtypes.bool_.strong))
    return _branch("cond", index, {"false_fun": false_fun, "true_fun": true_fun}, operands)


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`, for an `index` from 0. All are traced; one runs.

    >>> xt.switch(2, [xt.square, xt.negative, xt.sqrt], 9.0).item()
    3.0
    """
    index = as_tensor(index, "switch")
    branches = list(branches)
    if index.ndim or index.dtype.kind not in "iu":
        raise DTypeError(f"[switch] index must be an integer scalar, but is {index._value.type}.")
    if not branches:
        raise ArgumentError("[switch] branches is empty. Give at least one function.")
    last = len(branches) - 1
    fix = f"Correct the index, or pass xt.clip(index, 0, {last})."
    problem = f"There is no branch {{}} among {len(branches)}"
    requirement = Requirement("switch", "IndexingError", problem, fix, ranges=((0, last),))
    with as_library():
        clamped = as_index(clip(checked(index, requirement), 0, last))
    return _branch("switch", clamped, {f"branch {n}": f for n, f in enumerate(branches)}, operands)
