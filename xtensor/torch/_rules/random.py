"""Random ops. Each has a key of its own from PyTorch's generator, so it follows `torch.manual_seed`.

The numbers come from xtensor's samplers, so they are not the ones that PyTorch would have drawn.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._rules.checks import required
from xtensor.torch._rules.operands import cast, elementwise, widened, working_dtype
from xtensor.torch._rules.table import AtenCall, Operand, UnsupportedArguments, rule


def _uniform(call: AtenCall, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
    if call.dtype.kind != "f":
        raise UnsupportedArguments(f"It draws real floats, not {call.dtype}.")
    return xt.random.uniform(call.key, tuple(shape), call.dtype, low, high)


def _normal(call: AtenCall, shape: Sequence[int]) -> Tensor:
    return xt.random.normal(call.key, tuple(shape), working_dtype(call.dtype))


@rule("rand", random=True)
def _rand(call: AtenCall, size: Sequence[int], **options: object) -> Tensor:
    return _uniform(call, size)


@rule("rand_like", "uniform", random=True)
def _uniform_like(call: AtenCall, x: Tensor, low: float = 0.0, high: float = 1.0, **options: object) -> Tensor:
    return _uniform(call, x.shape, low, high)


@rule("randn", random=True)
def _randn(call: AtenCall, size: Sequence[int], **options: object) -> Tensor:
    return _normal(call, size)


@rule("randn_like", "normal_functional", random=True)
def _normal_like(call: AtenCall, x: Tensor, mean: float = 0.0, std: float = 1.0, **options: object) -> Tensor:
    return _normal(call, x.shape) * std + mean


@rule("normal", random=True)
def _normal_around(
    call: AtenCall, mean: Operand, std: Operand = 1.0, size: Sequence[int] | None = None, **options: object
) -> Tensor:
    mean = cast(mean, working_dtype(call.dtype))
    std = cast(std, xt.real(mean).dtype)
    std = required(call, std, std >= 0, "std must be zero or more, not {}")
    return _normal(call, xt.broadcast_shapes(mean.shape, std.shape) if size is None else size) * std + mean


def _integers(call: AtenCall, shape: Sequence[int], bounds: Sequence[int]) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return xt.random.randint(call.key, tuple(shape), low, high, xt.int64)


@rule("randint", random=True)
def _randint(call: AtenCall, *args: int, **options: object) -> Tensor:
    *bounds, size = args
    return _integers(call, size, bounds)  # type: ignore[arg-type]


@rule("randint_like", random=True)
def _randint_like(call: AtenCall, x: Tensor, *bounds: int, **options: object) -> Tensor:
    return _integers(call, x.shape, bounds)


@rule("random", random=True)
def _whole_numbers(call: AtenCall, x: Tensor, *bounds: int | None, **options: object) -> Tensor:
    """With no upper bound, they reach the largest integer up to which the dtype holds every one."""
    low, high = (0, None) if not bounds else (0, *bounds)[-2:]
    if high is None and x.dtype.kind == "f":
        high = round(2 / float(xt.finfo(x.dtype).eps)) + 1
    elif high is None:
        high = 2 if x.dtype is xt.bool_ else min(xt.iinfo(x.dtype).max + 1, xt.iinfo(xt.int64).max)
    return xt.random.randint(call.key, x.shape, low, high, xt.int64)


@rule("exponential", random=True)
def _exponential(call: AtenCall, x: Tensor, rate: float = 1.0, **options: object) -> Tensor:
    """No draw is zero, since samplers divide by these."""
    draws = xt.random.exponential(call.key, x.shape, working_dtype(call.dtype)) / rate
    return draws if math.isinf(rate) else xt.maximum(draws, float(xt.finfo(call.dtype).smallest_normal))


@rule("geometric", random=True)
def _geometric(call: AtenCall, x: Tensor, p: float, **options: object) -> Tensor:
    return xt.floor(xt.random.exponential(call.key, x.shape, xt.float64) / -xt.log1p(cast(-p, xt.float64))) + 1


@rule("cauchy", random=True)
def _cauchy(call: AtenCall, x: Tensor, median: float = 0.0, scale: float = 1.0, **options: object) -> Tensor:
    return xt.tan(math.pi * (xt.random.uniform(call.key, x.shape, xt.float64) - 0.5)) * scale + median


@rule("log_normal", random=True)
def _log_normal(call: AtenCall, x: Tensor, mean: float = 1.0, std: float = 2.0, **options: object) -> Tensor:
    return xt.exp(_normal_like(call, x, mean, std))


@rule("poisson", random=True)
def _poisson(call: AtenCall, rate: Tensor, generator: None = None) -> Tensor:
    return xt.random.poisson(call.key, widened(rate), dtype=xt.int64)


@rule("_standard_gamma", random=True)
def _gamma(call: AtenCall, shape: Tensor, generator: None = None) -> Tensor:
    draws = xt.random.gamma(call.key, widened(shape), dtype=working_dtype(call.dtype))
    return xt.maximum(draws, float(xt.finfo(call.dtype).smallest_normal))


@rule("multinomial", random=True)
def _multinomial(call: AtenCall, weights: Tensor, count: int, replacement: bool = False, **options: object) -> Tensor:
    weights = widened(weights)
    weights = required(call, weights, xt.isfinite(weights) & (weights >= 0), "A probability is {}")
    totals = xt.sum(weights, -1, keepdims=True)
    totals = required(call, totals, totals > 0, "The probabilities of a row add up to {}")
    logits = xt.log(xt.where(totals > 0, weights, 1))
    if replacement:
        return xt.random.categorical(call.key, logits, shape=(count, *weights.shape[:-1])).T
    # As in PyTorch, a row with too few positive weights goes on with the others.
    return xt.top_k(logits + xt.random.gumbel(call.key, logits.shape, logits.dtype), count)[1]


@rule("rrelu_with_noise_functional", random=True)
def _random_leaky_relu(
    call: AtenCall,
    x: Tensor,
    noise: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is the slope that each element had."""
    if not training:
        return xt.where(x > 0, widened(x), widened(x) * ((low + high) / 2)), noise
    slopes = xt.where(x <= 0, _uniform(call, x.shape, low, high), 1)
    return widened(x) * widened(slopes), slopes


@rule("randperm", random=True)
def _permutation(call: AtenCall, count: int, **options: object) -> Tensor:
    return xt.random.permutation(call.key, xt.arange(count, dtype=xt.int64))


@rule("bernoulli", random=True)
def _bernoulli(call: AtenCall, x: Tensor, p: Operand | None = None, **options: object) -> Tensor:
    chance = x if p is None else p
    chance = widened(chance) if isinstance(chance, Tensor) else cast(chance, xt.float32)
    return xt.random.bernoulli(call.key, chance, x.shape)


@rule("native_dropout", random=True)
def _dropout(call: AtenCall, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """An element's draw depends on its row-major position, however the tensor lies in memory."""
    if train is False:
        return x, xt.ones(x.shape, xt.bool_)
    kept = xt.random.bernoulli(call.key, cast(1 - p, xt.float32), x.shape)
    return _scaled_where_kept(call, x, kept, 0.0 if p == 1 else 1 / (1 - p)), kept


@rule("native_dropout_backward")
def _scaled_where_kept(call: AtenCall, x: Tensor, kept: Tensor, scale: float) -> Tensor:
    """PyTorch multiplies by the mask, so a dropped NaN stays."""

    def scaled(x: Tensor, kept: Tensor) -> Tensor:
        values = widened(x)
        return cast(values * xt.where(kept, cast(scale, values.dtype), 0), call.dtype)

    return elementwise(call, scaled, x, kept)


@rule("higher_order::run_and_save_rng_state", random=True, keeps_traced_types=False)
def _draw_and_save(call: AtenCall, op: object, *args: object, **kwargs: object) -> tuple[Tensor, object]:
    """A checkpoint draws the same numbers again from the state that this saves, which here is the op's key."""
    return call.key, call.delegate(op, call.traced, *args, **kwargs)


@rule("higher_order::run_with_rng_state")
def _draw_again(call: AtenCall, key: Tensor, op: object, *args: object, **kwargs: object) -> object:
    return dataclasses.replace(call, random_key=key).delegate(op, call.traced, *args, **kwargs)
