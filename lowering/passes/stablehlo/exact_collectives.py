"""Stops XLA's partitioner from changing results. This runs on the StableHLO nodes of a program for a mesh.

- It fetches gathered rows, and dimensions shorter than the devices that split them, by adding zeros to them in an
  all-reduce, which loses the sign of -0. So the floats' bits are fetched as integers, and such dimensions stay whole.
- An all-reduce of floats by maximum or minimum loses NaN, and the order of -0 and 0. So those reduce integers
  that are ordered like the floats.
- It scatters each device's updates apart and combines the results, with both faults. So every device gets all the
  updates, except in the sum into zeros that is the gradient of a gather.
- In jaxlib 0.10 a convolution split along a spatial axis can give wrong sums, and an FFT between split values
  fails. A convolution in groups that is split along its channels can fail or crash. So those axes stay whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir.graph import Literal, Node, Var
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp
from lowering.target import LoweringTarget


def exact_collectives(graph: HloGraph, plan: Plan) -> HloGraph:
    assert plan.partitioning is not None
    return _Exact(plan.target, math.prod(size for _, size in plan.partitioning.mesh)).run(graph)


def _bits_types(type_: TensorType) -> list[TensorType]:
    """The integer tensors that hold a tensor's bits: two for a complex one."""
    if type_.dtype.kind not in "fc":
        return [type_]
    integer = dtypes.sized("i", type_.dtype.component.bits)
    return [type_.with_element(integer.strong)] * (2 if type_.dtype.kind == "c" else 1)


class _ReturningBits(NamedTuple):
    """A host callback whose results, of `types`, are given as integers."""

    function: Callable[..., Any]
    types: Sequence[TensorType]

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = []
        for array, type_ in zip(self.function(*arrays), self.types):
            parts = (array.real, array.imag) if type_.dtype.kind == "c" else (array,)
            bits = _bits_types(type_)[0].dtype.dtype
            results += [np.array(part, order="C").view(bits) for part in parts]
        return tuple(results)

    def blank(self) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(bits.shape, bits.dtype.dtype) for type_ in self.types for bits in _bits_types(type_))


class _Exact(Rewriter[HloOp]):
    def __init__(self, target: LoweringTarget, devices: int) -> None:
        super().__init__()
        self.b = Builder(target)
        self.devices = devices

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        op, allowed = instruction.op, instruction.policy.on(self.b.backend)
        if op is hlo.callback:
            return self._callback(node, inputs)
        if op is hlo.scatter and not _sums_into_zeros(node, inputs[0]):
            return self.keep(node, self._with_all_updates(node, inputs))
        if op is hlo.fft:
            return [self._unsplit(node, inputs, [range(inputs[0].type.ndim)] * 2)]
        if op is hlo.convolution:
            return [self._unsplit(node, inputs, _axes_to_keep_whole(node))]
        kind = inputs[0].type.dtype.kind if inputs else ""
        if op is hlo.reduce and kind == "f" and instruction.params["combiner"] in (hlo.maximum, hlo.minimum):
            if not (allowed.no_nans and allowed.no_signed_zeros):
                x, initial = self._terms(node, inputs)
                return [_extremum(x, initial, **instruction.params).var]
        elif kind in ("f", "c") and not allowed.no_signed_zeros:
            if op.moves > 1:
                inputs = [self._whole(node, x, self._too_short(x, node.outputs[0])) for x in inputs]
            elif op is hlo.gather:
                return [self._fetch(node, inputs, [])]
            elif op.shortens and (short := self._too_short(node.outputs[0], inputs[0])):
                return [self._fetch(node, inputs, short)]
        return self.keep(node, inputs)

    def _too_short(self, part: Var, whole: Var) -> list[int]:
        """The axes where `part`, if it were split as `whole` may be, would leave half of the devices nothing."""
        lengths = enumerate(zip(part.type.shape, whole.type.shape))
        return [axis for axis, (short, long) in lengths if 2 * short <= math.gcd(long, self.devices)]

    def _terms(self, near: HloNode, variables: Sequence[Var]) -> list[Term]:
        """What is built from these is inserted here, with the policy and source line of `near`."""
        self.b.enter(near)
        self.b.nodes = self.nodes
        return [Term(self.b, var) for var in variables]

    def _fetch(self, node: HloNode, inputs: Sequence[Var], short: Sequence[int]) -> Var:
        instruction, result = node.instruction, node.outputs[0].type
        (x,) = self._terms(node, inputs[:1])
        bits = [part.to_bits() for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        parts = [
            self.insert(node, instruction.op, [part.var, *inputs[1:]], _bits_types(result)[0], **instruction.params)
            for part in bits
        ]
        return self._from_bits(node, [self._whole(node, part, short) for part in parts], result)

    def _from_bits(self, node: HloNode, parts: Sequence[Var], result: TensorType) -> Var:
        values = [bits.bitcast(result.dtype.component) for bits in self._terms(node, parts)]
        return (self.b.complex(*values) if result.dtype.kind == "c" else values[0]).var

    def _whole(self, node: HloNode, x: Var, axes: Sequence[int]) -> Var:
        """`x`, not split along `axes`."""
        if not axes:
            return x
        others = tuple(axis for axis in range(x.type.ndim) if axis not in axes)
        return self.insert(node, hlo.sharding_constraint, [x], x.type, split=(), open_axes=others)

    def _unsplit(self, node: HloNode, inputs: Sequence[Var], axes: Sequence[Sequence[int]]) -> Var:
        """Keeps `axes` whole: those of each operand, then those of the result."""
        (result,) = self.keep(node, [self._whole(node, x, kept) for x, kept in zip(inputs, axes)])
        return self._whole(node, result, axes[-1])

    def _with_all_updates(self, node: HloNode, inputs: Sequence[Var]) -> list[Var]:
        x, positions, updates = inputs
        scattered = range(node.instruction.params["batch"], positions.type.ndim - 1)
        return [x, self._whole(node, positions, scattered), self._whole(node, updates, scattered)]

    def _copies(self, node: HloNode, x: Var) -> Var:
        """`x` on every device, which has no say in how `x` itself is split."""
        apart = self.insert(node, hlo.propagation_barrier, [x], x.type)
        return self.insert(node, hlo.sharding_constraint, [apart], x.type, split=(), open_axes=())

    def _callback(self, node: HloNode, inputs: Sequence[Var]) -> list[Var]:
        """It runs on one device, so its operands are gathered, and its results are sent to the others."""
        types = [var.type for var in node.outputs]
        operands = [self._copies(node, x) for x in inputs]
        parts = [[Var(bits) for bits in _bits_types(type_)] for type_ in types]
        instruction = node.instruction.with_params(function=_ReturningBits(node.instruction.params["function"], types))
        self.nodes.append(Node(instruction, operands, [var for group in parts for var in group], node.source))
        return [
            self._from_bits(node, [self._copies(node, x) for x in group], type_) for group, type_ in zip(parts, types)
        ]


def _extremum(x: Term, initial: Term, combiner: HloOp, axes: Sequence[int]) -> Term:
    """Reduces integers that are ordered like the floats."""
    bits = x.to_bits()
    low, high = bits.dtype.limits
    winner = high if combiner is hlo.maximum else low  # both stand for a NaN
    keys = x.builder.select(x.is_nan(), winner, _ordered(bits))
    first = np.array(initial.literal, x.dtype.dtype).view(bits.dtype.dtype).item()
    return _ordered(keys.reduce(combiner, first ^ high if first < 0 else first, axes)).bitcast(x.dtype)


def _ordered(bits: Term) -> Term:
    """Reverses the order of the negative numbers. It is its own inverse."""
    return bits ^ ((bits >> (bits.dtype.bits - 1)) & bits.dtype.limits[1])


def _axes_to_keep_whole(convolution: HloNode) -> list[list[int]]:
    """The spatial axes of each operand and of the result. If there are groups, also the axes that they divide."""
    params = convolution.instruction.params
    kept = "*"
    if params["feature_groups"] > 1:
        kept += "fio"
    if params["batch_groups"] > 1:
        kept += "bfio"
    labels = [each.replace("*", "*" * len(params["padding"])) for each in params["labels"]]
    return [[axis for axis, label in enumerate(each) if label in kept] for each in labels]


def _sums_into_zeros(scatter: HloNode, x: Var) -> bool:
    combiner = [node.instruction.op for node in scatter.instruction.subgraphs[0].nodes]
    return combiner == [hlo.add] and isinstance(x, Literal) and repr(x.value) in ("0", "0.0", "0j")
