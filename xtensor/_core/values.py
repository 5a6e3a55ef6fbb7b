"""The immutable values that tensors are handles on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir import scalars
from lowering.ir.source import Source
from xtensor import _pjrt
from xtensor._checks.pending import PendingChecks
from xtensor._core.placement import Placement, Spec
from xtensor._core.state import local
from xtensor.errors import DonatedTensorError, EscapedTracerError

if TYPE_CHECKING:
    from xtensor._core.context import Context
    from xtensor._ops.cones import Cone


class Value:
    """`spec` is what dispatch keys on: a `Spec` for a buffer, and the bare type for anything else."""

    __slots__ = ("spec", "type")

    spec: Spec | TensorType
    type: TensorType


class Buffer(Value):
    """Data on a device. Once donated, `array` holds the line of the call that took it."""

    __slots__ = ("array", "pending")

    spec: Spec

    def __init__(self, spec: Spec, array: _pjrt.RawArray, pending: PendingChecks | None = None) -> None:
        self.spec = spec
        self.type = spec.type
        self.array = array
        self.pending = pending

    def live_array(self, name: str) -> _pjrt.RawArray:
        """Returns the array, or raises on behalf of the op `name` if it has been donated."""
        array = self.array
        if isinstance(array, Source) or array.is_deleted():
            where = f"the call at {array.quoted()}" if isinstance(array, Source) else "a jitted function"
            raise DonatedTensorError(
                f"[{name}] This {self.type} tensor was donated to {where}\n"
                "Its memory now holds that call's result. Use the result, or donate a copy (x.copy()). "
                "If Ctrl-C or another signal lost the result, put the whole step inside `with xt.uninterrupted():`."
            )
        return array

    def sound_array(self, name: str) -> _pjrt.RawArray:
        """Returns the array for reading. It first waits for this value's pending checks, and raises if one failed."""
        if self.pending is not None and local.state.settings.checks:
            self.pending.settle()
        return self.live_array(name)

    def to_numpy(self, name: str) -> np.ndarray:
        try:
            return _pjrt.download(self.sound_array(name))
        except _pjrt.XlaError as error:
            raise _pjrt.explain(error) from None

    def moved(self, name: str, placement: Placement) -> Buffer:
        """Returns this value under `placement`. On the same device it shares this buffer's memory."""
        if placement is self.spec.placement:
            return self
        array = self.live_array(name)
        if placement.device is not self.spec.placement.device:
            array = _pjrt.copy_to(array, placement.device)
        return Buffer(placement.spec(self.type), array, self.pending)


class Constant(Value):
    """A value that needs no device yet: one number, or a float0 tensor of any shape."""

    __slots__ = ("number",)

    def __init__(self, type: TensorType, number: scalars.Scalar = 0) -> None:
        self.spec = self.type = type
        self.number: Any = number  # its kind follows the dtype's, which mypy cannot see

    def to_numpy(self, name: str) -> np.ndarray:
        if self.type.dtype is dtypes.float0:
            return np.zeros(self.type.shape, dtypes.float0.dtype)
        return scalars.to_numpy(self.number, self.type.dtype)


class NumpyScalar(Constant):
    """A constant that came as a NumPy scalar, whose dtype the user may not have meant."""

    __slots__ = ()


class Tracer(Value):
    """A stand-in that belongs to one transform's context."""

    __slots__ = ("cone", "context")

    context: Context
    cone: Cone  # set only on a norm

    def underlying(self) -> Value | None:
        """Returns the value that this tracer wraps element for element, if there is one."""
        return None

    def origin(self) -> str:
        """Returns a phrase for an error, which says where this tracer came from."""
        return f"traced by {self.context.description}"

    def escaped(self, name: str) -> EscapedTracerError:
        return EscapedTracerError(
            f"[{name}] This {self.type} tensor escaped: it was {self.origin()}\n"
            "That call has returned, or runs on another thread. Return the tensor from the function, instead of "
            "keeping it in a global, a list or an attribute."
        )


def innermost(value: Value) -> Value:
    """Looks through the tracers of `grad` and `jvp`."""
    while isinstance(value, Tracer) and value.context.alive and (inner := value.underlying()) is not None:
        value = inner
    return value
