"""Stops XLA's partitioner from changing results. This runs on the StableHLO nodes of a program for a mesh.

- It fetches gathered rows, and dimensions shorter than the devices that split them, by adding zeros to them in an
  all-reduce, which loses the sign of -0. So the floats' bits are fetched as integers, and such dimensions stay whole.
- An all-reduce of floats by maximum or minimum loses NaN, and the order of -0 and 0. So such a reduction runs on
  integers that are ordered like the floats.
- It scatters each device's updates separately and combines the results, which has both of those faults. So every
  device gets all the updates, except in the sum into zeros that is the gradient of a gather.
- In jaxlib 0.10 a convolution split along a spatial axis can give wrong sums, and an FFT between split values
  fails. A convolution in groups that is split along its channels can fail or crash. So those axes stay whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir.graph import Var, is_positive_zero
from lowering.passes.rewriter import BuildingRewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp
from lowering.target import LoweringTarget


def exact_collectives(graph: HloGraph, plan: Plan) -> HloGraph:
    assert plan.partitioning is not None
    devices = math.prod(size for _, size in plan.partitioning.mesh)
    return _CollectiveGuard(plan.target, devices).run(graph)


def _bits_types(type_: TensorType) -> list[TensorType]:
    """The types of the integer tensors that hold a tensor's bits. A complex tensor takes two."""
    if type_.dtype.kind not in "fc":
        return [type_]
    integer = dtypes.sized("i", type_.dtype.component.bits)
    bits = type_.with_element(integer.strong)
    return [bits, bits] if type_.dtype.kind == "c" else [bits]


class _ReturningBits(NamedTuple):
    """A host callback whose results, of `types`, are given as integers."""

    function: Callable[..., Sequence[np.ndarray]]
    types: Sequence[TensorType]

    def __call__(self, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
        results = []
        for array, type_ in zip(self.function(*arrays), self.types):
            parts = (array.real, array.imag) if type_.dtype.kind == "c" else (array,)
            bits = _bits_types(type_)[0].dtype.dtype
            results += [np.array(part, order="C").view(bits) for part in parts]
        return tuple(results)

    def blank(self) -> tuple[np.ndarray, ...]:
        types = [bits for type_ in self.types for bits in _bits_types(type_)]
        return tuple(np.zeros(bits.shape, bits.dtype.dtype) for bits in types)


class _CollectiveGuard(BuildingRewriter):
    def __init__(self, target: LoweringTarget, devices: int) -> None:
        super().__init__(target)
        self.devices = devices

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        instruction = node.instruction
        op = instruction.op
        allowed = instruction.policy.on(self.b.backend)
        if op is hlo.callback:
            return self._callback(node, inputs)
        if op is hlo.scatter and not _sums_into_zeros(node, inputs[0]):
            return self.keep(node, self._with_all_updates(node, inputs))
        if op is hlo.fft:
            every_axis = range(inputs[0].type.ndim)
            return [self._unsplit(node, inputs, [every_axis, every_axis])]
        if op is hlo.convolution:
            return [self._unsplit(node, inputs, _axes_to_keep_whole(node))]
        kind = inputs[0].type.dtype.kind if inputs else None
        if op is hlo.reduce and kind == "f" and instruction.params["combiner"] in (hlo.maximum, hlo.minimum):
            if not (allowed.no_nans and allowed.no_signed_zeros):
                x, initial = self.terms(node, inputs)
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
        """The axes along which `part` would leave half of the devices empty, if it were split as `whole` may be."""
        lengths = enumerate(zip(part.type.shape, whole.type.shape))
        return [axis for axis, (short, long) in lengths if 2 * short <= math.gcd(long, self.devices)]

    def _fetch(self, node: HloNode, inputs: Sequence[Var], short: Sequence[int]) -> Var:
        """Runs a gather or a slice on its operand's bits, and keeps the result's `short` axes whole."""
        instruction = node.instruction
        result = node.outputs[0].type
        bits_type = _bits_types(result)[0]
        (x,) = self.terms(node, inputs[:1])
        parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
        bits = [part.to_bits().var for part in parts]
        fetched = [
            self.insert(node, instruction.op, [var, *inputs[1:]], bits_type, **instruction.params) for var in bits
        ]
        return self._from_bits(node, [self._whole(node, var, short) for var in fetched], result)

    def _from_bits(self, node: HloNode, parts: Sequence[Var], result: TensorType) -> Var:
        values = [bits.bitcast(result.dtype.component) for bits in self.terms(node, parts)]
        if result.dtype.kind == "c":
            return self.b.complex(*values).var
        return values[0].var

    def _whole(self, node: HloNode, x: Var, axes: Sequence[int]) -> Var:
        """`x`, not split along `axes`."""
        if not axes:
            return x
        others = tuple(axis for axis in range(x.type.ndim) if axis not in axes)
        return self.insert(node, hlo.sharding_constraint, [x], x.type, split=(), open_axes=others)

    def _unsplit(self, node: HloNode, inputs: Sequence[Var], axes: Sequence[Sequence[int]]) -> Var:
        """Keeps some axes whole. `axes` lists them for each operand, and last for the result."""
        operands = [self._whole(node, x, kept) for x, kept in zip(inputs, axes)]
        (result,) = self.keep(node, operands)
        return self._whole(node, result, axes[-1])

    def _with_all_updates(self, node: HloNode, inputs: Sequence[Var]) -> list[Var]:
        x, positions, updates = inputs
        scattered = range(node.instruction.params["batch"], positions.type.ndim - 1)
        return [x, self._whole(node, positions, scattered), self._whole(node, updates, scattered)]

    def _replicated(self, node: HloNode, x: Var) -> Var:
        """A copy of `x` on every device. The copy has no say in how `x` itself is split."""
        apart = self.insert(node, hlo.propagation_barrier, [x], x.type)
        return self.insert(node, hlo.sharding_constraint, [apart], x.type, split=(), open_axes=())

    def _callback(self, node: HloNode, inputs: Sequence[Var]) -> list[Var]:
        """A callback runs on one device, so its operands are gathered, and its results are sent to the others."""
        types = [var.type for var in node.outputs]
        operands = [self._replicated(node, x) for x in inputs]
        parts_of_each = [[Var(bits) for bits in _bits_types(type_)] for type_ in types]
        outputs = [var for parts in parts_of_each for var in parts]
        function = _ReturningBits(node.instruction.params["function"], types)
        self.nodes.append(node.changed(operands, outputs, function=function))
        results = []
        for parts, type_ in zip(parts_of_each, types):
            copies = [self._replicated(node, var) for var in parts]
            results.append(self._from_bits(node, copies, type_))
        return results


def _extremum(x: Term, initial: Term, combiner: HloOp, axes: Sequence[int]) -> Term:
    """Reduces integers that are ordered like the floats."""
    bits = x.to_bits()
    low, high = bits.dtype.limits
    winner = high if combiner is hlo.maximum else low  # both stand for a NaN
    keys = x.builder.select(x.is_nan(), winner, _ordered(bits))
    initial_key = np.array(initial.literal, x.dtype.dtype).view(bits.dtype.dtype).item()
    if initial_key < 0:  # as `_ordered` does on the device
        initial_key ^= high
    return _ordered(keys.reduce(combiner, initial_key, axes)).bitcast(x.dtype)


def _ordered(bits: Term) -> Term:
    """Reverses the order of the negative numbers. It is its own inverse."""
    _, all_but_sign = bits.dtype.limits
    ones_if_negative = bits >> (bits.dtype.bits - 1)
    return bits ^ (ones_if_negative & all_but_sign)


def _axes_to_keep_whole(convolution: HloNode) -> list[list[int]]:
    """The spatial axes of each operand and of the result. If there are groups, also the axes that they divide."""
    params = convolution.instruction.params
    kept = "*"  # the labels: * is spatial, b is the batch, f is the features, and i and o are the weight's channels
    if params["feature_groups"] > 1:
        kept += "fio"
    if params["batch_groups"] > 1:
        kept += "bfio"
    labels = [each.replace("*", "*" * len(params["padding"])) for each in params["labels"]]
    return [[axis for axis, label in enumerate(each) if label in kept] for each in labels]


def _sums_into_zeros(scatter: HloNode, x: Var) -> bool:
    combiner = [node.instruction.op for node in scatter.instruction.subgraphs[0].nodes]
    return combiner == [hlo.add] and is_positive_zero(x)
