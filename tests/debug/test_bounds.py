"""Each rule of `lowering/passes/traced/bounds.py`, at both of its edges.

A bound that is too tight drops a check that should fail, and one that is too loose keeps a check that costs time.
Each case states the range of an integer expression. Running it on extreme inputs shows that both ends are reached.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from support import OPS

import xtensor as xt
from lowering.ir.checks import Requirement
from lowering.passes.traced import bounds
from lowering.pipeline import inspecting
from xtensor._ops.checks import checked

# Every pair of these is tried. As an int8, each has the bounds -128 and 127.
EXTREMES = np.int8([-128, -128, -128, -1, 0, 1, 6, 127, 127, 127])
X, Y = np.meshgrid(EXTREMES, EXTREMES)


class Case(NamedTuple):
    expression: Callable  # of two int32 matrices, which were cast from X and Y
    low: int
    high: int


def read_unchecked(table, positions):
    with xt.config.override(checks=False):
        return table[positions]


def checked_to_fit(x):
    return checked(x, Requirement("test", "IndexingError", "{} is too large", "Make it smaller.", ((-1000, 1000),)))


def mesh():
    return xt.Mesh({"a": 2}, xt.devices("cpu")[:2])


CASES = {
    "convert": Case(lambda x, y: x, -128, 127),
    "convert from bool": Case(lambda x, y: xt.astype(x > y, xt.int32), 0, 1),
    "convert that wraps": Case(lambda x, y: xt.astype(xt.astype(xt.maximum(x, -1), xt.uint8), xt.int32), 0, 255),
    "convert from float": Case(lambda x, y: xt.astype(xt.astype(x * 1.0, xt.int8), xt.int32), -128, 127),
    "add": Case(lambda x, y: x + y, -256, 254),
    "add that wraps": Case(
        lambda x, y: xt.astype(xt.astype(xt.maximum(x, 0), xt.int8) + xt.astype(y > 0, xt.int8), xt.int32), -128, 127
    ),
    "subtract": Case(lambda x, y: x - y, -255, 255),
    "multiply": Case(lambda x, y: x * y, -128 * 127, 128 * 128),
    "multiply by a negative number": Case(lambda x, y: x * -2, -254, 256),
    "maximum": Case(lambda x, y: xt.maximum(x, y - 200) + xt.maximum(y, 5), -123, 254),
    "minimum": Case(lambda x, y: xt.minimum(x, 5), -128, 5),
    "remainder": Case(lambda x, y: x % 7, 0, 6),
    "remainder by a tensor": Case(lambda x, y: x % xt.maximum(y, 1), 0, 126),
    "negative": Case(lambda x, y: -x, -127, 128),
    "floor_divide": Case(lambda x, y: x // 7, -19, 18),
    "floor_divide by a tensor": Case(lambda x, y: x // xt.minimum(y, -1), -127, 128),
    "where": Case(lambda x, y: xt.where(y > 0, x + 3, x - 2), -130, 130),
    "where, the other way": Case(lambda x, y: xt.where(y > 0, x - 2, x + 3), -130, 130),
    "concat": Case(lambda x, y: xt.concat([x + 3, x, x - 2]), -130, 130),
    "iota": Case(lambda x, y: xt.arange(9, dtype=xt.int32), 0, 8),
    "argmax": Case(lambda x, y: xt.argmax(xt.stack([x, y, x * 0], axis=1), axis=1), 0, 2),
    "argmin": Case(lambda x, y: xt.argmin(xt.stack([x, y, x * 0], axis=1), axis=1), 0, 2),
    "argsort": Case(lambda x, y: xt.argsort(x[:4], axis=1), 0, 9),
    "gather": Case(lambda x, y: x[0].at[y + 4].get(mode="clip"), -128, 127),
    "gather out of range": Case(lambda x, y: read_unchecked(xt.maximum(x[0], 5), y + 8), 0, 127),
    "sum": Case(lambda x, y: xt.sum(xt.stack([xt.stack([x, x, x])] * 2), axis=(0, 1)), -768, 762),
    "cumulative_sum": Case(lambda x, y: xt.cumulative_sum(x[:3], axis=0), -384, 381),
    "full": Case(lambda x, y: xt.concat([xt.full(2, x[0, 0]), xt.full(2, x[0, -1])]), -128, 127),
    "broadcast_to": Case(lambda x, y: xt.broadcast_to(x, (2, *x.shape)), -128, 127),
    "reshape": Case(lambda x, y: x.reshape(-1), -128, 127),
    "transpose": Case(lambda x, y: x.T, -128, 127),
    "flip": Case(lambda x, y: xt.flip(x), -128, 127),
    "slice": Case(lambda x, y: x[::2], -128, 127),
    "dynamic_slice": Case(lambda x, y: xt.dynamic_slice(x, [y[0, 0], 0], (2, 10), mode="clip"), -128, 127),
    "sort": Case(lambda x, y: xt.sort(x), -128, 127),
    "max": Case(lambda x, y: xt.max(x, axis=0), -128, 127),
    "min": Case(lambda x, y: xt.min(x, axis=0), -128, 127),
    "checked": Case(lambda x, y: checked_to_fit(x), -128, 127),
    "shard": Case(lambda x, y: xt.shard(x, mesh(), "a"), -128, 127),
}


def in_a_scan(start, step, length=5):
    return lambda x, use: xt.scan(lambda i, _: (step(i), use(i)), start(x), None, length=length)[1]


def from_two(x):
    return xt.int32(2)


def in_a_while(test, first, step):
    """The loop's body uses its counter, and keeps each result in a slot of its own."""

    def loop(x, use):
        def body(state):
            counter, turn, results = state
            return counter + step, turn + 1, results.at[turn].set(use(counter), mode="clip")

        start = xt.int32(first), xt.int32(0), xt.zeros(8, dtype=xt.int32)
        return xt.while_loop(lambda state: test(state[0]), body, start)[2]

    return loop


# Here the value exists only inside a loop or a branch. So each takes `x`, and a function that uses the value.
INSIDE = {
    "a counter": Case(in_a_scan(from_two, lambda i: i + 3), 2, 14),
    "a counter that falls": Case(in_a_scan(from_two, lambda i: i + -3), -10, 2),
    "a counter from a tensor": Case(in_a_scan(lambda x: x[0], lambda i: i + 1), -128, 131),
    "fori_loop": Case(lambda x, use: xt.fori_loop(3, 9, lambda i, y: y.at[i].set(use(i)), xt.full(9, use(3))), 3, 8),
    "a row of a scan": Case(lambda x, use: xt.scan(lambda c, row: (c, use(row)), 0, x)[1], -128, 127),
    "what a scan captures": Case(lambda x, use: xt.scan(lambda c, _: (c, use(x)), 0, None, length=2)[1], -128, 127),
    "an operand of a branch": Case(lambda x, use: xt.cond(x[0, 0] < 0, use, use, x), -128, 127),
    "while less": Case(in_a_while(lambda i: (xt.int32(1) < i) & (i < 6), 2, 1), 2, 5),
    "while less or equal": Case(in_a_while(lambda i: (i <= 6) & (xt.int32(1) <= i), 1, 1), 1, 6),
    "while greater": Case(in_a_while(lambda i: (i > 1) & (xt.int32(6) > i), 5, -1), 2, 5),
    "while greater or equal": Case(in_a_while(lambda i: (i >= 1) & (xt.int32(6) >= i), 6, -1), 1, 6),
}
# No rule gives the exact range of these, so they are checked even where they are in range.
UNBOUNDED = {
    "a carry that doubles": Case(in_a_scan(from_two, lambda i: i * 2), 2, 32),
    "a carry that is added to itself": Case(in_a_scan(from_two, lambda i: i + i), 2, 32),
    "a counter that wraps": Case(
        lambda x, use: xt.scan(lambda i, _: (i + 100, use(xt.astype(i, xt.int32))), xt.int8(0), None, length=3)[1],
        -56,
        100,
    ),
    "a carry that another feeds": Case(
        lambda x, use: xt.scan(
            lambda c, _: ((c[1] + 1, c[1] * 3), use(c[0])), (xt.int32(0), xt.int32(5)), None, length=3
        )[1],
        0,
        16,
    ),
    "a counter that is tested on one side": Case(in_a_while(lambda i: i < 4, 0, 1), 0, 3),
    "a remainder by a negative number": Case(lambda x, use: use(x % xt.where(x < 0, -7, 7)), -2, 6),
    "a quotient by numbers of either sign": Case(lambda x, use: use(12 // xt.where(x < 0, x, x + 1)), -12, 12),
}


def with_use(case):
    return case._replace(expression=lambda x, y, use: use(case.expression(x, y)))


def with_both_inputs(case):
    return case._replace(expression=lambda x, y, use: case.expression(x, use))


BOUNDED = {name: with_use(case) for name, case in CASES.items()}
BOUNDED |= {name: with_both_inputs(case) for name, case in INSIDE.items()}
EVERY_CASE = BOUNDED | {name: with_both_inputs(case) for name, case in UNBOUNDED.items()}


def program(case, use):
    return xt.jit(lambda x, y: case.expression(xt.astype(x, xt.int32), xt.astype(y, xt.int32), use))


def reading(case, offset):
    """Reads a table with one entry for each value of the case. The lowest value reads the entry at `offset`."""
    table = np.arange(case.high - case.low + 1)
    return program(case, lambda value: xt.asarray(table)[xt.asarray(value) - case.low + offset])


def is_checked(jitted):
    ops = []
    with inspecting(after=lambda _, graph: ops.extend(node.instruction.op.name for node in graph.walk())):
        jitted.lower(X, Y).as_text()
    return "check" in ops


def test_every_rule_has_a_case():
    graphs = [program(case, lambda value: value).lower(X, Y).graph for case in BOUNDED.values()]
    tried = {node.instruction.op for graph in graphs for node in graph.walk()}
    keeping = {op for op in OPS.values() if op.keeps_bounds}
    named = {op for op in OPS.values() if f".{op.name}_op" in inspect.getsource(bounds)}
    assert keeping | named <= tried


@pytest.mark.parametrize("name", EVERY_CASE)
def test_an_index_just_past_either_edge_raises(name):
    case = EVERY_CASE[name]
    length = case.high - case.low + 1
    for offset, index in ((1, length), (-length - 1, -length - 1)):
        with pytest.raises(IndexError, match=f"Index {index} is out of range"):
            reading(case, offset)(X, Y).tolist()


@pytest.mark.parametrize("name", BOUNDED)
def test_an_index_at_either_edge_needs_no_check(name):
    case = BOUNDED[name]
    length = case.high - case.low + 1
    assert not is_checked(reading(case, 0))
    assert not is_checked(reading(case, -length))


def smaller_unchecked(x, number):
    with xt.config.override(checks=False):
        return xt.astype(xt.minimum(xt.astype(x, xt.int8), xt.where(x > 0, number, number + 1)), xt.int32)


# Each has values outside the range that is given for it, which a careless rule would find.
TEMPTING = {
    "a running sum starts with one term": Case(
        lambda x, use: use(xt.cumulative_sum(xt.clip(x[:3], 20, 21), axis=0)), 60, 63
    ),
    "a read out of range gives 0": Case(lambda x, use: use(read_unchecked(xt.clip(x[0], 20, 21), x[0])), 20, 21),
    "a small divisor gives a large quotient": Case(lambda x, use: use(100 // xt.where(x == 0, 1, x)), -1, 0),
    "a remainder takes its divisor's sign": Case(lambda x, use: use(-(x % xt.where(x < 0, -7, 7))), -6, 0),
    "an infinity is cast to the largest integer": Case(
        lambda x, use: use(xt.astype(xt.astype(xt.where(x < 0, xt.float32(0), np.inf), xt.int8), xt.int32)), 0, 0
    ),
    "a sum wraps": Case(
        lambda x, use: use(xt.astype(xt.astype(xt.clip(x, 27, 28), xt.int8) + xt.int8(100), xt.int32)), 127, 128
    ),
    "an operand wraps": Case(lambda x, use: use(smaller_unchecked(xt.clip(x, 0, 5), 200)), 0, 5),
    "a counter wraps": Case(
        lambda x, use: xt.scan(lambda i, _: (i + 1, use(xt.astype(i, xt.int32))), xt.int8(126), None, length=3)[1],
        126,
        128,
    ),
    "one of two tests is enough": Case(in_a_while(lambda i: (i >= 0) & ((i < 2) | (i < 4)), 0, 1), 0, 1),
}


@pytest.mark.parametrize("name", TEMPTING)
def test_an_index_outside_a_tempting_bound_raises(name):
    with pytest.raises(IndexError, match="out of range"):
        reading(with_both_inputs(TEMPTING[name]), 0)(X, Y).tolist()
