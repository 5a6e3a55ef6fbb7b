"""The chain of contexts. Each handles the values it owns and passes the rest to its parent; at the end of
the chain, where the context is None, ops run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from lowering.ir.source import Source
from xtensor._base.source import user_source
from xtensor._core.eager import run_eagerly
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.values import Value

if TYPE_CHECKING:
    from xtensor._core.op import Call

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Context:
    """One running transform. It is current inside its `with` block, and its tracers are valid only there."""

    __slots__ = ("__weakref__", "alive", "description", "parent", "token")

    def __init__(self, description: str) -> None:
        self.description = description
        self.parent: Context | None = None
        self.alive = False
        self.token = object()  # stands for this context in tensors, without keeping it alive

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        raise NotImplementedError

    def pass_on(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        parent = self.parent
        return run_eagerly(call, operands) if parent is None else parent.apply(call, operands)

    def __enter__(self) -> Self:
        state = local.state
        self.parent, state.context, self.alive = state.context, self, True
        return self

    def __exit__(self, *_: object) -> None:
        local.state.context, self.alive = self.parent, False


def apply(call: Call, operands: Sequence[Value]) -> Sequence[Value]:
    context = local.state.context
    return run_eagerly(call, operands) if context is None else context.apply(call, operands)


def current_source() -> Source:
    return local.state.source or user_source()


class Scope:
    """Runs a block under another context, with other settings, on behalf of another source line."""

    __slots__ = ("entered", "left")

    def __init__(self, context: Context | None, settings: Settings, source: Source | None) -> None:
        self.entered = context, settings, source

    def __enter__(self) -> None:
        state = local.state
        self.left = state.context, state.settings, state.source
        state.context, state.settings, state.source = self.entered

    def __exit__(self, *_: object) -> None:
        state = local.state
        state.context, state.settings, state.source = self.left


def eagerly() -> Scope:
    """Leaves every transform for a block."""
    return Scope(None, local.state.settings.for_library, None)


def as_library() -> Scope:
    """Inside, promotion is the library's own, whatever mode the user chose."""
    state = local.state
    return Scope(state.context, state.settings.for_library, state.source)


def as_user() -> Scope:
    """Returns to the user's promotion mode and source lines, to call a function of theirs."""
    state = local.state
    return Scope(state.context, state.settings.for_user, None)


def library(function: _Function) -> _Function:
    """Runs a whole function `as_library`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with as_library():
            return function(*args, **kwargs)

    return cast(_Function, wrapper)
