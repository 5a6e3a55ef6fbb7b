"""Ops that hold graphs, and callbacks. Values cross the edge of a loop or a branch in their usual layouts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Graph, Var
from xtensor import tree
from xtensor._core.lengths import varies
from xtensor._core.stage import Closure, trace
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.primitives import cast
from xtensor._transforms.branches import sharing_captured
from xtensor._transforms.callback import HostFunction
from xtensor._transforms.flat import is_ours
from xtensor._transforms.varying.padding import Padded, Padding
from xtensor._transforms.varying.rules.table import PaddedCall, rule


def usual(padding: Padding, x: Padded, type_: TensorType) -> Tensor:
    for axis, layout in enumerate(padding.layouts(type_.shape)):
        x = padding.arranged(x, axis, layout)
    return x.data


def _padded_graph(node: PaddedCall, graph: Graph) -> Closure:
    """The graph on padded values. It captures the true sizes."""
    outer = node.padding

    def padded(*values: Value) -> list[Value]:
        padding = Padding(outer.lengths, outer.sizes)
        operands = [Padded(wrap(x), padding.layouts(type_.shape)) for x, type_ in zip(values, graph.input_types)]
        results = node.replay(padding, graph, operands)
        return [usual(padding, x, type_)._value for x, type_ in zip(results, graph.output_types)]

    return trace("jit", padded, map(outer.padded_type, graph.input_types))


def _prepared(node: PaddedCall, operands: Sequence[Padded]) -> tuple[tuple[Graph, ...], list[Tensor], list[Tensor]]:
    """The padded graphs, the values that they all take first, and the node's own operands."""
    graphs, captured = sharing_captured([_padded_graph(node, graph) for graph in node.call.subgraphs])
    given = [usual(node.padding, x, type_) for x, type_ in zip(operands, node.call.operands)]
    return graphs, list(map(wrap, captured)), given


def _as_results(node: PaddedCall, results: Sequence[Tensor]) -> list[Padded]:
    layouts = [node.padding.layouts(type_.shape) for type_ in node.call.results]
    return [Padded(x, own) for x, own in zip(results, layouts, strict=True)]


@rule(control.call_op, control.checkpoint_op, control.custom_op)
def _call(node: PaddedCall, *operands: Padded, graphs: Sequence[Graph], **params: object) -> list[Padded]:
    if params.get("device") is None:
        return node.replay(node.padding, graphs[0], operands)
    padded_graphs, captured, given = _prepared(node, operands)
    return _as_results(node, node.apply_all(*captured, *given, graphs=padded_graphs))


@rule(control.switch_op)
def _switch(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    graphs, captured, (index, *given) = _prepared(node, operands)
    return _as_results(node, node.apply_all(index, *captured, *given, graphs=graphs))


@rule(control.while_op)
def _while(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    graphs, captured, given = _prepared(node, operands)
    fixed, carried, _ = node.call.groups
    groups = len(captured) + fixed, carried
    return _as_results(node, node.apply_all(*captured, *given, graphs=graphs, groups=groups, max_steps=None))


@rule(control.scan_op)
def _scan(node: PaddedCall, *operands: Padded, length: int, **params: object) -> list[Padded]:
    padding = node.padding
    (body,), captured, given = _prepared(node, operands)
    own_fixed, carried, sliced = node.call.groups
    fixed = len(captured) + own_fixed
    given = captured + given
    if not varies(length):
        return _as_results(node, node.apply_all(*given, graphs=(body,), groups=(fixed, carried, sliced)))
    steps = padding.polynomial(length)
    capacity = padding.capacity(steps)
    count = cast(padding.scalar(steps), dtypes.counting_to(capacity).strong)
    counter = Var(count._value.type)
    inputs = [*body.inputs[:fixed], counter, *body.inputs[fixed:]]
    body = Graph(inputs, body.nodes, [counter, *body.outputs])  # the first carry says how many steps to take
    given.insert(fixed, count)
    groups = fixed, carried + 1, sliced
    _, *results = node.apply_all(*given, graphs=(body,), groups=groups, length=capacity, stops_early=True)
    return _as_results(node, results)


@dataclasses.dataclass(frozen=True)
class _WithoutPadding:
    """Calls `function` on the true elements. Its arrays are followed by the true length of each of their axes."""

    function: Callable[..., object]
    count: int

    def __call__(self, *arrays: np.ndarray) -> None:
        lengths = iter(arrays[self.count :])
        trimmed = []
        for x in arrays[: self.count]:
            window = tuple([slice(int(next(lengths))) for _ in x.shape])
            trimmed.append(np.asarray(x[window]))
        self.function(*trimmed)


@rule(control.callback_op)
def _callback(node: PaddedCall, *operands: Padded, function: HostFunction, **params: object) -> list[Padded]:
    """Only `debug.print` has a rule. A user's callback may read a length that it has captured."""
    padding = node.padding
    if not is_ours(function.function) or function.results:
        padding.refuse("a callback runs Python")
    arrays = [padding.compact(x).data for x in operands]
    lengths = [padding.scalar(length) for x in operands for length in x.shape]
    in_tree = tree.structure(((0,) * (len(arrays) + len(lengths)), {}))
    node.apply_all(
        *arrays, *lengths, function=HostFunction(_WithoutPadding(function.function, len(arrays)), in_tree, ())
    )
    return []
