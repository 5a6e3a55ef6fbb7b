"""`linearize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xtensor._core.stage import Stage, Staged, replay
from xtensor._core.values import Value
from xtensor._transforms.autodiff import materialized
from xtensor._transforms.flat import FlatFunction, flatten_values, name_of, require_callable, to_tree, types_of
from xtensor._transforms.forward import or_zeros, push
from xtensor._transforms.graphs import computing
from xtensor._transforms.linear_maps import LinearMap, MapSignature


class _Shadowed(Staged):
    """A staged value that was also computed."""

    __slots__ = ("computed",)

    computed: Value

    def underlying(self) -> Value:
        return self.computed


class _Linearization(Stage):
    """Runs every op, with zero tangents, and stages those that read a tangent."""

    __slots__ = ()

    def shadow(self, staged: Any, computed: Value) -> Value:
        value = _Shadowed(self, staged.var)
        value.computed = computed
        return value

    def owns(self, value: Value) -> bool:
        return type(value) is _Shadowed and value.context is self

    def computed(self, values: Sequence[Any]) -> list[Value]:
        return [value.computed if self.owns(value) else value for value in values]

    def var_of(self, value: Any, name: str) -> Any:
        return value.var if self.owns(value) else super().var_of(value, name)

    def apply(self, call: Any, operands: Sequence[Value]) -> Sequence[Value]:
        results = self.pass_on(call, self.computed(operands))
        if not any(map(self.owns, operands)):
            return results
        return list(map(self.shadow, super().apply(call, operands), results))


def linearize(fun: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`fun(*primals)`, and a function from tangents to the result's tangent that does not call `fun` again.

    >>> value, slope_along = xt.linearize(xt.square, 3.0)
    >>> slope_along(0.5).item()
    3.0
    """
    require_callable("linearize", fun)
    values, in_tree = flatten_values("linearize", "primals", primals)
    flat = FlatFunction("linearize", fun, in_tree, has_aux)
    zeros = materialized([None] * len(values), values)
    with _Linearization(f"linearize({name_of(fun)})") as stage:
        inputs = [stage.shadow(stage.new_input(zero.type), zero) for zero in zeros]
        results, found = push(flat, values, inputs, stage.description)
        out_tree = flat.out_tree
        whole, captured = stage.finish(materialized(found, results[: out_tree.num_leaves]))
    graph = computing(whole, whole.outputs)
    results, in_types = stage.computed(results), types_of(values)
    signature = MapSignature("linearize", in_tree, tuple(in_types), out_tree)
    pushforward = LinearMap(signature, lambda given: replay(graph, captured + list(map(or_zeros, given, in_types))))
    pair = to_tree(out_tree, results[: out_tree.num_leaves]), pushforward
    return (*pair, flat.aux(results)) if has_aux else pair
