"""The chain of contexts. Each handles the values it owns and passes the rest to its parent; at the end of
the chain, where the context is None, ops run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Self, TypeVar, cast

from lowering.ir.source import Source
from xtensor._base.source import user_source
from xtensor._core.eager import run_eagerly
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.values import Value

if TYPE_CHECKING:
    from xtensor._core.op import Call

_Function = TypeVar("_Function", bound=Callable[..., object])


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
        self.parent = state.context
        self.alive = True
        state.context = self
        return self

    def __exit__(self, *_: object) -> None:
        local.state.context = self.parent
        self.alive = False


def apply(call: Call, operands: Sequence[Value]) -> Sequence[Value]:
    """Applies a resolved op under the current context."""
    context = local.state.context
    return run_eagerly(call, operands) if context is None else context.apply(call, operands)


def open_contexts() -> Iterator[Context]:
    """Yields the current context and then its ancestors."""
    context = local.state.context
    while context is not None:
        yield context
        context = context.parent


def current_source() -> Source:
    """Returns the user's line that an op made at this moment belongs to."""
    return local.state.source or user_source()


class Scope:
    """Runs a block under another context, with other settings, on behalf of another source line."""

    __slots__ = ("_inside", "_outside")

    def __init__(self, context: Context | None, settings: Settings, source: Source | None) -> None:
        self._inside = (context, settings, source)

    def __enter__(self) -> None:
        state = local.state
        self._outside = (state.context, state.settings, state.source)
        state.context, state.settings, state.source = self._inside

    def __exit__(self, *_: object) -> None:
        state = local.state
        state.context, state.settings, state.source = self._outside


def eagerly() -> Scope:
    """Runs a block outside every transform, so that its ops execute at once."""
    return Scope(None, local.state.settings.for_library, None)


def as_library() -> Scope:
    """Runs a block under the library's own promotion, whatever mode the user chose."""
    state = local.state
    return Scope(state.context, state.settings.for_library, state.source)


def as_user() -> Scope:
    """Runs a block under the user's promotion mode and source lines again, to call a function of theirs."""
    state = local.state
    return Scope(state.context, state.settings.for_user, None)


def library(function: _Function) -> _Function:
    """Runs a whole function `as_library`."""

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        with as_library():
            return function(*args, **kwargs)

    return cast(_Function, wrapper)
