"""Conjugate gradients and GMRES on flat vectors. Nothing here is differentiated.

Both run in cycles. A cycle solves for a correction from a residual that is scaled to be near 1, and goes by its own
estimate of the error. The residual is then computed afresh, and only that decides whether the solve has converged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor._ops.matrices import by_parts, conjugated
from xtensor._ops.reductions import squared_magnitude
from xtensor.linalg._norms import binary_scale

VectorMap = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    operator: VectorMap
    preconditioner: VectorMap


# From a residual, the norm to bring it down to, and the iterations left, to a correction and the iterations used.
Cycle = Callable[[Problem, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class KrylovResult(NamedTuple):
    solution: Tensor
    residual: Tensor  # its norm over that of the right side
    iterations: Tensor


def scale_of(x: Tensor) -> Tensor:
    return binary_scale(x, (0,))[0]


def times(x: Tensor, factor: Tensor) -> Tensor:
    return by_parts(lambda part: part * factor, x)


def over(x: Tensor, divisor: Tensor) -> Tensor:
    return by_parts(lambda part: part / divisor, x)


def length_of(x: Tensor) -> Tensor:
    """The Euclidean norm, with no overflow or underflow inside."""
    scale = scale_of(x)
    return scale * xt.sqrt(xt.sum(squared_magnitude(times(x, 1 / scale))))


def _real_dot(x: Tensor, y: Tensor) -> Tensor:
    return xt.real(xt.vecdot(x, y))


class _Progress(NamedTuple):
    x: Tensor
    residual: Tensor
    length: Tensor  # of the residual
    iterations: Tensor
    improving: Tensor


def in_cycles(
    cycle: Cycle, problem: Problem, b: Tensor, guess: Tensor | None, goal: Tensor, limit: Tensor
) -> KrylovResult:
    """Runs until the residual is `goal` times `b`, or stops falling, or `limit` iterations are spent.

    The largest element of `b` is near 1, or else `b` is zero.
    """
    whole = length_of(b)
    start = _Progress(xt.zeros_like(b), b, whole, xt.zeros_like(limit), xt.ones((), xt.bool))
    if guess is not None:
        residual = b - problem.operator(guess)
        guessed = start._replace(x=guess, residual=residual, length=length_of(residual))
        start = xt.tree.map(lambda new, old: xt.where(guessed.length < whole, new, old), guessed, start)

    def goes_on(now: _Progress) -> Tensor:
        return (now.length > goal * whole) & now.improving & (now.iterations < limit)

    def step(now: _Progress) -> _Progress:
        scale = scale_of(now.residual)
        scaled = times(now.residual, 1 / scale)
        # A later cycle aims lower, or rounding could leave it just short of the goal again.
        aim = xt.where(now.iterations == 0, goal, goal / 2) * whole / scale
        correction, used = cycle(problem, scaled, aim, limit - now.iterations)
        x = now.x + times(correction, scale)
        residual = b - problem.operator(x)
        length = length_of(residual)
        return _Progress(x, residual, length, now.iterations + used, length < now.length)

    last = xt.while_loop(goes_on, step, start)
    return KrylovResult(last.x, last.length / xt.where(whole == 0, 1, whole), last.iterations)


class _Descent(NamedTuple):
    x: Tensor
    residual: Tensor
    direction: Tensor
    energy: Tensor  # the residual's product with its preconditioned self
    steps: Tensor
    sound: Tensor  # no step has divided by zero or overflowed


def conjugate_gradients(problem: Problem, b: Tensor, goal: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
    def goes_on(now: _Descent) -> Tensor:
        return now.sound & (now.steps < limit) & (xt.sqrt(_real_dot(now.residual, now.residual)) > goal)

    def step(now: _Descent) -> _Descent:
        image = problem.operator(now.direction)
        stride = now.energy / _real_dot(now.direction, image)
        sound = xt.isfinite(stride) & (stride != 0)
        stride = xt.where(sound, stride, 0)
        residual = now.residual - times(image, stride)
        preconditioned = problem.preconditioner(residual)
        energy = _real_dot(residual, preconditioned)
        direction = preconditioned + times(now.direction, energy / now.energy)
        return _Descent(now.x + times(now.direction, stride), residual, direction, energy, now.steps + 1, sound)

    first = problem.preconditioner(b)
    start = _Descent(xt.zeros_like(b), b, first, _real_dot(b, first), xt.zeros_like(limit), xt.ones((), xt.bool))
    last = xt.while_loop(goes_on, step, start)
    return last.x, last.steps


class _Arnoldi(NamedTuple):
    """An orthonormal basis of the Krylov space, and the QR factors of the operator's Hessenberg matrix in it."""

    basis: Tensor  # one vector in each row, and zeros in the rows that are still to come
    rotation: Tensor  # the adjoint of Q
    columns: Tensor  # the transpose of R
    steps: Tensor
    sound: Tensor  # the last column was independent of the others


def _row(matrix: Tensor, index: Tensor) -> Tensor:
    return xt.dynamic_slice(matrix, (index, 0), (1, matrix.shape[1]), mode="clip")[0]


def _with_row(matrix: Tensor, index: Tensor, row: Tensor) -> Tensor:
    return xt.dynamic_update_slice(matrix, row[None], (index, 0), mode="clip")


def _orthogonalized(basis: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
    """The coordinates of `vector` in the basis, and the rest of it. The second pass removes the first's rounding."""
    first = conjugated(basis @ conjugated(vector))
    rest = vector - first @ basis
    second = conjugated(basis @ conjugated(rest))
    return first + second, rest - second @ basis


def _arnoldi_step(problem: Problem, now: _Arnoldi) -> _Arnoldi:
    k = now.steps
    coordinates, rest = _orthogonalized(now.basis, problem.operator(problem.preconditioner(_row(now.basis, k))))
    below = length_of(rest)
    basis = _with_row(now.basis, k + 1, over(rest, xt.where(below == 0, 1, below)))

    # A Givens rotation of rows k and k + 1 clears the element below the diagonal.
    column = now.rotation @ coordinates
    above = _row(column[:, None], k)[0]
    diagonal = xt.hypot(abs(above), below)
    sound = diagonal != 0
    cosine = xt.where(sound, over(above, diagonal), 1)
    sine = xt.where(sound, below / diagonal, 0)
    upper, lower = _row(now.rotation, k), _row(now.rotation, k + 1)
    rotation = _with_row(now.rotation, k, conjugated(cosine) * upper + sine * lower)
    rotation = _with_row(rotation, k + 1, cosine * lower - sine * upper)

    column = xt.where(xt.arange(len(column)) == k, diagonal, column)
    return _Arnoldi(basis, rotation, _with_row(now.columns, k, column), k + xt.astype(sound, k.dtype), sound)


def _back_substituted(columns: Tensor, b: Tensor, count: Tensor) -> Tensor:
    """Solves with the first `count` columns of a triangular matrix. The other unknowns are zero."""
    positions = xt.arange(len(b))

    def eliminate(done: Tensor, x: Tensor) -> Tensor:
        k = count - 1 - done
        column = _row(columns, k)
        unknown = over(_row(x[:, None], k)[0], xt.real(_row(column[:, None], k)[0]))
        return xt.where(positions == k, unknown, xt.where(positions < k, x - unknown * column, x))

    return xt.fori_loop(xt.zeros_like(count), count, eliminate, xt.where(positions < count, b, 0))


def minimal_residual(restart: int, problem: Problem, b: Tensor, goal: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    """One cycle of GMRES, which counts as one iteration. It is preconditioned on the right, so it minimizes the true
    residual."""
    size = min(restart, len(b))
    length = length_of(b)

    def goes_on(now: _Arnoldi) -> Tensor:
        estimate = length * abs(_row(now.rotation, now.steps)[0])
        return now.sound & (now.steps < size) & (estimate > goal)

    start = _Arnoldi(
        basis=xt.zeros((size + 1, len(b)), b.dtype).at[0].set(over(b, length)),
        rotation=xt.eye(size + 1, dtype=b.dtype),
        columns=xt.zeros((size, size + 1), b.dtype),
        steps=xt.zeros((), xt.int32),
        sound=xt.ones((), xt.bool),
    )
    last = xt.while_loop(goes_on, lambda now: _arnoldi_step(problem, now), start)
    weights = _back_substituted(last.columns, times(last.rotation[:, 0], length), last.steps)
    return problem.preconditioner(weights @ last.basis), xt.ones((), xt.int32)
