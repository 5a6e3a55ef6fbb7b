"""The inputs of each cell. They depend only on its name and come from exact ops, so all machines agree on them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType
from xtensor._reference.casts import cast, complex_from
from xtensor._reference.samples.sample import Sample

_RANDOM = 32  # elements are drawn inside the sample's domain, and as many over the dtype's whole range
_MOST_COMBINATIONS = 1225  # enough for every pair of real edge values
_EDGE_SHARES = (0.1, 0.4, 1.0)  # for each round of mixed arguments, the share of elements that are edge values


def edge_values(dtype: DType) -> np.ndarray:
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = dtype.limits
        picks = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, high - 1, high, -1, -2, -7, low + 1, low]
        return np.array([n for n in picks if low <= n <= high], dtype.dtype)
    part = dtype.component
    info = dtypes.finfo(part)
    least, normal, eps, most = map(float, (info.smallest_subnormal, info.smallest_normal, info.eps, info.max))
    sizes = [0.0, least, 0.5, 1.0, 3.0, most, np.inf, normal * 0.75]
    if dtype.kind == "f":
        sizes += [normal, eps, 0.1, 1 + eps, 1.5, 2.5, 49.0, 1 / eps, most / 2]
    real = cast(np.array([*sizes, *[-x for x in sizes], np.nan]), part)
    if dtype.kind == "f":
        return real
    return complex_from(np.repeat(real, len(real)), np.tile(real, len(real)))


def _over_the_range(dtype: DType, generator: np.random.Generator) -> np.ndarray:
    if dtype.kind in "biu":
        return generator.integers(*dtype.limits, _RANDOM, dtype.dtype, endpoint=True)
    if dtype.kind == "c":
        return complex_from(*(_over_the_range(dtype.component, generator) for _ in range(2)))
    info = dtypes.finfo(dtype)
    exponents = generator.integers(info.minexp - info.nmant, info.maxexp, _RANDOM)
    return cast(np.ldexp(generator.random(_RANDOM) * 2 - 1, exponents), dtype)


def _placed(x: np.ndarray, *placements: tuple[float, float]) -> np.ndarray:
    """Returns `x` with each value at its place: 0 is the first element, 1 the middle element and 2 the last."""
    x = x.copy()
    for place, value in placements:
        in_both_parts = x.dtype.kind == "c" and abs(value) < 1
        x.flat[int(place * (x.size - 1) / 2)] = complex(value, value) if in_both_parts else value
    return x


def _special_rounds(usual: list[np.ndarray], dtype: DType, together: bool) -> Iterator[list[np.ndarray]]:
    """Yields arguments with NaN, both infinities, -0 and a subnormal in each place, alone and together.

    The -0 and the subnormal stand among ones, minus ones or zeros, so that they decide a maximum, a minimum, a sum or
    a product. With `together`, there are only a few rounds, each of which holds every special value.
    """
    tiny = float(dtypes.finfo(dtype).smallest_normal) * 0.75

    def filled(value: float) -> list[np.ndarray]:
        return [np.full(x.shape, value, x.dtype) for x in usual]

    def in_each_operand(values: list[np.ndarray], others: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
        yield values
        if len(usual) > 1:
            yield from ([*others[:n], x, *others[n + 1 :]] for n, x in enumerate(values))

    ones = filled(1)
    minus_ones = filled(-1)
    zeros = filled(0)
    if together:
        values = [np.nan, -0.0, np.inf, tiny, -np.inf]
        for turn in range(len(values)):
            placements = [((n + turn) % len(values) / 2, value) for n, value in enumerate(values)]
            yield [_placed(x, *placements) for x in zeros]
        return
    alone = [
        (usual, np.nan),
        (usual, np.inf),
        (usual, -np.inf),
        (ones, -0.0),
        (minus_ones, -0.0),
        (zeros, tiny),
    ]
    for place in range(3):
        following = (place + 1) % 3
        last = (place + 2) % 3
        for around, value in alone:
            placed = [_placed(x, (place, value)) for x in around]
            yield from in_each_operand(placed, usual if around is usual else ones)
        yield [_placed(x, (place, tiny)) for x in ones]
        yield [_placed(x, (place, np.nan), (following, np.inf), (last, -np.inf)) for x in usual]
    yield [_placed(x, (0, np.inf), (2, -np.inf)) for x in usual]
    yield [_placed(x, (0, -0.0), (1, -tiny), (2, tiny)) for x in zeros]
    yield from in_each_operand(filled(-0.0), ones)
    yield from in_each_operand(filled(tiny), ones)


def _elementwise_round(sample: Sample, dtype: DType, generator: np.random.Generator) -> list[np.ndarray]:
    """Returns vectors of ordinary values, then combinations of edge values, then values from the whole range."""
    edges = edge_values(dtype)
    arity = len(sample.shapes)
    if len(edges) ** arity <= _MOST_COMBINATIONS:
        picks = np.indices((len(edges),) * arity).reshape(arity, -1)
    else:
        at_random = generator.integers(len(edges), size=(arity, 512))
        each_with_itself = np.tile(np.arange(len(edges)), (arity, 1))
        picks = np.hstack([at_random, each_with_itself])
    usual = [x.reshape(-1)[:_RANDOM] for x in sample.arguments(dtype, generator, (_RANDOM,))]
    return [np.concatenate([x, edges[row], _over_the_range(dtype, generator)]) for x, row in zip(usual, picks)]


def _mixed_with_edges(x: np.ndarray, edges: np.ndarray, share: float, generator: np.random.Generator) -> np.ndarray:
    replaced = generator.random(x.shape) < share
    picks = generator.integers(len(edges), size=x.shape)
    return np.where(replaced, edges[picks], x)


def rounds_of(sample: Sample, dtype: DType) -> Iterator[list[np.ndarray]]:
    """Yields the arguments of each call. All rounds have the same shapes, so that one program serves them."""
    generator = np.random.default_rng(zlib.crc32(f"{sample.name} {dtype}".encode()))
    if sample.elementwise:
        yield _elementwise_round(sample, dtype, generator)
        return
    usual = sample.arguments(dtype, generator)
    yield usual
    if dtype.kind in "fc":
        yield from _special_rounds(usual, dtype, together=sample.sorts)
    if sample.any_values:
        edges = edge_values(dtype)
        for share in _EDGE_SHARES:
            yield [_mixed_with_edges(x, edges, share, generator) for x in sample.arguments(dtype, generator)]
