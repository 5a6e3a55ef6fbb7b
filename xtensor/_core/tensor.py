"""`Tensor`: a handle on a value. Its operators and array methods are listed in `xtensor._functions.methods`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.ir import scalars
from xtensor import _pjrt
from xtensor._core.state import local
from xtensor._core.values import Buffer, Constant, Tracer, Value, innermost
from xtensor.errors import ArgumentError, ConcretizationError, DTypeError, ScalarOverflowError, ShapeError

if TYPE_CHECKING:
    from xtensor._functions.methods import TensorMethods
else:
    TensorMethods = object

ROW = object()  # owns the tensors that iteration gives, which NumPy would make views


class Tensor(TensorMethods):
    """An n-dimensional array on a device, or a stand-in for one while a function is traced.

    Make one with `xt.asarray` or a creation function.
    """

    # `_owner` marks the transform inside which this handle was made, and so may be assigned into.
    __slots__ = ("__weakref__", "_owner", "_value")
    __array_priority__ = 100  # makes the operators of SciPy's matrices, and others, defer to ours
    __hash__ = None  # type: ignore[assignment]

    _owner: object
    _value: Value

    def __init__(self, *_: object) -> None:
        raise ArgumentError("[Tensor] Tensors are not made directly. Use xt.asarray(values).")

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._value.type.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        type_ = self._value.type
        if type_.scalar:
            return local.state.settings.promotion.settled(type_.element).dtype
        return type_.dtype

    @property
    def weak_type(self) -> bool:
        """Whether the dtype yields to a strong operand's in promotion."""
        return self._value.type.weak

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._value.type.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._value.type.size

    @property
    def nbytes(self) -> int:
        """The size of all the elements, in bytes."""
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> _pjrt.Device | _pjrt.Mesh | None:
        """The device or the mesh that holds it. None under `jit`, where that is chosen at each call."""
        value = innermost(self._value)
        if isinstance(value, Buffer):
            return value.spec.placement.site
        if value.type.dtype is dtypes.float0:
            return _pjrt.devices("cpu")[0]
        return local.state.settings.device if isinstance(value, Constant) else None

    @property
    def sharding(self) -> _pjrt.Sharding | _pjrt.Device | None:
        """How it is split over its mesh, or else its device. As a `device=`, it places another tensor alike."""
        value = innermost(self._value)
        if isinstance(value, Buffer):
            return value.spec.placement.device
        return cast("_pjrt.Device | None", self.device)

    def block_until_ready(self) -> Tensor:
        """Waits for the ops that make this tensor, which run asynchronously."""
        value = innermost(self._value)
        if isinstance(value, Buffer):
            try:
                _pjrt.wait_for(value.sound_array("block_until_ready"))
            except _pjrt.XlaError as error:
                raise _pjrt.explain(error) from None
        return self

    def item(self) -> Any:
        """The only element, as a Python scalar."""
        return self._number("item", innermost(self._value))

    def tolist(self) -> Any:
        """The elements as nested lists of Python scalars."""
        return read("tolist", innermost(self._value)).tolist()

    def _number(self, name: str, value: Value) -> Any:
        if value.type.dtype is dtypes.float0:
            raise float0_error(name)
        if value.type.size != 1:
            fix = "Use xt.any(x) or xt.all(x)" if name == "bool" else "Index or reduce it first"
            raise ShapeError(f"[{name}] This needs one element, but the tensor has shape {self.shape}. {fix}.")
        return read(name, value).item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = read("np.asarray", self._value)
        if copy is False:
            raise ArgumentError("[np.asarray] A tensor is copied to NumPy. For a view, use np.from_dlpack.")
        if self._value.type.scalar:
            check_fits("np.asarray", array.item(), self.dtype)
            array = scalars.to_numpy(array.item(), self.dtype)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __bool__(self) -> bool:
        return bool(self._number("bool", innermost(self._value)))

    def __int__(self) -> int:
        return int(self._number("int", innermost(self._value)))

    def __float__(self) -> float:
        return float(self._number("float", self._value))

    def __complex__(self) -> complex:
        return complex(self._number("complex", self._value))

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise DTypeError(f"[index] Only a 0-d integer tensor is an integer; this is {self._value.type}.")
        return self._number("index", self._value)

    def __len__(self) -> int:
        if not self.shape:
            raise ShapeError("[len] A 0-d tensor has no length, and nothing to iterate over.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self._row, range(len(self)))

    def _row(self, n: int) -> Tensor:
        row = self[n]
        row._owner = ROW
        return row

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)


def wrap(value: Value) -> Tensor:
    """Returns a new handle on `value`, owned by the current transform."""
    tensor = object.__new__(Tensor)
    tensor._value = value
    context = local.state.context
    tensor._owner = None if context is None else context.token
    return tensor


def wrap_argument(value: Value) -> Tensor:
    """Returns a handle that no transform owns, so that no transform may assign into it."""
    tensor = object.__new__(Tensor)
    tensor._value = value
    tensor._owner = None
    return tensor


def read(name: str, value: Value) -> np.ndarray:
    """Returns the data of `value`, copied to the host."""
    if isinstance(value, Buffer | Constant):
        return value.to_numpy(name)
    assert isinstance(value, Tracer)
    stuck = innermost(value)
    if not isinstance(stuck, Tracer):
        raise ConcretizationError(
            f"[{name}] This tensor is {value.origin()}, and a plain number would drop its derivative. "
            "Use xtensor's functions on it, or pass it through xt.stop_gradient first."
        )
    if not stuck.context.alive:
        raise stuck.escaped(name)
    fix = (
        "Use xt.where or xt.cond in place of `if`, and xt.while_loop in place of `while`"
        if name == "bool"
        else "Keep to xtensor's functions (xt.dynamic_slice takes traced offsets, xt.debug.print prints)"
    )
    raise ConcretizationError(
        f"[{name}] Python needs the value of a {stuck.type} tensor, which has none yet: it is {stuck.origin()}\n"
        f"{fix}, or make the argument it depends on static with static_argnums."
    )


def float0_error(name: str) -> DTypeError:
    return DTypeError(
        f"[{name}] This op does not take float0. float0 is the tangent dtype of integers and bools: a shape with "
        "no data. It likely came from xt.grad or xt.vjp of an integer leaf. Skip leaves whose dtype is xt.float0, "
        "or make real zeros with xt.astype(z, xt.float32)."
    )


def check_fits(name: str, number: scalars.Scalar, dtype: DType) -> None:
    if scalars.fits(number, dtype):
        return
    if dtype.kind in "iu":
        low, high = dtype.limits
        fix = f"Its range is {low} to {high}. Cast the tensor to a wider dtype, or pass dtype="
    else:
        fix = f"Use xt.finfo(xt.{dtype}).min or .max, an infinity, or a wider dtype"
    shown: object = number
    if isinstance(number, int) and abs(number) > 1e40:
        shown = f"An int of {number.bit_length()} bits"
    raise ScalarOverflowError(f"[{name}] {shown} does not fit {dtype}, the dtype that it must take here. {fix}.")
