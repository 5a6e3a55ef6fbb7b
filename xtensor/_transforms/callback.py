"""`pure_callback`, and the op that calls Python from a compiled program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.graph import Params
from lowering.ir.promotion import Promotion
from xtensor import tree
from xtensor._core.context import Scope
from xtensor._core.op import Call, Op, Typing
from xtensor._core.operands import from_numpy
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, float0_error, read
from xtensor._core.values import Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.batch import BatchedCall, batch_size, row_type, stack_if, stacked_type
from xtensor._transforms.flat import declared_type, flatten_values, name_of, require_callable, settle, to_tree
from xtensor._transforms.graphs import cast_to, chosen, divide, trace_closed
from xtensor._transforms.scan import scan_op
from xtensor.errors import ArgumentError

_VMAP_METHODS = ("sequential", "expand_dims", "broadcast_all")


@dataclasses.dataclass(frozen=True)
class HostFunction:
    """A function of pytrees of NumPy arrays, as XLA calls it: on flat, borrowed arrays, for exactly these results."""

    function: Callable[..., object]
    in_tree: PyTreeDef
    results: tuple[TensorType, ...]

    def __call__(self, *borrowed: np.ndarray) -> tuple[np.ndarray, ...]:
        try:
            return self.evaluate(*borrowed)
        except Exception as error:  # XLA keeps only the text of a traceback, whose last line we report
            raise RuntimeError(f"{self!r} raised {type(error).__name__}: {' '.join(str(error).split())}") from None

    def evaluate(self, *borrowed: np.ndarray) -> tuple[np.ndarray, ...]:
        args, kwargs = self.in_tree.unflatten([np.array(x) for x in borrowed])
        with Scope(None, local.state.settings.for_user, None):
            leaves = tree.leaves(self.function(*args, **kwargs))
        arrays = []
        for leaf, type_ in zip(leaves, self.results):
            is_number = isinstance(leaf, int | float | complex)
            arrays.append(np.asarray(leaf, type_.dtype.dtype if is_number else None))
        found = [(x.shape, x.dtype) for x in arrays]
        declared = [(type_.shape, type_.dtype.dtype) for type_ in self.results]
        if len(leaves) != len(self.results) or found != declared:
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

    def infer(self, promotion: Promotion, *operands: TensorType, function: HostFunction, **_: object) -> Typing:
        if any(type_.dtype is dtypes.float0 for type_ in (*operands, *function.results)):
            raise float0_error("pure_callback")
        return Typing(function.results)

    def jvp(self, tangents: object, out: object, *primals: Tensor, function: HostFunction, **_: object) -> NoReturn:
        raise ArgumentError(
            f"[pure_callback] {function!r} has no derivative. Wrap the call in xt.custom_jvp or xt.custom_vjp, "
            "or pass its arguments through xt.stop_gradient."
        )

    def batch_call(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> BatchedCall:
        size = batch_size(values, batched)
        method = call.params["vmap_method"]
        have_axis = [True] * len(call.results)
        if method == "sequential":
            return self._lane_by_lane(call, values, batched), have_axis
        unmapped_size = size if method == "broadcast_all" else 1
        operands = stack_if([True] * len(values), values, batched, unmapped_size)
        function = call.params["function"]
        results = tuple([stacked_type(type_, size) for type_ in function.results])
        params = call.params | {"function": dataclasses.replace(function, results=results)}
        return self.bind(operands, **params), have_axis

    def _lane_by_lane(self, call: Call, values: Sequence[Value], batched: Sequence[bool]) -> Sequence[Value]:
        constants = chosen(values, [not has_axis for has_axis in batched])
        stacks = chosen(values, batched)

        def one_lane(*given: Value) -> Sequence[Value]:
            fixed, rows = map(iter, divide(given, len(constants)))
            operands = [next(rows) if has_axis else next(fixed) for has_axis in batched]
            return self.bind(operands, **call.params)

        types = [x.type for x in constants] + [row_type(x.type) for x in stacks]
        body = trace_closed(one_lane, types)
        return scan_op.run(body, [constants, [], stacks], length=batch_size(values, batched), reverse=False)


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
    results = call_host(function, settle(values), effectful=False, vmap_method=vmap_method or "sequential")
    return to_tree(out_tree, results)


def call_host(function: HostFunction, values: Sequence[Value], effectful: bool, vmap_method: str) -> Sequence[Value]:
    """Calls `function` at once, or under a transform as an op. An `effectful` call runs even if nothing reads it."""
    params: Params = {"function": function, "effectful": effectful, "vmap_method": vmap_method}
    if local.state.context is not None:
        return callback_op.bind(values, **params)
    callback_op.infer(local.state.settings.promotion, *[x.type for x in values], **params)
    arrays = function.evaluate(*[read("pure_callback", value) for value in values])
    return cast_to([from_numpy(array, "pure_callback") for array in arrays], function.results)
