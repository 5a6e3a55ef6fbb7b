"""`custom_jvp` and `custom_vjp`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lowering.dtypes import TensorType
from xtensor import tree
from xtensor._core.context import as_library
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap_argument
from xtensor._core.values import Value
from xtensor._ops.primitives import sum_of
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.autodiff import materialized
from xtensor._transforms.captures import TensorSearch
from xtensor._transforms.flat import (
    as_tuple,
    call_user,
    flatten_values,
    is_ours,
    name_of,
    positions,
    require_callable,
    to_arguments,
    to_tree,
    types_of,
    with_others_fixed,
)
from xtensor._transforms.forward import PushedCall, Tangents, or_zeros
from xtensor._transforms.graphs import divide
from xtensor._transforms.linear_maps import read_tangents
from xtensor._transforms.rules import CustomRule, Saved, apply_rule
from xtensor._transforms.watching.frames import observed
from xtensor.errors import ArgumentError

__all__ = ["custom_jvp", "custom_vjp"]

_rebinding = threading.RLock()


class _WithRule:
    """A function that is applied, under a transform, together with the rules that are set on it."""

    _watched_attributes = ("_fun", "_rules")

    def __init__(self, fun: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> None:
        kind = type(self).__name__
        require_callable(kind, fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun = fun
        self._name = f"{kind}({name_of(fun)})"
        self._nondiff = as_tuple(kind, "nondiff_argnums", nondiff_argnums, int)
        self._rules: tuple[Callable[..., object], ...] = ()

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._fun)

    @functools.cached_property
    def _search(self) -> TensorSearch:
        return TensorSearch()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if local.state.context is None:
            return self._fun(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        # Our own functions gain options over time, which must not change the arguments of a user's rule.
        if kwargs or not is_ours(self._fun):
            bound.apply_defaults()
        if any(name in kwargs for name in bound.kwargs):
            raise ArgumentError(
                f"[{self._name}] Rules take positional arguments, so {list(bound.kwargs)} cannot be keyword-only."
            )
        rule = _UserRule(self, bound.args)
        results = apply_rule(rule, rule.take_operands())
        return to_tree(rule.out_tree, results)


class custom_jvp(_WithRule):
    """A function whose forward derivative is given by `defjvp`. Reverse mode transposes that rule, if it is linear.

    Arguments in `nondiff_argnums` may be any objects, and come first in the rule.

    >>> rounded = xt.custom_jvp(xt.round)
    >>> rounded.defjvps(lambda tangent, result, x: tangent)
    >>> xt.grad(rounded)(0.3).item()
    1.0
    """

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """Sets the rule, `jvp(*nondiff, primals, tangents) -> (result, tangent)`. It must be linear in `tangents`."""
        require_callable("defjvp", jvp)
        self._rules = (jvp,)
        return jvp

    def defjvps(self, *jvps: Callable[..., Any] | None) -> None:
        """Sets one rule for each argument, `jvp(tangent, result, *primals)`, or None where it has no effect."""
        if self._nondiff:
            raise ArgumentError("[defjvps] With nondiff_argnums, use defjvp.")

        def jvp(primals: Sequence[object], tangents: Sequence[object]) -> tuple[object, object]:
            result = self(*primals)
            terms = [
                call_user(rule, tangent, result, *primals) for rule, tangent in zip(jvps, tangents) if rule is not None
            ]
            with as_library():
                return result, tree.map(lambda _, *parts: sum_of(parts), result, *terms)

        self.defjvp(jvp)


class custom_vjp(_WithRule):
    """A function whose reverse derivative is given by `defvjp`. Forward mode transposes that rule, if it is linear.

    Arguments in `nondiff_argnums` may be any objects, and come first in `bwd`.

    >>> reversing = xt.custom_vjp(lambda x: x)
    >>> reversing.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))
    >>> xt.grad(reversing)(2.0).item()
    -1.0
    """

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """Sets `fwd(*args) -> (result, residuals)` and `bwd(*nondiff, residuals, cotangent) -> cotangents`, a tuple
        with an entry, or None, for each other argument."""
        require_callable("defvjp", fwd)
        require_callable("defvjp", bwd)
        self._rules = (fwd, bwd)


class linear_custom_vjp(custom_vjp):
    """For the library's own use, where `bwd` is linear in a way that its ops do not show."""


class _UserRule(CustomRule):
    """One call of a function with a custom rule.

    A rule may run long after the transform that made the tensors it closes over has returned, as in `grad(jit(f))`. So
    those tensors become operands, and their `handles` point at the operands' new values while the rule runs.
    """

    _watched_attributes = ("function", "rules", "nondiff")
    out_tree: PyTreeDef

    def __init__(self, owner: _WithRule, args: tuple[object, ...]) -> None:
        self.name = owner._name
        self.function = owner._fun
        self.rules = owner._rules
        self.is_reverse = isinstance(owner, custom_vjp)
        self.is_known_linear = isinstance(owner, linear_custom_vjp)
        fixed = sorted(positions(self.name, "nondiff_argnums", owner._nondiff, len(args)))
        self.free = [n for n in range(len(args)) if n not in fixed]
        self.nondiff = [args[n] for n in fixed]
        self.args = [x if n in fixed else None for n, x in enumerate(args)]
        differentiable = tuple([args[n] for n in self.free])
        self.arguments, self.in_tree = flatten_values(self.name, "Argument ", differentiable)
        self.handles = owner._search.traced_tensors(owner, self.nondiff)
        self.closed = len(self.handles)

    def take_operands(self) -> list[Value]:
        """Returns the operands and forgets the arguments, so that a node which keeps this rule does not keep them."""
        operands = [handle._value for handle in self.handles] + self.arguments
        self.arguments = []
        return operands

    def _rule(self, index: int) -> Callable[..., object]:
        if not self.rules:
            raise ArgumentError(f"[{self.name}] It has no rule yet. Call {'defvjp' if self.is_reverse else 'defjvp'}.")
        return self.rules[index]

    @contextlib.contextmanager
    def _rebound(self, values: Sequence[Value]) -> Iterator[None]:
        """Points the handles of the captured tensors at the first of `values`, for the length of a block."""
        with _rebinding if self.handles else contextlib.nullcontext():
            before = [handle._value for handle in self.handles]
            for handle, value in zip(self.handles, values):
                handle._value = value
            try:
                yield
            finally:
                for handle, value in zip(self.handles, before):
                    handle._value = value

    def _call(self, function: Callable[..., object], values: Sequence[Value]) -> object:
        with self._rebound(values):
            arguments = to_arguments(self.in_tree, values[self.closed :])
            return _snapshot(with_others_fixed(function, self.args, self.free, {})(*arguments))

    def _results(self, result: object) -> list[Value]:
        """Returns the leaves of `result`. The first call sets `out_tree`, which later results must match."""
        values, out_tree = flatten_values(self.name, "The result", result)
        if getattr(self, "out_tree", out_tree) != out_tree:
            raise ArgumentError(f"[{self.name}] The function returns {self.out_tree}, but its rule returns {out_tree}.")
        self.out_tree = out_tree
        return values

    def _pair(self, returned: object, second: str) -> Sequence[object]:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise ArgumentError(f"[{self.name}] The rule must return a pair, (result, {second}).")
        return returned

    @observed
    def primal(self, *values: Value) -> Sequence[Value]:
        return self._results(self._call(self.function, values))

    @observed
    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        arguments = primals[self.closed :]
        of_arguments = materialized(tangents[self.closed :], arguments)
        primal_tree = to_arguments(self.in_tree, arguments)
        tangent_tree = to_arguments(self.in_tree, of_arguments)
        with self._rebound(primals):
            returned = call_user(self._rule(0), *self.nondiff, primal_tree, tangent_tree)
            result, tangent = self._pair(_snapshot(returned), "tangent")
        results = self._results(result)
        return results, read_tangents(self.name, "rule's tangent", tangent, self.out_tree, types_of(results))

    @observed
    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        result, saved = self._pair(self._call(self._rule(0), primals), "residuals")
        results = self._results(result)
        leaves, saved_tree = tree.flatten(saved)
        closed, arguments = divide(primals, self.closed)
        in_types = types_of(arguments)
        out_types = types_of(results)
        residuals = closed + [leaf._value for leaf in leaves if type(leaf) is Tensor]
        others = [Tensor if type(leaf) is Tensor else leaf for leaf in leaves]  # the class marks a residual's place

        @observed
        def backward(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            rest = iter(residuals[self.closed :])
            saved = saved_tree.unflatten([wrap_argument(next(rest)) if x is Tensor else x for x in others])
            cotangent = to_arguments(self.out_tree, map(or_zeros, cotangents, out_types))
            with self._rebound(residuals):
                found = _snapshot(call_user(self._rule(1), *self.nondiff, saved, cotangent))
            of_closed = [None] * self.closed
            return [*of_closed, *self._read_cotangents(found, in_types)]

        return results, residuals, backward

    def _read_cotangents(self, found: object, in_types: Sequence[TensorType]) -> Tangents:
        parts = self.in_tree.children()
        if not isinstance(found, tuple | list) or len(found) != len(parts):
            raise ArgumentError(
                f"[{self.name}] bwd must return a tuple of {len(parts)} cotangents, one for each differentiable "
                "argument. Write (g,) for one."
            )
        # A None for a whole argument stands for a None at each of its leaves.
        spread = [part.unflatten([None] * part.num_leaves) if x is None else x for x, part in zip(found, parts)]
        return read_tangents(self.name, "returned cotangent", tuple(spread), self.in_tree, in_types)


def _snapshot(result: object) -> object:
    """Returns `result` with new handles, since it may hold a handle that `_rebound` is about to point back."""
    return tree.map(lambda leaf: wrap_argument(leaf._value) if type(leaf) is Tensor else leaf, result)
