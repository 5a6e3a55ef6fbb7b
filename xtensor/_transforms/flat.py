"""Between the pytrees that users' functions take and give, and the flat lists of values that transforms work on."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    """Returns the type of anything with a shape and a dtype."""
    dtype = requested_dtype(x.dtype, "ShapeDtypeStruct")
    return tensor_type(tuple(x.shape), dtype.weak if getattr(x, "weak_type", False) else dtype.strong)


def name_of(function: object) -> str:
    """Returns a name for messages: the function's own, or that of a partial's function, or that of its class."""
    name = getattr(function, "__name__", None)
    if name:
        return name
    return name_of(getattr(function, "func", type(function)))


def require_callable(name: str, function: object) -> None:
    if not callable(function):
        raise ArgumentError(f"[{name}] Expected a function, but got a {type(function).__name__}.")


def leaf_path(treedef: PyTreeDef, index: int) -> str:
    paths, _ = tree.flatten_with_path(treedef.unflatten([object()] * treedef.num_leaves))
    return tree.keystr(paths[index][0])


def flatten_values(name: str, what: str, pytree: object) -> tuple[list[Value], PyTreeDef]:
    """Returns the values of a pytree's leaves, and its structure. An error calls the pytree `what`."""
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
    """Like `to_tree`, with handles that cannot be assigned into."""
    return treedef.unflatten([wrap_argument(value) for value in values])


def settle(values: Iterable[Value]) -> list[Value]:
    """Gives each Python scalar among `values` the dtype that it would have as a tensor."""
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

    def __init__(self, name: str, function: Callable[..., object], in_tree: PyTreeDef, has_aux: bool = False) -> None:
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
        leaves = [wrap(next(rest)) if type(leaf) is Tensor else leaf for leaf in self._aux_leaves]
        return self._aux_tree.unflatten(leaves)


def is_ours(function: Callable[..., object]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("xtensor.")


def call_user(function: Callable[..., R], *args: object, **kwargs: object) -> R:
    """Calls a function that a transform was given, under the user's settings unless it is one of the library's own."""
    if local.state.settings.internal and not is_ours(function):
        with as_user():
            return function(*args, **kwargs)
    return function(*args, **kwargs)


def positions(name: str, option: str, numbers: object, count: int) -> tuple[int, ...]:
    """Resolves an option such as `argnums` against a call with `count` positional arguments."""
    numbers = as_tuple(name, option, numbers, int)
    if not all(-count <= n < count for n in numbers):
        raise ArgumentError(f"[{name}] {option}={numbers} needs more positional arguments than the {count} given.")
    found = tuple([n % count for n in numbers])
    if len(set(found)) < len(found):
        raise ArgumentError(f"[{name}] {option}={numbers} names an argument twice.")
    return found


def as_tuple(name: str, option: str, given: object, kind: type) -> tuple[Any, ...]:
    """Reads an option that is None, one item of the type `kind`, or a collection of such items."""
    items: tuple[Any, ...]
    if given is None:
        items = ()
    elif isinstance(given, tuple | list | range | set):
        items = tuple(given)
    else:
        items = (given,)
    if not all(type(item) is kind for item in items):
        raise ArgumentError(f"[{name}] {option} must be one {kind.__name__} or a sequence of them, not {given!r}.")
    return items


def with_others_fixed(
    function: Callable[..., R], args: Sequence[object], free: Sequence[int], kwargs: Mapping[str, object]
) -> Callable[..., R]:
    """Returns `function` as a function of only the arguments at the positions `free`."""

    def partial(*given: object) -> R:
        merged = list(args)
        for position, argument in zip(free, given):
            merged[position] = argument
        return call_user(function, *merged, **kwargs)

    return partial
