"""What `jit(f, varying=...)` returns."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Unpack

import numpy as np

from lowering.ir.source import Source
from xtensor import tree
from xtensor._base.polynomials import Interval
from xtensor._base.regions import Sizes
from xtensor._base.source import is_library_file
from xtensor._core.cache import BoundedCache
from xtensor._core.executables import forget
from xtensor._core.lengths import Lengths, NeedsExactSize, varies
from xtensor._core.placement import to_device
from xtensor._core.program import mark_as_if_donated
from xtensor._core.shortcuts import add_shortcut, run_shortcut
from xtensor._core.state import local
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer, Value
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.composite import is_staged
from xtensor._transforms.flat import P, R, to_arguments, to_tree
from xtensor._transforms.jitted import Arguments, JitOptions, Jitted, Traced, nodes_of
from xtensor._transforms.recompiles import warn_of_exact_sizes
from xtensor._transforms.statics import static_key
from xtensor._transforms.varying.axes import Axes, VaryingLeaf, VaryingOption, measure
from xtensor._transforms.varying.buckets import Buckets, BucketsOption
from xtensor._transforms.varying.calls import AtSizes, padded_program, varying_call_op
from xtensor._transforms.varying.programs import PaddedProgram
from xtensor._transforms.varying.resizing import value_to_pad
from xtensor._transforms.watching.guards import Watch
from xtensor._transforms.watching.recording import depend_on
from xtensor.errors import ArgumentError

MOST_PARTS = 8  # that comparisons of lengths may divide one bucket into
_CACHE_SIZE = 512


class Part(NamedTuple):
    """The sizes of a bucket that one trace serves, which are usually all of them.

    If one program cannot serve them, it has the `obstacle` instead.
    """

    lengths: Lengths
    watch: Watch
    traced: Traced | None = None
    program: PaddedProgram | None = None
    obstacle: NeedsExactSize | None = None


class VaryingJitted(Jitted[P, R]):
    """A function that is compiled once for each bucket of sizes. What it inherits compiles for the exact sizes."""

    def __init__(
        self,
        fun: Callable[P, R],
        varying: VaryingOption,
        buckets: BucketsOption | None = None,
        caller: str = "jit",
        **options: Unpack[JitOptions],
    ) -> None:
        super().__init__(fun, **options)
        self._varying = varying
        self._axes = Axes(caller, self._signature, varying)
        self._buckets = Buckets(caller, buckets, self._axes.names)
        statics = self._static.names | set(map(self._signature.label, self._static.numbers))
        if both := statics & self._axes.by_argument.keys():
            raise ArgumentError(
                f"[{caller}] The argument {min(both)} is static, so it has no axes. Leave it out of varying=."
            )
        self._parts: BoundedCache[Hashable, list[Part]] = BoundedCache(_CACHE_SIZE, holds_programs=True)
        self._warned_at: set[Source] = set()
        self._warns = False  # of traces for the exact sizes, which have a warning of their own

    def _call(self, /, *args: object, **kwargs: object) -> object:
        traced_part, statics, key_of_statics = self._signature.without_statics(self._static, args, kwargs)
        leaves, in_tree = tree._ordered_registry.flatten(traced_part)
        prefix = in_tree, key_of_statics
        if (result := run_shortcut(self._shortcuts, prefix, leaves)) is not None:
            return result
        if tree._adopt_from_jax(leaves):
            return self._call(*args, **kwargs)
        state = local.state
        varying = self._axes.leaves(in_tree)
        arguments = Arguments(self._values_of(leaves, in_tree, varying), in_tree, statics, key_of_statics)
        sizes = self._measure(arguments)
        if is_staged():  # the enclosing program has its own sizes
            return super()._call(*args, **kwargs)
        part = self._part_for(arguments, sizes)
        if part.traced is None or part.program is None:
            return super()._call(*args, **kwargs)
        graph, captured, out_tree = part.traced
        values = captured + arguments.values
        device = to_device(self._device)
        if state.context is not None:
            at = AtSizes(self._name, part.lengths, tuple(sizes.items()))
            try:
                return to_tree(out_tree, varying_call_op.bind(values, graphs=(graph,), device=device, at=at))
            except NeedsExactSize as obstacle:
                self._warn(obstacle)
                return super()._call(*args, **kwargs)
        donated = self._donated(in_tree, len(captured))
        padded = part.program.padded(values)
        sized = part.program.sized_for(padded, sizes, state.settings, device, donated)
        results = part.program.run(sized, padded)
        if sized.hazard_in(results) is not None:  # the program for the exact sizes explains the NaN
            return super()._call(*args, **kwargs)
        if donated:
            mark_as_if_donated(values, donated)
        is_full = padded == values and [x.type.shape for x in part.program.graph.outputs] == sized.result_shapes
        if is_full and not sized.program.waits:
            unflatten = None if out_tree.num_nodes == 1 else out_tree.unflatten
            add_shortcut(
                self._shortcuts, prefix, leaves, sized.program, sized.sizes + values, unflatten, part.watch.guards
            )
        return to_arguments(out_tree, results)

    def _values_of(self, leaves: Sequence[object], in_tree: PyTreeDef, varying: Sequence[VaryingLeaf]) -> list[Value]:
        padded = {leaf.position for leaf in varying}

        def value_of(position: int, leaf: object) -> Value:
            is_padded_array = position in padded and isinstance(leaf, np.ndarray)
            return value_to_pad(leaf, self._name) if is_padded_array else self._to_value(leaf, leaves, in_tree)

        return [x._value if type(x) is Tensor else value_of(position, x) for position, x in enumerate(leaves)]

    def _measure(self, arguments: Arguments) -> dict[str, int]:
        varying = self._axes.leaves(arguments.in_tree)
        return measure(self._name, varying, [arguments.values[leaf.position].type.shape for leaf in varying])

    def _part_for(self, arguments: Arguments, sizes: Sizes) -> Part:
        ranges = {name: self._buckets.range_of(name, size) for name, size in sizes.items()}
        types: list[Hashable] = [value.type for value in arguments.values]
        for leaf in self._axes.leaves(arguments.in_tree):
            type_ = arguments.values[leaf.position].type
            shape = [None if named else n for named, n in zip(leaf.lengths, type_.shape)]
            types[leaf.position] = (type_.element, *shape, *type_.shape[len(shape) :])
        key = (arguments.in_tree, arguments.static_key, local.state.settings, *ranges.values(), *types)
        part = self._known_part(key, sizes)
        if part is None:
            with self._lock:  # so that threads which arrive together trace once
                part = self._known_part(key, sizes) or self._new_part(key, arguments, ranges, sizes)
        return part

    def _known_part(self, key: Hashable, sizes: Sizes) -> Part | None:
        part = next((part for part in self._parts.get(key, ()) if part.lengths.contains(sizes)), None)
        if part is None:
            return None
        if part.watch.holds():
            depend_on(part.watch)
            return part
        for parts in list(self._parts.values()):
            parts[:] = [other for other in parts if other is not part and other.watch.holds()]
        self._forget_stale(part.watch)
        return None

    def _new_part(self, key: Hashable, arguments: Arguments, ranges: Mapping[str, Interval], sizes: Sizes) -> Part:
        parts = self._parts.get(key, [])
        if len(parts) >= MOST_PARTS:
            part = Part(Lengths(ranges, sizes), Watch(), obstacle=too_many_parts(parts))
        else:
            part = self._trace_part(arguments, ranges, sizes)
        if part.obstacle is not None:
            self._trace(arguments)  # which raises the plain call's error, if that was the obstacle
            self._warn(part.obstacle)
        elif part.program is None:  # it has captured the tensors of a transform that is running
            return part
        self._parts.store(key, parts).append(part)
        return part

    def _trace_part(self, arguments: Arguments, ranges: Mapping[str, Interval], sizes: Sizes) -> Part:
        """Traces and pads the function for as much of a bucket as behaves as `sizes` do."""
        lengths = Lengths(ranges, sizes)
        try:
            with lengths.in_use():
                symbolic = self._with_lengths(arguments, lengths.length)
                traced, watch = self._recording(symbolic).run(lambda: self._trace_anew(symbolic))
            if lengths.obstacle is not None:
                return Part(lengths, Watch(), obstacle=lengths.obstacle)
            if any(map(varies, _static_data(traced.out_tree))):
                lengths.refuse("the result holds a length among its static values")
            if any(isinstance(value, Tracer) for value in traced.captured):
                return Part(lengths, watch)
            self._keep_rules(traced.graph)
            return Part(lengths, watch, traced, padded_program(traced.graph, self._name, lengths))
        except Exception as error:
            return Part(lengths, Watch(), obstacle=lengths.obstacle or _as_obstacle(error))
        finally:
            lengths.close()

    def _with_lengths(self, arguments: Arguments, length_of: Callable[..., int]) -> Arguments:
        """Stand-ins for the arguments, in which each named axis has the length that `length_of` gives for it."""
        values = list(arguments.values)
        for leaf in self._axes.leaves(arguments.in_tree):
            type_ = values[leaf.position].type
            shape = [n if named is None else length_of(named) for named, n in zip(leaf.lengths, type_.shape)]
            values[leaf.position] = stand_in = Value()
            stand_in.spec = stand_in.type = type_.with_shape((*shape, *type_.shape[len(shape) :]))
        return arguments._replace(values=values)

    def _warn(self, obstacle: NeedsExactSize) -> None:
        if obstacle.source not in self._warned_at:
            warn_of_exact_sizes(self._name, obstacle)
            self._warned_at.add(obstacle.source)

    def clear_cache(self) -> None:
        padded = [part.program for parts in list(self._parts.values()) for part in parts if part.program]
        forget({program.executable for each in padded for program in list(each.programs.values())})
        self._parts.clear()
        super().clear_cache()


def too_many_parts(parts: Sequence[Part]) -> NeedsExactSize:
    cause = f"comparisons of lengths divide a bucket into more than {MOST_PARTS} parts"
    return NeedsExactSize(cause, parts[-1].lengths.guards[-1].source)


def _static_data(structure: PyTreeDef) -> Iterator[object]:
    pending: list[object] = [static_key(found.value) for found in nodes_of(structure)]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple | frozenset):
            pending += item
        else:
            yield item


def _as_obstacle(error: Exception) -> NeedsExactSize:
    """Any error may come from code that cannot take a `Length`. If the plain call raises too, this is never shown."""
    if isinstance(error, NeedsExactSize):
        return NeedsExactSize(error.cause, error.source)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_library_file(frame.filename)]
    source = Source(frames[-1].filename, frames[-1].lineno or 0) if frames else None
    first_line = str(error).partition("\n")[0].rstrip(".")
    return NeedsExactSize(f"a length that varies gives {type(error).__name__}: {first_line}", source)
