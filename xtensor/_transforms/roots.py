"""`custom_root`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lowering.ir.graph import Graph, Var
from xtensor._core.context import as_library
from xtensor._core.stage import replay, trace
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._transforms.autodiff import jvp, materialized, stop_gradient
from xtensor._transforms.flat import FlatFunction, flatten_values, require_callable, settle, to_tree, types_of
from xtensor._transforms.forward import PushedCall, Tangents, push
from xtensor._transforms.graphs import cast_to, divide, runner
from xtensor._transforms.linear_solve import solving_any_map
from xtensor._transforms.linearity import NotLinearError
from xtensor._transforms.rules import CustomRule, apply_rule
from xtensor.errors import ArgumentError


class _Root(CustomRule):
    """The identity on a root, with the root's implicit derivative.

    Its operands are the values that `equation` captures, then those that `linear_solve` captures, and then the `count`
    leaves of the root.
    """

    name = "custom_root"
    closed = 0
    is_reverse = False

    def __init__(self, equation: Graph, linear_solve: Graph | NotLinearError, count: int) -> None:
        self.equation = equation
        self.linear_solve = linear_solve
        self.count = count
        self.function = runner(equation)

    def primal(self, *values: Value) -> Sequence[Value]:
        return values[len(values) - self.count :]

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        if isinstance(self.linear_solve, NotLinearError):
            raise self.linear_solve
        parameter_count = len(self.equation.inputs) - self.count
        other_count = len(self.linear_solve.inputs) - 2 * self.count
        parameters, others, _ = divide(primals, parameter_count, other_count)
        root = list(apply_rule(self, primals))  # so that this tangent has derivatives too
        of_root = [None] * self.count
        errors, moved = push(self.function, parameters + root, [*tangents[:parameter_count], *of_root])
        with as_library():
            steps = replay(self.linear_solve, others + root + materialized(moved, errors))
            return root, [(-wrap(step))._value for step in cast_to(steps, types_of(root))]


def custom_root(
    f: Callable[[Any], Any],
    initial_guess: Any,
    solve: Callable[[Callable[[Any], Any], Any], Any],
    tangent_solve: Callable[[Callable[[Any], Any], Any], Any],
    has_aux: bool = False,
) -> Any:
    """`solve(f, initial_guess)`, a root of `f`, with the derivatives that keep `f` at zero as what it captures changes.

    `tangent_solve(g, y)` gives the `x` with `g(x) == y`, for a linear `g`. Neither solver is differentiated, so each
    may iterate. Reverse mode transposes `tangent_solve` if it is linear in `y`, and otherwise calls it with the
    transpose of `g`. With `has_aux`, `solve` and this return `(root, aux)`.

    >>> def root(a):
    ...     newton = lambda f, x: xt.fori_loop(0, 9, lambda _, x: x - f(x) / (2 * x), x)
    ...     return xt.custom_root(lambda x: x * x - a, 1.0, newton, lambda g, y: y / g(1.0))
    >>> xt.grad(root)(4.0).item()
    0.25
    """
    name = "custom_root"
    for function in (f, solve, tangent_solve):
        require_callable(name, function)
    guess, arguments = flatten_values(name, "initial_guess", (initial_guess,))
    guess = settle(guess)
    (structure,) = arguments.children()
    solver = FlatFunction(name, lambda x: solve(f, x), arguments, has_aux)
    search, captured = trace(name, lambda *values: settle(solver(*values)), types_of(guess))
    constants = stop_gradient(list(map(wrap, captured + guess)))
    found = replay(search, [x._value for x in constants])
    root = found[: len(guess)]

    def require_like_the_guess(label: str, flat: FlatFunction, results: Sequence[Value | Var]) -> None:
        shapes = [x.type.shape for x in results]
        if flat.out_tree != structure or shapes != [x.type.shape for x in guess]:
            raise ArgumentError(f"[{name}] {label} must return the structure and shapes of initial_guess.")

    require_like_the_guess("solve", solver, root)
    flat = FlatFunction(name, f, arguments)
    equation, parameters = trace(name, flat, types_of(root))
    require_like_the_guess("f", flat, equation.outputs)
    _, pair = flatten_values(name, "initial_guess", (initial_guess, initial_guess))

    def step(x: object, y: object) -> object:
        def linearized(tangent: object) -> object:
            return jvp(f, (x,), (tangent,))[1]

        return solving_any_map(name, linearized, y, x, tangent_solve)

    linear_solve: Graph | NotLinearError
    try:
        linear_solve, others = trace(name, FlatFunction(name, step, pair), types_of(root) + equation.output_types)
    except NotLinearError as error:  # `f` has no forward derivative, which matters only if the root needs one
        linear_solve = error
        others = []
    rule = _Root(equation, linear_solve, len(root))
    result = to_tree(structure, apply_rule(rule, parameters + others + root))
    return (result, solver.aux(found)) if has_aux else result
