"""Attention over blocks of queries. Each block's scores are dropped at once, and computed again for its gradient."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import xtensor as xt
from xtensor._core.lengths import larger, smaller
from xtensor._core.tensor import Tensor
from xtensor._ops.windows import slice_along

_MOST_SCORES = 2**20  # one head holds at most this many scores at once
_QUERIES = 128  # in each block
_STAGES = 3  # causal attention runs this many loops, each over only the keys that its last query sees


def is_long(q: Tensor, k: Tensor) -> bool:
    return q.shape[2] * k.shape[2] > _MOST_SCORES and q.shape[2] > _QUERIES


class QueryRun(NamedTuple):
    """A run of queries, which are multiplied by the first `keys` keys."""

    start: int
    stop: int
    keys: int


def stages_of(q: Tensor, k: Tensor, lead: int | None) -> list[QueryRun]:
    queries, keys = q.shape[2], k.shape[2]
    if not is_long(q, k):
        return [QueryRun(0, queries, keys)]
    count = 1 if lead is None else _STAGES
    edges = [*[queries // _QUERIES * n // count * _QUERIES for n in range(count + 1)], queries]
    return [
        QueryRun(start, stop, keys if lead is None else smaller(larger(stop + lead, 1), keys))
        for start, stop in itertools.pairwise(edges)
        if start < stop
    ]


def in_blocks(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Any, bias: Any, key: Any, lead: int | None
) -> Tensor:
    """`attend` takes the same arguments, for one block."""

    def stage(start: int, stop: int, keys: int) -> Tensor:
        rows = smaller(_QUERIES, stop - start)

        def blocks_of(x: Tensor) -> Tensor:
            x = slice_along(x, 2, start, stop)
            return xt.moveaxis(x.reshape(*x.shape[:2], (stop - start) // rows, rows, x.shape[3]), 2, 0)

        @xt.checkpoint
        def block(first: Tensor, sliced: dict[str, Tensor]) -> Tensor:
            given = shared | sliced
            own_key = None if key is None else xt.random.fold_in(key, first)
            own_lead = None if lead is None else lead + first
            return attend(given["q"], given["k"], given["v"], given.get("mask"), given.get("bias"), own_key, own_lead)

        shared, sliced = {"k": slice_along(k, 2, 0, keys), "v": slice_along(v, 2, 0, keys)}, {"q": blocks_of(q)}
        for name, x in (("mask", mask), ("bias", bias)):
            if x is not None:
                x = x.reshape((1,) * (4 - x.ndim) + x.shape)
                x = slice_along(x, 3, 0, smaller(keys, x.shape[3]))
                if x.shape[2] == 1:
                    shared[name] = x
                else:
                    sliced[name] = blocks_of(x)
        firsts = xt.arange(start, stop, rows, dtype=xt.int32)
        _, results = xt.scan(lambda _, each: (None, block(*each)), None, (firsts, sliced))
        return xt.moveaxis(results, 0, 2).reshape(*q.shape[:2], stop - start, results.shape[-1])

    return xt.concat([stage(*each) for each in stages_of(q, k, lead)], axis=2)
