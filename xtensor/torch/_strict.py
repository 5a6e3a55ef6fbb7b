"""Refuses to let PyTorch round anything itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from torch._ops import OpOverload

import xtensor as xt
from xtensor._checks.sites import SITE, Origin, Site
from xtensor.errors import NotReproducibleError
from xtensor.torch._rounding import RoundingMode
from xtensor.torch._sources import calling_line

_FIX = (
    'Put it in a function compiled with backend="xtensor", and remove any graph break around it. Draw weights and data '
    "under xt.torch.seeded. If its result is only shown, compute it outside the block."
)


class _Strict(RoundingMode):
    def rounding_op(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        story = f"[torch.strict] PyTorch would round this itself, with bits that may depend on the machine: {SITE}"
        error = Origin(story, Site.at(str(op), calling_line()), detail=_FIX).error(NotReproducibleError)
        error._where = ""  # the story has quoted the user's line
        raise error


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Inside, compiled graphs run in reproducible mode, and any rounding op that PyTorch would run itself raises.

    The error names the line. Ops that only move, compare or count are allowed, as is autograd's sum of two gradients.
    """
    with xt.config.override(reproducible=True), _Strict():
        yield
