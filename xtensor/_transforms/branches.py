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
from xtensor._transforms.batch import batch_size, stacked_type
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
from xtensor._transforms.forward import Tangents, is_inexact
from xtensor._transforms.graphs import (
    Flags,
    cast_to,
    chosen,
    derived,
    divide,
    either,
    present,
    scattered,
    trace_closed,
    with_batch,
    with_tangents,
)
from xtensor._transforms.saving import recorded_as_needed
from xtensor._transforms.split import forms_of, pack, pack_as, split, unpack, widest
from xtensor._transforms.tape import Cotangents, OrderedTapedCall, TapedCall
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["cond", "switch"]


def yields_to(weak: TensorType, other: TensorType) -> bool:
    """Whether a value of one type may silently take the other's, where two paths of control flow meet."""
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
        inputs = [own.get(value) or Var(value.type) for value in shared] + list(graph.inputs[len(captured) :])
        graphs.append(Graph(inputs, graph.nodes, graph.outputs))
    return tuple(graphs), shared


def _zero(type_: TensorType) -> Literal:
    return Literal(type_, False if type_.dtype.kind == "b" else 0)


class _Switch(OnceThrough):
    """Runs the graph that its first operand, an int32 in range, picks."""

    def push_forward(self, call: Call, primals: Sequence[Value], tangents: Tangents) -> Any:
        given = present(tangents[1:])
        outgoing = either(*[with_tangents(graph, given)[1] for graph in call.subgraphs])
        graphs = tuple([with_tangents(graph, given, outgoing)[0] for graph in call.subgraphs])
        results, found = divide(self.bind([*primals, *filter(None, tangents)], graphs=graphs), len(outgoing))
        return results, scattered(found, outgoing)

    def record_in_order(self, call: Call, primals: Sequence[Value], twins: Sequence[int | None]) -> OrderedTapedCall:
        return recorded_as_needed(call, lambda call, _: OnceThrough.record_in_order(self, call, primals, twins))

    def record_on_tape(self, call: Call, primals: Sequence[Value], active: Sequence[bool]) -> TapedCall:
        """Every branch returns the residuals of all, with zeros for the others'."""
        index, *operands = primals
        count = len(call.results)
        splits = [split(graph, tuple(active[1:])) for graph in call.subgraphs]
        saved = [(parts, var) for parts in splits for var in parts.forward.outputs[count:]]
        forwards = []
        for parts in splits:
            slots = [var if owner is parts else _zero(var.type) for owner, var in saved]
            forwards.append(Graph(parts.forward.inputs, parts.forward.nodes, [*parts.forward.outputs[:count], *slots]))
        results, residuals = divide(self.bind(primals, graphs=tuple(forwards)), count)

        def pullback(cotangents: Cotangents, wants_mask: Sequence[bool]) -> Cotangents:
            found = [parts.backward(forms_of(cotangents), tuple(wants_mask[1:])) for parts in splits]
            wanted = widest(*[forms for _, forms in found])
            given = [*operands, *residuals, *pack(cotangents)]

            def backward(branch: int) -> Graph:
                def pulled(*values: Value) -> list[Value]:
                    inputs, slots, packed = divide(values, len(operands), len(saved))
                    parts = splits[branch]
                    own = chosen(inputs, parts.kept_inputs) + chosen(slots, [owner is parts for owner, _ in saved])
                    graph, forms = found[branch]
                    return pack_as(wanted, unpack(forms, replay(graph, own + packed)), types_of(inputs))

                return trace_closed(pulled, types_of(given))

            graphs = tuple(map(backward, range(len(splits))))
            return [None, *unpack(wanted, self.bind([index, *given], graphs=graphs))]

        return results, either(*[parts.active_outputs for parts in splits]), pullback

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        size, given = batch_size(values, batched), tuple(batched[1:])
        if batched[0]:
            selected = _select_lanes(call.subgraphs, wrap(values[0]), values[1:], given)
            shared = [_shared_result(call.subgraphs, n, values[1:], given) for n in range(len(selected))]
            return [same or own for same, own in zip(shared, selected)], [same is None for same in shared]
        have_axis = either(*[with_batch(graph, given, size)[1] for graph in call.subgraphs])
        graphs = tuple([with_batch(graph, given, size, have_axis)[0] for graph in call.subgraphs])
        return self.bind(values, graphs=graphs), have_axis


switch_op = _Switch(control.switch_op)


def _shared_result(graphs: Sequence[Graph], n: int, operands: Sequence[Value], batched: Flags) -> Value | None:
    """The operand that all lanes share, if every branch passes it through as result `n`."""
    passed = [dict(zip(graph.inputs, zip(operands, batched))).get(graph.outputs[n]) for graph in graphs]
    return passed[0][0] if passed[0] and not passed[0][1] and len(set(passed)) == 1 else None


def _select_lanes(graphs: Sequence[Graph], index: Tensor, operands: Sequence[Value], batched: Flags) -> list[Value]:
    """Runs each branch that some lane takes. Its other lanes copy one that takes it, so that a branch never sees
    the values that its condition guards against: they could hang a loop, or put NaN in a shared gradient."""
    size = index.shape[0]
    types = [stacked_type(type_, size) for type_ in graphs[0].output_types]
    results = [filled(type_, 0)._value for type_ in types]

    def choose(taken: Tensor, new: Value, old: Value) -> Value:
        if new.type.dtype is dtypes.float0:
            return new
        lanes = reshaped(taken, (size,) + (1,) * (new.type.ndim - 1))
        return cast(where_op(lanes, wrap(new), wrap(old)), new.type.element)._value

    for branch, graph in enumerate(graphs if size else ()):
        taken = index == branch
        first = reductions.argmax(taken)
        guarded = list(operands)
        for n in chosen(range(len(operands)), batched):
            x = wrap(operands[n])
            x = stand_in_op(x) if is_inexact(operands[n].type) else x
            if x.dtype is not dtypes.float0:
                lane = dynamic_slice(x, (first,) + (0,) * (x.ndim - 1), (1, *x.shape[1:]), mode="clip")
                guarded[n] = choose(taken, operands[n], lane._value)
        run, _ = with_batch(graph, batched, size, (True,) * len(types))
        skip = Graph([Var(type_) for type_ in run.input_types], [], [_zero(type_) for type_ in types])
        found = switch_op.bind([as_index(reductions.any(taken)), *guarded], graphs=(skip, run))
        results = [choose(taken, new, old) for new, old in zip(found, results)] if branch else list(found)
    return results


def as_index(x: Tensor) -> Value:
    return cast(x, dtypes.int32.strong)._value


def _common_types(name: str, labels: Sequence[str], graphs: Sequence[Graph], out_tree: PyTreeDef) -> list[TensorType]:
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


def _branch(name: str, index: Value, branches: dict[str, Callable[..., Any]], operands: tuple[Any, ...]) -> Any:
    values, in_tree = flatten_values(name, "operands", operands)
    flats, closures = [], []
    for label, function in branches.items():
        require_callable(name, function)
        flats.append(FlatFunction(name, function, in_tree))
        closures.append(trace(f"{label} of {name}", flats[-1], types_of(values)))
        if flats[-1].out_tree != flats[0].out_tree:
            raise ArgumentError(
                f"[{name}] {next(iter(branches))} returns {flats[0].out_tree}, but {label} returns "
                f"{flats[-1].out_tree}. Every branch must return the same structure."
            )
    graphs, captured = sharing_captured(closures)
    types = tuple(_common_types(name, list(branches), graphs, flats[0].out_tree))
    graphs = tuple([with_outputs_cast(graph, types) for graph in graphs])
    return to_tree(flats[0].out_tree, switch_op.bind([index, *captured, *values], graphs=graphs))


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
    index, branches = as_tensor(index, "switch"), list(branches)
    if index.ndim or index.dtype.kind not in "iu":
        raise DTypeError(f"[switch] index must be an integer scalar, but is {index._value.type}.")
    if not branches:
        raise ArgumentError("[switch] branches is empty. Give at least one function.")
    last = len(branches) - 1
    fix = f"Correct the index, or pass xt.clip(index, 0, {last})."
    rule = Requirement("switch", "IndexingError", f"There is no branch {{}} among {len(branches)}", fix, ((0, last),))
    with as_library():
        clamped = as_index(clip(checked(index, rule), 0, last))
    return _branch("switch", clamped, {f"branch {n}": f for n, f in enumerate(branches)}, operands)
