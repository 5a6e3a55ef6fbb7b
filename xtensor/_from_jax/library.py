"""The JAX that the user's program has loaded. xtensor does not import it, and has JAX trace but never compile."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

# JAX's own classes, which cannot be named without importing it.
Aval: TypeAlias = Any  # the type of a value
Jaxpr: TypeAlias = Any
Eqn: TypeAlias = Any
JaxTrace: TypeAlias = Any


def jax(module: str = "") -> ModuleType:
    """`jax` itself, or one of the modules that it loads."""
    return sys.modules[f"jax.{module}" if module else "jax"]


def plain_jaxpr(traced: JaxTrace) -> Jaxpr:
    """The jaxpr as JAX would compile it, without high-level primitives or the references that it makes itself."""
    jaxpr = traced.lojax.jaxpr
    if any(isinstance(effect, jax("_src.core").InternalMutableArrayEffect) for effect in jaxpr.effects):
        return jax("_src.interpreters.pxla")._discharge_internal_refs(jaxpr)
    return jaxpr


def definition_of(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function that a primitive stands for, if its author has defined it by one."""
    entry = jax("_src.interpreters.mlir")._lowerings.get(primitive)
    lowering: Any = getattr(entry, "rule", None)
    if not getattr(lowering, "__qualname__", "").startswith("lower_fun."):
        return None
    return lowering.__closure__[lowering.__code__.co_freevars.index("fun")].cell_contents


def settings_digest(config: ModuleType) -> int:
    """It changes with any setting that makes JAX trace again, such as `jax_enable_x64`."""
    return hash(config.trace_context())
