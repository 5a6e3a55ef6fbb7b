"""Linear algebra and Fourier transforms.

A kernel gives the exact answer for a matrix within `_backward_error` of the operand. Each tolerance is how far that
error can move a result. It is infinite where the operand does not determine the result: for a matrix that is singular
to working precision, or for the vectors of a repeated eigenvalue.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import Shape
from lowering.ir.graph import Params
from xtensor._reference.table import Table, ulp, widened

reference = Table()

_ANCHOR_SHARE = 0.9  # a vector's anchor is its first element with this share of its largest magnitude
_TILT = 2.0**-10  # the weight of the imaginary part in the order of eigenvalues

_Results = Sequence[Any]  # for each result of an op on one matrix, an array or a number that fills it


def _register(
    op: str,
    shapes: Callable[..., Sequence[Shape]],
    evaluate: Callable[..., _Results],
    bounds: Callable[..., _Results],
    read: Callable[..., np.ndarray] = lambda a, **_: a,
    kinds: str = "=",
) -> None:
    """Registers an op on stacks of matrices, from functions of one finite, non-empty matrix in 64 bits.

    `read` gives the matrix that the op sees, such as one triangle of its operand. `shapes` gives the results' shapes
    from that matrix's. `kinds` has a letter for each result: real ("f"), complex ("c") or like the operand ("=").
    """

    def for_each_matrix(
        function: Callable[..., _Results], fill: complex, operands: Sequence[np.ndarray], params: Params
    ) -> list[np.ndarray]:
        """The results stay at `fill` for a matrix that is not finite, or for which `function` fails."""
        leading = operands[0].shape[:-2]
        result_shapes = shapes(*operands[0].shape[-2:], *operands[1:], **params)
        results = [np.full(leading + shape, fill) for shape in result_shapes]
        for index in np.ndindex(leading):
            a, *others = (widened(x[index]) for x in operands)
            a = read(a, **params)
            if np.isfinite(a).all():
                with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                    for result, found in zip(results, function(a, *others, **params)):
                        result[index] = found
        return results

    def tolerance(expected: np.ndarray | list[np.ndarray], *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
        eps = float(np.finfo(operands[0].dtype).eps)

        def bounded(a: np.ndarray, *others: np.ndarray, **params: Any) -> _Results:
            return bounds(_backward_error(a, eps), a, *others, **params) if a.size else []

        results = expected if isinstance(expected, list | tuple) else [expected]
        return list(map(_with_rounding, for_each_matrix(bounded, 0.0, operands, params), results))

    @reference(op, tolerance)
    def evaluate_stack(*operands: np.ndarray, **params: Any) -> list[np.ndarray]:
        results = for_each_matrix(evaluate, complex(math.nan, math.nan), operands, params)
        is_complex = operands[0].dtype.kind == "c"
        return [x if kind == "c" or (kind == "=" and is_complex) else x.real for x, kind in zip(results, kinds)]


def _with_rounding(bound: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Adds the rounding of the result. A result that the bound lets reach the largest float may overflow."""
    may_overflow = (bound > 0) & (abs(widened(expected)) + bound > np.finfo(expected.dtype).max)
    return np.where(np.isnan(bound) | may_overflow, np.inf, bound) + 4 * ulp(expected)


def _backward_error(a: np.ndarray, eps: float) -> float:
    """Returns the change of `a` that a kernel's rounding may amount to, relative to the 2-norm of `a`."""
    return 8 * max(a.shape) * eps


def _amplified(error: float, a: np.ndarray) -> float:
    """The relative error of a result that is as sensitive as the inverse of `a`."""
    amplified = error * np.linalg.cond(a)
    return 2 * amplified if amplified < 0.5 else math.inf


def _anchors(v: np.ndarray) -> np.ndarray:
    """Returns the anchor of each column."""
    is_large = abs(v) >= _ANCHOR_SHARE * abs(v).max(axis=0)
    return v[np.argmax(is_large, axis=0), np.arange(v.shape[1])]


def _phases(v: np.ndarray) -> np.ndarray:
    """Returns for each column the unit factor that makes its anchor real and positive."""
    return np.conj(np.sign(_anchors(v))) if v.size else np.ones(v.shape[1])


def _vector_bounds(v: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Returns the tolerance of each unit column, which is within `errors` before its anchor is made positive."""
    peak = abs(v).max(axis=0)
    near_threshold = abs(abs(v) - _ANCHOR_SHARE * peak) <= 2 * errors
    anchor_may_change = near_threshold.any(axis=0) & (len(v) > 1)
    anchored = errors * (1 + 2 * peak / abs(_anchors(v)))
    return np.where(anchor_may_change | ~(errors < 0.5), np.inf, anchored)


def _gaps(w: np.ndarray) -> np.ndarray:
    """Returns the distance from each eigenvalue or singular value to the nearest other."""
    others = ~np.eye(len(w), dtype=bool)
    return np.min(abs(w[:, None] - w), axis=1, where=others, initial=np.inf)


def _with_completion(errors: np.ndarray, width: int) -> np.ndarray:
    """Adds the errors of the columns that complete a basis. One such column is determined, but several are not."""
    extra = width - len(errors)
    return np.append(errors, [errors.max() if extra == 1 else np.inf] * extra)


def _hermitian(a: np.ndarray, **_: object) -> np.ndarray:
    below = np.tril(a, -1)
    return below + below.conj().T + np.diag(a.diagonal().real)


def _triangle(a: np.ndarray, lower: bool, unit: bool) -> np.ndarray:
    if not unit:
        return np.tril(a) if lower else np.triu(a)
    off_diagonal = np.tril(a, -1) if lower else np.triu(a, 1)
    return off_diagonal + np.eye(len(a))


def _into_range(a: np.ndarray) -> float:
    """A power of two that keeps the reciprocals of the pivots of a float64 matrix from overflowing, or underflowing."""
    peak = abs(a).max(initial=0)
    if peak < 2.0**-800:
        return 2.0**200
    return 2.0**-50 if peak > 2.0**970 else 1.0


def _slogdet(a: np.ndarray) -> _Results:
    sign, log = np.linalg.slogdet(a * _into_range(a))
    return [sign, log - len(a) * math.log(_into_range(a))]


def _solve(a: np.ndarray, b: np.ndarray, **_: object) -> _Results:
    finite = np.isfinite(b).all(axis=0)
    b = np.where(finite, b, 0)
    x = np.linalg.solve(a * _into_range(a), b * _into_range(b)) * (_into_range(a) / _into_range(b))
    return [np.where(finite, x, complex(math.nan, math.nan))]


def _solve_bounds(error: float, a: np.ndarray, b: np.ndarray, **_: object) -> _Results:
    relative = _amplified(error, a)
    if relative == math.inf:
        return [math.inf]
    (x,) = _solve(a, b)
    bound = relative * math.sqrt(len(a)) * abs(x).max(axis=0)
    return [np.nan_to_num(bound, posinf=math.inf)]


def _det_bounds(error: float, a: np.ndarray) -> _Results:
    s = np.linalg.svdvals(a)
    shift = error * s[0]
    logs = np.log(s + shift)
    largest = np.exp(logs.sum())
    rounding = (error + np.finfo(float).eps * abs(logs).sum()) * largest if largest else 0
    relative = min(np.nansum(shift / (s + shift)), 1)
    return [largest * relative * 2 + rounding]


def _slogdet_bounds(error: float, a: np.ndarray) -> _Results:
    relative = len(a) * _amplified(error, a)
    logs = abs(np.log(np.linalg.svdvals(a))).sum()
    return [relative if a.dtype.kind == "c" or relative == math.inf else 0, relative + error * logs]


def _cholesky(a: np.ndarray) -> _Results:
    factor = np.linalg.cholesky(a)
    return [factor] if np.isfinite(factor).all() else []


def _cholesky_bounds(error: float, a: np.ndarray) -> _Results:
    w = np.linalg.eigvalsh(a)
    if w[0] < -error * abs(w).max():
        return [0]
    if _amplified(error, a) == math.inf:
        return [math.inf]
    return [error * w[-1] / np.sqrt(w[0])]


def _qr(a: np.ndarray, complete: bool) -> _Results:
    q, r = np.linalg.qr(a * _into_range(a), mode="complete" if complete else "reduced")
    signs = np.sign(r.diagonal())
    phases = np.append(np.where(signs == 0, 1, signs), _phases(q[:, len(signs) :]))
    return [q * phases, r * phases.conj()[:, None] / _into_range(a)]


def _qr_bounds(error: float, a: np.ndarray, complete: bool) -> _Results:
    k = min(a.shape)
    q, _ = _qr(a, complete)
    relative = _amplified(error, a[:, :k])
    further = _vector_bounds(q, _with_completion(np.full(k, relative), q.shape[1]))[k:]
    return [np.append([relative] * k, further), relative * np.linalg.norm(a, 2)]


def _eigh(a: np.ndarray, **_: object) -> _Results:
    w, v = np.linalg.eigh(a)
    return [w, v * _phases(v)]


def _eigh_bounds(error: float, a: np.ndarray, **_: object) -> _Results:
    w, v = _eigh(a)
    shift = error * abs(w).max()
    return [shift, _vector_bounds(v, error + shift / _gaps(w))]


def _eig(a: np.ndarray, **_: object) -> _Results:
    w, v = np.linalg.eig(a)
    order = np.argsort(w.real + _TILT * w.imag, kind="stable")
    return [w[order], (v * _phases(v))[:, order]]


def _eig_bounds(error: float, a: np.ndarray, **_: object) -> _Results:
    w, v = _eig(a)
    condition = np.linalg.cond(v)
    shift = error * np.linalg.norm(a, 2) * condition
    key = w.real + _TILT * w.imag
    rivals = abs(key[:, None] - key) <= 2 * shift  # of two such eigenvalues, either may come first
    sizes = np.append(abs(a).max(axis=0), abs(a).max(axis=1))
    imbalance = sizes.max() / sizes.min()  # geev works on a rescaled matrix, and scales its vectors' errors back
    vector_errors = (error + shift * condition / _gaps(w)) * imbalance
    vector_errors = np.where(rivals.sum(axis=1) > 1, np.inf, vector_errors)
    furthest_rival = np.where(rivals, abs(w[:, None] - w), 0).max(axis=1)
    return [shift + furthest_rival, _vector_bounds(v, vector_errors)]


def _svd(a: np.ndarray, vectors: bool, full: bool) -> _Results:
    u, s, vh = np.linalg.svd(a, full_matrices=full)
    v = vh.conj().T
    left_phases = _phases(u)
    right_phases = np.append(left_phases[: len(s)], _phases(v[:, len(s) :]))
    return [s, u * left_phases, (v * right_phases).conj().T]


def _svd_bounds(error: float, a: np.ndarray, vectors: bool, full: bool) -> _Results:
    s, u, vh = _svd(a, vectors, full)
    errors = error + error * s[0] / np.minimum(_gaps(s), s)
    left = _vector_bounds(u, _with_completion(errors, u.shape[1]))
    further = _vector_bounds(vh.T, _with_completion(errors, len(vh)))[len(s) :]
    return [error * s[0], left, np.append(left[: len(s)], further)[:, None]]


def _system_shapes(m: int, n: int, b: np.ndarray, **_: object) -> list[Shape]:
    return [b.shape[-2:]]


def _spectrum_shapes(m: int, n: int, vectors: bool) -> list[Shape]:
    return [(n,), (n, n)] if vectors else [(n,)]


def _qr_shapes(m: int, n: int, complete: bool) -> list[Shape]:
    k = m if complete else min(m, n)
    return [(m, k), (k, n)]


def _svd_shapes(m: int, n: int, vectors: bool, full: bool) -> list[Shape]:
    k = min(m, n)
    if not vectors:
        return [(k,)]
    if full:
        return [(k,), (m, m), (n, n)]
    return [(k,), (m, k), (k, n)]


def _eliminated(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Factors `a`. Returns the packed factors, the pivots, and the least lead of any pivot over the runner-up."""
    lu = a.copy()
    pivots = np.zeros(len(a))
    lead = math.inf
    for k in range(len(a)):
        sizes = abs(lu[k:, k].real) + abs(lu[k:, k].imag)
        pivots[k] = row = k + int(np.argmax(sizes))
        lead = min(lead, np.diff(np.sort(sizes)[-2:]).min(initial=math.inf))
        lu[[k, row]] = lu[[row, k]]
        rest = slice(k + 1, None)
        lu[rest, k] /= lu[k, k] if lu[k, k] != 0 else 1
        lu[rest, rest] -= np.outer(lu[rest, k], lu[k, rest])
    return lu, pivots, lead


def _lu(a: np.ndarray) -> _Results:
    lu, pivots, _ = _eliminated(a)
    return [lu, pivots]


def _lu_bounds(error: float, a: np.ndarray) -> _Results:
    lu, _, lead = _eliminated(a)
    amplified = _amplified(error, a)
    size = abs(np.triu(lu)).max()
    if lead > 4 * amplified * size:
        is_lower = np.tri(len(a), k=-1)
        return [amplified * np.where(is_lower, 1, size), 0]
    return [math.inf, math.inf]  # rounding may change the pivots


_register("lu", lambda m, n: [(n, n), (n,)], _lu, _lu_bounds, kinds="=f")
_register("solve", _system_shapes, _solve, _solve_bounds, lambda a, transposed: a.T if transposed else a)
_register("triangular_solve", _system_shapes, _solve, _solve_bounds, _triangle)
_register("det", lambda m, n: [()], lambda a: [np.linalg.det(a)], _det_bounds)
_register("slogdet", lambda m, n: [(), ()], _slogdet, _slogdet_bounds, kinds="=f")
_register("cholesky", lambda m, n: [(n, n)], _cholesky, _cholesky_bounds, _hermitian)
_register("qr", _qr_shapes, _qr, _qr_bounds, kinds="==")
_register("eigh", _spectrum_shapes, _eigh, _eigh_bounds, _hermitian, kinds="f=")
_register("eig", _spectrum_shapes, _eig, _eig_bounds, kinds="cc")
_register("svd", _svd_shapes, _svd, _svd_bounds, kinds="f==")


def _fft_tolerance(expected: np.ndarray, x: np.ndarray, kind: str, lengths: Shape) -> np.ndarray:
    """Which results an infinity phases into NaN depends on how the length is factored."""
    count = math.prod(lengths)
    info = np.finfo(x.dtype)
    with np.errstate(over="ignore"):
        total = 2 * abs(widened(x)).sum(axis=tuple(range(-len(lengths), 0)), keepdims=True)
    error_per_level = float(info.eps) * total + count * float(info.smallest_subnormal)
    bound = 4 * math.log2(2 * count) * error_per_level
    if kind.startswith("i"):  # an inverse transform divides by the count
        bound = bound / count
    allowed = np.where(total < info.max, bound, np.inf) + 4 * ulp(expected)
    return allowed if kind == "irfft" else np.where(np.isnan(total), np.nan, allowed)


@reference("fft", _fft_tolerance)
def _fft(x: np.ndarray, kind: str, lengths: Shape) -> np.ndarray:
    return getattr(np.fft, kind + "n")(widened(x), s=lengths, axes=range(-len(lengths), 0))
