"""`custom_linear_solve`: derivatives of `x` in `A x = b` that are further solves, and never go through the solver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lowering.dtypes import TensorType
from lowering.ir.graph import Graph
from lowering.passes.dead_code import remove_dead_code
from xtensor._core.context import as_library
from xtensor._core.stage import Closure, replay, trace
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Value
from xtensor._ops.base import promoted_element
from xtensor._ops.primitives import cast, sum_of
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.autodiff import materialized
from xtensor._transforms.branches import sharing_captured
from xtensor._transforms.calls import call_op
from xtensor._transforms.flat import (
    FlatFunction,
    call_user,
    flatten_values,
    require_callable,
    to_arguments,
    to_tree,
    types_of,
)
from xtensor._transforms.forward import PushedCall, Tangents, or_zeros, push
from xtensor._transforms.graphs import chosen, computing, divide, not_none, runner
from xtensor._transforms.linearity import (
    CONSTANT,
    LINEAR,
    Demand,
    Dependence,
    Dependences,
    Linearity,
    NotLinearError,
    joined,
    of_graph,
    spoiled,
)
from xtensor._transforms.rules import CustomRule, Saved, apply_rule
from xtensor._transforms.tape import plain, record, transpose, unmasked
from xtensor.errors import ArgumentError

TreeMap = Callable[[Any], Any]
Solver = Callable[[TreeMap, Any], Any]


class Space(NamedTuple):
    """The structure and the types of a system's vectors."""

    name: str  # of the function that the user called
    structure: PyTreeDef
    types: Sequence[TensorType]

    def leaves_of(self, what: str, vector: object) -> list[Value]:
        """Checks the structure and the shapes of a vector. `what` names it in the error."""
        values, structure = flatten_values(self.name, what, vector)
        found = [value.type.shape for value in values]
        shapes = [type_.shape for type_ in self.types]
        if structure != self.structure or found != shapes:
            raise ArgumentError(
                f"[{self.name}] {what} must have the structure and shapes of the unknown, {self.structure} and "
                f"{shapes}, but has {structure} and {found}."
            )
        return values

    def cast(self, values: Sequence[Value]) -> list[Value]:
        return [cast(wrap(value), type_.element)._value for value, type_ in zip(values, self.types, strict=True)]

    def traced(self, what: str, function: TreeMap) -> Closure:
        """Traces a function of one vector."""

        def flat(*values: Value) -> list[Value]:
            return self.leaves_of(what, call_user(function, to_arguments(self.structure, values)))

        return trace(self.name, flat, self.types)

    def traced_map(self, what: str, function: TreeMap) -> Closure:
        """Traces a function from this space to itself."""
        closure = self.traced(what, function)
        return trace(self.name, lambda *values: self.cast(applied(closure, values)), self.types)

    def function_of(self, closure: Closure) -> TreeMap:
        """Returns a traced map as a function of a pytree."""

        def function(vector: object) -> object:
            values = self.cast(self.leaves_of("The argument of the linear map", vector))
            return to_tree(self.structure, applied(closure, values))

        return function

    def holding(self, others: Sequence[TensorType]) -> Space:
        """Returns this space, with floating dtypes that are wide enough for values of the other types too."""
        promotion = local.state.settings.for_library.promotion
        types = []
        for own, other in zip(self.types, others):
            element = promoted_element(self.name, promotion, (own, other), "fc", "f")
            types.append(own.with_element(promotion.settled(element).dtype.strong))
        return self._replace(types=types)

    def fitted_to(self, what: str, function: TreeMap) -> tuple[Space, Closure]:
        """Returns a space that also holds the results of `function`, and that function as a map on the space."""
        first = self.holding(self.types)
        closure = first.traced(what, function)
        if closure.graph.output_types == first.types:
            return first, closure
        space = self.holding(closure.graph.output_types)
        return space, space.traced_map(what, function)


def applied(closure: Closure, values: Sequence[Value]) -> list[Value]:
    return replay(closure.graph, [*closure.captured, *values])


def dependence_of(closure: Closure) -> Dependence:
    """Returns how the results of a traced function depend on its arguments."""
    graph, captured = closure
    arguments = len(graph.inputs) - len(captured)
    return joined(of_graph(graph, (CONSTANT,) * len(captured) + (LINEAR,) * arguments))


def transposed(demand: Demand, closure: Closure) -> Closure:
    """Returns the transpose of a traced map. Raises if the map is not known to be linear."""

    def linear(seeds: Tangents) -> Tangents:
        with Linearity(demand) as proof:
            results = applied(closure, not_none(proof.arguments(seeds)))
        return proof.proved(results)

    def pulled(*cotangents: Value) -> list[Value]:
        with as_library():
            found = transpose(linear, cotangents, [True] * len(cotangents), plain(cotangents))
            return materialized(unmasked(found), cotangents)

    graph, captured = trace(demand.name, pulled, closure.graph.output_types)
    return Closure(remove_dead_code(graph), captured)


class System(NamedTuple):
    """A linear map, and a solver that inverts it."""

    operator: Closure
    solver: Closure


# The systems that solve for tangents and for cotangents. An error in place of the second is raised in reverse mode.
Derivatives = tuple[System, System | NotLinearError]


class _Graphs(NamedTuple):
    """A `System` whose graphs take the rule's operands: all that any of them captured, and then a vector."""

    operator: Graph
    solver: Graph


class _Solve(CustomRule):
    """A solve that runs the graph `first`. A tangent is solved for with `system`, and a cotangent with `adjoint`."""

    closed = 0
    is_reverse = True
    defines_both = True

    def __init__(self, name: str, first: Graph, system: _Graphs, adjoint: _Graphs | NotLinearError) -> None:
        self.name = name
        self.function = runner(first)
        self.first = first
        self.system = system
        self.adjoint = adjoint
        self.count = len(system.operator.outputs)  # how many leaves a vector has
        self.shared = len(first.inputs) - self.count  # how many operands come before the right side

    def primal(self, *values: Value) -> Sequence[Value]:
        return call_op.bind(values, graphs=(self.first,))

    def dependences(self, operands: Dependences) -> Dependences:
        """The solution is linear in the right side, whatever the solver does and captures."""
        operator = computing(self.system.operator, self.system.operator.outputs)
        uses = operator.use_counts()
        coefficients = chosen(operands, [var in uses for var in operator.inputs[: self.shared]])
        solution = joined(operands[self.shared :])
        if joined(coefficients).varies:
            solution = spoiled(coefficients, f"the matrix of {self.name}")
        extra = spoiled(operands, f"a further result of {self.name}")
        return (solution,) * self.count + (extra,) * (len(self.first.outputs) - self.count)

    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> PushedCall:
        """The solution's tangent `dx` solves `A dx = db - dA x`."""
        results = apply_rule(self, primals)
        shared = primals[: self.shared]
        solution = results[: self.count]
        of_shared, of_right_side = divide(tangents, self.shared)
        of_solution = [None] * self.count
        _, moved = push(runner(self.system.operator), [*shared, *solution], [*of_shared, *of_solution])
        if not any(moved) and not any(of_right_side):
            return results, [None] * len(results)
        right_side = []
        with as_library():
            for given, change, x in zip(of_right_side, _negated(moved), solution):
                total = sum_of([None if term is None else wrap(term) for term in (given, change)])
                right_side.append(or_zeros(None if total is None else total._value, x.type))
        again = _Solve(self.name, self.system.solver, self.system, self.adjoint)
        of_aux = [None] * (len(results) - self.count)
        return results, [*apply_rule(again, [*shared, *right_side]), *of_aux]

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        results = apply_rule(self, primals)
        wanted = list(active[: self.shared]) + [False] * self.count

        def backward(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            """The right side's cotangent `y` solves `A.T y = dx`, and the matrix's is `-y x.T`."""
            shared, solution = divide(residuals, self.shared)
            if not any(cotangents[: self.count]):
                return [None] * len(residuals)
            if isinstance(self.adjoint, NotLinearError):
                raise self.adjoint
            back = _Solve(self.name, self.adjoint.solver, self.adjoint, self.system)
            with as_library():
                of_right_side = apply_rule(back, [*shared, *materialized(cotangents, solution)])
                if not any(wanted):
                    return [*[None] * self.shared, *of_right_side]
                _, recording = record(runner(self.system.operator), residuals, wanted)
                of_shared = unmasked(recording.pull(plain(_negated(of_right_side))))
            return [*of_shared[: self.shared], *of_right_side]

        return results, [*primals[: self.shared], *results[: self.count]], backward


def _negated(values: Tangents) -> Tangents:
    return [None if value is None else (-wrap(value))._value for value in values]


def solved(name: str, first: Closure, derivatives: Callable[[], Derivatives], b: Sequence[Value]) -> Sequence[Value]:
    """Returns the results of the solver `first`, which start with the solution."""
    if local.state.context is None:
        return call_op.bind([*first.captured, *b], graphs=(first.graph,))
    system, adjoint = derivatives()
    closures = [first, *system]
    if isinstance(adjoint, System):
        closures += adjoint
    (first_graph, operator, solver, *adjoint_graphs), shared = sharing_captured(closures)
    backward = _Graphs(*adjoint_graphs) if isinstance(adjoint, System) else adjoint
    rule = _Solve(name, first_graph, _Graphs(operator, solver), backward)
    return apply_rule(rule, [*shared, *b])


def adjoint_of(name: str, system: System, solver_of: Callable[[Closure], Closure] | None) -> System | NotLinearError:
    """Returns the transposed system, or the reason why there is none. Without `solver_of`, it transposes the solver."""
    of_map = Demand(name, "the linear map", "Write the map with linear ops alone, or use forward mode.")
    of_solver = Demand(name, "the solver", "Pass transpose_solve= or symmetric=True, or use forward mode.")
    try:
        operator = transposed(of_map, system.operator)
        solver = transposed(of_solver, system.solver) if solver_of is None else solver_of(operator)
        return System(operator, solver)
    except NotLinearError as error:
        return error


def _without_aux(solver: Closure, space: Space) -> Closure:
    graph = solver.graph
    solution = graph.outputs[: len(space.types)]
    return Closure(remove_dead_code(Graph(graph.inputs, graph.nodes, solution)), solver.captured)


def custom_linear_solve(
    matvec: TreeMap,
    b: Any,
    solve: Solver,
    transpose_solve: Solver | None = None,
    symmetric: bool = False,
    has_aux: bool = False,
) -> Any:
    """`solve(matvec, b)`, the `x` with `matvec(x) == b`, whose derivatives of every order are further solves.

    `matvec` is linear, and may capture tensors. The solvers are never differentiated, so they may iterate. Reverse mode
    calls `transpose_solve(vecmat, cotangent)` with the transpose of `matvec`, which is not conjugated. That is not
    needed if `matvec` is `symmetric`, or if `solve` is linear in `b`. With `has_aux`, both solvers and this function
    return `(x, aux)`, and `aux` has no derivative.

    >>> def quotient(a):
    ...     relax = lambda matvec, b: xt.fori_loop(0, 40, lambda _, x: x + (b - matvec(x)) / 4, b)
    ...     return xt.custom_linear_solve(lambda x: a * x, 1.0, relax, symmetric=True)
    >>> xt.grad(quotient)(2.0).item()
    -0.25
    """
    name = "custom_linear_solve"
    require_callable(name, matvec)
    require_callable(name, solve)
    if transpose_solve is not None:
        require_callable(name, transpose_solve)
    values, structure = flatten_values(name, "b", b)
    space, operator = Space(name, structure, types_of(values)).fitted_to("The result of matvec", matvec)
    _, arguments = flatten_values(name, "b", (b,))

    def traced_solver(what: str, solver: Solver, operator: Closure) -> tuple[Closure, FlatFunction]:
        flat = FlatFunction(name, lambda y: solver(space.function_of(operator), y), arguments, has_aux)

        def checked_results(*given: Value) -> list[Value]:
            results = flat(*given)
            solution, aux = divide(results, flat.out_tree.num_leaves)
            leaves = space.leaves_of(f"The result of {what}", to_tree(flat.out_tree, solution))
            return space.cast(leaves) + aux

        return trace(name, checked_results, space.types), flat

    first, flat = traced_solver("solve", solve, operator)

    def given_transpose(vecmat: Closure) -> Closure:
        assert transpose_solve is not None
        solver, _ = traced_solver("transpose_solve", transpose_solve, vecmat)
        return _without_aux(solver, space)

    def derivatives() -> Derivatives:
        system = System(operator, _without_aux(first, space))
        if transpose_solve is None:
            adjoint = system if symmetric else adjoint_of(name, system, None)
        elif symmetric:
            adjoint = System(operator, given_transpose(operator))
        else:
            adjoint = adjoint_of(name, system, given_transpose)
        return system, adjoint

    results = solved(name, first, derivatives, space.cast(values))
    solution = to_tree(structure, results[: len(values)])
    return (solution, flat.aux(results)) if has_aux else solution


def solving_any_map(name: str, matvec: TreeMap, b: object, like: object, solve: Solver) -> object:
    """`custom_linear_solve` for an unknown of the types of `like`, and a solver that inverts whichever map it gets."""
    values, structure = flatten_values(name, "The unknown", like)
    space = Space(name, structure, types_of(values))
    right_side = space.cast(space.leaves_of("The result of f", b))
    calls_matvec = False

    def noted(vector: object) -> object:
        nonlocal calls_matvec
        calls_matvec = True
        return matvec(vector)

    def solver_of(function: TreeMap) -> Closure:
        return space.traced_map("The result of tangent_solve", lambda y: call_user(solve, function, y))

    solver = solver_of(noted)
    if not calls_matvec:  # The solver knows its map by other means, so it cannot be given the transpose.
        return to_tree(structure, applied(solver, right_side))

    def derivatives() -> Derivatives:
        system = System(space.traced_map("The result of f", matvec), solver)
        if not dependence_of(solver).offset:
            return system, adjoint_of(name, system, None)
        return system, adjoint_of(name, system, lambda vecmat: solver_of(space.function_of(vecmat)))

    return to_tree(structure, solved(name, solver, derivatives, right_side))
