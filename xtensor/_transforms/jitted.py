"""What `jit` returns: a function that is traced once for each kind of call, and runs the compiled program."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypedDict,
    cast,
    overload,
)

from lowering.ir.graph import Graph
from xtensor import tree
from xtensor._core.cache import BoundedCache
from xtensor._core.config import config
from xtensor._core.context import Scope
from xtensor._core.executables import forget
from xtensor._core.operands import OPERAND_TYPES, to_value
from xtensor._core.placement import device_name, to_device
from xtensor._core.program import Program, build_program, choose_placement
from xtensor._core.settings import Settings, parse_setting
from xtensor._core.shortcuts import Repeater, Shortcuts, add_shortcut, run_shortcut
from xtensor._core.stage import trace
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer, Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.calls import call_op
from xtensor._transforms.flat import (
    P,
    R,
    ShapeDtypeStruct,
    call_user,
    flatten_values,
    require_callable,
    settle,
    to_arguments,
    to_tree,
    types_of,
)
from xtensor._transforms.graphs import custom_rules, without_sources
from xtensor._transforms.recompiles import TraceKey, warn_of_changed_captures, warn_of_costly_watch, warn_of_recompiles
from xtensor._transforms.sharding import placeholder
from xtensor._transforms.signature import ArgumentSelection, FunctionSignature, StaticKey
from xtensor._transforms.stages import Lowered
from xtensor._transforms.watching.guards import Watch
from xtensor._transforms.watching.notes import Found, named
from xtensor._transforms.watching.recording import ReadLog, depend_on
from xtensor.errors import ArgumentError

_Rest = ParamSpec("_Rest")
_CACHE_SIZE = 512
_TRACES_BEFORE_WARNING = 8
_NO_STATICS: dict[int | str, Any] = {}
_flatten = tree._ordered_registry.flatten


class Traced(NamedTuple):
    graph: Graph  # its inputs are the captured values, then the arguments' leaves
    captured: list[Value]
    out_tree: PyTreeDef


class _WatchedTrace(NamedTuple):
    traced: Traced
    watch: Watch  # on what the function read besides its arguments


class _WatchedProgram(NamedTuple):
    program: Program
    traced: Traced
    watch: Watch


class Arguments(NamedTuple):
    values: list[Value]
    in_tree: PyTreeDef
    statics: dict[int | str, Any]
    static_key: StaticKey


class JitOptions(TypedDict, total=False):
    static_argnums: int | Sequence[int] | None
    static_argnames: str | Sequence[str] | None
    donate_argnums: int | Sequence[int] | None
    donate_argnames: str | Sequence[str] | None
    device: Any
    fast_math: Any
    reproducible: bool | None


class Jitted(Repeater, Generic[P, R]):
    """A function that is compiled when it is first called with each combination of shapes and dtypes."""

    _watched_attributes = ("_fun",)

    def __init__(
        self,
        fun: Callable[P, R],
        static_argnums: Any = None,
        static_argnames: Any = None,
        donate_argnums: Any = None,
        donate_argnames: Any = None,
        device: Any = None,
        fast_math: Any = None,
        reproducible: bool | None = None,
        is_op: bool = False,
    ) -> None:
        require_callable("jit", fun)
        functools.update_wrapper(self, fun, updated=())
        self._fun: Callable[..., Any] = fun
        self._signature = FunctionSignature(fun)
        self._name = f"jit({self._signature.name})"
        self._static = static = ArgumentSelection(self._signature, "static", static_argnums, static_argnames)
        self._donate = ArgumentSelection(self._signature, "donate", donate_argnums, donate_argnames)
        if static.numbers & self._donate.numbers or static.names & self._donate.names:
            raise ArgumentError("[jit] An argument cannot be both static and donated.")
        if device is not None:
            device_name(device)
        self._device = device
        numerics = {"fast_math": fast_math, "reproducible": reproducible}
        self._numerics = {name: value for name, value in numerics.items() if value is not None}
        for name, value in self._numerics.items():
            parse_setting(name, value)
        self._is_op = is_op  # a library function, which its user sees as one eager op
        self._warns = not is_op
        self._traces: BoundedCache[TraceKey, _WatchedTrace] = BoundedCache(_CACHE_SIZE)
        self._programs: BoundedCache[tuple[Any, ...], _WatchedProgram] = BoundedCache(_CACHE_SIZE, True)
        self._shortcuts = Shortcuts(_CACHE_SIZE, holds_programs=True)
        self._changes = 0  # how often a trace has gone stale
        self._has_warned_of_cost = False
        self._lock = threading.RLock()

    if TYPE_CHECKING:

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._static.numbers or self._static.names:  # `bool(self._static)` would cost each call a Python frame
            traced_part, statics, static_key = self._signature.without_statics(self._static, args, kwargs)
        else:
            traced_part, statics, static_key = (args, kwargs), _NO_STATICS, ()
        leaves, in_tree = _flatten(traced_part)
        if (result := run_shortcut(self._shortcuts, (in_tree, static_key), leaves)) is not None:
            return result
        if tree._adopt_from_jax(leaves):
            return self._call(*args, **kwargs)
        values = [x._value if type(x) is Tensor else self._to_value(x, leaves, in_tree) for x in leaves]
        state = local.state
        if state.context is not None:
            graph, captured, out_tree = self._trace(Arguments(values, in_tree, statics, static_key))
            results = call_op.bind(captured + values, graphs=(graph,), device=to_device(self._device))
            return to_tree(out_tree, results)
        key = (in_tree, static_key, state.settings, *[value.spec for value in values])
        found = self._programs.get(key)
        if found is None or not found.watch.holds():
            found = self._compile(key, Arguments(values, in_tree, statics, static_key), state.settings)
        elif found.watch.costly_variable is not None and not self._has_warned_of_cost:
            self._has_warned_of_cost = True
            warn_of_costly_watch(self._signature, found.watch.costly_variable)
        program, (_, captured, out_tree), watch = found
        operands = captured + values if captured else values
        # A call of tensors and numbers alone is repeated without coming here.
        flat = not kwargs and not statics and len(args) == len(leaves) and all(map(operator.is_, args, leaves))
        prefix = None if flat and not self._donate else (in_tree, static_key)
        unflatten = None if out_tree.num_nodes == 1 else out_tree.unflatten
        results = program.run(operands)
        if watch.costly_variable is None or self._has_warned_of_cost:  # or else a second call comes here to warn
            add_shortcut(self._shortcuts, prefix, leaves, program, operands, unflatten, watch.guards)
        return to_arguments(out_tree, results)

    def _forget_stale(self, stale: Watch) -> None:
        """Drops the trace of this watch, and every other that has gone stale, with the tensors that they hold."""
        caches: list[dict[Any, Any]] = [self._traces, self._programs]
        for cache in caches:
            for key, entry in list(cache.items()):
                if entry.watch is stale or not entry.watch.holds():
                    cache.pop(key, None)
        self._shortcuts.clear()
        self._changes += 1
        if self._changes == _TRACES_BEFORE_WARNING:
            warn_of_changed_captures(self._signature, self._changes + 1, stale.changed_name())

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: Jitted[Concatenate[Any, _Rest], R], instance: object, owner: type | None = None
    ) -> Jitted[_Rest, R]: ...

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _BoundJitted(self, instance)

    def __repr__(self) -> str:
        return f"<{self._name}>"

    def __reduce__(self) -> Any:
        return self.__qualname__  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Jitted:
        return self

    def lower(self, /, *args: Any, device: Any = None, **kwargs: Any) -> Lowered:
        """Traces for these arguments, which may be `ShapeDtypeStruct`s. `device="cuda"` needs no GPU."""
        arguments = self._arguments(args, kwargs)
        first = self._watched_trace(arguments)
        graph, captured, _ = first.traced
        device = self._device if device is None else device
        settings = local.state.settings
        operands = captured + arguments.values

        def place() -> Any:
            return choose_placement(self._name, graph, operands, settings, to_device(device))

        def call(*args: Any, **kwargs: Any) -> Any:
            given = self._arguments(args, kwargs)
            if self._key(given)[:3] != self._key(arguments)[:3]:
                raise ArgumentError(
                    f"[{self._name}] This was compiled for {types_of(arguments.values)}, but got "
                    f"{types_of(given.values)}, or other static arguments. Call the jitted function itself."
                )
            traced = first.traced
            if not first.watch.holds():
                with Scope(None, settings, None):
                    traced = self._trace(arguments)
            values = traced.captured + given.values
            taken = self._donated(arguments.in_tree, len(traced.captured))
            program = build_program(self._name, traced.graph, values, settings, to_device(device), taken)
            return to_tree(traced.out_tree, program.run(values))

        donated = self._donated(arguments.in_tree, len(captured))
        backend = place().device.kind if device is None else device_name(device)[0]
        return Lowered(graph, backend, place, donated, call, operands, device)

    def clear_cache(self) -> None:
        """Forgets every trace, and frees the programs."""
        programs = [getattr(program, "program", program) for program, _, _ in list(self._programs.values())]
        forget({program.executable for program in programs})
        self._traces.clear()
        self._programs.clear()
        self._shortcuts.clear()

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Like a call's arguments, but a `ShapeDtypeStruct` may stand for a tensor."""
        traced_part, statics, static_key = self._signature.without_statics(self._static, args, kwargs)
        leaves, in_tree = _flatten(traced_part)
        if tree._adopt_from_jax(leaves):
            return self._arguments(args, kwargs)
        values = [
            placeholder(x) if isinstance(x, ShapeDtypeStruct) else self._to_value(x, leaves, in_tree) for x in leaves
        ]
        return Arguments(values, in_tree, statics, static_key)

    def _to_value(self, leaf: Any, leaves: Sequence[Any], in_tree: PyTreeDef) -> Value:
        if isinstance(leaf, OPERAND_TYPES):
            return to_value(leaf, self._name)
        _, label = next(slot for slot, x in zip(self._signature.leaf_slots(in_tree), leaves) if x is leaf)
        raise ArgumentError(
            f"[{self._name}] The argument {label} is a {type(leaf).__name__}, which cannot be traced. List it in "
            "static_argnums or static_argnames, or register its class with xt.tree.register_node."
        )

    def _key(self, arguments: Arguments) -> TraceKey:
        return TraceKey(
            arguments.in_tree, arguments.static_key, tuple(types_of(arguments.values)), local.state.settings
        )

    def _trace(self, arguments: Arguments) -> Traced:
        return self._watched_trace(arguments).traced

    def _watched_trace(self, arguments: Arguments) -> _WatchedTrace:
        key = self._key(arguments)
        if (found := self._traces.get(key)) is not None:
            if found.watch.holds():
                depend_on(found.watch)
                return found
            self._forget_stale(found.watch)
        found = _WatchedTrace(*self._recording(arguments).run(lambda: self._trace_anew(arguments)))
        if not any(isinstance(value, Tracer) for value in found.traced.captured):
            if self._warns and len(self._traces) >= _TRACES_BEFORE_WARNING:
                self._warn_of_recompiles(key)
            self._keep_rules(found.traced.graph)
            self._traces.store(key, found)
        return found

    def _warn_of_recompiles(self, key: TraceKey) -> None:
        """A trace whose lengths vary is part of an enclosing function's, and compiles nothing of its own."""
        earlier = [other for other in list(self._traces) if not other.varies()]
        if len(earlier) >= _TRACES_BEFORE_WARNING and not key.varies():
            self._warns = False
            warn_of_recompiles(self._signature, earlier, key)

    def _keep_rules(self, graph: Graph) -> None:
        """Tells the custom rules of a graph that it is cached, so that what they read is watched too."""
        for rule in custom_rules(graph):
            rule.is_cached = True

    def _recording(self, arguments: Arguments) -> ReadLog:
        """It starts from all that the function is given, other than tensors."""
        statics = {slot: named(x, self._signature.label(slot)) for slot, x in arguments.statics.items()}
        count = len(arguments.in_tree.children()[0].children())
        args = [statics.get(n) for n in range(count)]
        kwargs = {name: found for name, found in statics.items() if isinstance(name, str)}
        recording = ReadLog(self._fun)
        name = f"self.{self._signature.name}" if inspect.ismethod(self._fun) else self._signature.name
        recording.add_call(named(self._fun, name), args, kwargs)
        recording.add_objects(nodes_of(arguments.in_tree))
        return recording

    def _trace_anew(self, arguments: Arguments) -> Traced:
        out_trees = []

        def flat(*values: Value) -> list[Value]:
            args, kwargs = to_arguments(arguments.in_tree, values)
            args = [arguments.statics.get(n, x) for n, x in enumerate(args)]
            kwargs |= {name: x for name, x in arguments.statics.items() if isinstance(name, str)}
            results, out_tree = flatten_values(self._name, "The result", call_user(self._fun, *args, **kwargs))
            out_trees.append(out_tree)
            return settle(results)

        state = local.state
        policy = config.override(**self._numerics) if self._numerics else contextlib.nullcontext()
        with Scope(state.context, state.settings, None), policy:
            graph, captured = trace(self._name, flat, types_of(arguments.values))
        if self._is_op:  # the line that happened to call it first would be blamed for every other
            graph = without_sources(graph)
        return Traced(graph, captured, out_trees[0])

    def _donated(self, in_tree: PyTreeDef, offset: int) -> frozenset[int]:
        if not self._donate:
            return frozenset()
        count = len(in_tree.children()[0].children())
        slots = self._signature.leaf_slots(in_tree)
        return frozenset(n for n, (slot, _) in enumerate(slots, offset) if self._donate.has(slot, count))

    def _compile(self, key: tuple[Any, ...], arguments: Arguments, settings: Settings) -> _WatchedProgram:
        with self._lock:  # so that threads which arrive together trace and compile once
            if (found := self._programs.get(key)) is not None:
                if found.watch.holds():
                    return found
                self._forget_stale(found.watch)
            traced, watch = self._watched_trace(arguments)
            operands = traced.captured + arguments.values
            for value in operands:
                if isinstance(value, Tracer):
                    raise value.escaped(self._name)
            donated = self._donated(arguments.in_tree, len(traced.captured))
            device = to_device(self._device)
            names = functools.partial(self._signature.leaf_names, arguments.in_tree)
            program = build_program(self._name, traced.graph, operands, settings, device, donated, self._is_op, names)
            return self._programs.store(key, _WatchedProgram(program, traced, watch))


def nodes_of(structure: PyTreeDef) -> Iterator[Found]:
    """The classes of a pytree's containers, and their static data."""
    pending = [structure]
    while pending:
        node = pending.pop()
        if (data := node.node_data()) is not None:
            yield from (named(part, data[0].__name__) for part in data)
            pending += node.children()


class _BoundJitted(functools.partial[Any]):
    """A jitted method with its instance."""

    def lower(self, /, *args: Any, **kwargs: Any) -> Lowered:
        return cast(Jitted, self.func).lower(*self.args, *args, **kwargs)
