"""Follows each NaN or infinity through a graph, element by element, so that one that was discarded is not blamed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.dtypes import TensorType
from lowering.expand import arithmetic
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.source import Source
from xtensor._checks.sites import SITE, Origin, Site
from xtensor._core.program import LoweredOp
from xtensor._reference.interpreter import may_round
from xtensor._reference.walk import Path, Walker, constant
from xtensor._sides.side import Side
from xtensor._verdict.fusion import first_wrong
from xtensor._verdict.judge import is_inexact, shown

_MOST_ORIGINS = 16  # that one op's operands are told apart by; each costs a run of the op
_MADE = f"It was made by {SITE}"


class Hazard(NamedTuple):
    setting: str
    noun: str
    test: Callable[[np.ndarray], np.ndarray]

    @np.errstate(all="ignore")
    def find(self, x: np.ndarray) -> np.ndarray | None:
        """Which elements are this, or None if none is."""
        found = np.asarray(self.test(x)) if is_inexact(x) else None
        return found if found is not None and found.any() else None


NAN = Hazard("debug_nans", "a NaN", np.isnan)
INFINITY = Hazard("debug_infs", "an infinity", np.isinf)


class Blame(NamedTuple):
    """For each element, its position in `origins` counting from 1, or 0 if it is sound."""

    numbers: np.ndarray
    origins: list[Origin]

    @property
    def first(self) -> Origin:
        return self.origins[self.numbers.flat[np.flatnonzero(self.numbers)[0]] - 1]


class _Marked(NamedTuple):
    array: np.ndarray
    numbers: np.ndarray | None = None  # as in Blame

    def numbers_or_zeros(self) -> np.ndarray:
        return np.zeros(self.array.shape, np.int32) if self.numbers is None else self.numbers


def blame_results(
    graph: Graph,
    arguments: Sequence[np.ndarray],
    earlier: Callable[[Hazard], Sequence[Blame | None]],
    names: Sequence[str | None],
    results: Sequence[np.ndarray],
    hazard: Hazard,
    side: Side,
    call: str,
    caller: Source,
) -> list[Blame | None]:
    """Explains each of `results` that holds the hazard. `earlier` explains the arguments, where that is known."""

    def follow(tracer: _Tracer) -> list[_Marked]:
        given = zip(arguments, earlier(tracer.hazard), names)
        return tracer.run(graph, [tracer.argument(x, blame, name, call) for x, blame, name in given])

    tracer = _Tracer(hazard, side, caller)
    marked = follow(tracer)
    if tracer.beside_infinities:
        follow(_Causes(tracer))
    blames: list[Blame | None] = []
    for result, stepped in zip(results, marked):
        found = hazard.find(result)
        if found is None:
            blames.append(None)
            continue
        numbers = np.where(found, stepped.numbers_or_zeros(), 0)
        if not numbers.any():
            numbers = np.where(found, tracer.when_fused(graph, arguments, call), 0)
        used = np.union1d(numbers, [0])
        blames.append(Blame(np.searchsorted(used, numbers).astype(np.int32), [tracer.origins[n - 1] for n in used[1:]]))
    return blames


class _Tracer(Walker):
    def __init__(self, hazard: Hazard, side: Side, caller: Source) -> None:
        self.hazard, self.side, self.caller = hazard, side, caller
        self.origins: list[Origin] = []
        self.counts: dict[Var, int] = {}  # of the hazard in each value outside loops and branches
        # Each NaN that an op made of operands that hold infinities: its origin, its result and its flat position.
        self.beside_infinities: dict[tuple[Node, Path], list[tuple[int, int, int]]] = {}

    def _number(self, story: str, node: Node | str, path: Path = (), detail: str = "") -> int:
        site = Site.at(node, self.caller) if isinstance(node, str) else Site.of(node, self.caller)
        turns = tuple((Site.of(turn.node, self.caller), turn.number) for turn in path)
        self.origins.append(Origin(story, site, turns, detail))
        return len(self.origins)

    def _all_from(self, x: np.ndarray, number: Callable[[], int]) -> _Marked:
        found = self.hazard.find(x)
        return _Marked(x, None if found is None else np.where(found, np.int32(number()), 0))

    def argument(self, x: np.ndarray, blame: Blame | None, name: str | None, call: str) -> _Marked:
        if blame is not None:
            numbers = np.where(blame.numbers, blame.numbers + len(self.origins), 0)
            self.origins += blame.origins
            return _Marked(x, numbers)

        def number() -> int:
            found = np.argwhere(self.hazard.test(x))
            what = "an argument or captured tensor" if name is None else f"the argument {name}"
            detail = f"{len(found)} of its {x.size} {x.dtype} elements, first at {found[0].tolist()}" * bool(x.ndim)
            return self._number(f"It was already in {what} of {SITE}", call, (), detail)

        return self._all_from(x, number)

    def when_fused(self, graph: Graph, arguments: Sequence[np.ndarray], name: str) -> int:
        def wrong_in(start: Graph) -> list[Var]:
            found = map(self.hazard.find, self.side.run(start, arguments))
            return [var for var, x in zip(start.outputs, found) if x is not None and x.sum() > self.counts[var]]

        found = first_wrong(graph, wrong_in)
        detail = "That happens only when the op is fused with its neighbours or rewritten, as fast_math allows."
        return self._number(_MADE, found[0] if found else name, (), detail)

    def step(self, node: Node, operands: list[Any], path: Path) -> Sequence[_Marked]:
        results = super().step(node, operands, path)
        if not path:
            for var, x in zip(node.outputs, results):
                self.counts[var] = 0 if x.numbers is None else int(np.count_nonzero(x.numbers))
        return results

    def apply(self, node: Node, operands: list[_Marked], path: Path) -> list[_Marked]:
        marked = []
        for n, result in enumerate(self.side.step(node, [x.array for x in operands])):
            found = self.hazard.find(result)
            if found is None:
                marked.append(_Marked(result))
                continue
            numbers = np.where(found, self._inherited(node, operands, n, found), 0).astype(np.int32)
            made = found & (numbers == 0)
            if made.any():
                numbers[made] = self._number(_MADE, node, path, _example(node, operands, result, made))
                if self.hazard is NAN and any(INFINITY.find(x.array) is not None for x in operands):
                    place = len(self.origins), n, int(np.flatnonzero(made)[0])
                    self.beside_infinities.setdefault((node, path), []).append(place)
            marked.append(_Marked(result, numbers))
        return marked

    def _inherited(self, node: Node, operands: list[_Marked], n: int, found: np.ndarray) -> Any:
        """For each element of result `n`, the origin that it has from an operand."""
        carriers = [x.numbers for x in operands if x.numbers is not None]
        if not carriers:
            return 0
        if node.instruction.op is arithmetic.where_op:
            return np.where(operands[0].array, operands[1].numbers_or_zeros(), operands[2].numbers_or_zeros())
        numbers = np.zeros(found.shape, np.int32)
        if node.instruction.op.elementwise:
            for carrier in carriers:
                numbers = np.where(numbers, numbers, carrier)
            return numbers
        alone = _alone(node)

        def remaining_with(kept: int) -> Any:
            """Where the result still has the hazard when every other origin's elements are made harmless."""
            arrays = [
                x if marks is None else np.where((marks == 0) | (marks == kept), x, np.ones((), x.dtype))
                for x, marks in operands
            ]
            remaining = self.hazard.find(self.side.run(alone, arrays)[n])
            return np.False_ if remaining is None else remaining

        made_here = remaining_with(0)
        is_one_op = not isinstance(node.instruction.op, LoweredOp)
        if is_one_op and may_round(node) and np.array_equal(made_here, found):
            made_here = np.False_  # the stand-ins did that, as they may in a matrix factorization
        present = _present(operands)
        if len(present) > 1:
            for number in present:
                numbers = np.where((numbers == 0) & remaining_with(number), number, numbers)
        return np.where(made_here, 0, np.where(numbers, numbers, present[0]))

    def literal(self, var: Literal, reader: Node | None, path: Path) -> _Marked:
        story = f"It is a constant in {SITE}"
        return self._all_from(constant(var), lambda: self._number(story, reader or "the result", path))

    def number(self, value: _Marked) -> int:
        return int(value.array)

    def row(self, stack: _Marked, n: int) -> _Marked:
        numbers = None if stack.numbers is None else stack.numbers[n, ...]
        return _Marked(stack.array[n, ...], numbers if numbers is not None and numbers.any() else None)

    def stack(self, rows: list[_Marked], result: TensorType) -> _Marked:
        array = super().stack([row.array for row in rows], result)
        sound = all(row.numbers is None for row in rows)
        return _Marked(array, None if sound else np.stack([row.numbers_or_zeros() for row in rows]))


class _Causes(_Tracer):
    """Follows the infinities too, and blames each NaN that one of them caused on that one's origin."""

    def __init__(self, nans: _Tracer) -> None:
        super().__init__(INFINITY, nans.side, nans.caller)
        self.nans = nans

    def apply(self, node: Node, operands: list[_Marked], path: Path) -> list[_Marked]:
        for number, n, position in self.nans.beside_infinities.get((node, path), ()):

            def needs(origin: int, n: int = n, position: int = position) -> bool:
                arrays = [
                    x if marks is None else np.where(marks == origin, np.ones((), x.dtype), x) for x, marks in operands
                ]
                return not np.isnan(self.side.run(_alone(node), arrays)[n].flat[position])

            if cause := next(filter(needs, _present(operands)), None):
                self.nans.origins[number - 1] = _caused(self.nans.origins[number - 1], self.origins[cause - 1])
        return super().apply(node, operands, path)


def _caused(nan: Origin, infinity: Origin) -> Origin:
    """An infinity that was given, as a mask's is, is only named. One that was computed takes the blame."""
    if not infinity.story.startswith("It was made"):
        return nan._replace(detail=f"{nan.detail}\nThe cause is an infinity. {infinity}")
    return infinity._replace(story=f"{nan}\nThe cause is an infinity. {infinity.story}")


def _alone(node: Node) -> Graph:
    inputs = [Var(var.type) for var in node.inputs]  # so that a literal can be made harmless too
    return Graph(inputs, [Node(node.instruction, inputs, node.outputs, None)], node.outputs)


def _present(operands: Sequence[_Marked]) -> list[int]:
    """The earliest origins that the operands carry."""
    numbers = {int(number) for x in operands if x.numbers is not None for number in np.unique(x.numbers)}
    return sorted(numbers - {0})[:_MOST_ORIGINS]


def _example(node: Node, operands: list[_Marked], result: np.ndarray, made: np.ndarray) -> str:
    index = tuple(map(int, np.unravel_index(np.flatnonzero(made)[0], made.shape)))
    where = f"{made.sum()} of {made.size} elements, first at {list(index)}" if index else "Its one element"
    if not node.instruction.op.elementwise:
        return f"{where}."
    inputs = ", ".join(shown(np.broadcast_to(x.array, made.shape)[index]) for x in operands)
    return f"{where}: {node.instruction.op}({inputs}) = {shown(result[index])}"
