"""Sums of products over named or numbered axes."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowering.dtypes import DType, Shape
from lowering.expand.contraction import summing_dtype
from xtensor._core.lengths import at_most, for_any_lengths
from xtensor._core.operands import as_tensor
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._ops.base import broadcast_shapes_of, reduced_shape, to_axes, to_axis, to_integer
from xtensor._ops.matrices import conjugated
from xtensor._ops.primitives import broadcast, cast, reshaped, sum_op, transposed, with_axis_moved
from xtensor._ops.products import dot_op, promoted_factors
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError

__all__ = ["einsum", "tensordot", "vecdot"]

# A label is a letter's code, or a negative number for an axis of the ellipsis, counted from its end.
Labels = tuple[int, ...]
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_STRATEGIES = ("auto", "auto-hq", "optimal", "dp", "greedy")


class _Factor(NamedTuple):
    tensor: Tensor
    labels: Labels


def tensordot(x1: Any, x2: Any, /, axes: Any = 2, *, preferred_element_type: Any = None) -> Tensor:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes."""
    (x, y), preferred = promoted_factors("tensordot", (x1, x2), preferred_element_type)
    if isinstance(axes, Sequence) and len(axes) == 2:
        contract = to_axes("tensordot", axes[0], x.ndim), to_axes("tensordot", axes[1], y.ndim)
    else:
        count = to_integer("tensordot", "axes, unless it is a pair,", axes)
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise ShapeError(
                f"[tensordot] Shapes {x.shape} and {y.shape} cannot share {count} axes. Use 0 to {min(x.ndim, y.ndim)}."
            )
        contract = tuple(range(x.ndim - count, x.ndim)), tuple(range(count))
    left, right = ([z.shape[axis] for axis in own] for z, own in zip((x, y), contract))
    if left != right:
        raise ShapeError(
            f"[tensordot] The summed axes of {x.shape} and {y.shape} have lengths {left} and {right}. "
            "Pair axes of equal length."
        )
    return dot_op(x, y, contract=contract, batch=((), ()), preferred=preferred)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1, preferred_element_type: Any = None) -> Tensor:
    """The sum of `conj(x1) * x2` along an axis. The other axes broadcast."""
    (x, y), preferred = promoted_factors("vecdot", (x1, x2), preferred_element_type)
    axes = to_axis("vecdot", axis, x.ndim), to_axis("vecdot", axis, y.ndim)
    if x.shape[axes[0]] != y.shape[axes[1]]:
        raise ShapeError(f"[vecdot] Axis {axis} of shapes {x.shape} and {y.shape} must have one length.")
    leading = broadcast_shapes_of("vecdot", [reduced_shape(z.shape, [a]) for z, a in zip((x, y), axes)])
    return _vecdot(x, y, axes, leading, preferred)


@fused("axes", "leading", "preferred")
def _vecdot(x: Tensor, y: Tensor, axes: Shape, leading: Shape, preferred: DType | None) -> Tensor:
    x = broadcast(with_axis_moved(conjugated(x), axes[0], x.ndim - 1), (*leading, x.shape[axes[0]]))
    y = broadcast(with_axis_moved(y, axes[1], y.ndim - 1), (*leading, y.shape[axes[1]]))
    shared, last = tuple(range(len(leading))), (len(leading),)
    return dot_op(x, y, contract=(last, last), batch=(shared, shared), preferred=preferred)


def einsum(subscripts: Any, /, *operands: Any, optimize: Any = "auto", preferred_element_type: Any = None) -> Tensor:
    """Einstein summation, as in NumPy: `einsum("...ij,jk->...ik", x, y)`, or operands with lists of numbers.

    `optimize` names the strategy by which opt_einsum orders three or more operands; False goes from left to right.
    In reproducible mode the order depends on the subscripts alone.

    >>> xt.einsum("ij,j->i", xt.eye(2), xt.asarray([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _from_sublists(subscripts, *operands)
    if not isinstance(optimize, bool) and optimize not in _STRATEGIES:
        raise ArgumentError(f"[einsum] optimize must be a bool or one of {_STRATEGIES}, not {optimize!r}.")
    tensors = [as_tensor(x, "einsum") for x in operands]
    inputs, output = _parse(subscripts, [x.shape for x in tensors])
    tensors, preferred = promoted_factors("einsum", tensors, preferred_element_type)
    return _einsum(tensors, inputs, output, "auto" if optimize is True else optimize, preferred)


def _from_sublists(*arguments: Any) -> tuple[str, tuple[Any, ...]]:
    def spelled(sublist: Any) -> str:
        if not isinstance(sublist, Sequence) or not all(n is ... or n in range(52) for n in sublist):
            raise ArgumentError(
                "[einsum] Start with a string of subscripts, or follow each operand with a list of numbers below 52."
            )
        return "".join("..." if n is ... else _LETTERS[int(n)] for n in sublist)

    count = len(arguments) // 2
    output = f"->{spelled(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(spelled, arguments[1::2])) + output, arguments[: 2 * count : 2]


def _labels(term: str, ellipsis_rank: int) -> Labels:
    before, dots, after = term.partition("...")
    if not all(letter.isalpha() for letter in before + after):
        raise ArgumentError(f"[einsum] {term!r} is not a list of subscripts. Use letters, and at most one '...'.")
    return (*map(ord, before), *range(-ellipsis_rank if dots else 0, 0), *map(ord, after))


@for_any_lengths
def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[tuple[Labels, ...], Labels]:
    left, arrow, right = "".join(subscripts.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ArgumentError(f"[einsum] {subscripts!r} names {len(terms)} operands, but got {len(shapes)}.")
    inputs = tuple(_labels(term, len(shape) - len(term) + 3) for term, shape in zip(terms, shapes))
    lengths: dict[int, int] = {}
    for term, labels, shape in zip(terms, inputs, shapes):
        if len(labels) != len(shape):
            raise ShapeError(f"[einsum] {term!r} does not fit shape {shape}. Give each axis a letter, or use '...'.")
        own = dict(zip(labels, shape))
        for label, length in zip(labels, shape):
            known = lengths.get(label, 1)
            if own[label] != length or (1 not in (known, length) and known != length):
                raise ShapeError(
                    f"[einsum] In {subscripts!r} with shapes {list(shapes)}, {chr(label) if label > 0 else '...'!r} "
                    "stands for different lengths. They must be equal, or 1 throughout an operand."
                )
            lengths[label] = length if known == 1 else known
    every = [label for labels in inputs for label in labels]
    if not arrow:
        return inputs, tuple(sorted(label for label in lengths if label < 0 or every.count(label) == 1))
    output = _labels(right, -min([0, *every]))
    if len(set(output)) < len(output) or not set(output) <= set(every):
        raise ArgumentError(f"[einsum] Each letter after the arrow of {subscripts!r} must be an operand's, used once.")
    return inputs, output


@fused("inputs", "output", "optimize", "preferred")
@for_any_lengths
def _einsum(
    tensors: list[Tensor], inputs: tuple[Labels, ...], output: Labels, optimize: Any, preferred: DType | None
) -> Tensor:
    own = tensors[0]._value.type.element
    wide = summing_dtype(own.dtype, preferred or own.dtype)
    long = {label for x, labels in zip(tensors, inputs) for label, n in zip(labels, x.shape) if n != 1}
    factors = [_distinct(_Factor(x, labels), long) for x, labels in zip(tensors, inputs)]
    if len(factors) == 2 and set(factors[0].labels) ^ set(factors[1].labels) <= set(output):
        result = _product(factors[0], factors[1], set(output), preferred)
    else:  # several steps, which stay wide so that the result is rounded once
        factors = [_Factor(cast(x, wide.strong), labels) for x, labels in factors]
        factors = [_summed(f, _needed(factors[:n] + factors[n + 1 :], output)) for n, f in enumerate(factors)]
        if optimize and local.state.settings.reproducible:
            factors = [factors[position] for position in _along_summed_labels(inputs, output)]
            optimize = False
        for step in _order(factors, output, optimize):
            chosen = [factors.pop(position) for position in sorted(step, reverse=True)]
            merged = chosen.pop()
            while chosen:
                merged = _product(merged, chosen.pop(), _needed(factors + chosen, output), None)
            factors.append(merged)
        (result,) = factors
    ordered = transposed(result.tensor, [result.labels.index(label) for label in output])
    return cast(ordered, preferred.strong if preferred else own)


def _needed(others: Sequence[_Factor], output: Labels) -> set[int]:
    return set(output).union(*(factor.labels for factor in others))


@for_any_lengths
def _distinct(factor: _Factor, long: set[int]) -> _Factor:
    """Drops the axes that broadcast against a `long` one, and takes the diagonal of each repeated label."""
    x, labels = factor
    lengths = {label: n for label, n in zip(labels, x.shape) if n != 1 or label not in long}
    labels = tuple(label for label in labels if label in lengths)
    x = reshaped(x, tuple(lengths[label] for label in labels))
    for label, length in lengths.items():
        if (count := labels.count(label)) > 1:
            x = transposed(x, sorted(range(x.ndim), key=lambda axis: labels[axis] == label))
            flat = reshaped(x, (*x.shape[:-count], length**count))
            x = flat[..., :: sum(length**power for power in range(count))]
            labels = (*[other for other in labels if other != label], label)
    return _Factor(x, labels)


def _summed(factor: _Factor, needed: set[int]) -> _Factor:
    x, labels = factor
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    total = cast(sum_op(x, axes=axes), x.dtype.strong) if axes else x
    return _Factor(total, tuple(label for label in labels if label in needed))


def _product(left: _Factor, right: _Factor, needed: set[int], preferred: DType | None) -> _Factor:
    shared = [label for label in left.labels if label in right.labels]
    kept = [label for label in shared if label in needed]
    batch, contract = (
        tuple(tuple(side.labels.index(label) for label in group) for side in (left, right))
        for group in (kept, [label for label in shared if label not in needed])
    )
    product = dot_op(left.tensor, right.tensor, contract=contract, batch=batch, preferred=preferred)
    return _Factor(product, (*kept, *[label for label in left.labels + right.labels if label not in shared]))


def _along_summed_labels(inputs: Sequence[Labels], output: Labels) -> list[int]:
    """An order that reads no length. From the first operand on, the next is the leftmost that shares a summed label
    with those before it, or else the leftmost."""
    order: list[int] = []
    waiting = list(range(len(inputs)))
    while waiting:
        summed = {label for position in order for label in inputs[position]} - set(output)
        linked = [position for position in waiting if summed.intersection(inputs[position])]
        order.append((linked or waiting)[0])
        waiting.remove(order[-1])
    return order


def _order(factors: Sequence[_Factor], output: Labels, optimize: Any) -> Sequence[Sequence[int]]:
    """The positions that each step takes out of the list of factors. Its product joins the end of the list."""
    if len(factors) < 3 or not optimize or not all(factor.tensor.size for factor in factors):
        return [range(len(factors))]
    import opt_einsum

    symbols = {label: opt_einsum.get_symbol(n) for n, label in enumerate(sorted(_needed(factors, output)))}
    *terms, result = ("".join(map(symbols.__getitem__, labels)) for labels in [*(f.labels for f in factors), output])
    shapes = [tuple(map(at_most, factor.tensor.shape)) for factor in factors]
    return opt_einsum.contract_path(f"{','.join(terms)}->{result}", *shapes, shapes=True, optimize=optimize)[0]
