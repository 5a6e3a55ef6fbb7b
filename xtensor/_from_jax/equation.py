"""The table of rules, and what a rule is told of its equation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import xtensor as xt
from xtensor._from_jax.library import Eqn, Jaxpr

# A rule takes the operands, and as keywords the primitive's parameters and `equation`. It gives a tensor or a sequence
# of them, which the interpreter casts to the results' dtypes.
PrimitiveRule = Callable[..., Any]
_Rule = TypeVar("_Rule", bound=PrimitiveRule)

RULES: dict[str, PrimitiveRule] = {}


class Equation(Protocol):
    eqn: Eqn
    results: list[xt.ShapeDtypeStruct]
    checks: bool | str  # the caller's setting. Rules run with checks off, since JAX has none

    def run(self, jaxpr: Jaxpr, *operands: xt.Tensor) -> list[xt.Tensor]:
        """Interprets a jaxpr that is among the parameters."""

    def expand(self, function: Callable[..., Any], *operands: xt.Tensor) -> Sequence[xt.Tensor]:
        """Interprets a JAX function of the equation's operands, which gives its results."""


def rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """Registers a rule, under each name that its primitive has in some release of JAX."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(primitives, function))
        return function

    return register
