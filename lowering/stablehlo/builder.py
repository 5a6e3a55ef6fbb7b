"""The vocabulary of expansions: a builder of StableHLO nodes, and values with operators."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol

from lowering import dtypes
from lowering.dtypes import DType, Element, Shape, TensorType, tensor_type
from lowering.fast_math import STRICT, STRICT_POLICY, Policy, policy_for
from lowering.ir import scalars
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.ir.scalars import Scalar
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp
from lowering.target import LoweringTarget


@functools.lru_cache(maxsize=1024)
def _without_params(op: HloOp, policy: Policy) -> Instruction[HloOp]:
    return Instruction(op, {}, policy)


@functools.lru_cache(maxsize=1024)
def _amended(policy: Policy, backend: str, *permissions: tuple[str, bool]) -> Policy:
    allowed = dataclasses.replace(policy.on(backend), **dict(permissions))
    return policy if policy.reproducible else policy_for(allowed, allowed)


class Expander(Protocol):
    """What a builder needs from the `expand` pass. `Builder.splice` and `Builder.shared` describe the methods."""

    def splice(self, builder: Builder, graph: Graph, arguments: list[Term]) -> list[Term]: ...

    def shared(self, builder: Builder, key: Hashable, function: Callable[[Term], Term], x: Term) -> Term: ...


class Builder:
    """Appends StableHLO nodes that inherit the policy and source line of the node being expanded."""

    def __init__(self, target: LoweringTarget, expander: Expander | None = None) -> None:
        self.target = target
        self.backend = target.backend
        self.nodes: list[HloNode] = []
        self.node: Node[Any] | None = None
        self.policy = STRICT_POLICY
        self.allowed = STRICT
        self.numbers = itertools.count()
        self._expander = expander

    def enter(self, node: Node[Any]) -> None:
        self.node = node
        if self.policy is not node.instruction.policy:
            self.policy = node.instruction.policy
            self.allowed = self.policy.on(self.backend)

    @property
    def results(self) -> list[TensorType]:
        """The result types of the node being expanded."""
        assert self.node is not None
        return [var.type for var in self.node.outputs]

    @property
    def result(self) -> TensorType:
        return self.results[0]

    @property
    def reproducible(self) -> bool:
        return self.policy.reproducible

    def permitting(self, **permissions: bool) -> contextlib.AbstractContextManager[None]:
        """Changes what may be done to the nodes built inside: `contract=True` for a polynomial, say."""
        return self._under(_amended(self.policy, self.backend, *permissions.items()))

    def in_any_order(self) -> contextlib.AbstractContextManager[None]:
        """The sums built inside are left to XLA in reproducible mode too, since their order cannot show."""
        return self._under(STRICT_POLICY)

    @contextlib.contextmanager
    def _under(self, policy: Policy) -> Iterator[None]:
        saved = self.policy, self.allowed
        self.policy = policy
        self.allowed = policy.cpu  # both callers pass a policy that is the same on every backend
        try:
            yield
        finally:
            self.policy, self.allowed = saved

    def emit_many(
        self, op: HloOp, operands: Sequence[Term], results: Sequence[TensorType], **params: Any
    ) -> list[Term]:
        """Appends `op`. Its regions, if any, go in `graphs=`."""
        outputs = [Var(result) for result in results]
        source = self.node.source if self.node else None
        instruction = Instruction(op, params, self.policy)
        self.nodes.append(Node(instruction, [x.var for x in operands], outputs, source))
        return [Term(self, var) for var in outputs]

    def emit(self, op: HloOp, operands: Sequence[Term], shape: Shape, dtype: DType, **params: Any) -> Term:
        return self._append(Instruction(op, params, self.policy), operands, tensor_type(shape, dtype.strong))

    def map(self, op: HloOp, *operands: Term) -> Term:
        """An elementwise op whose result has the type of its first operand."""
        return self._append(_without_params(op, self.policy), operands, operands[0].var.type)

    def _append(self, instruction: Instruction[HloOp], operands: Sequence[Term], result: TensorType) -> Term:
        output = Var(result)
        source = self.node.source if self.node else None
        self.nodes.append(Node(instruction, [x.var for x in operands], (output,), source))
        return Term(self, output)

    def constant(self, value: Scalar, dtype: DType, shape: Shape = (), element: Element | None = None) -> Term:
        type_ = tensor_type(shape, element or dtype.strong)
        return Term(self, Literal(type_, scalars.cast(value, dtype)))

    def iota(self, shape: Shape, dtype: DType, axis: int) -> Term:
        return self.emit(hlo.iota, [], shape, dtype, axis=axis)

    def select(self, condition: Term, if_true: Any, if_false: Any) -> Term:
        """Either branch may be a Python scalar."""
        model = if_true if isinstance(if_true, Term) else if_false
        operands = [condition, model.like(if_true), model.like(if_false)]
        return self.emit(hlo.select, operands, model.shape, model.dtype)

    def complex(self, real: Term, imag: Term) -> Term:
        return self.emit(hlo.complex, [real, imag], real.shape, dtypes.complex_of(real.dtype))

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        shape = parts[0].shape
        length = sum(part.shape[axis] for part in parts)
        if length == 0:
            return parts[0]
        parts = [part for part in parts if part.shape[axis]]
        if len(parts) == 1:
            return parts[0]
        joined = shape[:axis] + (length,) + shape[axis + 1 :]
        return self.emit(hlo.concatenate, parts, joined, parts[0].dtype, axis=axis)

    def region(self, types: Sequence[TensorType], body: Callable[..., Sequence[Term]]) -> HloGraph:
        """Builds a closed subgraph by calling `body` on its arguments."""
        outer_nodes = self.nodes
        self.nodes = []
        inputs = [Var(type_) for type_ in types]
        outputs = body(*(Term(self, var) for var in inputs))
        region = Graph(inputs, self.nodes, [term.var for term in outputs])
        self.nodes = outer_nodes
        return region

    def combiner(self, op: HloOp, dtype: DType) -> HloGraph:
        """The region of a reduction or scatter that applies the binary `op`."""
        scalar = tensor_type((), dtype.strong)
        return self.region([scalar, scalar], lambda a, b: [self.map(op, a, b)])

    def sort(self, terms: Sequence[Term], axis: int, stable: bool = True) -> list[Term]:
        """Sorts all of `terms` by the first term, which holds integers."""
        if terms[0].shape[axis] < 2:  # XLA's CUDA compiler aborts on such a sort
            return list(terms)
        compared = [tensor_type((), x.dtype.strong) for x in terms for _ in range(2)]
        comparator = self.region(compared, lambda left, right, *_: [left < right])
        results = [tensor_type(x.shape, x.dtype.strong) for x in terms]
        return self.emit_many(hlo.sort, terms, results, axis=axis, stable=stable, graphs=(comparator,))

    def splice(self, graph: Graph, arguments: Sequence[Term]) -> list[Term]:
        """Expands a traced subgraph in place."""
        assert self._expander is not None, "only the expand pass has subgraphs to splice"
        return self._expander.splice(self, graph, list(arguments))

    def shared(self, key: Hashable, function: Callable[[Term], Term], x: Term) -> Term:
        """`function(x)`, written once for all calls that have this key and type."""
        assert self._expander is not None, "only the expand pass makes functions"
        return self._expander.shared(self, key, function, x)

    def case(self, index: Term, operands: Sequence[Term], *branches: Callable[..., Sequence[Term]]) -> list[Term]:
        """Runs one of `branches`. Each takes all the operands, and may read no other term."""
        types = [x.var.type for x in operands]
        regions = tuple([self.region(types, branch) for branch in branches])
        return self.emit_many(hlo.case, [index, *operands], regions[0].output_types, graphs=regions)

    def loop(
        self, state: Sequence[Term], condition: Callable[..., Term], body: Callable[..., Sequence[Term]]
    ) -> list[Term]:
        """A `while`. Both functions take the whole state, and may read no other term."""
        types = [term.var.type for term in state]
        regions = (self.region(types, lambda *terms: [condition(*terms)]), self.region(types, body))
        return self.emit_many(hlo.while_, state, types, graphs=regions)


def _binary(op: HloOp) -> Callable[[Term, Term | Scalar], Term]:
    return lambda self, other: self.builder.map(op, self, self.like(other))


def _reflected(op: HloOp) -> Callable[[Term, Term | Scalar], Term]:
    return lambda self, other: self.builder.map(op, self.like(other), self)


def _comparison(direction: str) -> Callable[[Term, Term | Scalar], Term]:
    return lambda self, other: self.compare(direction, other)


class Term:
    """A value under construction. Operators are StableHLO's own, on operands of one type, and a Python
    scalar takes the other operand's type."""

    __slots__ = ("builder", "var")

    def __init__(self, builder: Builder, var: Var) -> None:
        self.builder = builder
        self.var = var

    @property
    def shape(self) -> Shape:
        return self.var.type.shape

    @property
    def ndim(self) -> int:
        return self.var.type.ndim

    @property
    def size(self) -> int:
        return self.var.type.size

    @property
    def dtype(self) -> DType:
        return self.var.type.dtype

    @property
    def literal(self) -> Any:
        """The Python scalar that fills this value, or None if it is computed."""
        return self.var.value if isinstance(self.var, Literal) else None

    def size_along(self, axes: Sequence[int]) -> int:
        return math.prod([self.shape[axis] for axis in axes])

    def like(self, value: Term | Scalar) -> Term:
        """Makes a scalar into a constant of this term's type. A term is returned as it is."""
        return value if isinstance(value, Term) else self.builder.constant(value, self.dtype, self.shape)

    __add__ = _binary(hlo.add)
    __sub__ = _binary(hlo.subtract)
    __mul__ = _binary(hlo.multiply)
    __truediv__ = _binary(hlo.divide)
    __radd__ = _reflected(hlo.add)
    __rsub__ = _reflected(hlo.subtract)
    __rmul__ = _reflected(hlo.multiply)
    __rtruediv__ = _reflected(hlo.divide)
    __and__ = _binary(hlo.and_)
    __or__ = _binary(hlo.or_)
    __xor__ = _binary(hlo.xor)
    __lshift__ = _binary(hlo.shift_left)
    maximum = _binary(hlo.maximum)
    minimum = _binary(hlo.minimum)
    __lt__ = _comparison("LT")
    __le__ = _comparison("LE")
    __gt__ = _comparison("GT")
    __ge__ = _comparison("GE")
    eq = _comparison("EQ")
    ne = _comparison("NE")

    def __rshift__(self, other: Term | Scalar) -> Term:
        op = hlo.shift_right_arithmetic if self.dtype.kind == "i" else hlo.shift_right_logical
        return self.builder.map(op, self, self.like(other))

    def __neg__(self) -> Term:
        return self.builder.map(hlo.negate, self)

    def __invert__(self) -> Term:
        return self.builder.map(hlo.not_, self)

    def __abs__(self) -> Term:
        return self.builder.emit(hlo.abs, [self], self.shape, self.dtype.component)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value while it is being built")

    def compare(self, direction: str, other: Term | Scalar) -> Term:
        return self.builder.emit(hlo.compare, [self, self.like(other)], self.shape, dtypes.bool_, direction=direction)

    @property
    def real(self) -> Term:
        return self.builder.emit(hlo.real, [self], self.shape, self.dtype.component)

    @property
    def imag(self) -> Term:
        return self.builder.emit(hlo.imag, [self], self.shape, self.dtype.component)

    def by_parts(self, function: Callable[[Term], Term]) -> Term:
        """Applies a real function to this value, or to both parts of a complex one."""
        if self.dtype.kind != "c":
            return function(self)
        return self.builder.complex(function(self.real), function(self.imag))

    def clamp(self, low: float, high: float) -> Term:
        return self.maximum(low).minimum(high)

    def is_nan(self) -> Term:
        return self.ne(self)

    def is_inf(self) -> Term:
        return abs(self).eq(math.inf)

    def is_finite(self) -> Term:
        return abs(self) < math.inf

    def sign_bit(self) -> Term:
        return self.to_bits() < 0

    def copysign(self, sign: Term) -> Term:
        return self.builder.select(sign.sign_bit(), -abs(self), abs(self))

    def to(self, dtype: DType) -> Term:
        """StableHLO's own `convert`. The cast that users get is `conversion.convert`."""
        if dtype is self.dtype:
            return self
        if self.literal is not None:
            return self.builder.constant(self.literal, dtype, self.shape)
        return self.builder.emit(hlo.convert, [self], self.shape, dtype)

    def bitcast(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.builder.emit(hlo.bitcast_convert, [self], self.shape, dtype)

    def to_bits(self, kind: str = "i") -> Term:
        """The same bits as an integer, which is signed unless `kind` is "u"."""
        return self.bitcast(dtypes.sized(kind, self.dtype.bits))

    def isolated(self) -> Term:
        """Marks this real float as the argument of an inexact function.

        The compiler can then neither fold the function for a constant nor fuse an earlier product into it. The mark
        costs nothing where neither could happen.
        """
        return self.builder.map(hlo.isolate, self)

    def reshape(self, shape: Shape) -> Term:
        return self if shape == self.shape else self.builder.emit(hlo.reshape, [self], shape, self.dtype)

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> Term:
        """`axes` says where each axis of this value goes; by default they are the trailing ones."""
        if axes is None:
            axes = range(len(shape) - self.ndim, len(shape))
        if self.literal is not None:
            return self.builder.constant(self.literal, self.dtype, shape, self.var.type.element)
        result = self.var.type.with_shape(shape)
        return self.builder.emit_many(hlo.broadcast_in_dim, [self], [result], axes=tuple(axes))[0]

    def transpose(self, axes: Sequence[int]) -> Term:
        if list(axes) == sorted(axes):
            return self
        shape = tuple([self.shape[axis] for axis in axes])
        return self.builder.emit(hlo.transpose, [self], shape, self.dtype, axes=tuple(axes))

    def slice(self, starts: Shape, stops: Shape, steps: Shape | None = None) -> Term:
        steps = steps or (1,) * len(starts)
        shape = tuple(len(range(*bounds)) for bounds in zip(starts, stops, steps))
        if shape == self.shape:
            return self
        return self.builder.emit(hlo.slice, [self], shape, self.dtype, starts=starts, stops=stops, steps=steps)

    def slice_axis(self, axis: int, start: int, stop: int | None = None, step: int = 1) -> Term:
        """Keeps the other axes whole."""
        starts = [0] * self.ndim
        starts[axis] = start
        stops = list(self.shape)
        if stop is not None:
            stops[axis] = stop
        steps = [1] * self.ndim
        steps[axis] = step
        return self.slice(tuple(starts), tuple(stops), tuple(steps))

    def extend(self, axis: int, fill: Scalar, before: int = 0, after: int = 0) -> Term:
        """Concatenates the scalar `fill` onto either end of one axis."""

        def filler(length: int) -> Term:
            shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
            return self.builder.constant(fill, self.dtype, shape)

        return self.builder.concat([filler(before), self, filler(after)], axis)

    def reduce(self, op: HloOp, initial: Scalar, axes: Sequence[int]) -> Term:
        """Folds `axes` with the binary `op`."""
        if not axes:
            return self
        builder = self.builder
        shape = tuple(n for axis, n in enumerate(self.shape) if axis not in axes)
        if self.size == 0:
            return builder.constant(initial, self.dtype, shape)
        operands = [self, builder.constant(initial, self.dtype)]
        return builder.emit(hlo.reduce, operands, shape, self.dtype, combiner=op, axes=tuple(axes))

    def sum(self, axes: Sequence[int]) -> Term:
        return self.reduce(hlo.add, 0, axes)

    def any(self, axes: Sequence[int]) -> Term:
        return self.reduce(hlo.or_, False, axes)

    def all(self, axes: Sequence[int]) -> Term:
        return self.reduce(hlo.and_, True, axes)

    def plus_zero(self) -> Term:
        """Turns -0 into 0. Some of XLA's kernels leave out the 0 that a sum starts from."""
        if self.dtype.kind not in "fc" or self.builder.allowed.no_signed_zeros:
            return self
        return self.by_parts(lambda part: self.builder.select(part.eq(0), 0, part))
