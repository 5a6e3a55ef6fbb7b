"""The dispatch fast path: plans by which native code repeats an eager op or a `jit` call.

`run_shortcut(table, prefix, leaves)` returns the result, or None if the general path must make the call. It keys on
`prefix`, the settings, and each leaf's spec.

native/dispatch.cc finds the fields of `Plan`, `Donation` and `ScalarSource` by their names, once, in `bind_dispatch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from lowering.dtypes import TensorType
from lowering.ir.source import Source
from xtensor import _pjrt
from xtensor._base.source import user_source
from xtensor._checks.pending import PendingChecks
from xtensor._core.cache import BoundedCache
from xtensor._core.placement import Spec
from xtensor._core.program import RUNTIME_ONE, Program, held_arrays, upload_constant
from xtensor._core.state import ThreadState, local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Buffer, Constant, Value


class ScalarSource(NamedTuple):
    """An argument that is a Python number at each call."""

    position: int  # among the leaves
    upload: Callable[[float], _pjrt.RawArray | None]  # None sends the call to the general path


# Where an argument of the executable comes from: the tensor at a position among the leaves, a number among them, or a
# buffer that is the same at each call.
_ArgumentSource = int | ScalarSource | Value


class Donation(NamedTuple):
    """What native code needs in order to donate as `Program.run` does."""

    positions: tuple[int, ...]  # of the donated tensors among the leaves
    held_arrays: Callable[[], set[int]]
    user_source: Callable[[], Source]
    explain: Callable[[BaseException, Sequence[object]], NoReturn]  # takes the error of a failed run, and the leaves


class Plan(NamedTuple):
    """How to repeat one call."""

    guards: tuple[object, ...]  # the plan is used only while these hold
    sources: tuple[_ArgumentSource, ...]
    donation: Donation | None
    execute: Callable[[list[_pjrt.RawArray]], object]
    handlers: Sequence[object]
    has_checks: bool  # if so, the executable's last result is their record
    pending_of_results: Callable[[Sequence[PendingChecks], _pjrt.RawArray | None], PendingChecks | None]
    result_specs: tuple[Spec, ...]
    result_types: tuple[TensorType, ...]
    unflatten: Callable[[list[Tensor]], object] | None  # None if the result is the program's only tensor


Shortcuts = BoundedCache[Hashable, Plan]


# A call of a Repeater looks for a plan in its `_shortcuts`, which spares a Python frame, and otherwise goes on to its
# `_call`. Whatever may donate is a Repeater, since a Repeater holds signals back until its result has been assigned.
if TYPE_CHECKING:
    Repeater = object
else:
    Repeater = _pjrt.native.bind_dispatch(
        Tensor, Value, Buffer, PendingChecks, ThreadState, Plan, Donation, ScalarSource, local, _pjrt.free_garbage
    )
run_shortcut: Callable[[Shortcuts, Hashable, Sequence[object]], Any] = _pjrt.native.run_shortcut
_key: Callable[[Hashable, Sequence[object]], Hashable] = _pjrt.native.shortcut_key


def add_shortcut(
    table: Shortcuts,
    prefix: Hashable,
    leaves: Sequence[object],
    program: Program | None,
    values: Sequence[Value],
    unflatten: Callable[[list[Tensor]], object] | None,
    guards: tuple[object, ...] = (),
) -> None:
    """Plans the call that has just run `program`, if native code can repeat it.

    `values` are the program's arguments: first any captured values, and then the values of `leaves`.
    """
    if type(program) is not Program or not program.gives_only_buffers:
        return
    key = _key(prefix, leaves)
    if key is None:
        return
    captured = len(values) - len(leaves)
    sources: list[_ArgumentSource] = []
    for position, (n, fetch) in enumerate(zip(program.taken, program.fetchers)):
        is_leaf = n >= captured
        if fetch is None:
            sources.append(n - captured if is_leaf else values[n])
        elif is_leaf and type(leaves[n - captured]) is not Tensor and position not in program.donated_positions:
            sources.append(ScalarSource(n - captured, _scalar_uploader(program, n, values[n].type)))
        else:
            return  # the argument needs a new copy on the device at each call
    if any(isinstance(values[check.use.argument], Buffer) for check in program.scalar_checks):
        return  # a scalar must be read back from its device at each call
    sources += [Buffer(program.placement.spec(RUNTIME_ONE.type), array) for array in program.extras]
    assert program.executable is not None
    plan = Plan(
        guards=guards,
        sources=tuple(sources),
        donation=_donation(program, values[:captured]) if program.donated else None,
        execute=program.executable.execute,
        handlers=program.executable.handlers,
        has_checks=bool(program.lowering.checks),
        pending_of_results=program.pending_of_results,
        result_specs=tuple(program.result_specs),
        result_types=tuple([spec.type for spec in program.result_specs]),
        unflatten=unflatten,
    )
    table.pop(key, None)  # `store` would keep an older plan, whose guards have failed
    table.store(key, plan)


def _donation(program: Program, captured: Sequence[Value]) -> Donation:
    def explain(error: BaseException, leaves: Sequence[object]) -> NoReturn:
        if isinstance(error, Exception):
            given = [leaf._value for leaf in leaves if type(leaf) is Tensor]
            program.explain(error, [*captured, *given])
        raise error

    positions = tuple([n - len(captured) for n in program.donated])
    return Donation(positions, held_arrays, user_source, explain)


def _scalar_uploader(program: Program, argument: int, type_: TensorType) -> Callable[[float], _pjrt.RawArray | None]:
    checks = [check for check in program.scalar_checks if check.use.argument == argument]
    low = max([check.low for check in checks], default=-math.inf)
    high = min([check.high for check in checks], default=math.inf)
    device = program.device

    def upload(number: float) -> _pjrt.RawArray | None:
        if not low <= number <= high:
            return None  # the general path takes a closer look
        try:
            return upload_constant(Constant(type_, number), device)
        except _pjrt.XlaError:
            return None

    return upload
