"""`from_jax`, which interprets the trace of a JAX function. The interpreter is imported at its first call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xtensor._transforms.jitted import Jitted


def from_jax(jitted: Callable[..., Any], /) -> Jitted[..., Any]:
    """The function `jax.jit(f)` as a jitted function of xtensor's, with JAX's meaning and source lines.

    It has the same static and donated arguments, and returns tensors. It has no derivative, so put `jax.grad` inside
    `f`. From this call on, `xt.tree` and the transforms also look into the containers that JAX knows.
    """
    from xtensor._from_jax.function import imported

    return imported(jitted)
