"""Simplifications on StableHLO nodes, in place of XLA's simplifier, which also changes values.

Each simplification keeps every bit of the result, unless the node's own policy permits more.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from lowering.dtypes import Shape, TensorType
from lowering.fast_math import FastMath
from lowering.ir import scalars
from lowering.ir.graph import Instruction, Literal, Node, Var, is_positive_zero
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp


def simplify(graph: HloGraph, plan: Plan) -> HloGraph:
    return remove_dead_code(_Simplifier(plan.target.backend).run(graph))


def _long_axes(shape: Shape) -> list[int]:
    """The axes whose length is not 1."""
    return [axis for axis, n in enumerate(shape) if n != 1]


def _unit_axis_map(source: Shape, result: Shape) -> dict[int, int] | None:
    """Where each long axis goes, if a reshape only adds and removes axes of length one."""
    before = _long_axes(source)
    after = _long_axes(result)
    if [source[axis] for axis in before] != [result[axis] for axis in after]:
        return None
    return dict(zip(before, after))


def _pads_ends_with_zeros(pad: HloNode) -> bool:
    fill = pad.inputs[1]
    is_float_zero = fill.type.dtype.kind == "f" and is_positive_zero(fill)
    return is_float_zero and not any(pad.instruction.params["interior"])


def _adjoining_axis(first: HloNode, second: HloNode) -> int | None:
    """The axis along which the operand of the pad `second` directly follows that of `first`, if there is one."""
    first_widths = zip(first.instruction.params["low"], first.instruction.params["high"])
    second_widths = zip(second.instruction.params["low"], second.instruction.params["high"])
    differing = [axis for axis, (a, b) in enumerate(zip(first_widths, second_widths)) if a != b]
    if len(differing) != 1:
        return None
    (axis,) = differing
    first_end = first.instruction.params["low"][axis] + first.inputs[0].type.shape[axis]
    return axis if first_end == second.instruction.params["low"][axis] else None


class _Simplifier(Rewriter[HloOp]):
    """Applies the rule in `_RULES` for each node's op, and merges equal nodes.

    A rule takes the node and its operands. It returns a simpler value for the result, or None to keep the node.
    """

    def __init__(self, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.producers: dict[Var, HloNode] = {}
        self.pieces: dict[Var, tuple[int, list[Var]]] = {}  # the axis and parts of each result of `join_pads`
        self.seen: dict[tuple[Hashable, ...], Sequence[Var]] = {}

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        op = instruction.op
        if instruction.subgraphs or instruction.effectful:
            return self.keep(node, inputs)
        if op.moves == 1 and op is not hlo.gather and isinstance(inputs[0], Literal):
            return [Literal(node.outputs[0].type, inputs[0].value)]
        rule = _RULES.get(op)
        if rule is not None and (simpler := rule(self, node, *inputs)) is not None:
            return [simpler]
        parts = [op, instruction.policy, *instruction.params.values()]
        for var in node.outputs:
            parts.append(var.type.mlir)
        for var in inputs:
            parts.append(var.key if isinstance(var, Literal) else var)
        key = tuple(parts)
        outputs = self.seen.get(key)
        if outputs is None:
            outputs = self.keep(node, inputs)
            self.seen[key] = outputs
            self.producers[outputs[0]] = self.nodes[-1]
        return outputs

    def build(self, near: HloNode, op: HloOp, inputs: Sequence[Var], result: TensorType, **params: object) -> Var:
        """Adds a node, itself simplified."""
        instruction = Instruction(op, params, near.instruction.policy)
        node = Node(instruction, inputs, [Var(result)], near.source)
        return self.rewrite(node, inputs)[0]

    def made_by(self, var: Var, op: HloOp) -> HloNode | None:
        node = self.producers.get(var)
        return node if node is not None and node.instruction.op == op else None

    def allowed(self, node: HloNode) -> FastMath:
        return node.instruction.policy.on(self.backend)

    def spread(self, node: HloNode, x: Var, placed: dict[int, int]) -> Var:
        """Broadcasts `x`, whose long axes go where `placed` says, to the result of `node`."""
        squeezed = x.type.with_shape(tuple(x.type.shape[axis] for axis in placed))
        x = self.build(node, hlo.reshape, [x], squeezed)
        return self.build(node, hlo.broadcast_in_dim, [x], node.outputs[0].type, axes=tuple(placed.values()))

    def reshape(self, node: HloNode, x: Var) -> Var | None:
        result = node.outputs[0].type
        if x.type.shape == result.shape:
            return x
        if inner := self.made_by(x, hlo.reshape):
            return self.build(node, hlo.reshape, [inner.inputs[0]], result)
        if inner := self.made_by(x, hlo.broadcast_in_dim):
            source = inner.inputs[0]
            axes = inner.instruction.params["axes"]
            moved = _unit_axis_map(x.type.shape, result.shape)
            if moved is not None:
                placed = {axis: moved[axes[axis]] for axis in _long_axes(source.type.shape)}
                return self.spread(node, source, placed)
        return None

    def broadcast_in_dim(self, node: HloNode, x: Var) -> Var | None:
        result = node.outputs[0].type
        axes = node.instruction.params["axes"]
        if x.type.size == result.size:
            return self.build(node, hlo.reshape, [x], result)
        if inner := self.made_by(x, hlo.broadcast_in_dim):
            composed = tuple(axes[axis] for axis in inner.instruction.params["axes"])
            return self.build(node, hlo.broadcast_in_dim, [inner.inputs[0]], result, axes=composed)
        if 1 in x.type.shape:
            return self.spread(node, x, {axis: axes[axis] for axis in _long_axes(x.type.shape)})
        return None

    def transpose(self, node: HloNode, x: Var) -> Var | None:
        result = node.outputs[0].type
        axes = node.instruction.params["axes"]
        long = [axis for axis in axes if x.type.shape[axis] != 1]
        if long == sorted(long):
            return self.build(node, hlo.reshape, [x], result)
        if inner := self.made_by(x, hlo.transpose):
            composed = tuple(inner.instruction.params["axes"][axis] for axis in axes)
            return self.build(node, hlo.transpose, [inner.inputs[0]], result, axes=composed)
        if inner := self.made_by(x, hlo.broadcast_in_dim):
            placed = tuple(axes.index(axis) for axis in inner.instruction.params["axes"])
            if list(placed) == sorted(placed):
                return self.build(node, hlo.broadcast_in_dim, [inner.inputs[0]], result, axes=placed)
        if inner := self.made_by(x, hlo.dot_general):
            params = inner.instruction.params
            # A product's axes are the batch axes, then the left operand's free axes, then the right operand's.
            left_start = len(params["batch"][0])
            right_start = inner.inputs[0].type.ndim - len(params["contract"][0])
            if axes == (*range(left_start), *range(right_start, result.ndim), *range(left_start, right_start)):
                left, right = inner.inputs
                swapped = params | {"contract": params["contract"][::-1], "batch": params["batch"][::-1]}
                return self.build(inner, hlo.dot_general, [right, left], result, **swapped)
        return None

    def dot_general(self, node: HloNode, *operands: Var) -> Var | None:
        """Folds an operand's transpose into the dimension numbers, where the free axes keep their order."""
        params = node.instruction.params
        for side, operand in enumerate(operands):
            if inner := self.made_by(operand, hlo.transpose):
                axes = inner.instruction.params["axes"]
                used = params["contract"][side] + params["batch"][side]
                free = [axis for position, axis in enumerate(axes) if position not in used]
                keeps_batch_axes = all(axes[axis] == axis for axis in params["batch"][side])
                if free == sorted(free) and keeps_batch_axes:
                    contract = list(params["contract"])
                    contract[side] = tuple(axes[axis] for axis in contract[side])
                    inputs = list(operands)
                    inputs[side] = inner.inputs[0]
                    folded = params | {"contract": tuple(contract)}
                    return self.build(node, hlo.dot_general, inputs, node.outputs[0].type, **folded)
        return None

    def convert(self, node: HloNode, x: Var) -> Var | None:
        result = node.outputs[0].type
        inner = self.made_by(x, hlo.transpose)
        if inner and self.backend == "cpu" and x.type.dtype.bits < result.dtype.bits:
            # The CPU widens a product's operands, and the product can then take the transpose.
            (source,) = inner.inputs
            axes = inner.instruction.params["axes"]
            widened = self.build(node, hlo.convert, [source], source.type.with_element(result.element))
            return self.build(inner, hlo.transpose, [widened], result, axes=axes)
        return Literal(result, scalars.cast(x.value, result.dtype)) if isinstance(x, Literal) else None

    def select(self, node: HloNode, condition: Var, if_true: Var, if_false: Var) -> Var | None:
        if isinstance(condition, Literal):
            return if_true if condition.value else if_false
        return if_true if if_true is if_false else None

    def negate(self, node: HloNode, x: Var) -> Var | None:
        if isinstance(x, Literal):
            return Literal(x.type, scalars.cast(-x.value, x.type.dtype))
        inner = self.made_by(x, hlo.negate)
        return inner.inputs[0] if inner else None

    def real(self, node: HloNode, z: Var) -> Var | None:
        if isinstance(z, Literal):
            return Literal(node.outputs[0].type, z.value.real)
        inner = self.made_by(z, hlo.complex)
        return inner.inputs[0] if inner else None

    def imag(self, node: HloNode, z: Var) -> Var | None:
        if isinstance(z, Literal):
            return Literal(node.outputs[0].type, z.value.imag)
        inner = self.made_by(z, hlo.complex)
        return inner.inputs[1] if inner else None

    def pad(self, node: HloNode, x: Var, _: Var) -> Var | None:
        return x if x.type.shape == node.outputs[0].type.shape else None

    def join_pads(self, node: HloNode, *pads: HloNode) -> Var | None:
        """Rewrites the sum of two neighbouring pieces, each padded with zeros, as one padded concatenation.

        The gradients of a tensor's slices meet like this, and a concatenation runs faster than their sum.
        """
        if not all(map(_pads_ends_with_zeros, pads)):
            return None
        first, second = sorted(pads, key=lambda pad: pad.instruction.params["low"])
        axis = _adjoining_axis(first, second)
        if axis is None:
            return None
        result = node.outputs[0].type
        low = first.instruction.params["low"]
        high = second.instruction.params["high"]
        pieces = [piece for pad in (first, second) for piece in self.with_zero_added(node, pad.inputs[0], axis)]
        shape = tuple([n - before - after for n, before, after in zip(result.shape, low, high)])
        joined = self.build(node, hlo.concatenate, pieces, result.with_shape(shape), axis=axis)
        self.pieces[joined] = axis, pieces
        params = first.instruction.params | {"high": high}
        return self.build(node, hlo.pad, [joined, first.inputs[1]], result, **params)

    def with_zero_added(self, node: HloNode, x: Var, axis: int) -> list[Var]:
        """`x + 0`, which turns -0 into 0 as the sum did, in pieces along `axis`."""
        if x in self.pieces:
            joined_along, pieces = self.pieces[x]
            if joined_along == axis:  # each piece already has its zero added
                return pieces
        return [self.build(node, hlo.add, [x, Literal(x.type, 0.0)], x.type)]

    def add(self, node: HloNode, x: Var, y: Var) -> Var | None:
        if (first := self.made_by(x, hlo.pad)) and (second := self.made_by(y, hlo.pad)):
            return self.join_pads(node, first, second)
        if isinstance(x, Literal):
            x, y = y, x
        if not isinstance(y, Literal) or y.type.dtype.kind == "c":
            return None
        if y.value == 0:
            keeps_zero_sign = y.type.dtype.kind != "f" or math.copysign(1, y.value) < 0
            return x if keeps_zero_sign or self.allowed(node).no_signed_zeros else None
        return self.regroup(node, x, y, operator.add)

    def subtract(self, node: HloNode, x: Var, y: Var) -> Var | None:
        result = node.outputs[0].type
        allowed = self.allowed(node)
        if result.dtype.kind != "f":
            return None
        if isinstance(y, Literal):
            return self.build(node, hlo.add, [x, Literal(y.type, -y.value)], result)
        if allowed.reassoc and (rest := self.cancel(x, y)) is not None:
            return rest
        return Literal(result, 0.0) if x is y and allowed.no_nans and allowed.no_infs else None

    def cancel(self, x: Var, y: Var) -> Var | None:
        """Rewrites `x - y` as `a`, where `x` is `y + a` or `y` is `x - a`."""
        inner = self.made_by(x, hlo.add)
        if inner and self.allowed(inner).reassoc and y in inner.inputs:
            first, second = inner.inputs
            return second if first is y else first
        inner = self.made_by(y, hlo.subtract)
        if inner and self.allowed(inner).reassoc and x is inner.inputs[0]:
            return inner.inputs[1]
        return None

    def multiply(self, node: HloNode, x: Var, y: Var) -> Var | None:
        if isinstance(x, Literal):
            x, y = y, x
        if not isinstance(y, Literal) or y.type.dtype.kind == "c":
            return None
        return x if y.value == 1 else self.regroup(node, x, y, operator.mul)

    def divide(self, node: HloNode, x: Var, y: Var) -> Var | None:
        if not isinstance(y, Literal) or y.type.dtype.kind != "f":
            return None
        divisor = y.value
        if divisor == 0 or not math.isfinite(divisor):
            return None
        inverse = scalars.cast(1 / divisor, y.type.dtype).real
        is_power_of_two = abs(math.frexp(divisor)[0]) == 0.5
        is_exact = is_power_of_two and inverse * divisor == 1
        is_permitted = self.allowed(node).reciprocal and inverse != 0 and math.isfinite(inverse)
        if is_exact or is_permitted:
            return self.build(node, hlo.multiply, [x, Literal(y.type, inverse)], node.outputs[0].type)
        return None

    def regroup(self, node: HloNode, x: Var, outer: Literal, combine: Callable[[Any, Any], Any]) -> Var | None:
        """Rewrites `(a + c1) + c2` as `a + (c1 + c2)`, and the same for products, where both nodes permit it."""
        op = node.instruction.op
        inner = self.made_by(x, op) if self.allowed(node).reassoc else None
        if inner is None or not self.allowed(inner).reassoc:
            return None
        rest, constant = inner.inputs
        if isinstance(rest, Literal):
            constant, rest = inner.inputs
        if not isinstance(constant, Literal):
            return None
        combined = combine(constant.value, outer.value)
        merged = Literal(outer.type, scalars.cast(combined, outer.type.dtype))
        return self.build(node, op, [rest, merged], node.outputs[0].type)


_RULES: dict[HloOp, Callable[..., Var | None]] = {
    hlo.reshape: _Simplifier.reshape,
    hlo.broadcast_in_dim: _Simplifier.broadcast_in_dim,
    hlo.transpose: _Simplifier.transpose,
    hlo.dot_general: _Simplifier.dot_general,
    hlo.convert: _Simplifier.convert,
    hlo.select: _Simplifier.select,
    hlo.negate: _Simplifier.negate,
    hlo.real: _Simplifier.real,
    hlo.imag: _Simplifier.imag,
    hlo.pad: _Simplifier.pad,
    hlo.add: _Simplifier.add,
    hlo.subtract: _Simplifier.subtract,
    hlo.multiply: _Simplifier.multiply,
    hlo.divide: _Simplifier.divide,
}
