"""`linearize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from lowering.ir.graph import Var
from xtensor._core.op import Call
from xtensor._core.stage import Stage, Staged, replay
from xtensor._core.values import Value
from xtensor._transforms.autodiff import materialized
from xtensor._transforms.flat import FlatFunction, flatten_values, name_of, require_callable, to_tree, types_of
from xtensor._transforms.forward import Tangents, or_zeros, push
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

    def shadow(self, staged: Value, computed: Value) -> Value:
        assert isinstance(staged, Staged)
        value = _Shadowed(self, staged.var)
        value.computed = computed
        return value

    def owns(self, value: Value) -> TypeGuard[_Shadowed]:
        return type(value) is _Shadowed and value.context is self

    def computed(self, values: Sequence[Value]) -> list[Value]:
        return [value.computed if self.owns(value) else value for value in values]

    def var_of(self, value: Value, name: str) -> Var:
        return value.var if self.owns(value) else super().var_of(value, name)

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        results = self.pass_on(call, self.computed(operands))
        if not any(map(self.owns, operands)):
            return results
        staged = super().apply(call, operands)
        return list(map(self.shadow, staged, results))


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
    results = stage.computed(results)
    in_types = types_of(values)

    def apply(tangents: Tangents) -> list[Value]:
        return replay(graph, captured + list(map(or_zeros, tangents, in_types)))

    pushforward = LinearMap(MapSignature("linearize", in_tree, tuple(in_types), out_tree), apply)
    value = to_tree(out_tree, results[: out_tree.num_leaves])
    return (value, pushforward, flat.aux(results)) if has_aux else (value, pushforward)
