"""Reads an exported program, and calls it."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir import scalars
from lowering.ir.graph import Graph
from xtensor import _pjrt, tree
from xtensor._compare.archive import read_record
from xtensor._core.operands import to_value
from xtensor._core.placement import Placement, to_device
from xtensor._core.program import Program, choose_placement
from xtensor._core.state import local
from xtensor._core.tensor import check_fits, wrap
from xtensor._core.values import Buffer, Constant, Value
from xtensor._export import format
from xtensor._pjrt.artifacts import from_artifact
from xtensor.errors import ArgumentError, DeviceError, RecordError

_CALLS = re.compile(
    r"xtensor_(keep_subnormals|allocate|arg(max|min)|max|min|cumulative_sum|sort_by_key|depthwise(_kernel_gradient)?)"
    r"|xtensor_exact_(product|reduce)_plain"
    r"|lapack_[sdcz](getrf|trsm|potrf|geqrf|orgqr|ungqr|syevd|heevd|gesdd|geev)_ffi"
    r"|cusolver_(getrf|potrf|geqrf|orgqr|syevd|gesvdj?|geev)_ffi|cu_lu_pivots_to_permutation"
    r"|__cudnn\$fmha(ScaleBias)?Softmax(Backward)?|mhlo\.erf"
)
# These would wait for a host or another device.
_OPS = re.compile(r"builtin\.module|func\.\w+|chlo\.erf|stablehlo\.(?!infeed|outfeed|send|recv|all_|collective_)\w+")


def read_program(path: Any, device: Any) -> LoadedProgram:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[load_program] path must be a path, not {path!r}.")
    reader = functools.partial(LoadedProgram, path, to_device(device))
    return read_record(path, {format.KIND: reader}, "load_program")


def _module_text(path: Any, artifact: np.ndarray) -> str:
    text, ops, calls = from_artifact(artifact.tobytes())
    if unknown := [name for name in calls if not _CALLS.fullmatch(name)] + [op for op in ops if not _OPS.fullmatch(op)]:
        raise RecordError(
            f"[load_program] {path} calls {min(unknown)!r}, which is not on the list of known calls. "
            "Upgrade xtensor, or export the function again with this version."
        )
    # Each form of these kernels gives the same bits.
    fastest = next(iter(_pjrt.matmul_kernels()), "plain").removeprefix("matmul_")
    return re.sub(r"(@xtensor_exact_\w+_)plain", rf"\g<1>{fastest}", text)


class LoadedProgram:
    def __init__(self, path: Any, device: Any, fields: Any, arrays: Sequence[np.ndarray]) -> None:
        self._name, self._device, backends = f"load_program({fields['name']})", device, fields["backends"]
        self._captured = list(zip(map(format.read_type, fields["captured"]), arrays[len(backends) :], strict=True))
        if any((type_.shape, type_.dtype.dtype) != (x.shape, x.dtype) for type_, x in self._captured):
            raise ValueError("a captured tensor does not have the listed type")
        self._arguments = {tuple(steps): format.read_type(type_) for steps, type_ in fields["arguments"]}
        count = len(self._captured) + len(self._arguments)
        self._lowerings = {
            backend: format.read_lowering(own, backend, _module_text(path, artifact), count)
            for (backend, own), artifact in zip(backends.items(), arrays)
        }
        self._order, self._result = tree.flatten(format.read_structure(fields["result"]))
        for lowering in self._lowerings.values():
            if sorted(self._order) != list(range(len(lowering.results) - bool(lowering.checks))):
                raise ValueError("the results do not have the listed structure")
        self._weights: dict[Placement, list[Value]] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{'.'.join(steps)}: {type_}" for steps, type_ in self._arguments.items())
        return f"<{self._name} of {arguments or 'no arguments'}, for {' and '.join(self._lowerings)}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings, given = local.state.settings, format.leaves_by_path(args)
        if local.state.context is not None:
            raise ArgumentError(
                f"[{self._name}] This is compiled already, so no transform can trace it. Call it outside."
            )
        if kwargs or given.keys() != self._arguments.keys():
            odd = next(iter(kwargs), None) or ".".join(min(given.keys() ^ self._arguments.keys()))
            raise ArgumentError(
                f"[{self._name}] The arguments differ from the exported ones at {odd}. "
                f"Pass, by position, those of {self!r}."
            )
        values = [self._value(steps, given[steps], type_) for steps, type_ in self._arguments.items()]
        key = (settings, *[value.spec for value in values])
        program = self._programs.get(key) or self._programs.setdefault(key, self._compile(values))
        results = program.run(self._weights[program.placement] + values)
        return self._result.unflatten([wrap(results[n]) for n in self._order])

    def _value(self, steps: Sequence[str], leaf: Any, wanted: TensorType) -> Value:
        value = to_value(leaf, self._name)
        type_ = value.type
        if (type_.shape, type_.dtype) == (wanted.shape, wanted.dtype):
            return value
        if isinstance(value, Constant) and type_.scalar and not wanted.shape and type_.dtype.rank <= wanted.dtype.rank:
            check_fits(self._name, value.number, wanted.dtype)
            return Constant(wanted, scalars.cast(value.number, wanted.dtype))
        raise ArgumentError(
            f"[{self._name}] The argument {'.'.join(steps)} is {type_}, but this was exported for {wanted}. "
            "Cast or reshape it, or export the function again."
        )

    def _compile(self, values: list[Value]) -> Program:
        settings = local.state.settings
        placement = choose_placement(self._name, Graph((), [], ()), values, settings, self._device)
        site = placement.site
        if not isinstance(site, _pjrt.Device) or site.kind not in self._lowerings:
            raise DeviceError(
                f"[{self._name}] This was exported for one device of {' or '.join(self._lowerings)}, but would run on "
                f"{site}. Pass device= to load_program, or export it for that device."
            )
        if placement not in self._weights:
            self._weights[placement] = [
                Constant(type_) if type_.dtype is float0 else Buffer(placement.spec(type_), _pjrt.upload(x, site))
                for type_, x in self._captured
            ]
        operands = self._weights[placement] + values
        program = Program(self._name, self._lowerings[site.kind], operands, placement, settings)
        program.waits = settings.checks is True
        return program
