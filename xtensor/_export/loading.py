"""Reads an exported program, and matches each call with what it takes."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph
from xtensor import _pjrt, tree
from xtensor._core.placement import Placement, to_device
from xtensor._core.program import choose_placement
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Buffer, Constant
from xtensor._export import format
from xtensor._export.bucketed import BucketedProgram
from xtensor._export.fixed import FixedProgram
from xtensor._export.signature import Parameters, Signature, dotted
from xtensor._records.archive import StoredArrays, read_record
from xtensor._transforms.flat import ShapeDtypeStruct
from xtensor.errors import ArgumentError, DeviceError

_NO_OPS = Graph((), [], ())


def read_program(path: Any, device: Any) -> LoadedProgram:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[load_program] path must be a path, not {path!r}.")
    reader = functools.partial(LoadedProgram, path, to_device(device))
    return read_record(path, {format.KIND: reader}, "load_program", format.VERSION)


class LoadedProgram:
    """A function that `export` wrote. `signature` says what it takes and gives."""

    def __init__(self, path: Any, device: Any, fields: Any, stored: StoredArrays) -> None:
        self._name = f"load_program({fields['name']})"
        self._device = device
        captured = [format.read_type(type_) for type_ in fields["captured"]]
        modules = sum(len(program.get("backends", ())) for program in fields.get("parts", [fields]))
        _require_listed(stored, modules, captured)
        arguments = {tuple(map(str, steps)): format.read_type(type_) for steps, type_ in fields["arguments"]}
        statics = format.read_statics(fields["statics"]) if fields["version"] >= 2 else None
        names = {path: tuple(own) for path, own in zip(arguments, fields.get("varying", ())) if any(own)}
        self._parameters = Parameters(self._name, arguments, statics, names)
        self._order, self._structure = tree.flatten(format.read_structure(fields["result"]))

        arrays = stored.unpack()
        artifacts = iter(arrays[:modules])
        self._program: FixedProgram | BucketedProgram
        if "parts" in fields:
            self._program = BucketedProgram(path, device, fields, artifacts, captured, self._parameters)
        else:
            self._program = FixedProgram(self._name, path, device, fields, artifacts, captured, arguments)
        self._results = self._program.results
        if sorted(self._order) != list(range(len(self._results))):
            raise ValueError("the results do not have the listed structure")

        self._captured = list(zip(captured, arrays[modules:]))
        self._placed: dict[Placement, list[Tensor]] = {}
        self._placing = threading.RLock()

    @property
    def varying(self) -> dict[str, tuple[str | None, ...]]:
        """The names of the leading axes of each argument that has one which varies."""
        return {dotted(path): names for path, names in self._parameters.axis_names.items()}

    @property
    def buckets(self) -> dict[str, tuple[int, ...]]:
        """The largest size of each bucket, for each axis that varies."""
        listed = self._program.buckets.listed if isinstance(self._program, BucketedProgram) else {}
        return {name: tuple(sizes) for name, sizes in listed.items()}

    @property
    def signature(self) -> Signature:
        """The shapes and dtypes of the arguments and results, and the static values that the program was made for."""
        arguments = {dotted(path): _struct(type_) for path, type_ in self._parameters.types.items()}
        static = {
            dotted(path) + ("" if name == "class" else name.replace("static fields", ".*")): text
            for path, node in (self._parameters.statics or {}).items()
            for name, text in node.items()
        }
        results = self._structure.unflatten([_struct(self._results[n]) for n in self._order])
        return Signature(arguments, static, results)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{dotted(path)}: {type_}" for path, type_ in self._parameters.types.items())
        results = ", ".join(str(self._results[n]) for n in self._order)
        backends = " and ".join(self._program.backends)
        return f"<{self._name} of {arguments or 'no arguments'}, giving {results or 'nothing'}, for {backends}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if local.state.context is not None:
            raise ArgumentError(
                f"[{self._name}] This is compiled already, so no transform can trace it. Call it outside."
            )
        if kwargs:
            raise ArgumentError(f"[{self._name}] Arguments are positional, so {min(kwargs)}= cannot be passed by name.")
        values = self._parameters.values_of(args)
        placement = choose_placement(self._name, _NO_OPS, values, local.state.settings, self._device)
        results = self._program.run(self._captured_on(placement), values)
        return self._structure.unflatten([results[n] for n in self._order])

    def _captured_on(self, placement: Placement) -> list[Tensor]:
        if (placed := self._placed.get(placement)) is not None:
            return placed
        site = placement.site
        if not isinstance(site, _pjrt.Device) or site.kind not in self._program.backends:
            raise DeviceError(
                f"[{self._name}] This was exported for one device of {' or '.join(self._program.backends)}, but would "
                f"run on {site}. Pass device= to load_program, or export it for that device."
            )
        with self._placing:  # so that threads which arrive together make one copy
            if placement not in self._placed:
                self._placed[placement] = [_uploaded(x, type_, placement) for type_, x in self._captured]
            return self._placed[placement]


def _uploaded(array: np.ndarray, type_: TensorType, placement: Placement) -> Tensor:
    if type_.dtype is float0:
        return wrap(Constant(type_))
    return wrap(Buffer(placement.spec(type_), _pjrt.upload(array, placement.device)))


def _require_listed(stored: StoredArrays, modules: int, captured: Sequence[TensorType]) -> None:
    """The archive must hold the modules, then the captured tensors, and nothing else."""
    if len(stored.types) != modules + len(captured):
        raise ValueError(f"it has {len(stored.types)} arrays, where its program needs {modules + len(captured)}")
    if stored.types[modules:] != [(type_.dtype.dtype, type_.shape) for type_ in captured]:
        raise ValueError("a captured tensor does not have the listed type")


def _struct(type_: TensorType) -> ShapeDtypeStruct:
    dtype = local.state.settings.promotion.settled(type_.element).dtype if type_.scalar else type_.dtype
    return ShapeDtypeStruct(type_.shape, dtype, type_.weak)
