"""Follows each NaN or infinity through a graph, element by element, so that one that was discarded is not blamed.

Origins are numbered from 1, in the order in which they are met. The number 0 marks an element that is no hazard.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lowering.dtypes import TensorType
from lowering.expand import arithmetic
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.ir.source import Source
from xtensor._checks.sites import SITE, Origin, Site
from xtensor._core.hazards import INFINITY, NAN, Hazard
from xtensor._core.program import LoweredOp
from xtensor._debug.blame import Blame
from xtensor._reference.interpreter import may_round
from xtensor._reference.table import Arrays
from xtensor._reference.walk import Nesting, Walker, constant, stacked
from xtensor._sides.side import Side
from xtensor._verdict.bisection import first_wrong
from xtensor._verdict.faults import index_at, shown

_MOST_ORIGINS = 16  # how many origins are told apart among one op's operands; each costs a run of the op
_MADE = f"It was made by {SITE}"


@dataclasses.dataclass(frozen=True)
class SuspectCall:
    """A call whose results hold a hazard, with everything that is needed to run it again op by op."""

    name: str
    caller: Source  # the line to name for a hazard that no op made
    side: Side
    graph: Graph
    arguments: Arrays
    argument_names: Sequence[str | None]  # None for an argument that has no name, such as a captured tensor
    blame_arguments: Callable[[Hazard], Sequence[Blame | None]]  # what earlier calls have found out about them


class _Marked(NamedTuple):
    """An array, with the number of each element's origin. `numbers` is None if the array holds no hazard."""

    array: np.ndarray
    numbers: np.ndarray | None = None

    def numbers_or_zeros(self) -> np.ndarray:
        return np.zeros(self.array.shape, np.int32) if self.numbers is None else self.numbers

    def defused(self, chosen: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the array with a harmless 1 in place of each hazard whose origin's number is `chosen`."""
        if self.numbers is None:
            return self.array
        replaced = (self.numbers != 0) & chosen(self.numbers)
        return np.where(replaced, np.ones((), self.array.dtype), self.array)


class _NanBesideInfinity(NamedTuple):
    """A NaN that an op made from operands that hold infinities. One of those may be its cause."""

    origin: int
    result: int
    position: int  # in the flattened result


def blame_results(call: SuspectCall, results: Arrays, hazard: Hazard) -> list[Blame | None]:
    """Explains each of the call's `results` that holds the hazard, and gives None for the other results."""
    tracker = _OriginTracker(call, hazard)
    op_by_op = tracker.follow()
    if tracker.beside_infinities:
        _CauseTracker(tracker).follow()
    return [tracker.blame(result, marked) for result, marked in zip(results, op_by_op)]


class _OriginTracker(Walker[_Marked]):
    """Runs a call op by op, and marks each hazard in each value with its origin."""

    def __init__(self, call: SuspectCall, hazard: Hazard) -> None:
        self.call = call
        self.hazard = hazard
        self.origins: list[Origin] = []
        self.beside_infinities: dict[tuple[Node, Nesting], list[_NanBesideInfinity]] = {}
        self._counts: dict[Var, int] = {}  # the number of hazards in each value outside loops and branches

    def follow(self) -> list[_Marked]:
        """Runs the call, and returns its marked results."""
        call = self.call
        given = zip(call.arguments, call.blame_arguments(self.hazard), call.argument_names)
        return self.run(call.graph, [self._argument(x, blame, name) for x, blame, name in given])

    def blame(self, result: np.ndarray, op_by_op: _Marked) -> Blame | None:
        """Explains a result of the compiled program, from the same result of the run op by op."""
        found = self.hazard.find(result)
        if found is None:
            return None
        numbers = np.where(found, op_by_op.numbers_or_zeros(), 0)
        if not numbers.any():
            numbers = np.where(found, self._origin_when_fused(), 0)
        # Only the origins that occur are kept, and they are numbered anew.
        used = np.union1d(numbers, [0])
        renumbered = np.searchsorted(used, numbers).astype(np.int32)
        return Blame(renumbered, [self.origins[n - 1] for n in used[1:]])

    def _new_origin(self, story: str, place: Node | str, nesting: Nesting = (), detail: str = "") -> int:
        """Adds an origin, and returns its number. `place` is a node, or the name of something that is not an op."""
        caller = self.call.caller
        site = Site.at(place, caller) if isinstance(place, str) else Site.of(place, caller)
        turns = tuple((Site.of(turn.node, caller), turn.number) for turn in nesting)
        self.origins.append(Origin(story, site, turns, detail))
        return len(self.origins)

    def _origin_when_fused(self) -> int:
        """Bisects for the op that makes more hazards in the compiled program than it does alone."""

        def wrong_in(prefix: Graph) -> list[Var]:
            wrong = []
            for var, x in self.call.side.values_of(prefix, self.call.arguments).items():
                found = self.hazard.find(x)
                if found is not None and found.sum() > self._counts[var]:
                    wrong.append(var)
            return wrong

        culprit = first_wrong(self.call.graph, wrong_in)
        place = self.call.name if culprit is None else culprit.node
        detail = "That happens only when the op is fused with its neighbours or rewritten, as fast_math allows."
        return self._new_origin(_MADE, place, detail=detail)

    def _argument(self, x: np.ndarray, blame: Blame | None, name: str | None) -> _Marked:
        if blame is not None:
            numbers = np.where(blame.numbers, blame.numbers + len(self.origins), 0)
            self.origins += blame.origins
            return _Marked(x, numbers)
        found = self.hazard.find(x)
        if found is None:
            return _Marked(x)
        what = "an argument or captured tensor" if name is None else f"the argument {name}"
        detail = ""
        if x.ndim:
            indices = np.argwhere(found)
            detail = f"{len(indices)} of its {x.size} {x.dtype} elements, first at {indices[0].tolist()}"
        origin = self._new_origin(f"It was already in {what} of {SITE}", self.call.name, detail=detail)
        return _Marked(x, np.where(found, np.int32(origin), 0))

    def step(self, node: Node, operands: Sequence[_Marked], nesting: Nesting) -> Sequence[_Marked]:
        results = super().step(node, operands, nesting)
        if not nesting:
            for var, x in zip(node.outputs, results):
                self._counts[var] = 0 if x.numbers is None else int(np.count_nonzero(x.numbers))
        return results

    def apply(self, node: Node, operands: Sequence[_Marked], nesting: Nesting) -> list[_Marked]:
        marked = []
        for n, result in enumerate(self.call.side.step(node, [x.array for x in operands])):
            found = self.hazard.find(result)
            if found is None:
                marked.append(_Marked(result))
                continue
            numbers = np.where(found, self._inherited(node, operands, n, found), 0).astype(np.int32)
            made = found & (numbers == 0)
            if made.any():
                origin = self._new_origin(_MADE, node, nesting, _example(node, operands, result, made))
                numbers[made] = origin
                if self.hazard is NAN and any(INFINITY.is_in(x.array) for x in operands):
                    nan = _NanBesideInfinity(origin, n, int(np.flatnonzero(made)[0]))
                    self.beside_infinities.setdefault((node, nesting), []).append(nan)
            marked.append(_Marked(result, numbers))
        return marked

    def _inherited(self, node: Node, operands: Sequence[_Marked], n: int, found: np.ndarray) -> np.ndarray | int:
        """For each element of result `n`, returns the origin that it has from an operand, or 0 if it has none."""
        carriers = [x.numbers for x in operands if x.numbers is not None]
        if not carriers:
            return 0
        if node.instruction.op is arithmetic.where_op:
            condition, if_true, if_false = operands
            return np.where(condition.array, if_true.numbers_or_zeros(), if_false.numbers_or_zeros())
        if not node.instruction.op.elementwise:
            return self._inherited_by_trial(node, operands, n, found)
        numbers = np.zeros(found.shape, np.int32)
        for carrier in carriers:  # the first operand that holds a hazard passes its origin on
            numbers = np.where(numbers, numbers, carrier)
        return numbers

    def _inherited_by_trial(self, node: Node, operands: Sequence[_Marked], n: int, found: np.ndarray) -> np.ndarray:
        """Runs the op again with the hazards of only one origin at a time, to see which elements each one reaches."""
        alone = _one_node_graph(node)

        def hazards_with_only(origin: int) -> np.ndarray | np.bool_:
            arrays = [x.defused(lambda numbers: numbers != origin) for x in operands]
            remaining = self.hazard.find(self.call.side.run(alone, arrays)[n])
            return np.False_ if remaining is None else remaining

        made_here = hazards_with_only(0)
        is_one_op = not isinstance(node.instruction.op, LoweredOp)
        if is_one_op and may_round(node) and np.array_equal(made_here, found):
            made_here = np.False_  # the stand-ins made these hazards, as they may in a matrix factorization
        origins = _origins_in(operands)
        numbers = np.zeros(found.shape, np.int32)
        if len(origins) > 1:
            for origin in origins:
                numbers = np.where((numbers == 0) & hazards_with_only(origin), origin, numbers)
        numbers = np.where(numbers, numbers, origins[0])
        return np.where(made_here, 0, numbers)

    def literal(self, var: Literal, reader: Node | None, nesting: Nesting) -> _Marked:
        x = constant(var)
        found = self.hazard.find(x)
        if found is None:
            return _Marked(x)
        origin = self._new_origin(f"It is a constant in {SITE}", reader or "the result", nesting)
        return _Marked(x, np.where(found, np.int32(origin), 0))

    def as_int(self, value: _Marked) -> int:
        return int(value.array)

    def row(self, stack: _Marked, n: int) -> _Marked:
        if stack.numbers is None or not stack.numbers[n, ...].any():
            return _Marked(stack.array[n, ...])
        return _Marked(stack.array[n, ...], stack.numbers[n, ...])

    def stack(self, rows: list[_Marked], result: TensorType) -> _Marked:
        array = stacked([row.array for row in rows], result)
        if all(row.numbers is None for row in rows):
            return _Marked(array)
        return _Marked(array, np.stack([row.numbers_or_zeros() for row in rows]))


class _CauseTracker(_OriginTracker):
    """Follows the infinities of a call whose NaNs have been followed. It adds its cause to each NaN that has one."""

    def __init__(self, nans: _OriginTracker) -> None:
        super().__init__(nans.call, INFINITY)
        self._nans = nans

    def apply(self, node: Node, operands: Sequence[_Marked], nesting: Nesting) -> list[_Marked]:
        nan_origins = self._nans.origins
        for nan in self._nans.beside_infinities.get((node, nesting), ()):
            for origin in _origins_in(operands):
                if self._is_cause(origin, nan, node, operands):
                    nan_origins[nan.origin - 1] = _with_cause(nan_origins[nan.origin - 1], self.origins[origin - 1])
                    break
        return super().apply(node, operands, nesting)

    def _is_cause(self, origin: int, nan: _NanBesideInfinity, node: Node, operands: Sequence[_Marked]) -> bool:
        """Whether the NaN goes away without the infinities from `origin`."""
        arrays = [x.defused(lambda numbers: numbers == origin) for x in operands]
        results = self.call.side.run(_one_node_graph(node), arrays)
        return not np.isnan(results[nan.result].flat[nan.position])


def _with_cause(nan: Origin, infinity: Origin) -> Origin:
    """An infinity that an op computed takes the blame. An infinity that was given, as in a mask, is only named."""
    if infinity.story.startswith("It was made"):
        return infinity._replace(story=f"{nan}\nThe cause is an infinity. {infinity.story}")
    return nan._replace(detail=f"{nan.detail}\nThe cause is an infinity. {infinity}")


def _one_node_graph(node: Node) -> Graph:
    inputs = [Var(var.type) for var in node.inputs]  # a literal becomes an input, so that it can be defused too
    return Graph(inputs, [Node(node.instruction, inputs, node.outputs, None)], node.outputs)


def _origins_in(operands: Sequence[_Marked]) -> list[int]:
    """Returns the numbers of the earliest origins that the operands carry."""
    numbers: set[int] = set()
    for x in operands:
        if x.numbers is not None:
            numbers.update(np.unique(x.numbers).tolist())
    return sorted(numbers - {0})[:_MOST_ORIGINS]


def _example(node: Node, operands: Sequence[_Marked], result: np.ndarray, made: np.ndarray) -> str:
    """Describes the elements that `made` marks. For an elementwise op, it shows the first one with its operands."""
    index = index_at(np.flatnonzero(made)[0], made.shape)
    where = f"{made.sum()} of {made.size} elements, first at {list(index)}" if index else "Its one element"
    if not node.instruction.op.elementwise:
        return f"{where}."
    inputs = ", ".join(shown(np.broadcast_to(x.array, made.shape)[index]) for x in operands)
    return f"{where}: {node.instruction.op}({inputs}) = {shown(result[index])}"
