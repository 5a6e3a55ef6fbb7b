"""The two things that become of a graph whose lengths vary: a padded graph for its bucket, or an exact one for a call.

Both start from the finished graph, after every derivative, so no derivative rule knows of padding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast as as_type

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.expand import checks, composite, control, elementary, indexing
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.traced.insert_checks import may_fail
from xtensor._base.regions import Sizes
from xtensor._core.context import Scope
from xtensor._core.lengths import Lengths, varies, with_true_lengths
from xtensor._core.op import Call
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Constant, Value
from xtensor._ops.primitives import broadcast, cast
from xtensor._transforms.graphs import trace_closed
from xtensor._transforms.varying.padding import Padded, Padding
from xtensor._transforms.varying.rules import rule_for
from xtensor._transforms.varying.rules.control import usual
from xtensor._transforms.varying.rules.table import PaddedCall

SIZE_TYPE = tensor_type((), dtypes.int64.strong)
# Their rules see to their checks.
_CHECKED_BY_RULES = (checks.checked_op, indexing.gather_op, indexing.scatter_op)
# A length may hide in these ops' parameters.
_ALWAYS_BY_RULE = (control.callback_op, composite.composite_op)


def padded_graph(graph: Graph, lengths: Lengths) -> Graph:
    """It takes the true size of each named axis, and then the padded inputs. Its results are padded with zeros."""
    names = list(lengths.ranges)
    shapes = Padding(lengths, {})

    def padded(*values: Value) -> list[Value]:
        padding = Padding(lengths, {name: wrap(size) for name, size in zip(names, values)})
        given = zip(values[len(names) :], graph.input_types)
        operands = [Padded(wrap(x), padding.layouts(type_.shape)) for x, type_ in given]
        results = _replay(padding, remove_dead_code(graph), operands)
        return [
            padding.filled(Padded(usual(padding, x, type_), padding.layouts(type_.shape)), 0)._value
            for x, type_ in zip(results, graph.output_types)
        ]

    state = local.state
    with Scope(None, state.settings.unchecked.for_library, state.source), lengths.in_use():
        return trace_closed(padded, [SIZE_TYPE] * len(names) + list(map(shapes.padded_type, graph.input_types)))


def _replay(padding: Padding, graph: Graph, operands: Sequence[Padded]) -> list[Padded]:
    values = dict(zip(graph.inputs, operands, strict=True))

    def read(var: Var) -> Padded:
        return _literal(padding, var) if isinstance(var, Literal) else values[var]

    for node in graph.nodes:
        call = as_type(Call, node.instruction)
        state = local.state
        with Scope(state.context, call.settings.unchecked.for_library, node.source or state.source):
            results = _apply(PaddedCall(call, padding, _replay), node, [read(var) for var in node.inputs])
            for var, x in zip(node.outputs, results, strict=True):
                values[var] = _conformed(padding, x, var.type)
    return [read(var) for var in graph.outputs]


def _literal(padding: Padding, literal: Literal) -> Padded:
    type_ = padding.padded_type(literal.type)
    if varies(literal.value):
        data = broadcast(cast(padding.scalar(padding.polynomial(literal.value)), type_.element), type_.shape)
        padding.from_lengths.add(data._value)
    else:
        data = wrap(Constant(type_, literal.value))
    return Padded(data, padding.layouts(literal.type.shape))


def _apply(padded: PaddedCall, node: Node, operands: list[Padded]) -> list[Padded]:
    call = padded.call
    padding = padded.padding
    if call.results and not call.effectful and all(type_.dtype is dtypes.float0 for type_ in call.results):
        return [_literal(padding, Literal(type_, 0)) for type_ in call.results]
    if call.op is elementary.pow_op and operands[1].data._value in padding.from_lengths:
        padding.refuse("a length is in an exponent")  # the plain call has a formula for each common exponent
    if not _involves_lengths(call):
        results = padded.apply_all(*[x.data for x in operands])
        if any(x.data._value in padding.from_lengths for x in operands):
            padding.from_lengths.update(x._value for x in results if x._value.type.scalar)
        return [Padded(x, padding.layouts(x.shape)) for x in results]
    rule = rule_for(call.op)
    if rule is None:
        padding.refuse(f"{call.op} has no rule for an axis that varies")
    if _may_fail(padding, node):
        if any(map(padding.is_empty, operands)):
            padded = padded.unchecked()
        operands = [padding.repeating(x) for x in operands]
    found = rule(padded, *operands, **call.params)
    return [found] if isinstance(found, Padded) else found


def _involves_lengths(call: Call) -> bool:
    if call.subgraphs or call.op in _ALWAYS_BY_RULE:
        return True
    return _holds_length([*call.operands, *call.results, *call.params.values()])


def _holds_length(value: object) -> bool:
    if isinstance(value, TensorType):
        return _holds_length(value.shape)
    return any(map(_holds_length, value)) if isinstance(value, tuple | list) else varies(value)


def _may_fail(padding: Padding, node: Node) -> bool:
    """Whether whatever the padding holds could fail one of the checks that the lowering adds to this node."""
    call = node.instruction
    if not call.checked or call.subgraphs or not node.outputs or call.op in _CHECKED_BY_RULES:
        return False

    def fixed(var: Var) -> Var:
        type_ = padding.padded_type(var.type)
        return Literal(type_, var.value) if isinstance(var, Literal) and not varies(var.value) else Var(type_)

    inputs = list(map(fixed, node.inputs))
    outputs = list(map(fixed, node.outputs))
    return may_fail(Node(call, inputs, outputs, node.source))


def _conformed(padding: Padding, x: Padded, type_: TensorType) -> Padded:
    """`x`, with the element type and the very lengths of `type_`, where a rule found others that are equal to them."""
    for axis, (length, own) in enumerate(zip(map(padding.polynomial, type_.shape), x.shape, strict=True)):
        if length != own:
            x = padding.arranged(x, axis, padding.layout(length))
    return x.with_data(cast(x.data, type_.element))


def exact_graph(graph: Graph, lengths: Lengths, sizes: Sizes) -> Graph:
    """The graph that tracing for `sizes` would have given, or one that equals it in effect."""

    def exact(value: object) -> object:
        if varies(value):
            return value.polynomial.evaluate(sizes)
        if isinstance(value, TensorType):
            return type_at(value, sizes)
        if isinstance(value, Graph):
            return exact_graph(value, lengths, sizes)
        if isinstance(value, str):
            return with_true_lengths(value, lengths.placeholders(), sizes)
        if isinstance(value, tuple):
            return value._make(map(exact, value)) if hasattr(value, "_make") else tuple(map(exact, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            changed = {field.name: exact(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return dataclasses.replace(value, **changed)
        return value

    def replay(*arguments: Value) -> list[Value]:
        values = dict(zip(graph.inputs, arguments))

        def read(var: Var) -> Value:
            if not isinstance(var, Literal):
                return values[var]
            number = var.value.polynomial.evaluate(sizes) if varies(var.value) else var.value
            return Constant(type_at(var.type, sizes), number)

        for node in graph.nodes:
            call = as_type(Call, node.instruction)
            params = {name: exact(value) for name, value in call.params.items()}
            with Scope(local.state.context, call.settings, node.source):
                values.update(zip(node.outputs, call.record.bind(list(map(read, node.inputs)), **params)))
        return list(map(read, graph.outputs))

    return trace_closed(replay, [type_at(type_, sizes) for type_ in graph.input_types])


def type_at(type_: TensorType, sizes: Sizes) -> TensorType:
    return type_.with_shape(tuple([n.polynomial.evaluate(sizes) if varies(n) else n for n in type_.shape]))
