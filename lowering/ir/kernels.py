"""What a kernel is: another way to compute what a formula of ordinary ops computes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lowering.fast_math import Policy
from lowering.target import LoweringTarget

if TYPE_CHECKING:
    from lowering.stablehlo.builder import Builder, Term


class Kernel:
    """The kernels of one composite op, with their traits. It is a parameter of a node, so it must be hashable."""

    # The error that `compare` allows in the kernel's results, as (rtol, atol). None means that the kernel differs from
    # the formula only in the order of its sums. The tools that run a program op by op then see the formula alone.
    tolerance: tuple[float, float] | None = None

    def maps(self, operand: int) -> bool:
        """Whether the operand at this position may gain a leading batch axis.

        All operands that may do so gain the axis together, and so do the results.
        """
        return False

    def serves(self, target: LoweringTarget, policy: Policy) -> bool:
        raise NotImplementedError

    def expand(self, b: Builder, *operands: Term) -> Sequence[Term]:
        """Calls the kernel, for results of the types `b.results`."""
        raise NotImplementedError
