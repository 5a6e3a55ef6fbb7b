"""Reads an exported program. It runs as a jitted function, whose one op has been lowered already."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph
from lowering.ir.promotion import Promotion
from lowering.ir.source import Source
from lowering.pipeline import Lowering
from xtensor import _pjrt, tree
from xtensor._core.context import Scope
from xtensor._core.op import Op, Typing
from xtensor._core.placement import Placement, to_device
from xtensor._core.program import LoweredOp, choose_placement
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Buffer, Constant
from xtensor._export import format
from xtensor._export.signature import Parameters, Signature, dotted
from xtensor._export.statics import LeafPath
from xtensor._pjrt.artifacts import from_artifact
from xtensor._records.archive import StoredArrays, read_record
from xtensor._transforms.flat import ShapeDtypeStruct
from xtensor._transforms.jitted import Jitted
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
_NO_OPS = Graph((), [], ())


def read_program(path: Any, device: Any) -> LoadedProgram:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[load_program] path must be a path, not {path!r}.")
    reader = functools.partial(LoadedProgram, path, to_device(device))
    return read_record(path, {format.KIND: reader}, "load_program", format.VERSION)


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


def _without_float0(lowering: Lowering, operands: Sequence[TensorType]) -> Lowering:
    """The same program, for a caller that neither passes nor expects float0, which has no data."""
    kept = [n for n, type_ in enumerate(operands) if type_.dtype is not float0]
    position = {n: new for new, n in enumerate(kept)}
    return dataclasses.replace(
        lowering,
        arguments=tuple(position[n] for n in lowering.arguments),
        scalar_uses=tuple(use._replace(argument=position[use.argument]) for use in lowering.scalar_uses),
        results=tuple(type_ for type_ in lowering.results if type_.dtype is not float0),
    )


class _StoredOp(Op):
    multiple_results = True

    def __init__(self, name: str, lowerings: Mapping[str, Lowering], results: Sequence[TensorType]) -> None:
        super().__init__(LoweredOp(name, lowerings=lowerings))
        self._results = results

    def infer(self, promotion: Promotion, *operands: TensorType, **params: object) -> Typing:
        return Typing(self._results)


def _jit_of(op: _StoredOp, path: str, device: Any) -> Jitted[..., list[Tensor]]:
    source = Source(path, 1, stored_text="")

    def run(captured: list[Tensor], arguments: Mapping[str, Tensor]) -> list[Tensor]:
        state = local.state
        with Scope(state.context, state.settings, source):
            return op(*captured, *arguments.values())

    run.__name__ = op.name
    return Jitted(run, device=device)


class LoadedProgram:
    """A function that `export` wrote. `signature` says what it takes and gives."""

    def __init__(self, path: Any, device: Any, fields: Any, stored: StoredArrays) -> None:
        self._name = f"load_program({fields['name']})"
        self._device = device
        backends = fields["backends"]
        captured = [format.read_type(type_) for type_ in fields["captured"]]
        _require_listed(stored, len(backends), captured)
        arguments = {tuple(map(str, steps)): format.read_type(type_) for steps, type_ in fields["arguments"]}
        statics = format.read_statics(fields["statics"]) if fields["version"] >= 2 else None
        self._parameters = Parameters(self._name, arguments, statics)
        self._order, self._structure = tree.flatten(format.read_structure(fields["result"]))

        arrays = stored.unpack()
        operands = [*captured, *arguments.values()]
        self._lowerings = {
            backend: format.read_lowering(own, backend, _module_text(path, artifact), len(operands))
            for (backend, own), artifact in zip(backends.items(), arrays)
        }
        self._results = _common_results(self._lowerings)
        if sorted(self._order) != list(range(len(self._results))):
            raise ValueError("the results do not have the listed structure")

        self._captured = [
            (type_, x) for type_, x in zip(captured, arrays[len(backends) :]) if type_.dtype is not float0
        ]
        self._placed: dict[Placement, list[Tensor]] = {}
        self._placing = threading.RLock()
        self._labels = _labels(list(arguments))
        lowerings = {backend: _without_float0(lowering, operands) for backend, lowering in self._lowerings.items()}
        op = _StoredOp(self._name, lowerings, [type_ for type_ in self._results if type_.dtype is not float0])
        self._jitted = _jit_of(op, os.fspath(path), device)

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
        backends = " and ".join(self._lowerings)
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
        named = zip(self._labels, values)
        arguments = collections.OrderedDict((label, wrap(x)) for label, x in named if x.type.dtype is not float0)
        computed = iter(self._jitted(self._captured_on(placement), arguments))
        results = [wrap(Constant(type_)) if type_.dtype is float0 else next(computed) for type_ in self._results]
        return self._structure.unflatten([results[n] for n in self._order])

    def _captured_on(self, placement: Placement) -> list[Tensor]:
        if (placed := self._placed.get(placement)) is not None:
            return placed
        site = placement.site
        if not isinstance(site, _pjrt.Device) or site.kind not in self._lowerings:
            raise DeviceError(
                f"[{self._name}] This was exported for one device of {' or '.join(self._lowerings)}, but would run on "
                f"{site}. Pass device= to load_program, or export it for that device."
            )
        with self._placing:  # so that threads which arrive together make one copy
            if placement not in self._placed:
                buffers = [Buffer(placement.spec(type_), _pjrt.upload(x, site)) for type_, x in self._captured]
                self._placed[placement] = list(map(wrap, buffers))
            return self._placed[placement]


def _require_listed(stored: StoredArrays, backends: int, captured: Sequence[TensorType]) -> None:
    """The archive must hold a module for each backend, then the captured tensors, and nothing else."""
    if len(stored.types) != backends + len(captured):
        raise ValueError(f"it has {len(stored.types)} arrays, where its program needs {backends + len(captured)}")
    if stored.types[backends:] != [(type_.dtype.dtype, type_.shape) for type_ in captured]:
        raise ValueError("a captured tensor does not have the listed type")


def _common_results(lowerings: Mapping[str, Lowering]) -> tuple[TensorType, ...]:
    """The types of the function's results. The record of a program's checks follows them."""
    distinct = {lowering.results[:-1] if lowering.checks else lowering.results for lowering in lowerings.values()}
    if len(distinct) != 1:
        raise ValueError("its backends do not agree on the results")
    return distinct.pop()


def _labels(paths: Sequence[LeafPath]) -> Sequence[str | LeafPath]:
    """Distinct names for the arguments, which `debug_nans` quotes."""
    names = list(map(dotted, paths))
    return names if len(set(names)) == len(names) else paths


def _struct(type_: TensorType) -> ShapeDtypeStruct:
    dtype = local.state.settings.promotion.settled(type_.element).dtype if type_.scalar else type_.dtype
    return ShapeDtypeStruct(type_.shape, dtype, type_.weak)
