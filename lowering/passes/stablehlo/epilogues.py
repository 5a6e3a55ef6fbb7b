"""Finds the steps after a matrix product or a convolution that cuBLAS and cuDNN must not take over.

XLA hands a library the scaling, sum or maximum that follows its call. The library skips a rounding, and its maximum
may lose NaN, so each such step needs a permission.

Even with the permissions, cuBLAS computes only `activation(scale * (x @ w) + bias)`, and adds the bias along the axis
that is last in memory. XLA changes a program's meaning in two ways to fit that:

- It moves a constant factor into `scale`, even if a bias or an activation comes before that factor.
- It tells the axis of a bias by its length alone, and ignores where a slice of the product starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowering.dtypes import Shape
from lowering.fast_math import FastMath
from lowering.ir.graph import Literal, Var
from lowering.ir.subgraphs import bind_inputs
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import Flow, HloNode, HloOp

_SCALINGS = (hlo.multiply, hlo.divide)
_SUMS = (hlo.add, hlo.subtract)


class _Result(NamedTuple):
    """What a library's call might give, with the steps that it has taken over so far."""

    by_cublas: bool
    takes_factor: bool  # a constant factor would keep its meaning
    takes_bias: bool  # a vector would be added along its own axis


_OF_CUDNN = _Result(by_cublas=False, takes_factor=True, takes_bias=True)
_UNKNOWN = _Result(by_cublas=True, takes_factor=False, takes_bias=False)


def _lengths_differ(shape: Shape) -> bool:
    lengths = [length for length in shape if length > 1]
    return len(set(lengths)) == len(lengths)


def _joins(op: HloOp, allowed: FastMath) -> bool:
    """Whether a library could take over this op.

    XLA's simplifier can turn a quotient into a product, and a difference into a sum.
    """
    return op.library is Flow.JOINS or (allowed.simplify and op in (hlo.divide, hlo.subtract))


def _permits(op: HloOp, allowed: FastMath) -> bool:
    if op is hlo.maximum:
        return allowed.no_nans
    return allowed.contract and allowed.excess_precision


class Epilogues:
    """Follows the libraries' results through a graph for CUDA, one node at a time."""

    def __init__(self, partitioned: bool) -> None:
        self._partitioned = partitioned  # each device's part then has other lengths than we see
        self._results: dict[Var, _Result] = {}
        self._stretched: set[Var] = set()  # what the compiler might find to be a broadcast

    def to_hide(self, node: HloNode, inputs: Sequence[Var], has_constant: bool) -> list[Var]:
        """Returns the operands whose library must not see this op."""
        op = node.instruction.op
        allowed = node.instruction.policy.cuda
        if not _joins(op, allowed):
            return []
        results = [x for x in inputs if x in self._results]
        if not _permits(op, allowed):
            return results
        if op in _SCALINGS and has_constant:
            return [x for x in results if not self._results[x].takes_factor]
        if op in _SUMS and not self._stretched.isdisjoint(inputs):
            return [x for x in results if not self._results[x].takes_bias]
        return []

    def note(self, node: HloNode, inputs: Sequence[Var], has_constant: bool) -> None:
        """Records what the node gives. `inputs` are its operands, with a fence on each that `to_hide` returned."""
        op = node.instruction.op
        varying = [x for x in inputs if not isinstance(x, Literal)]
        reads_only_broadcasts = bool(varying) and self._stretched.issuperset(varying)
        if op is hlo.broadcast_in_dim or (reads_only_broadcasts and not op.stored):
            self._stretched.update(node.outputs)
        if len(node.outputs) != 1 or node.outputs[0].type.dtype.kind != "f":
            return
        (output,) = node.outputs
        if op.library is Flow.STARTS:
            self._results[output] = self._of_product(node) if op is hlo.dot_general else _OF_CUDNN
            return
        results = [x for x in inputs if x in self._results]
        if followed := self._followed(node, results, has_constant):
            self._results[output] = followed

    def note_control_flow(self, node: HloNode, operands: Sequence[Var]) -> None:
        """XLA may unroll a loop or resolve a branch, which puts the ops inside it next to the ops outside."""
        regions = node.instruction.subgraphs
        for region in regions:
            for inner, outer in bind_inputs(region, operands).items():
                if outer in self._stretched:
                    self._stretched.add(inner)
                if outer in self._results:
                    self._results[inner] = _UNKNOWN
        self._stretched.update(node.outputs)
        inner_ops = (inner.instruction.op for region in regions for inner in region.walk())
        calls_library = any(op.library is Flow.STARTS for op in inner_ops)
        if calls_library or any(x in self._results for x in operands):
            self._results.update((x, _UNKNOWN) for x in node.outputs if x.type.dtype.kind == "f")

    def _of_product(self, dot: HloNode) -> _Result:
        shape = dot.outputs[0].type.shape
        is_matrix = len(shape) - len(dot.instruction.params["batch"][0]) <= 2  # XLA would merge further axes
        takes_bias = is_matrix and not self._partitioned and _lengths_differ(shape)
        return _Result(by_cublas=True, takes_factor=True, takes_bias=takes_bias)

    def _followed(self, node: HloNode, results: Sequence[Var], has_constant: bool) -> _Result | None:
        """What is known of the node's output, or None if no library could take the node over.

        `results` are the node's operands that a library might give.
        """
        if not results:
            return None
        op = node.instruction.op
        output = node.outputs[0].type
        if op.library is not Flow.PASSES and not _joins(op, node.instruction.policy.cuda):
            # An op that only moves elements, and keeps them all, may turn out to do nothing.
            may_vanish = op.moves and any(x.type.size == output.size for x in results)
            return _UNKNOWN if may_vanish else None
        if op is hlo.multiply and len(results) == 2:
            return None
        known = [self._results[x] for x in results]
        if not any(each.by_cublas for each in known):
            return _OF_CUDNN

        # A product with a factor that is not constant may be the last step of a GELU.
        is_linear = op.library is Flow.PASSES or (op in _SCALINGS and has_constant)
        same_width = output.shape[-1:] == results[0].type.shape[-1:]
        keeps_columns = same_width and op not in (hlo.slice, hlo.transpose)
        return _Result(
            by_cublas=True,
            takes_factor=is_linear and all(each.takes_factor for each in known),
            takes_bias=keeps_columns and _lengths_differ(output.shape) and all(each.takes_bias for each in known),
        )
