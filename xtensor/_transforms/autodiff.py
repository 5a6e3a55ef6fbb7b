"""`grad`, `jvp`, `vjp` and `stop_gradient`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import control
from lowering.ir.promotion import Promotion
from xtensor._core.context import as_library
from xtensor._core.op import Op, Typing
from xtensor._core.program import hold
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Tracer, Value
from xtensor._ops.primitives import filled
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.flat import (
    FlatFunction,
    P,
    flatten_values,
    name_of,
    positions,
    require_callable,
    settled_type,
    to_tree,
    types_of,
    with_others_fixed,
)
from xtensor._transforms.forward import Tangents, push, tangent_type
from xtensor._transforms.linear_maps import LinearMap, MapSignature, read_tangents
from xtensor._transforms.tape import Recording, plain, record, unmasked
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = ["grad", "jvp", "stop_gradient", "value_and_grad", "vjp"]


def materialized(tangents: Tangents, primals: Sequence[Value]) -> list[Value]:
    """Returns the tangents with zeros, on the primal's device, in place of each absent tangent."""
    return [
        filled(tangent_type(primal.type), 0, wrap(primal))._value if tangent is None else tangent
        for tangent, primal in zip(tangents, primals)
    ]


def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """Forward mode: `fun(*primals)` and its derivative along `tangents`, and with `has_aux` the function's aux.

    >>> value, tangent = xt.jvp(xt.square, (3.0,), (0.5,))
    >>> tangent.item()
    3.0
    """
    require_callable("jvp", fun)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise ArgumentError("[jvp] primals and tangents are tuples of arguments. Write jvp(f, (x,), (t,)).")
    values, in_tree = flatten_values("jvp", "primals", tuple(primals))
    given = read_tangents("jvp", "tangent", tuple(tangents), in_tree, types_of(values))
    flat = FlatFunction("jvp", fun, in_tree, has_aux)
    results, out_tangents = push(flat, values, given, f"jvp({name_of(fun)})")
    outputs = results[: flat.out_tree.num_leaves]
    value = to_tree(flat.out_tree, outputs)
    tangent = to_tree(flat.out_tree, materialized(out_tangents, outputs))
    return (value, tangent, flat.aux(results)) if has_aux else (value, tangent)


def pull(recording: Recording, cotangents: Tangents, primals: Sequence[Value]) -> list[Value]:
    """Returns the primals' cotangents. Outputs past the end of `cotangents` have no cotangent."""
    absent = [None] * (len(recording.outputs) - len(cotangents))
    found = recording.pull(plain([*cotangents, *absent]))
    with as_library():
        values = unmasked(found)
        if any(entry.settings.reproducible for entry in recording.entries):
            # Adding 0 turns -0 into +0. The sign of a zero would show where a loop or a branch had added zeros.
            values = [None if x is None else (wrap(x) + 0)._value for x in values]
        return materialized(values, primals)


def vjp(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """Reverse mode: `fun(*primals)`, and a function from a cotangent of the result to a tuple of the primals'.

    >>> value, pullback = xt.vjp(xt.multiply, 2.0, 5.0)
    >>> [x.item() for x in pullback(1.0)]
    [5.0, 2.0]
    """
    require_callable("vjp", fun)
    values, in_tree = flatten_values("vjp", "primals", primals)
    flat = FlatFunction("vjp", fun, in_tree, has_aux)
    results, recording = record(flat, values, description=f"vjp({name_of(fun)})")
    hold(recording)
    out_tree = flat.out_tree
    outputs = results[: out_tree.num_leaves]
    signature = MapSignature("vjp", out_tree, tuple(types_of(outputs)), in_tree)
    pullback = LinearMap(signature, lambda cotangents: pull(recording, cotangents, values))
    value = to_tree(out_tree, outputs)
    return (value, pullback, flat.aux(results)) if has_aux else (value, pullback)


def differentiated(
    name: str,
    fun: Callable[..., object],
    argnums: int | Sequence[int],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    has_aux: bool,
) -> tuple[FlatFunction, list[Value], PyTreeDef]:
    """Returns `fun` as a flat function of the arguments in `argnums`, their leaves, and a derivative's structure."""
    free = positions(name, "argnums", argnums, len(args))
    values, in_tree = flatten_values(name, "Differentiated argument ", tuple([args[n] for n in free]))
    flat = FlatFunction(name, with_others_fixed(fun, args, free, kwargs), in_tree, has_aux)
    derivative_tree = in_tree.children()[0] if isinstance(argnums, int) else in_tree
    return flat, values, derivative_tree


def check_inputs(name: str, values: Sequence[Value], holomorphic: bool, allow_int: bool) -> None:
    kinds = {value.type.dtype.kind for value in values}
    if kinds and kinds.isdisjoint("fc") and not allow_int:
        raise DTypeError(
            f"[{name}] No differentiated argument is a float: got {settled_type(values[0].type).dtype}. "
            "Pass floats (3.0, not 3), or set allow_int=True to get float0 zeros."
        )
    if holomorphic and "f" in kinds:
        raise DTypeError(f"[{name}] holomorphic=True needs complex arguments. Cast them with xt.astype.")


def check_output(name: str, type_: TensorType, holomorphic: bool) -> None:
    if type_.dtype.kind != ("c" if holomorphic else "f"):
        fix = "Set holomorphic=True or use xt.vjp" if type_.dtype.kind == "c" else "Cast it with xt.astype"
        wanted = "complex" if holomorphic else "a real float"
        raise DTypeError(f"[{name}] The result must be {wanted}, but is {settled_type(type_).dtype}. {fix}.")


def value_and_grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, tuple[Any, Any]]:
    """Like `grad`, but the new function gives `(value, gradient)`, or `((value, aux), gradient)`.

    >>> value, slope = xt.value_and_grad(lambda x: x**3)(2.0)
    >>> value.item(), slope.item()
    (8.0, 12.0)
    """
    require_callable("grad", fun)
    description = f"grad({name_of(fun)})"

    @functools.wraps(fun, updated=())
    def with_gradient(*args: object, **kwargs: object) -> tuple[Any, Any]:
        flat, values, gradient_tree = differentiated("grad", fun, argnums, args, kwargs, has_aux)
        check_inputs("grad", values, holomorphic, allow_int)
        results, recording = record(flat, values, description=description)
        if flat.out_tree.num_nodes != 1 or flat.out_tree.num_leaves != 1:
            raise ArgumentError(
                f"[grad] The function must return one scalar, but returned {flat.out_tree}. "
                "To return more, set has_aux=True and return (loss, more)."
            )
        type_ = results[0].type
        if type_.shape:
            raise ShapeError(f"[grad] The result must be a scalar, but has shape {type_.shape}. Sum it, or use xt.vjp.")
        check_output("grad", type_, holomorphic)
        seed = filled(type_, 1, wrap(results[0]))._value
        gradient = to_tree(gradient_tree, pull(recording, [seed], values))
        value = wrap(results[0])
        if has_aux:
            return (value, flat.aux(results)), gradient
        return value, gradient

    return with_gradient


def grad(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]:
    """The gradient of a scalar function with respect to the arguments in `argnums`. Integer leaves get float0.

    With `has_aux`, `fun` returns `(scalar, aux)`, and the new function `(gradient, aux)`.

    >>> xt.grad(lambda x: x**3)(2.0).item()
    12.0
    """
    with_value = value_and_grad(fun, argnums, has_aux, holomorphic, allow_int)

    @functools.wraps(fun, updated=())
    def gradient_of(*args: P.args, **kwargs: P.kwargs) -> object:
        value, gradient = with_value(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of


class _StopGradient(Op):
    differentiable = False
    aliases_operand = True

    def infer(self, promotion: Promotion, x: TensorType) -> Typing:
        return Typing([x])

    def batch(self, batched: Sequence[bool], x: Tensor) -> Tensor:
        return self(x)


stop_gradient_op = _StopGradient(control.stop_gradient_op)
# For a value that only fills a place: whatever is computed from it is discarded, so it needs no derivative.
stand_in_op = _StopGradient(control.stop_gradient_op)


def stop_gradient(x: Any) -> Any:
    """A pytree of the same values, which every derivative treats as constants.

    >>> xt.grad(lambda x: x * xt.stop_gradient(x))(3.0).item()
    3.0
    """
    values, treedef = flatten_values("stop_gradient", "The argument", x)
    stopped = [stop_gradient_op.bind([value])[0] if isinstance(value, Tracer) else value for value in values]
    return to_tree(treedef, stopped)
