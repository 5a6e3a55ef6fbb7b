"""A graph compiled for one placement, and the calling plan that takes values in and out of it.

A call donates an argument in three steps:

1. An array that is still needed, by a `Holder` or as another argument of the call, is copied, and XLA gets the copy.
2. Signals are held back until the user has assigned the result, and the program runs.
3. `mark_donated` replaces each array that XLA has taken with the line of the call, which a later use reports.

`Program.run` does all three. native/dispatch.cc repeats only the calls in which the first step has nothing to copy.
"""

from __future__ import annotations

import dataclasses
import math
import os
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeGuard, cast

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.ir import scalars
from lowering.ir.graph import Graph
from lowering.ir.ops import TracedOp
from lowering.pipeline import Lowering, lower
from lowering.plan import ScalarUse
from lowering.target import LoweringTarget, Partitioning, Unsupported
from xtensor import _pjrt
from xtensor._base.source import user_source
from xtensor._checks.pending import CheckedRun, PendingChecks, pending_after
from xtensor._core.cache import BoundedCache
from xtensor._core.executables import compile_lowering
from xtensor._core.placement import Placement, common_placement, placement_on, to_device
from xtensor._core.settings import Settings
from xtensor._core.signals import hold_until_assigned
from xtensor._core.state import local
from xtensor._core.tensor import check_fits
from xtensor._core.values import Buffer, Constant, Tracer, Value
from xtensor.errors import DeviceError


class Holder(Protocol):
    """An object that will read buffers later, such as the tape behind a `vjp` function. Donation spares its buffers."""

    def held_values(self) -> Collection[Value]: ...


class ScalarCheck(NamedTuple):
    """A scalar argument that must fit a dtype. A number from `low` to `high` fits without a closer look."""

    use: ScalarUse
    low: float
    high: float


# Brings an argument onto a program's device. It takes a `Buffer` or a `Constant`, whichever it was made for.
_Fetcher = Callable[[Any], _pjrt.RawArray]

_holders: set[weakref.ref[Holder]] = set()
# Takes the place of `build_program` under the debugging settings. `xtensor` sets it, since it is built on this module.
build_for_debugging: Callable[..., Any] | None = None

_CORES = os.cpu_count() or 1
_uploaded_constants: BoundedCache[Hashable, _pjrt.RawArray] = BoundedCache(2048)
RUNTIME_ONE = Constant(dtypes.tensor_type((), dtypes.float32.strong), 1.0)


def hold(holder: Holder) -> None:
    """Protects the buffers of `holder` from donation for as long as it lives."""
    _holders.add(weakref.ref(holder, _holders.discard))


def held_arrays() -> set[int]:
    """Returns the `id` of each array that a holder still needs."""
    held = set()
    for reference in _holders.copy():  # other threads may add to the set
        holder = reference()
        if holder is not None:
            for value in holder.held_values():
                if isinstance(value, Buffer):
                    held.add(id(value.array))
    return held


def mark_donated(values: Sequence[Value], donated: Iterable[int], held: Collection[int]) -> None:
    """Makes the buffers at the positions `donated` unusable, except those whose arrays are `held`."""
    source = user_source()
    for n in donated:
        value = values[n]
        if isinstance(value, Buffer) and id(value.array) not in held:
            value.array = source


def mark_as_if_donated(values: Sequence[Value], donated: Iterable[int]) -> None:
    """For a call whose program took none of its arguments' memory. They are gone after it all the same."""
    held = held_arrays()
    hold_until_assigned()
    mark_donated(values, donated, held)


def settings_in(graph: Graph) -> set[Settings]:
    """The settings that the graph's ops were traced under. An instruction that a rewrite has made has none."""
    found = {getattr(node.instruction, "settings", None) for node in graph.walk()}
    return {settings for settings in found if settings is not None}


def open_checks(values: Sequence[Value]) -> list[PendingChecks]:
    """Returns the pending checks of a call's arguments. A check that is known to have failed raises here, before
    anything is donated."""
    inherited = [x.pending for x in values if type(x) is Buffer and x.pending is not None and not x.pending.passed]
    for pending in inherited:
        if pending.failure is not None and local.state.settings.checks:
            pending.settle()
    return list(dict.fromkeys(inherited)) if inherited else inherited


def _never_expanded(*operands: object) -> NoReturn:
    raise AssertionError("a LoweredOp is the only op of its graph")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LoweredOp(TracedOp):
    """A whole program, lowered earlier for some backends. It is its graph's only op, with that graph's inputs."""

    lowerings: Mapping[str, Lowering]
    expand: Callable[..., NoReturn] = _never_expanded
    takes_float8: bool = True


def lower_for(
    graph: Graph,
    backend: str,
    donated: Collection[int] = (),
    partitioning: Partitioning | None = None,
    checking: bool = True,
    exported: bool = False,
) -> Lowering:
    if graph.nodes and isinstance(op := graph.nodes[0].instruction.op, LoweredOp):
        lowering = op.lowerings[backend]
        return lowering if checking else dataclasses.replace(lowering, checks=())
    kernels = _pjrt.matmul_kernels() if backend == "cpu" and not exported else ()
    target = LoweringTarget(backend, matmul_kernel=next(iter(kernels), None), cores=_CORES, exported=exported)
    try:
        return lower(graph, target, donated, partitioning, checking)
    except Unsupported as error:
        raise DeviceError(str(error)) from None


def partitioning_for(site: _pjrt.Device | _pjrt.Mesh, arguments: Sequence[Value]) -> Partitioning | None:
    """Returns how the arguments are split over a mesh, or None if the program runs on one device."""
    if not isinstance(site, _pjrt.Mesh) or site.size == 1:
        return None
    shardings = [value.spec.placement.device if _is_at(value, site) else None for value in arguments]
    splits = [sharding._split if isinstance(sharding, _pjrt.Sharding) else None for sharding in shardings]
    return Partitioning(site._shape, tuple(splits))


def _is_at(value: Value, site: _pjrt.Device | _pjrt.Mesh) -> TypeGuard[Buffer]:
    return isinstance(value, Buffer) and value.spec.placement.site is site


def choose_placement(
    name: str,
    graph: Graph,
    arguments: Sequence[Value],
    settings: Settings,
    device: _pjrt.Device | _pjrt.Sharding | None,
) -> Placement:
    """`device` overrides everything. Otherwise a `device=` inside the graph counts as a committed operand."""
    if device is not None:
        return placement_on(device, True)
    placements = [value.spec.placement for value in arguments if isinstance(value, Buffer)]
    for node in graph.walk():
        if (wanted := node.instruction.params.get("device")) is not None:
            placements.append(placement_on(wanted, True))
    return common_placement(name, placements, settings)


def build_program(
    name: str,
    graph: Graph,
    arguments: Sequence[Value],
    settings: Settings,
    device: _pjrt.Device | _pjrt.Sharding | None = None,
    donated: Collection[int] = (),
    is_op: bool = False,
    names: Callable[[], Sequence[str]] = tuple,
) -> Program:
    """Compiles `graph` for calls whose arguments have the specs of `arguments`.

    `is_op` says that the user sees it as one eager op. `names` returns the last arguments' names, for an error.
    """
    used = {settings, *settings_in(graph)}
    if any(each.debug_nans or each.debug_infs or each.checks is True for each in used):
        assert build_for_debugging is not None
        return build_for_debugging(name, graph, arguments, settings, device, donated, names)
    placement = choose_placement(name, graph, arguments, settings, device)
    program = program_on(name, graph, arguments, placement, settings, donated)
    # An effectful check has no result that could carry it to a reader.
    program.waits = is_op and (placement.site.kind == "cpu" or graph.effectful)
    return program


def program_on(
    name: str,
    graph: Graph,
    arguments: Sequence[Value],
    placement: Placement,
    settings: Settings,
    donated: Collection[int] = (),
    checking: bool = True,
) -> Program:
    site = placement.site
    lowering = lower_for(graph, site.kind, donated, partitioning_for(site, arguments), checking)
    return Program(name, lowering, arguments, placement, settings, donated)


def upload_constant(constant: Constant, device: _pjrt.Device | _pjrt.Sharding) -> _pjrt.RawArray:
    """Returns a cached array that holds the constant, and that must therefore never be donated."""
    number = constant.number
    # `==` ignores the sign of a zero, also in the parts of a complex number, but `repr` shows it.
    identity = repr(number) if number == 0 or type(number) is complex else number
    key = (identity, constant.type, device)
    array = _uploaded_constants.get(key)
    if array is None:
        array = _uploaded_constants.store(key, _pjrt.upload(constant.to_numpy("upload"), device))
    return array


def _scalar_check(use: ScalarUse, source: TensorType) -> ScalarCheck:
    dtype = use.dtype
    if dtype.kind in "iu" and source.dtype.kind in "iu":
        return ScalarCheck(use, *dtype.limits)
    limit = scalars.largest(dtype.component) if dtype.kind in "fc" else math.inf
    return ScalarCheck(use, -limit, limit)


class Program:
    """A compiled graph, which runs on values like the `arguments` that it was made for.

    PJRT checks only the byte size of arguments, so callers key a program on its arguments' specs.
    """

    def __init__(
        self,
        name: str,
        lowering: Lowering,
        arguments: Sequence[Value],
        placement: Placement,
        settings: Settings,
        donated: Collection[int] = (),
    ) -> None:
        self.name = name
        self.lowering = lowering
        self.waits = False  # whether `run` waits for the program's checks before it returns
        self.placement = placement
        self.executable = None if lowering.host_only else compile_lowering(lowering, placement.site, settings)
        # Where arguments from elsewhere go: on a mesh, to every device.
        self.device = device = cast("_pjrt.Device | _pjrt.Sharding", to_device(placement.site))
        self.taken = lowering.arguments  # the positions of the arguments that the executable takes
        self.extras = [upload_constant(RUNTIME_ONE, device)] if lowering.takes_one else []
        types = [t for t in lowering.results if t.dtype is not dtypes.float0]
        homes = self.executable.result_homes if self.executable else ()
        self.result_specs = [placement_on(home, placement.committed).spec(t) for home, t in zip(homes, types)]
        self.float0_results = [(n, t) for n, t in enumerate(lowering.results) if t.dtype is dtypes.float0]
        self.donated = [n for n in donated if isinstance(arguments[n], Buffer)]  # positions among the arguments
        self.donated_positions = [position for position, n in enumerate(self.taken) if n in donated]  # among `taken`
        self.scalar_checks = [
            _scalar_check(use, arguments[use.argument].type)
            for use in lowering.scalar_uses
            # Reading a computed scalar waits for its device. Only an integer that would wrap around is worth that.
            if isinstance(arguments[use.argument], Constant) or use.dtype.kind in "iu"
        ]
        self.fetchers = [self._fetcher(arguments[n], n in donated) for n in self.taken]
        self.resident = not any(self.fetchers)  # whether every argument is on the device already
        self.gives_only_buffers = not (self.float0_results or lowering.callbacks or self.executable is None)

    def _fetcher(self, value: Value, donated: bool) -> _Fetcher | None:
        """Returns the function that brings an argument like `value` onto the device, or None if it is there."""
        device = self.device
        if _is_at(value, self.placement.site):
            return None
        if isinstance(value, Buffer):
            return lambda buffer: _pjrt.copy_to(buffer.live_array(self.name), device)
        if donated:
            return lambda constant: _pjrt.upload(constant.to_numpy(self.name), device)
        return lambda constant: upload_constant(constant, device)

    def run(self, values: Sequence[Any]) -> list[Value]:
        _pjrt.require_threads()
        _pjrt.free_garbage()
        inherited = open_checks(values)
        try:
            if self.scalar_checks:
                self._check_scalars(values)
            if self.resident:
                arrays = [values[n].array for n in self.taken]
            else:
                arrays = [
                    values[n].array if fetch is None else fetch(values[n])
                    for n, fetch in zip(self.taken, self.fetchers)
                ]
            executable = self.executable
            if self.donated:
                held = held_arrays()
                if held or len(set(map(id, arrays))) < len(arrays):
                    self._copy_needed_arrays(arrays, held)
                hold_until_assigned()
            outputs = []
            if executable is not None:
                outputs = executable.execute(arrays + self.extras).consume_with_handlers(executable.handlers)
        except Exception as error:
            self.explain(error, values)
            raise
        if self.donated:
            mark_donated(values, self.donated, held)
        record = outputs.pop() if self.lowering.checks else None
        pending = self.pending_of_results(inherited, record)
        results: list[Value] = [Buffer(spec, array, pending) for spec, array in zip(self.result_specs, outputs)]
        for n, type_ in self.float0_results:
            results.insert(n, Constant(type_))
        return results

    def pending_of_results(
        self, inherited: Sequence[PendingChecks], record: _pjrt.RawArray | None
    ) -> PendingChecks | None:
        """Returns the results' pending checks: those `inherited` from the arguments, and the program's own, which
        report in `record`."""
        if record is None:
            return pending_after(inherited, None)
        run = CheckedRun(record, self.lowering.checks, local.state.source or user_source())
        if not self.waits:
            return pending_after(inherited, run)
        if local.state.settings.checks:
            for pending in inherited:
                pending.settle()  # an earlier failure may be the cause of this program's
        PendingChecks((), run).settle()
        return pending_after([pending for pending in inherited if not pending.passed], None)

    def _check_scalars(self, values: Sequence[Buffer | Constant]) -> None:
        for use, low, high in self.scalar_checks:
            value = values[use.argument]
            number = value.number if isinstance(value, Constant) else value.to_numpy(self.name).item()
            if isinstance(number, complex) or not low <= number <= high:
                check_fits(use.where, number, use.dtype)

    def _copy_needed_arrays(self, arrays: list[_pjrt.RawArray], held: set[int]) -> None:
        """Replaces each donated array that is `held`, or that is also another argument, with a copy."""
        donated = set(self.donated_positions)
        needed = held | {id(array) for position, array in enumerate(arrays) if position not in donated}
        for position in self.donated_positions:
            array = arrays[position]
            if id(array) in needed:
                arrays[position] = _pjrt.duplicate(array)
            needed.add(id(array))

    def explain(self, error: Exception, values: Sequence[Value]) -> None:
        """Raises a clearer error than `error`, if there is one."""
        try:
            for value in values:
                if isinstance(value, Tracer):
                    raise value.escaped(self.name)
                if isinstance(value, Buffer):
                    value.live_array(self.name)
            if isinstance(error, _pjrt.XlaError):
                raise _pjrt.explain(error)
        except Exception as clearer:
            raise clearer from None
