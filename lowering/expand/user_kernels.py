"""Calls to users' own kernels: handlers of XLA's FFI, and PTX."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from lowering.fast_math import Policy
from lowering.ir.kernels import Kernel
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.spelling import Attributes
from lowering.target import LoweringTarget


@dataclasses.dataclass(frozen=True)
class ForeignCall:
    """One backend's custom call. `target` registers the handler, if there is one, and gives its name."""

    target: Callable[[], str]
    attributes: Attributes


@dataclasses.dataclass(frozen=True, repr=False)
class UserKernel(Kernel):
    name: str
    calls: tuple[tuple[str, ForeignCall], ...]  # by backend
    tolerance: tuple[float, float] = (0.0, 0.0)
    takes_batches: bool = False

    def maps(self, operand: int) -> bool:
        return self.takes_batches

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        """A kernel cannot be split over a mesh or stored in a file, and its bits are its own."""
        return target.backend in dict(self.calls) and not (target.partitioned or target.exported or policy.reproducible)

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        call = dict(self.calls)[b.backend]
        return b.emit_many(hlo.custom_call, operands, b.results, target=call.target(), config=call.attributes)

    def __repr__(self) -> str:
        return f"{self.name} within {self.tolerance}"
