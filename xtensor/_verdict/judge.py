"""Whether one op's result is within its bound, and if it is not, in what way."""

from __future__ import annotations

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from lowering.ir.graph import Node
from xtensor._reference.casts import complex_from
from xtensor._reference.interpreter import (
    BLOCK,
    Arrays,
    blocks,
    evaluate,
    expected_of,
    promoted,
    reference_of,
    tolerances_of,
)
from xtensor._reference.table import finite_size, widened

KINDS = ("nan", "inf", "value", "subnormal", "signed_zero")  # of several in one op, the first is reported
NON_FINITE = ("nan", "inf")
_EXAMPLES = 3
_SHOWN_WHOLE = 4  # elements of an operand, at most


@dataclasses.dataclass(frozen=True)
class Example:
    """One element that differs. Numbers are text that reads back to the same bits."""

    index: tuple[int, ...]
    inputs: tuple[str, ...]
    outputs: dict[str, str]  # by who computed it


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str
    count: int
    size: int
    dtype: str
    examples: tuple[Example, ...]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Fault:
        examples = [Example(tuple(e["index"]), tuple(e["inputs"]), dict(e["outputs"])) for e in data["examples"]]
        return cls(str(data["kind"]), int(data["count"]), int(data["size"]), str(data["dtype"]), tuple(examples))


def is_inexact(x: np.ndarray) -> bool:
    return x.dtype.kind not in "biu" and x.dtype.itemsize > 0


def parts_of(x: np.ndarray) -> tuple[np.ndarray, ...]:
    return (x.real, x.imag) if x.dtype.kind == "c" else (x,)


def _either(masks: Sequence[np.ndarray]) -> np.ndarray:
    return masks[0] if len(masks) == 1 else masks[0] | masks[1]


@np.errstate(all="ignore")
def bits_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By element. Any NaN equals any other, and -0 differs from 0."""
    if not is_inexact(a):
        return np.asarray(a != b) if a.dtype.itemsize else np.zeros(a.shape, bool)
    bits = f"u{a.real.dtype.itemsize}"
    return _either([(x.view(bits) != y.view(bits)) & ((x == x) | (y == y)) for x, y in zip(parts_of(a), parts_of(b))])


def identical(first: Arrays, second: Arrays) -> bool:
    return all(
        (a.nbytes < 4096 and a.tobytes() == b.tobytes()) or not bits_differ(a, b).any()
        for a, b in zip(first, second, strict=True)
    )


@np.errstate(all="ignore")
def _outcome(part: np.ndarray) -> np.ndarray:
    """0 for a finite element, 1 for NaN, 2 for -inf and 3 for +inf."""
    return np.where(np.isfinite(part), np.int8(0), np.int8(1) + (part > 0) + (part > 0) + (part < 0))


@np.errstate(all="ignore")
def largest_difference(a: np.ndarray, b: np.ndarray) -> float:
    """Infinity where only one has a NaN or an infinity."""
    wrong = bits_differ(a, b)
    if not is_inexact(a):
        return float(np.abs(a[wrong].astype(np.longdouble) - b[wrong]).max(initial=0))
    pairs = zip(parts_of(widened(a[wrong])), parts_of(widened(b[wrong])))
    gaps = [np.where(bits_differ(x, y), np.abs(x - y), 0) for x, y in pairs]
    return float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))


@np.errstate(all="ignore")
def half_the_digits_differ(a: np.ndarray, b: np.ndarray) -> bool:
    """Among the finite elements. Beside each one's own size stands the typical one, since a sum that cancels keeps few
    digits."""
    if not is_inexact(a):
        return False
    size = np.maximum(finite_size(a), finite_size(b))
    tolerance = math.sqrt(ml_dtypes.finfo(a.dtype).eps) * (size + np.median(size))
    return bool((outside(a, b, tolerance) & ~outcomes_differ(a, b)).any())


def kinds_between(a: np.ndarray, b: np.ndarray) -> set[str]:
    wrong = bits_differ(a, b)
    return {KINDS[n] for n in np.unique(_kinds(a[wrong], b[wrong], False))}


def outcomes_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where the difference is more than a matter of digits: in NaN, in an infinity, in an integer or in a bool."""
    if not is_inexact(a):
        return bits_differ(a, b)
    return _either([_outcome(x) != _outcome(y) for x, y in zip(parts_of(a), parts_of(b))])


def same_non_finite(first: Arrays, second: Arrays) -> bool:
    """Whether two lists of arrays have their NaN and infinities in the same places."""
    return not any(is_inexact(x) and outcomes_differ(x, y).any() for x, y in zip(first, second, strict=True))


@np.errstate(all="ignore")
def digests(arrays: Arrays) -> tuple[int, int]:
    """Checksums that differ where `bits_differ` does, and where `outcomes_differ` does."""
    bits = outcome = 0
    for part in (part for x in arrays if x.dtype.itemsize for part in parts_of(x)):
        if not is_inexact(part):
            outcome = _checksum(part, outcome)
        elif not np.isfinite(part).all():
            outcome = _checksum(_outcome(part), outcome)
            part = np.where(part == part, part, np.array(np.nan, part.dtype))
        bits = _checksum(part, bits)
    return bits, outcome


def _checksum(x: np.ndarray, start: int) -> int:
    return zlib.crc32(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data, start)


@np.errstate(all="ignore")
def outside(actual: np.ndarray, expected: np.ndarray, tolerance: Any, zeros_signed: bool = False) -> np.ndarray:
    """Where `actual` is not within `tolerance`. None demands equal bits, infinity allows anything, and NaN any NaN."""
    wrong = bits_differ(actual, expected)
    if tolerance is None or not wrong.any():
        return wrong
    if not is_inexact(actual):
        return wrong & ~(np.abs(actual.astype(np.float64) - expected) <= tolerance)
    largest = float(ml_dtypes.finfo(actual.dtype).max)

    def part_outside(a: np.ndarray, e: np.ndarray) -> np.ndarray:
        # An error within the bound can carry the largest numbers over the edge.
        reached = np.where(np.isinf(a) & np.isfinite(e), np.copysign(largest, a), a)
        close = np.isfinite(e) & (np.abs(reached - e) <= tolerance)
        return bits_differ(a, e) & (~close | (zeros_signed & (a == e)))

    parts = zip(parts_of(widened(actual)), parts_of(widened(expected)))
    wrong = _either([part_outside(np.asarray(a), np.asarray(e)) for a, e in parts]) & ~np.isposinf(tolerance)
    return wrong & ~(np.isnan(tolerance) & np.isnan(actual))


@np.errstate(all="ignore")
def _flushed(x: np.ndarray) -> np.ndarray:
    if not is_inexact(x):
        return x
    if x.dtype.kind == "c":
        return complex_from(_flushed(x.real), _flushed(x.imag))
    return np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal, x * np.zeros((), x.dtype), x)


@np.errstate(all="ignore")
def _kinds(actual: np.ndarray, expected: np.ndarray, flushing_explains: Any) -> np.ndarray:
    """For each element, the position in KINDS of the way in which it differs, if it does."""
    if not is_inexact(actual):
        return np.where(flushing_explains, KINDS.index("subnormal"), np.full(actual.shape, KINDS.index("value")))
    pairs = list(zip(parts_of(actual), parts_of(expected)))
    tests = {
        "signed_zero": ~_either([(a != e) & ((a == a) | (e == e)) for a, e in pairs]),
        "subnormal": np.asarray(flushing_explains | (_flushed(actual) == _flushed(expected))),
        "nan": _either([np.isnan(a) != np.isnan(e) for a, e in pairs]),
        "inf": outcomes_differ(actual, expected),
    }
    return np.select(list(tests.values()), [KINDS.index(kind) for kind in tests], KINDS.index("value"))


def shown(x: Any) -> str:
    """The shortest text that tells an element from its neighbours."""
    return format(float(x), ".4g") if x.dtype.name == "bfloat16" else str(x)


def _inputs_at(index: tuple[int, ...], node: Node | None, operands: Arrays) -> tuple[str, ...]:
    """The values behind one element of a result. They are left out where they are too many, as for a product."""
    if node is not None and node.instruction.op.elementwise:
        return tuple(shown(x[index]) for x in operands)
    if any(x.size > _SHOWN_WHOLE for x in operands):
        return ()
    return tuple(f"[{', '.join(map(shown, x.flat))}] of shape {x.shape}" if x.shape else shown(x[()]) for x in operands)


def _examples(
    flat: np.ndarray, outputs: Mapping[str, np.ndarray], node: Node | None, operands: Arrays
) -> tuple[Example, ...]:
    shape = next(iter(outputs.values())).shape
    indices = [tuple(map(int, np.unravel_index(n, shape))) for n in flat[:_EXAMPLES]]
    return tuple(
        Example(index, _inputs_at(index, node, operands), {who: shown(x[index]) for who, x in outputs.items()})
        for index in indices
    )


def fault_at(
    wrong: np.ndarray,
    outputs: Mapping[str, np.ndarray],
    kind: str | None = None,
    node: Node | None = None,
    operands: Arrays = (),
) -> Fault:
    """Describes the marked elements of the first two of `outputs`, which `node` gave for its promoted `operands`."""
    actual, expected, *_ = outputs.values()
    flat = np.flatnonzero(wrong)
    if kind is None:
        kinds = _kinds(actual.flat[flat], expected.flat[flat], False)
        kind, flat = KINDS[kinds.min()], flat[kinds == kinds.min()]
    return Fault(kind, int(wrong.sum()), wrong.size, actual.dtype.name, _examples(flat, outputs, node, operands))


def _errors(node: Node, operands: Arrays, results: Arrays) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """For each result that is outside its bound: its number, and the flat positions, kinds and right values there."""
    expected = expected_of(node, operands)
    if identical(results, expected):
        return
    tolerances = tolerances_of(node, expected, operands)
    for n, (actual, wanted, tolerance) in enumerate(zip(results, expected, tolerances)):
        elementwise, is_complex = node.instruction.op.elementwise, actual.dtype.kind == "c"
        signed = (elementwise or reference_of(node).signs_zeros) and not is_complex
        if elementwise and is_complex and tolerance is not None:  # only an infinity may do away with a NaN
            given, infinite = (np.any([test(x) for x in operands], 0) for test in (np.isnan, np.isinf))
            tolerance = np.where(np.isposinf(tolerance) & np.isnan(wanted) & given & ~infinite, np.nan, tolerance)
        wrong = np.asarray(outside(actual, wanted, tolerance, signed))
        if wrong.any():
            flushed = _flushed(expected_of(node, [_flushed(x) for x in operands])[n])
            explained = ~outside(actual, flushed, tolerance) & bits_differ(flushed, wanted)
            yield n, np.flatnonzero(wrong), _kinds(actual, wanted, explained)[wrong], wanted[wrong]


def faults_of(node: Node, operands: Arrays, results: Mapping[str, Arrays]) -> list[Fault]:
    """Holds the first of `results` to the op's reference and bound, and gives a fault for each kind of difference.
    Any other results are only shown beside it."""
    actual = next(iter(results.values()))
    if not any(x.size for x in actual):
        return []
    operands = promoted(node, operands)
    pieces: Any = [(slice(0), [*operands, *actual])]
    if node.instruction.op.elementwise and actual[0].size > BLOCK:
        pieces = blocks([*operands, *actual])
    count = 0
    firsts: dict[int, tuple[int, np.ndarray, np.ndarray]] = {}
    for part, arrays in pieces:
        for n, flat, kinds, right in _errors(node, arrays[: len(operands)], arrays[len(operands) :]):
            count += len(flat)
            for kind in set(np.unique(kinds)) - firsts.keys():
                picked = np.flatnonzero(kinds == kind)[:_EXAMPLES]
                firsts[kind] = n, flat[picked] + (part.start or 0), right[picked]
    faults = []
    for kind, (n, flat, right) in sorted(firsts.items()):
        examples = _examples(flat, {who: arrays[n] for who, arrays in results.items()}, node, operands)
        for example, value in zip(examples, right):
            example.outputs["reference"] = shown(value)
        faults.append(Fault(KINDS[kind], count, sum(x.size for x in actual), actual[n].dtype.name, examples))
    return faults


def judge(node: Node, operands: Arrays, results: Mapping[str, Arrays]) -> Fault | None:
    return next(iter(faults_of(node, operands, results)), None)


def has_non_finite_fault(node: Node, operands: Arrays, results: Arrays) -> bool:
    """Whether the op is outside its bound in a NaN or an infinity. Few ops need their bound worked out for that."""
    if not any(outcomes_differ(x, y).any() for x, y in zip(results, evaluate(node, operands))):
        return False
    return any(fault.kind in NON_FINITE for fault in faults_of(node, operands, {"": results}))


def judge_whole(results: Mapping[str, Arrays], rounded: Sequence[bool] = ()) -> Fault | None:
    """Holds one run of a loop or a branch to another. It has no bound of its own, so the results that are `rounded`
    need only share the first half of their digits."""
    for arrays, rounds in itertools.zip_longest(zip(*results.values()), rounded):
        actual, expected = arrays[:2]
        tolerance = None
        if rounds and is_inexact(expected):
            tolerance = math.sqrt(ml_dtypes.finfo(expected.dtype).eps) * finite_size(expected).max(initial=0)
        wrong = np.asarray(outside(actual, expected, tolerance))
        if wrong.any():
            return fault_at(wrong, dict(zip(results, arrays)))
    return None
