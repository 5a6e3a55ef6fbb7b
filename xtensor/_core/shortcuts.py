"""The dispatch fast path: plans by which native code repeats an eager op or a `jit` call.

`run_shortcut(table, prefix, leaves)` gives the result, or None if the general path must make the call. It keys on
`prefix`, the settings, and each leaf's spec.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from xtensor import _pjrt
from xtensor._base.source import user_source
from xtensor._checks.pending import PendingChecks
from xtensor._core.cache import BoundedCache
from xtensor._core.program import RUNTIME_ONE, Program, held_arrays, upload_constant
from xtensor._core.state import ThreadState, local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Buffer, Constant, Value

Shortcuts = BoundedCache[Hashable, tuple[Any, ...]]


# Calling one looks in its `_shortcuts`, which spares a Python frame, and otherwise goes on to its `_call`.
# Whatever may donate is a Repeater, since that is what holds signals back until the result has been assigned.
if TYPE_CHECKING:
    Repeater = object
else:
    Repeater = _pjrt.native.bind_dispatch(Tensor, Value, Buffer, PendingChecks, ThreadState, local, _pjrt.free_garbage)
run_shortcut: Callable[[Shortcuts, Hashable, Sequence[Any]], Any] = _pjrt.native.run_shortcut
_key: Callable[[Hashable, Sequence[Any]], Hashable] = _pjrt.native.shortcut_key


def add_shortcut(
    table: Shortcuts,
    prefix: Hashable,
    leaves: Sequence[Any],
    program: Any,
    values: Sequence[Value],
    unflatten: Callable[[list[Tensor]], Any] | None,
    guards: tuple[object, ...] = (),
) -> None:
    """Plans the call that has just run `program` on `values`: any captured ones, then those of `leaves`.
    Without `unflatten`, the result is the program's only tensor. The plan is used only while `guards` hold."""
    if type(program) is not Program or not program.gives_only_buffers or (key := _key(prefix, leaves)) is None:
        return
    captured = len(values) - len(leaves)
    sources: list[Any] = []
    for position, (n, fetch) in enumerate(zip(program.taken, program.fetchers)):
        if fetch is None:
            sources.append(values[n] if n < captured else n - captured)
        elif n >= captured and position not in program.donated_positions and type(leaves[n - captured]) is not Tensor:
            sources.append((n - captured, _scalar_uploader(program, n, values[n])))
        else:
            return
    if any(isinstance(values[use.argument], Buffer) for use, _, _ in program.scalar_checks):
        return
    sources += [Buffer(program.placement.spec(RUNTIME_ONE.type), array) for array in program.extras]
    assert program.executable is not None
    specs = tuple(program.result_specs)
    results = specs, tuple([spec.type for spec in specs]), unflatten
    donation = _donation(program, values[:captured]) if program.donated else None
    running = program.executable.execute, program.executable.handlers, tuple(sources)
    checks = bool(program.lowering.checks), program.pending_of_results
    table.pop(key, None)  # a plan whose guards have failed
    table.store(key, (*running, *results, donation, *checks, guards))


def _donation(program: Program, captured: Sequence[Value]) -> tuple[Any, ...]:
    def explain(error: BaseException, leaves: Sequence[Any]) -> NoReturn:
        if isinstance(error, Exception):
            program.explain(error, [*captured, *[x._value for x in leaves if type(x) is Tensor]])
        raise error

    return tuple([n - len(captured) for n in program.donated]), held_arrays, user_source, explain


def _scalar_uploader(program: Program, argument: int, model: Value) -> Callable[[Any], Any]:
    bounds = [(low, high) for use, low, high in program.scalar_checks if use.argument == argument]
    low, high = max([-math.inf, *[low for low, _ in bounds]]), min([math.inf, *[high for _, high in bounds]])
    type_, device = model.type, program.device

    def upload(number: Any) -> Any:
        """None sends the call to the general path, which takes a closer look."""
        if not low <= number <= high:
            return None
        try:
            return upload_constant(Constant(type_, number), device)
        except _pjrt.XlaError:
            return None

    return upload
