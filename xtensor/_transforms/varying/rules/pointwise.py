"""Ops that treat each element, or each matrix or row of a stack, by itself."""

from __future__ import annotations

import functools
import operator

from lowering.expand import checks, control, conversion, cumulative, decompositions, fourier, linear_systems, sharding
from lowering.ir.checks import Requirement
from xtensor._core.lengths import varies
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.primitives import broadcast
from xtensor._transforms.varying.padding import Padded, Padding
from xtensor._transforms.varying.rules.table import PaddedCall, rule


@rule(conversion.convert_op, conversion.bitcast_op, control.copy_op, control.transfer_op, sharding.shard_op)
def elementwise(node: PaddedCall, *operands: Padded, **params: object) -> Padded:
    if any(map(varies, params.values())):
        node.padding.refuse(f"{node.call.op} takes a length that varies as a parameter")
    aligned, layouts = node.padding.aligned(operands, node.shape)
    return Padded(node.apply(*[x.data for x in aligned]), layouts)


@rule(control.marker_op, control.stop_gradient_op)
def _passed_on(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    """These matter only to derivatives, which have been taken."""
    return list(operands[: len(node.call.results)])


@rule(control.barrier_op)
def _barrier(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    return [x.with_data(data) for x, data in zip(operands, node.apply_all(*[x.data for x in operands]))]


def within(padding: Padding, x: Tensor, requirement: Requirement) -> Tensor:
    """Marks the integers that lie in the requirement's ranges, whose ends may vary."""

    def end(number: float) -> Tensor:
        return padding.scalar(padding.polynomial(number)) if varies(number) else as_tensor(number, requirement.op)

    in_each_range = [(x >= end(low)) & (x <= end(high)) for low, high in requirement.ranges]
    return functools.reduce(operator.or_, in_each_range)


def or_padding(padding: Padding, right: Padded) -> Tensor:
    """The mask of a check, which passes wherever there is padding."""
    return padding.filled(right, True)


@rule(checks.checked_op)
def _checked(node: PaddedCall, x: Padded, *marks: Padded, rule: Requirement, **params: object) -> Padded:
    padding = node.padding
    if marks:
        (x, right), _ = padding.aligned([x, *marks], node.shape)
    elif any(varies(end) for ends in rule.ranges for end in ends):
        right = x.with_data(broadcast(within(padding, x.data, rule), x.data.shape))
    elif padding.is_empty(x):
        return x
    else:
        return x.with_data(node.apply(padding.repeating(x).data))
    return x.with_data(node.apply(x.data, or_padding(padding, right), rule=rule._replace(ranges=())))


def _count_own_axes(node: PaddedCall) -> int:
    """How many of its operands' last axes the op works on."""
    if node.call.op is fourier.fft_op:
        return len(node.call.params["lengths"])
    return 1 if node.call.op is cumulative.true_positions_op else 2


@rule(
    *(decompositions.cholesky_op, decompositions.qr_op, decompositions.svd_op),
    *(decompositions.eigh_op, decompositions.eig_op, fourier.fft_op),
    *(linear_systems.lu_op, linear_systems.solve_op, linear_systems.triangular_solve_op),
    *(linear_systems.det_op, linear_systems.slogdet_op, cumulative.true_positions_op),
)
def _stacked(node: PaddedCall, *operands: Padded, **params: object) -> list[Padded]:
    """Only the number of problems may vary. Those in the padding are copies, so that an iteration ends as it would."""
    padding = node.padding
    leading = len(operands[0].layouts) - _count_own_axes(node)
    if any(axis >= leading for x in operands for axis in x.padded_axes):
        padding.refuse(f"{node.call.op} has no rule for working along an axis that varies")
    for axis in range(leading):
        operands = tuple(padding.paired(operands, [axis] * len(operands)))
    results = node.apply_all(*[padding.repeating(x).data for x in operands])
    of_stack = operands[0].layouts[:leading]
    return [Padded(y, of_stack + padding.layouts(y.shape[leading:])) for y in results]
