"""Between the pytrees that users' functions take and give, and the flat lists of values that transforms work on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from lowering.dtypes import DType, Shape, TensorType, tensor_type
from xtensor import tree
from xtensor._core.context import as_user
from xtensor._core.operands import OPERAND_TYPES, requested_dtype, to_value
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap, wrap_argument
from xtensor._core.values import Value
from xtensor._ops.base import to_shape
from xtensor._ops.promote import settled
from xtensor._pjrt import PyTreeDef
from xtensor.errors import ArgumentError

# The parameters and the result of a function that a transform takes.
P = ParamSpec("P")
R = TypeVar("R", covariant=True)


@dataclasses.dataclass(frozen=True)
class ShapeDtypeStruct:
    """A tensor's shape and dtype without its data, for `eval_shape`, `lower` and `pure_callback`."""

    shape: Shape
    dtype: DType
    weak_type: bool = False
    sharding: Any = None  # set by `xt.shard`; `lower` follows it

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", to_shape("ShapeDtypeStruct", self.shape))
        object.__setattr__(self, "dtype", requested_dtype(self.dtype, "ShapeDtypeStruct"))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return declared_type(self).size


def declared_type(x: Any) -> TensorType:
    """The type of anything with a shape and a dtype."""
    dtype = requested_dtype(x.dtype, "ShapeDtypeStruct")
    return tensor_type(tuple(x.shape), dtype.weak if getattr(x, "weak_type", False) else dtype.strong)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", None) or name_of(getattr(function, "func", type(function)))


def require_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise ArgumentError(f"[{name}] Expected a function, but got a {type(function).__name__}.")


def leaf_path(treedef: PyTreeDef, index: int) -> str:
    paths, _ = tree.flatten_with_path(treedef.unflatten([object()] * treedef.num_leaves))
    return tree.keystr(paths[index][0])


def flatten_values(name: str, what: str, pytree: Any) -> tuple[list[Value], PyTreeDef]:
    """`what` names the pytree in an error, as in "result"."""
    leaves, treedef = tree.flatten(pytree)
    for n, leaf in enumerate(leaves):
        if not isinstance(leaf, OPERAND_TYPES):
            raise ArgumentError(
                f"[{name}] {what}{leaf_path(treedef, n)} is a {type(leaf).__name__}, where a tensor or a number is "
                "needed. Close over other objects, or register their class with xt.tree.register_node."
            )
    return [to_value(leaf, name) for leaf in leaves], treedef


def to_tree(treedef: PyTreeDef, values: Iterable[Value]) -> Any:
    return treedef.unflatten([wrap(value) for value in values])


def to_arguments(treedef: PyTreeDef, values: Iterable[Value]) -> Any:
    return treedef.unflatten([wrap_argument(value) for value in values])


def settle(values: Iterable[Value]) -> list[Value]:
    return [settled(wrap(value))._value if value.type.scalar else value for value in values]


def settled_type(type_: TensorType) -> TensorType:
    return type_.with_element(local.state.settings.promotion.settled(type_.element))


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]


class FlatFunction:
    """A function of pytrees, called on the leaves of its argument tuple. A call sets `out_tree`.

    With `has_aux`, the tensors in the second result follow those of the first, and `aux` puts them back.
    """

    out_tree: PyTreeDef

    def __init__(self, name: str, function: Callable[..., Any], in_tree: PyTreeDef, has_aux: bool = False) -> None:
        self.name = name
        self.function = function
        self.in_tree = in_tree
        self.has_aux = has_aux

    def __call__(self, *values: Value) -> list[Value]:
        result = call_user(self.function, *to_arguments(self.in_tree, values))
        extra: list[Value] = []
        if self.has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ArgumentError(f"[{self.name}] With has_aux=True the function must return (result, aux).")
            result, aux = result
            self._aux_leaves, self._aux_tree = tree.flatten(aux)
            extra = [leaf._value for leaf in self._aux_leaves if type(leaf) is Tensor]
        results, self.out_tree = flatten_values(self.name, "The result", result)
        return results + extra

    def aux(self, results: Sequence[Value]) -> Any:
        rest = iter(results[self.out_tree.num_leaves :])
        return self._aux_tree.unflatten([wrap(next(rest)) if type(x) is Tensor else x for x in self._aux_leaves])


def is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("xtensor.")


def call_user(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Library code that hands its own function to a transform stays library code."""
    if local.state.settings.internal and not is_ours(function):
        with as_user():
            return function(*args, **kwargs)
    return function(*args, **kwargs)


def positions(name: str, option: str, numbers: Any, count: int) -> tuple[int, ...]:
    """Resolves an option such as `argnums` against a call with `count` positional arguments."""
    numbers = as_tuple(name, option, numbers, int)
    if not all(-count <= n < count for n in numbers):
        raise ArgumentError(f"[{name}] {option}={numbers} needs more positional arguments than the {count} given.")
    found = tuple([n % count for n in numbers])
    if len(set(found)) < len(found):
        raise ArgumentError(f"[{name}] {option}={numbers} names an argument twice.")
    return found


def as_tuple(name: str, option: str, given: Any, kind: type) -> tuple[Any, ...]:
    items = () if given is None else tuple(given) if isinstance(given, tuple | list | range | set) else (given,)
    if not all(type(item) is kind for item in items):
        raise ArgumentError(f"[{name}] {option} must be one {kind.__name__} or a sequence of them, not {given!r}.")
    return items


def with_others_fixed(
    function: Callable[..., Any], args: Sequence[Any], free: Sequence[int], kwargs: dict[str, Any]
) -> Callable[..., Any]:
    """`function`, of only the arguments at the positions `free`."""

    def partial(*given: Any) -> Any:
        merged = list(args)
        for position, argument in zip(free, given):
            merged[position] = argument
        return call_user(function, *merged, **kwargs)

    return partial
