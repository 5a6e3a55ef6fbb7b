"""Follows NaNs and infinities through a series of programs, each of which may take results of earlier ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lowering.ir.source import Source
from xtensor._core.hazards import INFINITY, NAN, Hazard
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._debug.blame import Blame
from xtensor._debug.origins import SuspectCall, blame_results
from xtensor._sides.side import DeviceSide
from xtensor._sides.subject import Subject


class Trail:
    """Remembers the blame of each tensor so far. `caller` is the line to name for a hazard that no op made."""

    def __init__(self, caller: Source) -> None:
        self._caller = caller
        # Each entry holds its tensor, so that no other tensor can take the same id.
        self._blames: dict[tuple[Hazard, int], tuple[Tensor, Blame]] = {}

    def blame_of(self, hazard: Hazard, x: Tensor) -> Blame | None:
        found = self._blames.get((hazard, id(x)))
        if found is None:
            return None
        _, blame = found
        return blame

    def follow(
        self,
        function: Callable[..., Sequence[Tensor]],
        operands: Sequence[Tensor],
        names: Sequence[str | None],
        results: Sequence[Tensor],
    ) -> None:
        """Explains the `results` of `function(*operands)`. `names` describes the operands."""
        arrays = [np.asarray(x) for x in results]
        hazards = [hazard for hazard in (NAN, INFINITY) if any(hazard.is_in(x) for x in arrays)]
        if not hazards:
            return
        subject = Subject("debug_nans", function, operands, local.state.settings.policy)
        captured = [None] * (len(subject.inputs) - len(operands))

        def blame_arguments(hazard: Hazard) -> list[Blame | None]:
            return [*captured, *[self.blame_of(hazard, x) for x in operands]]

        call = SuspectCall(
            name=subject.name,
            caller=self._caller,
            side=DeviceSide(results[0].device),
            graph=subject.flat,
            arguments=subject.inputs,
            argument_names=[*captured, *names],
            blame_arguments=blame_arguments,
        )
        for hazard in hazards:
            for result, blame in zip(results, blame_results(call, arrays, hazard)):
                if blame is not None:
                    self._blames[hazard, id(result)] = result, blame

    def pass_on(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Follows an op that only moves elements, and cannot be traced. Its results take the operands' first blame."""
        for hazard in (NAN, INFINITY):
            blames = [self.blame_of(hazard, x) for x in operands]
            blame = next((each for each in blames if each is not None), None)
            for result in results:
                found = hazard.find(np.asarray(result))
                if blame is not None and found is not None:
                    self._blames[hazard, id(result)] = result, Blame(found.astype(np.int32), [blame.first])
