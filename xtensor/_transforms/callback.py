"""`pure_callback`, and the op that calls Python from a compiled program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.promotion import Promotion
from xtensor import tree
from xtensor._core.context import Scope
from xtensor._core.op import Call, Op, Typing
from xtensor._core.operands import from_numpy
from xtensor._core.state import local
from xtensor._core.tensor import float0_error, read
from xtensor._core.values import Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.batch import batch_size, stack_if, stacked_type
from xtensor._transforms.flat import declared_type, flatten_values, name_of, require_callable, settle, to_tree
from xtensor._transforms.graphs import cast_to, chosen, divide, scattered, trace_closed
from xtensor._transforms.scan import scan_op
from xtensor.errors import ArgumentError

_VMAP_METHODS = ("sequential", "expand_dims", "broadcast_all")


@dataclasses.dataclass(frozen=True)
class HostFunction:
    """A function of pytrees of NumPy arrays, as XLA calls it: on flat, borrowed arrays, for exactly these results."""

    function: Callable[..., Any]
    in_tree: PyTreeDef
    results: tuple[TensorType, ...]

    def __call__(self, *borrowed: Any) -> tuple[np.ndarray, ...]:
        try:
            return self.evaluate(*borrowed)
        except Exception as error:  # XLA keeps only the text of a traceback, whose last line we report
            raise RuntimeError(f"{self!r} raised {type(error).__name__}: {' '.join(str(error).split())}") from None

    def evaluate(self, *borrowed: Any) -> tuple[np.ndarray, ...]:
        args, kwargs = self.in_tree.unflatten([np.array(x) for x in borrowed])
        with Scope(None, local.state.settings.for_user, None):
            leaves = tree.leaves(self.function(*args, **kwargs))
        arrays = [
            np.asarray(x, t.dtype.dtype if isinstance(x, int | float | complex) else None)
            for x, t in zip(leaves, self.results)
        ]
        found = [(x.shape, x.dtype) for x in arrays]
        if len(leaves) != len(self.results) or found != [(t.shape, t.dtype.dtype) for t in self.results]:
            shown = ", ".join(f"{np.asarray(x).dtype}{list(np.shape(x))}" for x in leaves)
            raise ArgumentError(
                f"[pure_callback] {self!r} was declared to return {list(self.results)}, but returned [{shown}]. "
                "Cast its results, or correct result_shape_dtypes."
            )
        return tuple(arrays)

    def __repr__(self) -> str:
        return name_of(self.function)


class _Callback(Op):
    multiple_results = True

    def infer(self, promotion: Promotion, *operands: TensorType, function: HostFunction, **_: Any) -> Typing:
        if any(type_.dtype is dtypes.float0 for type_ in (*operands, *function.results)):
            raise float0_error("pure_callback")
        return Typing(function.results)

    def jvp(self, tangents: Any, out: Any, *primals: Any, function: HostFunction, **_: Any) -> Any:
        raise ArgumentError(
            f"[pure_callback] {function!r} has no derivative. Wrap the call in xt.custom_jvp or xt.custom_vjp, "
            "or pass its arguments through xt.stop_gradient."
        )

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Any:
        size, method, function = batch_size(values, batched), call.params["vmap_method"], call.params["function"]
        have_axis = [True] * len(call.results)
        if method == "sequential":
            shared = [not flag for flag in batched]
            constants, stacks = chosen(values, shared), chosen(values, batched)

            def one_lane(*given: Value) -> Sequence[Value]:
                fixed, rows = divide(given, len(constants))
                merged = [a or b for a, b in zip(scattered(fixed, shared), scattered(rows, batched))]
                return self.bind(list(filter(None, merged)), **call.params)

            body = trace_closed(
                one_lane, [x.type for x in constants] + [x.type.with_shape(x.type.shape[1:]) for x in stacks]
            )
            return scan_op.run(body, [constants, [], stacks], size, False), have_axis
        operands = stack_if([True] * len(values), values, batched, size if method == "broadcast_all" else 1)
        whole = dataclasses.replace(function, results=tuple([stacked_type(t, size) for t in function.results]))
        return self.bind(operands, **(call.params | {"function": whole})), have_axis


callback_op = _Callback(control.callback_op)


def pure_callback(
    callback: Callable[..., Any], result_shape_dtypes: Any, /, *args: Any, vmap_method: str | None = None, **kwargs: Any
) -> Any:
    """Calls `callback` on the host with NumPy arrays, also from compiled code. It may be skipped or repeated.

    `result_shape_dtypes` is a pytree of tensors or `ShapeDtypeStruct`s like the result. Under `vmap` the callback
    runs once a lane ("sequential"), or once, with a leading axis on every argument: the batch axis, or for an
    unmapped argument one of length 1 ("expand_dims") or of the batch's length ("broadcast_all").

    >>> xt.jit(lambda x: xt.pure_callback(np.cbrt, x, x))(xt.asarray([8.0])).tolist()
    [2.0]
    """
    require_callable("pure_callback", callback)
    if vmap_method not in (None, *_VMAP_METHODS):
        raise ArgumentError(f"[pure_callback] vmap_method is one of {_VMAP_METHODS}, not {vmap_method!r}.")
    declared, out_tree = tree.flatten(result_shape_dtypes)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in declared):
        raise ArgumentError("[pure_callback] result_shape_dtypes must hold tensors or xt.ShapeDtypeStruct objects.")
    values, in_tree = flatten_values("pure_callback", "Argument ", (args, kwargs))
    function = HostFunction(callback, in_tree, tuple(map(declared_type, declared)))
    return to_tree(out_tree, call_host(function, settle(values), False, vmap_method or "sequential"))


def call_host(function: HostFunction, values: Sequence[Value], effectful: bool, vmap_method: str) -> Sequence[Value]:
    """An `effectful` call is never dropped, though nothing reads its results."""
    params: dict[str, Any] = {"function": function, "effectful": effectful, "vmap_method": vmap_method}
    if local.state.context is not None:
        return callback_op.bind(values, **params)
    callback_op.infer(local.state.settings.promotion, *[x.type for x in values], **params)
    arrays = function.evaluate(*[read("pure_callback", value) for value in values])
    return cast_to([from_numpy(array, "pure_callback") for array in arrays], function.results)
