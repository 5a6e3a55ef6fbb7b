"""Linear algebra and Fourier transforms.

A kernel gives the exact answer for a matrix within `_backward_error` of the operand. Each tolerance is how far that
can move a result, and is infinite where the operand does not determine it: for a matrix that is singular to working
precision, or the vectors of a repeated eigenvalue.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import Shape
from xtensor._reference.table import Table, ulp, widened

reference = Table()

_ANCHOR_SHARE = 0.9
_TILT = 2.0**-10

Arrays = Sequence[Any]


def _register(
    op: str,
    shapes: Callable[..., Sequence[Shape]],
    evaluate: Callable[..., Arrays],
    bounds: Callable[..., Arrays],
    read: Callable[..., np.ndarray] = lambda a, **_: a,
    kinds: str = "=",
) -> None:
    """Extends functions of one finite, non-empty matrix in 64 bits, as `read` sees it, to stacks of any kind.

    `kinds` has a letter for each result, which is real ("f"), complex ("c") or like the operand ("=").
    """

    def each(function: Callable[..., Arrays], fill: Any, operands: Arrays, params: Any) -> list[np.ndarray]:
        leading = operands[0].shape[:-2]
        results = [np.full(leading + shape, fill) for shape in shapes(*operands[0].shape[-2:], *operands[1:], **params)]
        for index in np.ndindex(leading):
            a, *others = (widened(x[index]) for x in operands)
            a = read(a, **params)
            if np.isfinite(a).all():
                with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                    for result, found in zip(results, function(a, *others, **params)):
                        result[index] = found
        return results

    def tolerance(expected: Any, *operands: np.ndarray, **params: Any) -> Any:
        eps = float(np.finfo(operands[0].dtype).eps)

        def bounded(a: np.ndarray, *others: np.ndarray, **params: Any) -> Arrays:
            return bounds(_backward_error(a, eps), a, *others, **params) if a.size else []

        results = expected if isinstance(expected, list | tuple) else [expected]
        return list(map(_with_rounding, each(bounded, 0.0, operands, params), results))

    @reference(op, tolerance)
    def evaluate_stack(*operands: np.ndarray, **params: Any) -> Any:
        results = each(evaluate, complex(math.nan, math.nan), operands, params)
        is_complex = operands[0].dtype.kind == "c"
        return [x if kind == "c" or (kind == "=" and is_complex) else x.real for x, kind in zip(results, kinds)]


def _with_rounding(bound: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A result that the bound lets reach the largest float may overflow."""
    open_ended = np.isnan(bound) | ((bound > 0) & (abs(widened(expected)) + bound > np.finfo(expected.dtype).max))
    return np.where(open_ended, np.inf, bound) + 4 * ulp(expected)


def _backward_error(a: np.ndarray, eps: float) -> float:
    """Relative to the 2-norm."""
    return 8 * max(a.shape) * eps


def _amplified(error: float, a: np.ndarray) -> float:
    """The relative error of a result that is as sensitive as the inverse of `a`."""
    amplified = error * np.linalg.cond(a)
    return 2 * amplified if amplified < 0.5 else math.inf


def _anchors(v: np.ndarray) -> np.ndarray:
    return v[np.argmax(abs(v) >= _ANCHOR_SHARE * abs(v).max(axis=0), axis=0), np.arange(v.shape[1])]


def _turns(v: np.ndarray) -> np.ndarray:
    return np.conj(np.sign(_anchors(v))) if v.size else np.ones(v.shape[1])


def _vector_bounds(v: np.ndarray, errors: Any) -> np.ndarray:
    """For unit columns that are within `errors` before they are anchored."""
    peak = abs(v).max(axis=0)
    undecided = (abs(abs(v) - _ANCHOR_SHARE * peak) <= 2 * errors).any(axis=0) & (len(v) > 1)
    return np.where(undecided | ~(errors < 0.5), np.inf, errors * (1 + 2 * peak / abs(_anchors(v))))


def _gaps(w: np.ndarray) -> np.ndarray:
    return np.min(abs(w[:, None] - w), axis=1, where=~np.eye(len(w), dtype=bool), initial=np.inf)


def _with_completion(errors: np.ndarray, width: int) -> np.ndarray:
    """One further column is determined by the others, but several are not."""
    extra = width - len(errors)
    return np.append(errors, [errors.max() if extra == 1 else np.inf] * extra)


def _hermitian(a: np.ndarray, **_: Any) -> np.ndarray:
    return np.tril(a, -1) + np.tril(a, -1).conj().T + np.diag(a.diagonal().real)


def _triangle(a: np.ndarray, lower: bool, unit: bool) -> np.ndarray:
    part = np.tril(a, -unit) if lower else np.triu(a, +unit)
    return part + np.eye(len(a)) if unit else part


def _into_range(a: np.ndarray) -> float:
    """A power of two that keeps the reciprocals of the pivots of a float64 matrix from overflowing, or underflowing."""
    peak = abs(a).max(initial=0)
    return 2.0**200 if peak < 2.0**-800 else 2.0**-50 if peak > 2.0**970 else 1.0


def _slogdet(a: np.ndarray) -> Arrays:
    sign, log = np.linalg.slogdet(a * _into_range(a))
    return [sign, log - len(a) * math.log(_into_range(a))]


def _solve(a: np.ndarray, b: np.ndarray, **_: Any) -> Arrays:
    finite = np.isfinite(b).all(axis=0)
    b = np.where(finite, b, 0)
    x = np.linalg.solve(a * _into_range(a), b * _into_range(b)) * (_into_range(a) / _into_range(b))
    return [np.where(finite, x, complex(math.nan, math.nan))]


def _solve_bounds(error: float, a: np.ndarray, b: np.ndarray, **_: Any) -> Arrays:
    relative = _amplified(error, a)
    if relative == math.inf:
        return [math.inf]
    return [np.nan_to_num(relative * math.sqrt(len(a)) * abs(_solve(a, b)[0]).max(axis=0), posinf=math.inf)]


def _det_bounds(error: float, a: np.ndarray) -> Arrays:
    s = np.linalg.svdvals(a)
    logs = np.log(s + error * s[0])
    largest = np.exp(logs.sum())
    rounding = (error + np.finfo(float).eps * abs(logs).sum()) * largest if largest else 0
    return [largest * min(np.nansum(error * s[0] / (s + error * s[0])), 1) * 2 + rounding]


def _slogdet_bounds(error: float, a: np.ndarray) -> Arrays:
    relative = len(a) * _amplified(error, a)
    logs = abs(np.log(np.linalg.svdvals(a))).sum()
    return [relative if a.dtype.kind == "c" or relative == math.inf else 0, relative + error * logs]


def _cholesky(a: np.ndarray) -> Arrays:
    factor = np.linalg.cholesky(a)
    return [factor] if np.isfinite(factor).all() else []


def _cholesky_bounds(error: float, a: np.ndarray) -> Arrays:
    w = np.linalg.eigvalsh(a)
    if w[0] < -error * abs(w).max():
        return [0]
    return [error * w[-1] / np.sqrt(w[0]) if _amplified(error, a) < math.inf else math.inf]


def _qr(a: np.ndarray, complete: bool) -> Arrays:
    q, r = np.linalg.qr(a * _into_range(a), mode="complete" if complete else "reduced")
    signs = np.sign(r.diagonal())
    turns = np.append(np.where(signs == 0, 1, signs), _turns(q[:, len(signs) :]))
    return [q * turns, r * turns.conj()[:, None] / _into_range(a)]


def _qr_bounds(error: float, a: np.ndarray, complete: bool) -> Arrays:
    k, q = min(a.shape), _qr(a, complete)[0]
    relative = _amplified(error, a[:, :k])
    further = _vector_bounds(q, _with_completion(np.full(k, relative), q.shape[1]))[k:]
    return [np.append([relative] * k, further), relative * np.linalg.norm(a, 2)]


def _eigh(a: np.ndarray, **_: Any) -> Arrays:
    w, v = np.linalg.eigh(a)
    return [w, v * _turns(v)]


def _eigh_bounds(error: float, a: np.ndarray, **_: Any) -> Arrays:
    w, v = _eigh(a)
    shift = error * abs(w).max()
    return [shift, _vector_bounds(v, error + shift / _gaps(w))]


def _eig(a: np.ndarray, **_: Any) -> Arrays:
    w, v = np.linalg.eig(a)
    order = np.argsort(w.real + _TILT * w.imag, kind="stable")
    return [w[order], (v * _turns(v))[:, order]]


def _eig_bounds(error: float, a: np.ndarray, **_: Any) -> Arrays:
    w, v = _eig(a)
    condition = np.linalg.cond(v)
    shift = error * np.linalg.norm(a, 2) * condition
    key = w.real + _TILT * w.imag
    rivals = abs(key[:, None] - key) <= 2 * shift  # either may come first
    sizes = np.append(abs(a).max(axis=0), abs(a).max(axis=1))
    imbalance = sizes.max() / sizes.min()  # geev works on a rescaled matrix, and scales its vectors' errors back
    errors = np.where(rivals.sum(axis=1) > 1, np.inf, (error + shift * condition / _gaps(w)) * imbalance)
    return [shift + np.where(rivals, abs(w[:, None] - w), 0).max(axis=1), _vector_bounds(v, errors)]


def _svd(a: np.ndarray, vectors: bool, full: bool) -> Arrays:
    u, s, vh = np.linalg.svd(a, full_matrices=full)
    v, turns = vh.conj().T, _turns(u)
    return [s, u * turns, (v * np.append(turns[: len(s)], _turns(v[:, len(s) :]))).conj().T]


def _svd_bounds(error: float, a: np.ndarray, vectors: bool, full: bool) -> Arrays:
    s, u, vh = _svd(a, vectors, full)
    errors = error + error * s[0] / np.minimum(_gaps(s), s)
    left = _vector_bounds(u, _with_completion(errors, u.shape[1]))
    further = _vector_bounds(vh.T, _with_completion(errors, len(vh)))[len(s) :]
    return [error * s[0], left, np.append(left[: len(s)], further)[:, None]]


def _system_shapes(m: int, n: int, b: np.ndarray, **_: Any) -> list[Shape]:
    return [b.shape[-2:]]


def _spectrum_shapes(m: int, n: int, vectors: bool) -> list[Shape]:
    return [(n,), (n, n)] if vectors else [(n,)]


def _qr_shapes(m: int, n: int, complete: bool) -> list[Shape]:
    return [(m, m), (m, n)] if complete else [(m, min(m, n)), (min(m, n), n)]


def _svd_shapes(m: int, n: int, vectors: bool, full: bool) -> list[Shape]:
    k = min(m, n)
    return [(k,), *([(m, m), (n, n)] if full else [(m, k), (k, n)]) * vectors]


def _eliminated(a: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The packed factors, the pivots, and the least lead of a pivot over its rivals."""
    lu, pivots, lead = a.copy(), np.zeros(len(a)), math.inf
    for k in range(len(a)):
        sizes = abs(lu[k:, k].real) + abs(lu[k:, k].imag)
        pivots[k] = row = k + int(np.argmax(sizes))
        lead = min(lead, np.diff(np.sort(sizes)[-2:]).min(initial=math.inf))
        lu[[k, row]] = lu[[row, k]]
        lu[k + 1 :, k] /= lu[k, k] or 1
        lu[k + 1 :, k + 1 :] -= np.outer(lu[k + 1 :, k], lu[k, k + 1 :])
    return lu, pivots, lead


def _lu_bounds(error: float, a: np.ndarray) -> Arrays:
    (lu, _, lead), amplified = _eliminated(a), _amplified(error, a)
    size = abs(np.triu(lu)).max()
    return [amplified * np.where(np.tri(len(a), k=-1), 1, size), 0] if lead > 4 * amplified * size else [math.inf] * 2


_register("lu", lambda m, n: [(n, n), (n,)], lambda a: _eliminated(a)[:2], _lu_bounds, kinds="=f")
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
    """Which results an infinity turns into NaN depends on how the length is factored."""
    count, info = math.prod(lengths), np.finfo(x.dtype)
    with np.errstate(over="ignore"):
        total = 2 * abs(widened(x)).sum(axis=tuple(range(-len(lengths), 0)), keepdims=True)
    bound = 4 * math.log2(2 * count) * (float(info.eps) * total + count * float(info.smallest_subnormal))
    allowed = np.where(total < info.max, bound / (count if kind.startswith("i") else 1), np.inf) + 4 * ulp(expected)
    return allowed if kind == "irfft" else np.where(np.isnan(total), np.nan, allowed)


@reference("fft", _fft_tolerance)
def _fft(x: np.ndarray, kind: str, lengths: Shape) -> np.ndarray:
    return getattr(np.fft, kind + "n")(widened(x), s=lengths, axes=range(-len(lengths), 0))
