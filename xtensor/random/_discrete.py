"""Distributions over bools, integers and orderings."""

from __future__ import annotations

import bisect
import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.ir.checks import Requirement
from xtensor._core.context import as_library
from xtensor._core.lengths import at_most, varies
from xtensor._core.operands import as_tensor, default_dtype
from xtensor._core.tensor import Tensor, check_fits
from xtensor._ops.base import to_axis, to_integer
from xtensor._ops.checks import FINITE, checked
from xtensor._ops.primitives import broadcast, cast
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.random._continuous import gumbel_noise, is_fine, to_real, unit
from xtensor.random._keys import raw_bits, sample_shape, subkeys, to_dtype, to_key

_DOUBLE_WORD = dtypes.uint64.strong
_LOW_WORD = 2**32 - 1
_LARGE_LOGIT = 256  # adding noise to a larger one would round away much of the noise


def _at_least_float32(x: Tensor) -> Tensor:
    return cast(x, (x.dtype if x.dtype.kind == "f" else default_dtype("f")).accumulator.strong)


@fused("shape", "fine")
def _bernoulli(key: Tensor, p: Tensor, shape: Shape, fine: bool) -> Tensor:
    if not fine:
        return unit(key, shape, p.dtype) < p
    coarse, rest = unit(key, (2, *shape), p.dtype)
    return rest * float(dtypes.finfo(p.dtype).eps) < p - coarse


def bernoulli(key: Any, p: Any = 0.5, shape: Any = None, mode: str = "low") -> Tensor:
    """Bools that are True with probability `p`. `mode="high"` resolves a `p` below the dtype's epsilon."""
    name = "random.bernoulli"
    rule = Requirement(name, "ArgumentError", "p must be between 0 and 1, not {}", "Clip it with xt.clip.", ((0, 1),))
    p = checked(_at_least_float32(to_real(name, "p", p)), rule)
    return _bernoulli(to_key(name, key), p, sample_shape(name, shape, p.shape), is_fine(name, mode))


def _high_product(a: Tensor, b: Tensor) -> Tensor:
    """The upper half of the 128-bit product."""
    a1, a0, b1, b0 = a >> 32, a & _LOW_WORD, b >> 32, b & _LOW_WORD
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((middle & _LOW_WORD) + a0 * b1 >> 32)


@fused("shape")
def _between(key: Tensor, first: Tensor, last: Tensor, shape: Shape) -> Tensor:
    """Integers from `first` to `last`. Each uses twice its width in random bits, which leaves no measurable bias."""
    word = dtypes.sized("u", max(first.dtype.bits, 32))
    high, low = (cast(raw_bits(part, shape, word), _DOUBLE_WORD) for part in subkeys(key, (2,)))
    start = cast(first, _DOUBLE_WORD)
    count = cast(xt.maximum(first, last), _DOUBLE_WORD) - start + 1
    if word.bits == 32:
        return cast(start + (high << 32 | low) % count, first.dtype.strong)
    below = high * count
    carry = below + _high_product(low, count) < below
    offset = xt.where(count == 0, high, _high_product(high, count) + cast(carry, _DOUBLE_WORD))  # 0 stands for 2**64
    return cast(start + offset, first.dtype.strong)


def _inclusive_bound(name: str, bound: Any, beyond: int, dtype: DType) -> Tensor:
    """`bound - beyond` in `dtype`. It must fit."""
    if isinstance(bound, int):
        check_fits(name, bound - beyond, dtype)
        return cast(as_tensor(bound - beyond, name), dtype.strong)
    bound = as_tensor(bound, name)
    if bound.dtype.kind not in "iu":
        raise DTypeError(f"[{name}] The bounds must be integers, not {bound.dtype}.")
    bound = cast(bound, bound._value.type.dtype.strong)
    least, most = dtype.limits
    problem, fits = f"The bound {{}} does not fit {dtype}", ((least + beyond, most + beyond),)
    bound = checked(bound, Requirement(name, "ScalarOverflowError", problem, "Pass a wider dtype.", fits))
    return xt.where(bound > most, most, xt.where(bound <= least, least, cast(bound, dtype.strong) - beyond))


def randint(key: Any, shape: Any, minval: Any, maxval: Any, dtype: Any = None) -> Tensor:
    """Integers in [minval, maxval). The bounds broadcast to `shape`."""
    name = "random.randint"
    key, dtype = to_key(name, key), to_dtype(name, dtype, "iu")
    known = isinstance(minval, int) and isinstance(maxval, int)
    if known and minval >= maxval:
        raise ArgumentError(f"[{name}] The range [{minval}, {maxval}) is empty. maxval is excluded.")
    with as_library():
        first, last = _inclusive_bound(name, minval, 0, dtype), _inclusive_bound(name, maxval, 1, dtype)
        shape = sample_shape(name, shape, first.shape, last.shape)
        if not known:
            empty = Requirement(
                name, "ArgumentError", "No integer from minval={} is below maxval", "maxval is excluded."
            )
            first = checked(first, empty, xt.less(minval, maxval))
        return _between(key, first, last, shape)


def _checked_largest(logits: Tensor, axis: int) -> Tensor:
    """The largest logit of each row, which is NaN if any is."""
    problem = "The largest logit of a row is {}, so the row has no softmax"
    fix = "Leave a class unmasked in each row. xt.config.override(debug_nans=True) finds where a NaN begins."
    rule = Requirement("random.categorical", "ArgumentError", problem, fix, FINITE)
    return checked(xt.max(logits, axis, keepdims=True), rule, effectful=True)


def _check_unmasked(logits: Tensor, axis: int, needed: int) -> None:
    problem = f"A row has {{}} logits above -inf, but {needed} are drawn without replacement"
    fix = "Draw fewer, or use replace=True."
    rule = Requirement("random.categorical", "ArgumentError", problem, fix, ((needed, math.inf),))
    checked(xt.sum(logits != -math.inf, axis), rule, effectful=True)


def _less_largest(integers: Tensor, axis: int) -> Tensor:
    """Each row less its largest, in float64. The subtraction comes first, and is exact."""
    largest = xt.max(integers, axis, keepdims=True)
    return -cast(cast(largest, _DOUBLE_WORD) - cast(integers, _DOUBLE_WORD), dtypes.float64.strong)


def _ranked(logits: Tensor, noise: Tensor, axis: int) -> Tensor:
    """The indices that sort the exact sums, largest first. Rounding errors decide between sums that round alike."""
    total = logits + noise
    noise_kept = total - logits
    error = (logits - (total - noise_kept)) + (noise - noise_kept)
    by_error = xt.argsort(-error, axis=axis)
    by_total = xt.argsort(-xt.take_along_axis(total, by_error, axis=axis, mode="clip"), axis=axis)
    return xt.take_along_axis(by_error, by_total, axis=axis, mode="clip")


@fused("axis", "shape", "replace", "fine")
def _categorical(key: Tensor, logits: Tensor, axis: int, shape: Shape, replace: bool, fine: bool) -> Tensor:
    leading = len(shape) - (logits.ndim - 1)
    position = leading + axis
    full = (*shape[:position], logits.shape[axis], *shape[position:])
    floats = _at_least_float32(xt.stop_gradient(logits))
    logits = floats if logits.dtype.kind == "f" else _less_largest(logits, axis)
    largest = _checked_largest(logits, axis)
    noise = cast(gumbel_noise(key, full if replace else full[leading:], floats.dtype, fine), logits.dtype.strong)
    if replace:
        return xt.argmax(noise + (logits - xt.where(abs(largest) > _LARGE_LOGIT, largest, 0)), axis=position)
    draws = math.prod(shape[:leading])
    _check_unmasked(logits, axis, draws)
    return xt.reshape(xt.moveaxis(_ranked(logits, noise, axis), axis, 0)[:draws], shape)


def categorical(
    key: Any, logits: Any, axis: int = -1, shape: Any = None, replace: bool = True, mode: str | None = None
) -> Tensor:
    """Indices along `axis`, with probabilities `softmax(logits)`. `shape` ends with the other axes of `logits`."""
    name = "random.categorical"
    logits = to_real(name, "logits", logits)
    axis = to_axis(name, axis, logits.ndim)
    batch = logits.shape[:axis] + logits.shape[axis + 1 :]
    shape = sample_shape(name, shape, batch)
    _check_population(name, logits.shape[axis], math.prod(shape[: len(shape) - len(batch)]), replace)
    return _categorical(to_key(name, key), logits, axis, shape, bool(replace), is_fine(name, mode))


def _check_population(name: str, population: int, draws: int, replace: bool) -> None:
    if not population:
        raise ShapeError(f"[{name}] There is nothing to choose from: the axis is empty.")
    if not replace and draws > population:
        raise ShapeError(f"[{name}] {draws} draws need more than {population} items. Draw fewer, or use replace=True.")


def _rounds_of_sorting(count: int) -> int:
    def rounds(count: int) -> int:
        return math.ceil(3 * math.log(max(1, count)) / math.log(_LOW_WORD))

    if not varies(count):
        return rounds(count)
    counts = range(at_most(count) + 1)
    firsts = [bisect.bisect_right(counts, done, key=rounds) for done in range(rounds(counts[-1]))]
    return sum(count >= first for first in firsts)


@fused("shape", "axis")
def _order(key: Tensor, shape: Shape, axis: int) -> Tensor:
    """Sorts by random words, often enough that ties leave no trace."""
    lengths = tuple(n if other == axis else 1 for other, n in enumerate(shape))
    order = broadcast(xt.reshape(xt.arange(shape[axis]), lengths), shape)
    for repeat in range(_rounds_of_sorting(math.prod(shape))):
        key, part = subkeys(key, (2,))
        ranks = xt.argsort(raw_bits(part, shape, dtypes.uint32), axis=axis)
        order = xt.take_along_axis(order, ranks, axis=axis, mode="clip") if repeat else ranks
    return order


def _population(name: str, x: Any, axis: Any) -> tuple[Tensor | None, int, int]:
    """The items (None for a range), their axis, and their number."""
    items = as_tensor(x, name)
    axis = to_axis(name, axis, items.ndim or 1)
    if items.ndim:
        return items, axis, items.shape[axis]
    return None, axis, sample_shape(name, to_integer(name, "A count", x))[0]


def permutation(key: Any, x: Any, axis: int = 0, independent: bool = False) -> Tensor:
    """`x` shuffled along `axis`, or `arange(x)` for an integer. With `independent`, each lane has its own order."""
    name = "random.permutation"
    key = to_key(name, key)
    items, axis, count = _population(name, x, axis)
    if items is not None and independent:
        return xt.take_along_axis(items, _order(key, items.shape, axis), axis=axis, mode="clip")
    order = _order(key, (count,), 0)
    return order if items is None else xt.take(items, order, axis=axis, mode="clip")


@fused("shape", "replace", "fine")
def _weighted(key: Tensor, p: Tensor, shape: Shape, replace: bool, fine: bool) -> Tensor:
    p = _at_least_float32(xt.stop_gradient(p))
    if not replace:
        return _categorical(key, xt.log(p), 0, shape, False, fine)
    wide = cast(p, dtypes.float64.strong)  # in float32, small weights vanish from a long sum
    largest = xt.max(wide)
    is_extreme = (largest < 1e-200) | (largest > 1e200)  # the sum would be too coarse, or overflow
    totals = xt.cumulative_sum(wide / xt.where(is_extreme, largest, 1))
    return xt.searchsorted(totals, totals[-1] * (1 - unit(key, shape, dtypes.float64)))


def _checked_weights(name: str, p: Tensor, needed: int) -> Tensor:
    """`p`, made to depend on both checks so that neither is dropped as dead code."""
    with as_library():
        fix = "Pass weights such as a softmax gives."
        improper = Requirement(
            name, "ArgumentError", "The weights in p must be finite and not negative, unlike {}", fix
        )
        p = checked(xt.stop_gradient(p), improper, xt.isfinite(p) & (p >= 0))
        problem = f"p has {{}} positive weights, but this needs {needed}"
        count = checked(xt.sum(p > 0), Requirement(name, "ArgumentError", problem, fix, ((needed, math.inf),)))
        return xt.where(count < 0, 0, p)


def choice(
    key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, axis: int = 0, mode: str | None = None
) -> Tensor:
    """Draws from `a` along `axis`, or from `arange(a)` for an integer, in proportion to the weights `p`."""
    name = "random.choice"
    key, shape, fine = to_key(name, key), sample_shape(name, shape), is_fine(name, mode)
    items, axis, count = _population(name, a, axis)
    _check_population(name, count, math.prod(shape), replace)
    if p is not None:
        p = to_real(name, "p", p)
        if p.shape != (count,):
            raise ShapeError(f"[{name}] p needs one weight for each of {count} items, but has shape {p.shape}.")
        p = _checked_weights(name, p, 1 if replace else math.prod(shape))
        picks = _weighted(key, p, shape, bool(replace), fine)
    elif replace:
        picks = randint(key, shape, 0, count)
    else:
        picks = xt.reshape(_order(key, (count,), 0)[: math.prod(shape)], shape)
    return picks if items is None else items[(slice(None),) * axis + (picks,)]
