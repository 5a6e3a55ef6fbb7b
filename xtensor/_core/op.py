"""The op record: a type rule, derivatives and a batching rule, side by side."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import DType, Element, TensorType
from lowering.ir.graph import Params
from lowering.ir.ops import Inferred, TracedOp
from lowering.ir.promotion import Promotion, RefusedPair, promotion_for
from xtensor._core.cache import BoundedCache
from xtensor._core.eager import run_eagerly
from xtensor._core.operands import to_value
from xtensor._core.settings import Settings
from xtensor._core.shortcuts import Shortcuts, add_shortcut, run_shortcut
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import NumpyScalar, Value
from xtensor.errors import DTypeError, PrecisionWarning, TypePromotionError, _warn_once

if TYPE_CHECKING:
    from xtensor._core.program import Program
    from xtensor._transforms.batch import BatchCall
    from xtensor._transforms.forward import PushForward
    from xtensor._transforms.tape import PullBack, RecordInOrder, RecordOnTape, Vjp

_type_of = operator.attrgetter("type")


class Typing(NamedTuple):
    """What a type rule finds: the results, and the dtype that the `promoted` operands are converted to."""

    results: Sequence[TensorType]
    compute: DType | None = None
    promoted: tuple[bool, ...] = ()


class Cotangent(NamedTuple):
    """A cotangent, and optionally a `mask` of the elements that a `where` selected.

    The elements outside the mask count as exactly zero. `value` holds zeros there if it is `cleared`, and may hold
    anything otherwise.
    """

    value: Tensor
    mask: Tensor | None = None
    cleared: bool = True


class Call(Inferred):
    """An op with its parameters, operand types and settings resolved. Nodes and tapes hold these, so a replay
    promotes as the original did."""

    __slots__ = ("differentiable", "programs", "record", "settings", "trap")

    def __init__(self, op: Op, params: Params, operands: Sequence[TensorType], settings: Settings) -> None:
        stored = next((x.dtype for x in operands if x.dtype.storage_only), None)
        if stored is not None and not op.takes_float8(**params):
            raise DTypeError(
                f"[{op.name}] {stored} is only cast, moved, and multiplied with preferred_element_type=. "
                "Cast it first, as in xt.astype(x, xt.float32)."
            )
        typing = op.infer(settings.promotion, *operands, **params)
        super().__init__(op.traced, params, settings.policy, typing.compute, typing.promoted, bool(settings.checks))
        self.record = op
        self.operands = operands
        self.results = typing.results
        self.settings = settings
        self.differentiable = op.differentiable and any(t.dtype.kind in "fc" for t in typing.results)
        self.trap = None if settings.internal or len(operands) < 2 else _find_trap(self)
        self.programs: BoundedCache[Hashable, Program] = BoundedCache(64, holds_programs=True)


class Op:
    """A primitive: the front end's rules for the op `traced`, which `lowering.expand` declares.

    Rules get tensors already cast to the compute dtype, run under the library's promotion, and may return any
    dtype: the transform casts back. An absent tangent is None. The rules of an op with `multiple_results` take and
    return lists of results, tangents and cotangents, where those of other ops have one tensor.
    """

    multiple_results = False
    differentiable = True  # if False, the results are constants to every derivative
    carries_mask = False  # its `pull_back` passes a cotangent's mask on
    aliases_operand = False  # with an unchanged dtype, its result is its operand's memory

    def __init__(self, traced: TracedOp) -> None:
        self.traced = traced
        self.name = traced.name
        self.calls: BoundedCache[Hashable, Call] = BoundedCache(4096)
        self.shortcuts = Shortcuts(4096, holds_programs=True)

    def infer(self, promotion: Promotion, *operands: Any, **params: Any) -> Typing:
        """The type rule. It takes the operands' `TensorType`s."""
        raise NotImplementedError

    def takes_float8(self, **params: object) -> bool:
        return self.traced.moves or self.traced.inlined or self.traced.takes_float8

    def jvp(self, tangents: Sequence[Tensor | None], out: Any, *primals: Any, **params: Any) -> Any:
        """Returns the tangent of the result `out`."""
        raise NotImplementedError(f"[{self.name}] This op has no derivative.")

    def batch(self, batched: Sequence[bool], *operands: Any, **params: Any) -> Any:
        """Returns the result with a leading batch axis. The operands marked in `batched` have that axis."""
        raise NotImplementedError(f"[{self.name}] This op has no batching rule.")

    # The optional rules, which are None unless a subclass defines them as methods. Each is described at its type, in
    # the transform that calls it. Without `vjp` or `pull_back`, reverse mode transposes `jvp`. The last four replace a
    # whole step of a transform, for ops that hold graphs or that handle masks.
    if TYPE_CHECKING:  # mypy lets a method override a property, but not a variable

        @property
        def vjp(self) -> Vjp | None: ...

        @property
        def pull_back(self) -> PullBack | None: ...

        @property
        def push_forward(self) -> PushForward | None: ...

        @property
        def record_on_tape(self) -> RecordOnTape | None: ...

        @property
        def record_in_order(self) -> RecordInOrder | None: ...

        @property
        def batch_call(self) -> BatchCall | None: ...

    else:
        vjp = pull_back = push_forward = record_on_tape = record_in_order = batch_call = None

    # Runs the op outside any transform, where that is not done by compiling a graph of this one op.
    run_eagerly: Callable[[Call, Sequence[Value]], Sequence[Value]] | None = None

    def resolve(self, values: Sequence[Value], params: Params) -> Call:
        """Returns the `Call` of this op for these operands' types and the current settings."""
        settings = local.state.settings
        key = (settings, *params.items(), *map(_type_of, values))
        call = self.calls.get(key)
        if call is None:
            call = self.calls.store(key, Call(self, params, [value.type for value in values], settings))
        return call

    def bind(self, values: Sequence[Value], **params: object) -> Sequence[Value]:
        """Applies the op to values, under the current context."""
        call = self.resolve(values, params)
        context = local.state.context
        return run_eagerly(call, values) if context is None else context.apply(call, values)

    def __call__(self, *operands: Any, **params: Any) -> Any:
        """Applies the op to tensors, numbers or arrays. Returns a tensor, or with `multiple_results` a list of them."""
        context = local.state.context
        if context is None:
            prefix = tuple(params.items()) if params else None
            if (result := run_shortcut(self.shortcuts, prefix, operands)) is not None:
                return result
        values = [x._value if type(x) is Tensor else to_value(x, self.name) for x in operands]
        call = self.resolve(values, params)
        if call.trap is not None:
            call.trap(values)
        results = run_eagerly(call, values) if context is None else context.apply(call, values)
        if context is None and call.trap is None:
            program = call.programs.get(tuple([value.spec for value in values]))
            unflatten = list if self.multiple_results else None
            add_shortcut(self.shortcuts, prefix, operands, program, values, unflatten)
        tensors = []
        for value in results:  # `wrap`, written out to spare a Python frame
            tensor = object.__new__(Tensor)
            tensor._value = value
            tensor._owner = None if context is None else context.token
            tensors.append(tensor)
        return tensors if self.multiple_results else tensors[0]

    def __repr__(self) -> str:
        return f"<op {self.name}>"


def join(name: str, promotion: Promotion, elements: Sequence[Element]) -> Element:
    """Returns the promoted element type of the operands of the op `name`."""
    try:
        return promotion.join(elements)
    except RefusedPair as pair:
        if pair.left.dtype.storage_only or pair.right.dtype.storage_only:
            raise TypePromotionError(
                f"[{name}] {pair.left} and {pair.right} do not mix, since an 8-bit float is never promoted. "
                "Cast one operand with xt.astype(x, xt.float32)."
            ) from None
        usual = promotion_for("standard", promotion.x64, promotion.default_bits).join([pair.left, pair.right])
        legend = " (* marks a weak type)" if pair.left.weak or pair.right.weak else ""
        raise TypePromotionError(
            f"[{name}] The {promotion.mode!r} promotion mode does not mix {pair.left} and {pair.right}{legend}. "
            f"Cast one operand, or both, with xt.astype(x, xt.{usual.dtype})."
        ) from None


def _is_narrow_float(type_: TensorType) -> bool:
    return type_.dtype.kind in "fc" and type_.dtype.component.bits < 64


def _find_trap(call: Call) -> Callable[[Sequence[Value]], None] | None:
    """Returns a function that warns where float64 silently does harm, or None if these operand types rule that out.

    A weak float32 may be widened after it has lost digits, or a NumPy scalar may widen a tensor.
    """
    if call.compute is None or call.compute.component is not dtypes.float64:
        return None
    if any(map(_is_narrow_float, call.results)):
        return None  # float64 only keeps an integer operand's digits on the way to a narrower result
    narrow = [t for t in call.operands if _is_narrow_float(t)]
    if any(t.weak and t.dtype.component is dtypes.float32 for t in narrow):
        message = (
            f"[{call.op}] A weak float32 tensor is widened to float64, but its further digits are already lost. "
            "Make it with dtype=xt.float64, or set default_dtype_bits=64."
        )
        return lambda values: _warn_once(message, PrecisionWarning)
    wide = [n for n, t in enumerate(call.operands) if t.dtype is call.compute and not t.weak]
    if not narrow or not wide or any(call.operands[n].shape for n in wide):
        return None

    def warn_of_numpy_scalar(values: Sequence[Value]) -> None:
        if all(type(values[n]) is NumpyScalar for n in wide):
            _warn_once(
                f"[{call.op}] A NumPy {call.compute} scalar widens a {narrow[0].dtype} tensor. "
                "Pass a Python number, for example float(s) or math.sqrt(n), to keep the tensor's dtype.",
                PrecisionWarning,
            )

    return warn_of_numpy_scalar
