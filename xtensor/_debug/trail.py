"""Follows NaNs and infinities through a series of programs, each of which may take results of earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowering.ir.source import Source
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._debug.origins import INFINITY, NAN, Blame, Hazard, blame_results
from xtensor._sides.side import DeviceSide
from xtensor._sides.subject import Subject


class Trail:
    """`caller` is the line to name for a value that no op made."""

    def __init__(self, caller: Source) -> None:
        self._caller = caller
        # Each entry holds its tensor, so that no other tensor can take the same id.
        self._blames: dict[tuple[Hazard, int], tuple[Tensor, Blame]] = {}

    def blame_of(self, hazard: Hazard, x: Tensor) -> Blame | None:
        found = self._blames.get((hazard, id(x)))
        return found and found[1]

    def follow(
        self,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Tensor],
        names: Sequence[str | None],
        results: Sequence[Tensor],
    ) -> None:
        """Explains the `results` of `function(*operands)`. `names` describes the operands."""
        arrays = [np.asarray(x) for x in results]
        hazards = [hazard for hazard in (NAN, INFINITY) if any(hazard.find(x) is not None for x in arrays)]
        if not hazards:
            return
        subject = Subject("debug_nans", function, operands, local.state.settings.policy)
        captured = [None] * (len(subject.inputs) - len(operands))

        def earlier(hazard: Hazard) -> list[Blame | None]:
            return [*captured, *[self.blame_of(hazard, x) for x in operands]]

        side = DeviceSide(results[0].device)
        for hazard in hazards:
            given = subject.flat, subject.inputs, earlier, [*captured, *names]
            blames = blame_results(*given, arrays, hazard, side, subject.name, self._caller)
            for result, blame in zip(results, blames):
                if blame is not None:
                    self._blames[hazard, id(result)] = result, blame

    def pass_on(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """For an op that cannot be traced, and that only moves elements. Its results take the first operand's blame."""
        for hazard in (NAN, INFINITY):
            blame = next(filter(None, [self.blame_of(hazard, x) for x in operands]), None)
            for result in results:
                found = hazard.find(np.asarray(result))
                if blame is not None and found is not None:
                    self._blames[hazard, id(result)] = result, Blame(found.astype(np.int32), [blame.first])
