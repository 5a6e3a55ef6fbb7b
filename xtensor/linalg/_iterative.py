"""`cg` and `gmres`: their arguments, their check of convergence, and the systems that give their derivatives."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import xtensor as xt
from lowering import dtypes
from lowering.dtypes import DType, TensorType
from lowering.ir.checks import Requirement
from xtensor._core.context import as_library
from xtensor._core.operands import as_tensor
from xtensor._core.stage import Closure, trace
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Constant, Value
from xtensor._ops.base import to_integer
from xtensor._ops.checks import checked
from xtensor._ops.matrices import conjugated
from xtensor._ops.primitives import cast
from xtensor._transforms.flat import flatten_values, to_tree, types_of
from xtensor._transforms.linear_solve import (
    Derivatives,
    Space,
    System,
    TreeMap,
    adjoint_of,
    applied,
    dependence_of,
    solved,
    transposed,
)
from xtensor._transforms.linearity import Demand
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.linalg._arguments import matrices
from xtensor.linalg._krylov import (
    Cycle,
    Problem,
    VectorMap,
    conjugate_gradients,
    in_cycles,
    length_of,
    minimal_residual,
    scale_of,
    times,
)

_MOST_ITERATIONS = 2**31 - 1


class _Method(NamedTuple):
    name: str
    cycle: Cycle
    is_hermitian: bool  # it takes only Hermitian maps
    advice: str  # for a solve that does not converge


class _Limits(NamedTuple):
    """When to stop. None stands for the default."""

    tol: Tensor | None
    atol: Tensor
    maxiter: Tensor | None


def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = None,
    atol: Any = 0.0,
    maxiter: Any = None,
    M: Any = None,
    rtol: Any = None,
) -> tuple[Any, Tensor]:
    """Solves `A x = b` by conjugate gradients, for a Hermitian positive definite `A`. Gives `(x, info)`.

    `A`, and a preconditioner `M` that is near its inverse, are matrices or linear functions of a pytree like `b`. The
    residual's norm must fall to `max(tol * norm(b), atol)` within `maxiter` steps, or else this raises. By default it
    aims for `eps**0.75` and accepts `eps**0.5`, within ten steps for each unknown. `rtol` is SciPy's name for `tol`.
    `info` is 0, or with checks off the iterations of a solve that failed. Derivatives are further solves.

    >>> x, info = xt.linalg.cg(lambda v: 4 * v, xt.asarray([2.0, 8.0]))
    >>> x.tolist()
    [0.5, 2.0]
    """
    advice = "Check that A and M are Hermitian and positive definite, or else use gmres."
    method = _Method("cg", conjugate_gradients, True, advice)
    return _by_columns(method, A, b, x0, M, _limits("cg", tol, rtol, atol, maxiter))


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: Any = None,
    atol: Any = 0.0,
    restart: int = 20,
    maxiter: Any = None,
    M: Any = None,
    rtol: Any = None,
) -> tuple[Any, Tensor]:
    """Solves `A x = b` by restarted GMRES, for any nonsingular `A`. Gives `(x, info)`, and takes the arguments of `cg`.

    It keeps `restart` vectors, and then starts again. `maxiter` counts those cycles.

    >>> x, info = xt.linalg.gmres(xt.asarray([[0.0, 2.0], [1.0, 0.0]]), xt.asarray([4.0, 0.0]))
    >>> x.tolist()
    [0.0, 2.0]
    """
    restart = to_integer("gmres", "restart", restart)
    if restart < 1:
        raise ArgumentError(f"[gmres] restart must be at least 1, not {restart}.")
    advice = "Check that A is not singular, or raise restart."
    method = _Method("gmres", functools.partial(minimal_residual, restart), False, advice)
    return _by_columns(method, A, b, x0, M, _limits("gmres", tol, rtol, atol, maxiter))


def _limits(name: str, tol: Any, rtol: Any, atol: Any, maxiter: Any) -> _Limits:
    if tol is not None and rtol is not None:
        raise ArgumentError(f"[{name}] tol and rtol are two names for one tolerance. Pass only one of them.")
    tol = rtol if tol is None else tol
    return _Limits(
        tol=None if tol is None else _number(name, "tol", tol, "iuf"),
        atol=_number(name, "atol", atol, "iuf"),
        maxiter=None if maxiter is None else _number(name, "maxiter", maxiter, "iu"),
    )


def _number(name: str, what: str, given: Any, kinds: str) -> Tensor:
    x = as_tensor(given, name)
    if x.ndim or x.dtype.kind not in kinds:
        wanted = "a real number" if "f" in kinds else "an integer"
        raise DTypeError(f"[{name}] {what} must be {wanted}, but is {x._value.type}.")
    rule = Requirement(name, "ArgumentError", f"{what} must be at least 0, not {{}}", "Correct it.", ((0, math.inf),))
    with as_library():
        return checked(x, rule, None if isinstance(x._value, Constant) else x >= 0)


def _by_columns(method: _Method, A: Any, b: Any, x0: Any, M: Any, limits: _Limits) -> tuple[Any, Tensor]:
    """With a matrix for `A`, each column of `b` is a system of its own, which converges by its own norm."""
    name = method.name
    preconditioner = M if M is None or callable(M) else _product_with(name, "M", M)
    if callable(A):
        return _solve(method, A, b, x0, preconditioner, limits)
    operator, b = _product_with(name, "A", A), as_tensor(b, name)
    if b.ndim == 2:
        if x0 is not None and xt.shape(x0) != b.shape:
            raise ShapeError(f"[{name}] x0 must have the shape of b, {b.shape}, but has {xt.shape(x0)}.")
        each = xt.vmap(lambda b, x0: _solve(method, operator, b, x0, preconditioner, limits), 1, (1, 0))
        return each(b, x0)
    return _solve(method, operator, b, x0, preconditioner, limits)


def _product_with(name: str, what: str, given: Any) -> TreeMap:
    matrix = matrices(name, given, square=True)

    def product(vector: Any) -> Tensor:
        shape = vector.shape if isinstance(vector, Tensor) else "a pytree"
        if matrix.ndim != 2 or shape != matrix.shape[:1]:
            raise ShapeError(
                f"[{name}] {what} has shape {matrix.shape}, which is not one matrix for a vector of shape {shape}. "
                "Use xt.vmap for a stack of matrices, and a function for a pytree."
            )
        with as_library():
            return matrix @ vector

    return product


def _solve(method: _Method, A: TreeMap, b: Any, x0: Any, M: TreeMap | None, limits: _Limits) -> tuple[Any, Tensor]:
    name = method.name
    values, structure = flatten_values(name, "b", b)
    given = Space(name, structure, types_of(values))
    if not any(type_.size for type_ in given.types):
        return to_tree(structure, given.holding(given.types).cast(values)), xt.zeros((), xt.int32)
    wanted, operator = given.fitted_to("The result of A", A)
    space = _working_space(wanted)
    if space.types != wanted.types:
        operator = space.traced_map("The result of A", A)
    preconditioner = None if M is None else space.traced_map("The result of M", M)
    guess = None if x0 is None else space.cast(space.leaves_of("x0", x0))
    solver = _Solver(method, space, limits)

    def backward_solver(vecmat: Closure) -> Closure:
        # The preconditioner decides only how soon a solve converges, so one that has no transpose serves as it is.
        if preconditioner is None or dependence_of(preconditioner).offset:
            return solver.for_derivatives(vecmat, preconditioner)
        return solver.for_derivatives(vecmat, transposed(Demand(name, "M", "Make M linear."), preconditioner))

    def derivatives() -> Derivatives:
        system = System(operator, solver.for_derivatives(operator, preconditioner))
        if method.is_hermitian and dependence_of(operator).fault:  # as for a host callback
            vecmat = _conjugate(space, operator)
            near_inverse = None if preconditioner is None else _conjugate(space, preconditioner)
            return system, System(vecmat, solver.for_derivatives(vecmat, near_inverse))
        return system, adjoint_of(name, system, backward_solver)

    *solution, info = solved(name, solver.first(operator, preconditioner, guess), derivatives, space.cast(values))
    return to_tree(structure, wanted.cast(solution)), wrap(info)


def _working_space(space: Space) -> Space:
    """Every leaf has at least 32 bits, and is complex if any is."""
    is_complex = any(type_.dtype.kind == "c" for type_ in space.types)

    def widened(type_: TensorType) -> TensorType:
        part = type_.dtype.component.accumulator
        return type_.with_element((dtypes.complex_of(part) if is_complex else part).strong)

    return space._replace(types=list(map(widened, space.types)))


def _conjugate(space: Space, closure: Closure) -> Closure:
    """The map with the conjugate matrix, which is the transpose of a Hermitian one."""

    def conjugates(values: Sequence[Value]) -> list[Value]:
        return [conjugated(wrap(value))._value for value in values]

    return trace(space.name, lambda *values: conjugates(applied(closure, conjugates(values))), space.types)


class _Solver:
    """Traces solves in one space. They work on a vector that joins all its leaves."""

    def __init__(self, method: _Method, space: Space, limits: _Limits) -> None:
        self.method = method
        self.space = space
        self.limits = limits
        leaf_dtypes = [type_.dtype for type_ in space.types]
        self.dtype: DType = max(leaf_dtypes, key=lambda dtype: dtype.bits)
        self.eps = max(float(dtypes.finfo(dtype.component).eps) for dtype in leaf_dtypes)

    def first(self, operator: Closure, preconditioner: Closure | None, guess: Sequence[Value] | None) -> Closure:
        """The solve that the user asked for. Its last result is `info`."""

        def solve(*b: Value) -> list[Value]:
            with as_library():
                problem = self._problem(operator, preconditioner)
                x0 = None if guess is None else self._joined(guess)
                x, info = self._run("The solve", problem, self._joined(b), x0, self.limits.atol, *self._tolerances())
                return [*self._leaves(x), info._value]

        return trace(self.method.name, solve, self.space.types)

    def for_derivatives(self, operator: Closure, preconditioner: Closure | None) -> Closure:
        """A tangent has a scale of its own, so neither `x0` nor `atol` applies. The default replaces a `tol` of 0."""

        def solve(*b: Value) -> list[Value]:
            with as_library():
                goal, accepted = self._tolerances()
                accepted = xt.where(goal == 0, self.eps**0.5, accepted)
                goal = xt.where(goal == 0, self.eps**0.75, goal)
                problem = self._problem(operator, preconditioner)
                x, _ = self._run("The solve for a derivative", problem, self._joined(b), None, None, goal, accepted)
                return self._leaves(x)

        return trace(self.method.name, solve, self.space.types)

    def _real(self, number: Any) -> Tensor:
        return cast(as_tensor(number, self.method.name), self.dtype.component.strong)

    def _tolerances(self) -> tuple[Tensor, Tensor]:
        """The relative residual to aim for, and the largest to accept."""
        if self.limits.tol is None:
            return self._real(self.eps**0.75), self._real(self.eps**0.5)
        return self._real(self.limits.tol), self._real(self.limits.tol)

    def _most_iterations(self, unknowns: int) -> Tensor:
        limit = as_tensor(10 * unknowns, self.method.name) if self.limits.maxiter is None else self.limits.maxiter
        return cast(xt.clip(limit, 0, _MOST_ITERATIONS), dtypes.int32.strong)

    def _run(
        self,
        subject: str,
        problem: Problem,
        b: Tensor,
        x0: Tensor | None,
        atol: Tensor | None,
        goal: Tensor,
        accepted: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Solves at a scale where `b` is near 1, and checks the residual. A `b` that is not finite gives NaN."""
        scale = scale_of(b)
        b = times(b, 1 / scale)
        x0 = None if x0 is None else times(x0, 1 / scale)
        if atol is not None:
            absolute = self._real(atol) / scale / length_of(b)
            goal = xt.where(absolute > goal, absolute, goal)
            accepted = xt.where(absolute > accepted, absolute, accepted)
        outcome = in_cycles(self.method.cycle, problem, b, x0, goal, self._most_iterations(len(b)))
        converged = outcome.residual <= accepted
        is_finite = xt.all(xt.isfinite(b))
        problem_text = f"{subject} did not converge: the norm of its residual is {{:.3g}} of the right side's"
        fix = f"Raise maxiter or tol, pass a preconditioner M, or use float64. {self.method.advice}"
        rule = Requirement(self.method.name, "ConvergenceError", problem_text, fix)
        residual = checked(outcome.residual, rule, converged | ~is_finite)

        # The solution reads the checked value, so the check runs wherever the solution is needed.
        x = xt.where(is_finite & ~xt.isnan(residual), times(outcome.solution, scale), math.nan)
        return x, xt.where(converged, 0, xt.maximum(outcome.iterations, 1))

    def _problem(self, operator: Closure, preconditioner: Closure | None) -> Problem:
        def on_vectors(closure: Closure) -> VectorMap:
            return lambda vector: self._joined(applied(closure, self._leaves(vector)))

        return Problem(on_vectors(operator), xt.positive if preconditioner is None else on_vectors(preconditioner))

    def _joined(self, leaves: Sequence[Value]) -> Tensor:
        parts = [xt.ravel(cast(wrap(leaf), self.dtype.strong)) for leaf in leaves]
        return parts[0] if len(parts) == 1 else xt.concat(parts)

    def _leaves(self, vector: Tensor) -> list[Value]:
        edges = itertools.accumulate([type_.size for type_ in self.space.types], initial=0)
        parts = [vector[start:stop] for start, stop in itertools.pairwise(edges)]
        return self.space.cast([part.reshape(type_.shape)._value for part, type_ in zip(parts, self.space.types)])
