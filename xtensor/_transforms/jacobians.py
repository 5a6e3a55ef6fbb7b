"""`jacfwd`, `jacrev` and `hessian`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from lowering.dtypes import TensorType, float0, tensor_type
from xtensor._core.context import as_library
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops.creation import eye
from xtensor._ops.primitives import cast, filled, reshaped, with_axis_moved
from xtensor._transforms.autodiff import check_inputs, check_output, differentiated, materialized, pull
from xtensor._transforms.batch import map_batch, stack_if
from xtensor._transforms.flat import P, require_callable, settle, settled_type, types_of
from xtensor._transforms.forward import is_inexact, push
from xtensor._transforms.graphs import chosen, divide, scattered
from xtensor._transforms.tape import record
from xtensor.errors import DTypeError

__all__ = ["hessian", "jacfwd", "jacrev"]


def _basis(type_: TensorType, total: int, offset: int) -> Value:
    """Returns a stack of `total` tensors like `type_`: its unit vectors from `offset` on, and zeros elsewhere."""
    with as_library():
        units = reshaped(eye(total, type_.size, k=-offset, dtype=type_.dtype), (total, *type_.shape))
        if not type_.scalar:
            units = cast(units, type_.element)
        return units._value


def _block(stacked: Tensor, output: TensorType, input_: TensorType, like: TensorType) -> Tensor:
    """Returns the block of a Jacobian for one result and one argument, in the dtype of `like`."""
    block = reshaped(stacked, output.shape + input_.shape)
    return cast(block, settled_type(like).element) if is_inexact(like) else block


def jacfwd(
    fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The Jacobian of `fun`, a column at a time. Each block has a result's axes and then an argument's.

    >>> xt.jacfwd(xt.square)(xt.asarray([1.0, 2.0])).tolist()
    [[2.0, 0.0], [0.0, 4.0]]
    """
    require_callable("jacfwd", fun)

    @functools.wraps(fun, updated=())
    def jacobian(*args: object, **kwargs: object) -> object:
        flat, values, in_tree = differentiated("jacfwd", fun, argnums, args, kwargs, has_aux)
        check_inputs("jacfwd", values, holomorphic, allow_int=False)
        if not holomorphic and any(value.type.dtype.kind == "c" for value in values):
            raise DTypeError("[jacfwd] An argument is complex. Set holomorphic=True, or use xt.jvp.")
        active = [is_inexact(value.type) for value in values]
        sizes = [value.type.size if is_active else 0 for value, is_active in zip(values, active)]
        *offsets, total = accumulate(sizes, initial=0)
        basis = [_basis(value.type, total, offset) for value, offset in chosen(zip(values, offsets), active)]

        def along(*units: Value) -> list[Value]:
            directions = [
                None if unit is None else cast(wrap(unit), value.type.element)._value
                for unit, value in zip(scattered(units, active), values)
            ]
            results, tangents = push(flat, values, directions, "jacfwd")
            return materialized(tangents, results[: flat.out_tree.num_leaves]) + results

        found, have_axis = map_batch(along, basis, [True] * len(basis), "jacfwd")
        count = flat.out_tree.num_leaves
        columns, results = divide(found, count)
        stacks = stack_if([True] * count, columns, have_axis[:count], total)
        rows = []
        for output, stacked in zip(types_of(results), stacks):
            columns_last = with_axis_moved(wrap(stacked), 0, output.ndim)
            row = []
            for input_, offset, is_active in zip(types_of(values), offsets, active):
                if is_active:
                    own_columns = columns_last[..., offset : offset + input_.size]
                    row.append(_block(own_columns, output, input_, like=output))
                else:
                    row.append(_no_block(output, input_))
            rows.append(in_tree.unflatten(row))
        blocks = flat.out_tree.unflatten(rows)
        return (blocks, flat.aux(results)) if has_aux else blocks

    return jacobian


def _no_block(output: TensorType, input_: TensorType) -> Tensor:
    """Returns float0 zeros, the block for an integer argument or result."""
    return filled(tensor_type(output.shape + input_.shape, float0.strong), 0)


def jacrev(
    fun: Callable[P, Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
) -> Callable[P, Any]:
    """The Jacobian of `fun`, a row at a time. It is the faster one when there are fewer results than arguments.

    >>> xt.jacrev(xt.cumsum)(xt.zeros(2)).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    require_callable("jacrev", fun)

    @functools.wraps(fun, updated=())
    def jacobian(*args: object, **kwargs: object) -> object:
        flat, values, in_tree = differentiated("jacrev", fun, argnums, args, kwargs, has_aux)
        check_inputs("jacrev", values, holomorphic, allow_int)
        results, recording = record(flat, values, description="jacrev")

        def row(position: int) -> object:
            output = results[position].type
            if not is_inexact(output):
                return in_tree.unflatten(_no_block(output, x.type) for x in values)
            check_output("jacrev", output, holomorphic)

            def back(unit: Value) -> list[Value]:
                of_earlier_results = [None] * position
                return settle(pull(recording, [*of_earlier_results, unit], values))

            found, have_axis = map_batch(back, [_basis(output, output.size, 0)], [True], "jacrev")
            stacks = stack_if([True] * len(found), found, have_axis, output.size)
            return in_tree.unflatten(
                _block(wrap(stack), output, input_, like=input_) for stack, input_ in zip(stacks, types_of(values))
            )

        blocks = flat.out_tree.unflatten([row(n) for n in range(flat.out_tree.num_leaves)])
        return (blocks, flat.aux(results)) if has_aux else blocks

    return jacobian


def hessian(
    fun: Callable[P, Any], argnums: int | Sequence[int] = 0, has_aux: bool = False, holomorphic: bool = False
) -> Callable[P, Any]:
    """The second derivatives of `fun`, as `jacfwd` of `jacrev`.

    >>> xt.hessian(lambda x: x[0] * x[1])(xt.ones(2)).tolist()
    [[0.0, 1.0], [1.0, 0.0]]
    """
    return jacfwd(jacrev(fun, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)
