"""The ops that the transforms themselves are made of: casts, fills, broadcasts, sums, `add` and `where`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, Element, Shape, TensorType, tensor_type
from lowering.expand import arithmetic, conversion, movement, reduction
from lowering.ir import scalars
from lowering.ir.checks import fitting_range
from lowering.ir.ops import TracedOp
from lowering.ir.promotion import Promotion, holds_every_value
from xtensor._core.context import as_library
from xtensor._core.lengths import for_any_lengths, varies
from xtensor._core.op import Call, Cotangent, Op, Typing
from xtensor._core.tensor import Tensor, check_fits, float0_error, wrap
from xtensor._core.values import Buffer, Constant, Value, innermost
from xtensor._ops.base import (
    AlongAxes,
    LinearOp,
    as_firm_as,
    broadcast_shapes_of,
    moved,
    promoted_element,
    reduced_shape,
    shifted,
)
from xtensor.errors import DTypeError, ShapeError

# Takes a tangent or a cotangent, the result, and the operands.
Derivative = Callable[..., Any]


class Rearrangement(LinearOp):
    """A linear op whose `vjp` moves a mask just as it moves a cotangent."""

    carries_mask = True

    def pull_back(self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], out: Tensor, x: Tensor) -> Any:
        assert self.vjp is not None
        value, mask, cleared = cotangent
        (moved,) = self.vjp(value, wanted, out, x, **call.params)
        if mask is not None:
            (mask,) = self.vjp(mask, wanted, out, x, **call.params)
        assert moved is not None
        return [Cotangent(moved, mask, cleared)]


class Identity(Rearrangement):
    """An op that passes its cotangent back as it is. The driver casts and sums that to the operand's type."""

    def vjp(self, cotangent: Tensor, *_: Any, **params: Any) -> Any:
        return [cotangent]


class _Convert(Identity):
    aliases_operand = True

    def infer(self, promotion: Promotion, x: TensorType, element: Element) -> Typing:
        result = [x.with_element(element)]
        if element.dtype is dtypes.float0 and x.dtype is not dtypes.float0:
            raise DTypeError("[astype] float0 holds no data. Make one with xt.zeros_like(x, dtype=xt.float0).")
        return Typing(result, element.dtype, (True,)) if x.scalar else Typing(result)

    def batch(self, batched: Sequence[bool], x: Tensor, element: Element) -> Tensor:
        return cast(x, element.dtype.strong)


class _Full(Op):
    differentiable = False  # its operand is a Python scalar; a tensor is broadcast instead

    def infer(self, promotion: Promotion, value: TensorType, shape: Shape, element: Element, device: Any) -> Typing:
        return Typing([tensor_type(shape, element)], element.dtype, (True,))


@for_any_lengths
def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target))
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in pairs)


class _BroadcastTo(Identity):
    @for_any_lengths
    def infer(self, promotion: Promotion, x: TensorType, shape: Shape) -> Typing:
        if not broadcasts_to(x.shape, shape):
            raise ShapeError(
                f"[broadcast_to] Shape {x.shape} does not broadcast to {shape}. "
                "Counting from the last axis, each length must be equal or 1."
            )
        return moved(promotion, x, shape)

    def batch(self, batched: Sequence[bool], x: Tensor, shape: Shape) -> Tensor:
        return broadcast(align_batch(x, len(shape)), x.shape[:1] + shape)


class _Reshape(Rearrangement):
    def infer(self, promotion: Promotion, x: TensorType, shape: Shape) -> Typing:
        return moved(promotion, x, shape)

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, shape: Shape) -> Any:
        return [reshaped(cotangent, x.shape)]

    def batch(self, batched: Sequence[bool], x: Tensor, shape: Shape) -> Tensor:
        return reshaped(x, x.shape[:1] + shape)


class _Transpose(Rearrangement):
    def infer(self, promotion: Promotion, x: TensorType, axes: Shape) -> Typing:
        return moved(promotion, x, tuple(x.shape[axis] for axis in axes))

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, axes: Shape) -> Any:
        return [transposed(cotangent, inverse_permutation(axes))]

    def batch(self, batched: Sequence[bool], x: Tensor, axes: Shape) -> Tensor:
        return transposed(x, (0, *shifted(axes)))


class Reduction(AlongAxes):
    """Folds the sorted `axes` away."""

    def element(self, promotion: Promotion, x: TensorType) -> Element:
        return promotion.settled(promoted_element(self.name, promotion, [x], "biuf"))

    def infer(self, promotion: Promotion, x: TensorType, axes: Shape) -> Typing:
        element = self.element(promotion, x)
        return Typing([tensor_type(reduced_shape(x.shape, axes), element)], element.dtype, (True,))


def summed_element(promotion: Promotion, x: TensorType) -> Element:
    """Narrow integers and bools are summed at the default width."""
    element = promotion.settled(x.element)
    dtype = element.dtype
    if dtype.kind in "biu" and dtype.bits < promotion.default_bits:
        dtype = promotion.default("u" if dtype.kind == "u" else "i")
    return as_firm_as(element, dtype)


class _Sum(Reduction, LinearOp):
    def element(self, promotion: Promotion, x: TensorType) -> Element:
        return summed_element(promotion, x)

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, axes: Shape) -> Any:
        return [broadcast(with_unit_axes(cotangent, x.shape, axes), x.shape)]


class Extremum(Reduction):
    """`max` and `min`. Ties share the derivative equally."""

    def infer(self, promotion: Promotion, x: TensorType, axes: Shape) -> Typing:
        if any(x.shape[axis] == 0 for axis in axes):
            raise ShapeError(f"[{self.name}] An empty axis of shape {x.shape} has no {self.name}.")
        return super().infer(promotion, x, axes)

    def _winners(self, out: Tensor, x: Tensor, axes: Shape) -> tuple[Tensor, Tensor]:
        winners = (x == with_unit_axes(out, x.shape, axes)) | (x != x)
        return winners, sum_op(cast(winners, x.dtype.accumulator.strong), axes=axes)

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, axes: Shape) -> Tensor:
        winners, count = self._winners(out, x, axes)
        return sum_op(where_op(winners, tangents[0], 0), axes=axes) / count

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, axes: Shape) -> Any:
        winners, count = self._winners(out, x, axes)
        return [where_op(winners, with_unit_axes(cotangent / count, x.shape, axes), 0)]


class Bilinear(Op):
    """An op that is linear in each of its two operands."""

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, x: Tensor, y: Tensor, **params: Any) -> Tensor | None:
        dx, dy = tangents
        return sum_of([None if dx is None else self(dx, y, **params), None if dy is None else self(x, dy, **params)])


def rounds_integers(dtype: DType, operands: Sequence[TensorType]) -> bool:
    """Whether `dtype` is a floating type under 64 bits that cannot hold some integer tensor among `operands`."""
    if dtype.kind not in "fc" or dtype.component is dtypes.float64:
        return False
    return any(x.dtype.kind in "iu" and not x.scalar and not holds_every_value(dtype, x.dtype) for x in operands)


class Elementwise(Op):
    """An op that promotes and broadcasts its operands.

    Each of `derivatives` scales a tangent by the partial derivative for one operand, and serves both modes;
    None stands for zero. `accepts` and `lift` are those of `promoted_element`. `result` maps the compute dtype to
    the result's. An op that `keeps_integers` computes in 64 bits where promotion would round an integer operand, and
    rounds its result once.
    """

    carries_mask = True

    def __init__(
        self,
        traced: TracedOp,
        *derivatives: Derivative | None,
        accepts: str = "biufc",
        lift: str = "",
        result: Callable[[DType], DType] | None = None,
        keeps_integers: bool = False,
    ) -> None:
        super().__init__(traced)
        self.derivatives = derivatives
        self.differentiable = any(derivatives)
        self.accepts = accepts
        self.lift = lift
        self.result = result
        self.keeps_integers = keeps_integers

    def infer(self, promotion: Promotion, *operands: TensorType, **params: Any) -> Typing:
        element = promoted_element(self.name, promotion, operands, self.accepts, self.lift)
        shape = broadcast_shapes_of(self.name, [x.shape for x in operands])
        result = element if self.result is None else as_firm_as(element, self.result(element.dtype))
        widens = self.keeps_integers and rounds_integers(element.dtype, operands)
        compute = self.widened_dtype(element.dtype, operands) if widens else element.dtype
        return Typing([tensor_type(shape, result)], compute, (True,) * len(operands))

    def widened_dtype(self, promoted: DType, operands: Sequence[TensorType]) -> DType:
        """The dtype to compute in, where the `promoted` one would round an integer operand."""
        return dtypes.sized(promoted.kind, 64)

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *primals: Tensor, **params: Any) -> Any:
        terms = [
            rule(tangent, out, *primals, **params)
            for rule, tangent in zip(self.derivatives, tangents)
            if rule is not None and tangent is not None
        ]
        return sum_of(terms)

    def pull_back(
        self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], out: Tensor, *primals: Tensor
    ) -> list[Cotangent | None]:
        value, mask, cleared = cotangent
        compute = call.compute
        if compute is not None and compute.kind == "c" and value.dtype is not compute and not value._value.type.scalar:
            value = cast(value, compute.strong)
        results: list[Cotangent | None] = []
        for rule, want in zip(self.derivatives, wanted):
            scaled = rule(value, out, *primals, **call.params) if want and rule is not None else None
            results.append(None if scaled is None else Cotangent(scaled, mask, cleared and scaled is value))
        return results

    def batch(self, batched: Sequence[bool], *operands: Tensor, **params: Any) -> Tensor:
        rank = max(x.ndim - has_axis for x, has_axis in zip(operands, batched))
        return self(*[align_batch(x, rank) if has_axis else x for x, has_axis in zip(operands, batched)], **params)


class Additive(Elementwise):
    """`add` and `subtract`, where a float0 operand is a zero that leaves the other's dtype alone."""

    def infer(self, promotion: Promotion, *operands: TensorType, **params: Any) -> Typing:
        real = [x for x in operands if x.dtype is not dtypes.float0]
        if len(real) == len(operands):
            return super().infer(promotion, *operands)
        shape = broadcast_shapes_of(self.name, [x.shape for x in operands])
        if self.name == "subtract" and real and real[0] is operands[1]:
            promoted_element(self.name, promotion, real, self.accepts)
        element = promotion.settled(real[0].element) if real else dtypes.float0.strong
        return Typing([tensor_type(shape, element)])


class _Where(Elementwise):
    def takes_float8(self, **params: Any) -> bool:
        return True

    def infer(self, promotion: Promotion, *operands: TensorType, **params: Any) -> Typing:
        condition, *branches = operands
        if condition.dtype is dtypes.float0:
            raise float0_error(self.name)
        element = promoted_element(self.name, promotion, branches)
        element = element if condition.scalar else promotion.settled(element)
        shape = broadcast_shapes_of(self.name, [x.shape for x in operands])
        return Typing([tensor_type(shape, element)], element.dtype, (False, True, True))

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, *primals: Tensor, **params: Any) -> Any:
        return self(primals[0], *[0 if tangent is None else tangent for tangent in tangents[1:]])

    def pull_back(
        self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], out: Tensor, *primals: Tensor
    ) -> list[Cotangent | None]:
        def branch(selected: Tensor) -> Cotangent:
            mask = broadcast(selected, out.shape) if cotangent.mask is None else selected & cotangent.mask
            return Cotangent(cotangent.value, mask, cleared=False)

        return [None, branch(primals[0]) if wanted[1] else None, branch(~primals[0]) if wanted[2] else None]


def unchanged(tangent: Tensor, *_: Any) -> Tensor:
    return tangent


convert_op = _Convert(conversion.convert_op)
full_op = _Full(movement.full_op)
broadcast_op = _BroadcastTo(movement.broadcast_to_op)
reshape_op = _Reshape(movement.reshape_op)
transpose_op = _Transpose(movement.transpose_op)
sum_op = _Sum(reduction.sum_op)
max_op = Extremum(reduction.max_op)
add_op = Additive(arithmetic.add_op, unchanged, unchanged, keeps_integers=True)
where_op = _Where(arithmetic.where_op, None, unchanged, unchanged)


def cast(x: Tensor, element: Element) -> Tensor:
    value = x._value
    if value.type.element is element:
        return x
    if isinstance(value, Constant) and not value.type.shape and element.dtype is not dtypes.float0:
        if value.type.scalar:
            check_fits("astype", value.number, element.dtype)
        if not varies(value.number):
            return wrap(Constant(value.type.with_element(element), scalars.cast(value.number, element.dtype)))
    return convert_op(x, element=element)


def adapted(x: Tensor, element: Element) -> Tensor:
    """The implicit cast of promotion. Unlike an explicit cast, it checks that a weak value fits."""
    type_ = x._value.type
    if not type_.weak or type_.scalar or not fitting_range(type_.dtype, element.dtype):
        return cast(x, element)
    with as_library():  # `where` promotes `x`, which brings the check
        return cast(where_op(True, x, filled(tensor_type((), element.dtype.strong), 0)), element)


def committed_device(x: Tensor) -> Any:
    value = innermost(x._value)
    return value.spec.placement.device if isinstance(value, Buffer) and value.spec.placement.committed else None


def filled(type_: TensorType, number: Any, like: Tensor | None = None) -> Tensor:
    """A tensor of one number, committed to the device that `like` is committed to, if any."""
    if type_.dtype is dtypes.float0:
        return wrap(Constant(type_))
    device = None if like is None else committed_device(like)
    constant = wrap(Constant(type_.with_shape(()), scalars.cast(number, type_.dtype)))
    if not type_.shape and device is None:
        return constant
    return full_op(constant, shape=type_.shape, element=type_.element, device=device)


def zeros_for(x: Tensor) -> Tensor:
    return filled(x._value.type, 0)


@for_any_lengths
def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else broadcast_op(x, shape=shape)


@for_any_lengths
def reshaped(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else reshape_op(x, shape=shape)


def transposed(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == sorted(axes) else transpose_op(x, axes=tuple(axes))


def with_axis_moved(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source]
    axes.insert(destination, source)
    return transposed(x, axes)


def inverse_permutation(axes: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def with_unit_axes(reduced: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """The result of a reduction over `axes` of `shape`, made to broadcast against its operand."""
    if tuple(axes) == tuple(range(len(axes))):
        return reduced
    return reshaped(reduced, reduced_shape(shape, axes, keepdims=True))


def align_batch(x: Tensor, rank: int) -> Tensor:
    """Gives a batched tensor `rank` axes after its batch axis, as broadcasting would."""
    return reshaped(x, x.shape[:1] + (1,) * (rank + 1 - x.ndim) + x.shape[1:])


def batch_all(batched: Sequence[bool], operands: Sequence[Tensor]) -> list[Tensor]:
    """Gives every operand the batch axis."""
    size = operands[list(batched).index(True)].shape[0]
    return [x if has_axis else with_batch_axis(x, size) for x, has_axis in zip(operands, batched)]


def with_batch_axis(x: Tensor, size: int) -> Tensor:
    type_ = x._value.type
    return broadcast_op(cast(x, type_.dtype.strong) if type_.scalar else x, shape=(size, *type_.shape))


def sum_of(terms: Sequence[Tensor | None]) -> Tensor | None:
    """Adds the terms that are present."""
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else add_op(total, term)
    return total


def promoted_operands(call: Call, values: Sequence[Value]) -> list[Tensor]:
    """Operands as a rule takes them: in the compute dtype."""
    tensors = [wrap(value) for value in values]
    dtype = call.compute
    if dtype is not None:
        for n, (value, promoted) in enumerate(zip(values, call.promoted)):
            if promoted and (value.type.dtype is not dtype or value.type.scalar):
                tensors[n] = cast(tensors[n], dtype.strong)
    return tensors
