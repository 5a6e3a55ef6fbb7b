"""Runs an exported program that takes one shape, as a jitted function of one op."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.source import Source
from lowering.pipeline import Lowering
from xtensor._core.context import Scope
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Constant, Value
from xtensor._export.modules import StoredOp, common_results, read_lowerings
from xtensor._export.signature import dotted
from xtensor._export.statics import LeafPath
from xtensor._transforms.jitted import Jitted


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


def _jit_of(op: StoredOp, path: str, device: Any) -> Jitted[..., list[Tensor]]:
    source = Source(path, 1, stored_text="")

    def run(captured: list[Tensor], arguments: Mapping[str, Tensor]) -> list[Tensor]:
        state = local.state
        with Scope(state.context, state.settings, source):
            return op(*captured, *arguments.values())

    run.__name__ = op.name
    return Jitted(run, device=device)


def _labels(paths: Sequence[LeafPath]) -> Sequence[str | LeafPath]:
    """Distinct names for the arguments, which `debug_nans` quotes."""
    names = list(map(dotted, paths))
    return names if len(set(names)) == len(names) else paths


class FixedProgram:
    def __init__(
        self,
        name: str,
        path: Any,
        device: Any,
        fields: Any,
        artifacts: Iterator[np.ndarray],
        captured: Sequence[TensorType],
        arguments: Mapping[LeafPath, TensorType],
    ) -> None:
        operands = [*captured, *arguments.values()]
        lowerings = read_lowerings(path, fields["backends"], artifacts, len(operands))
        self.lowerings = lowerings
        self.backends = list(lowerings)
        self.results = common_results(lowerings)
        self._labels = _labels(list(arguments))
        lowerings = {backend: _without_float0(lowering, operands) for backend, lowering in lowerings.items()}
        op = StoredOp(name, lowerings, [type_ for type_ in self.results if type_.dtype is not float0])
        self._jitted = _jit_of(op, os.fspath(path), device)

    def run(self, captured: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
        named = zip(self._labels, values)
        arguments = collections.OrderedDict((label, wrap(x)) for label, x in named if x.type.dtype is not float0)
        computed = iter(self._jitted([x for x in captured if x.dtype is not float0], arguments))
        return [wrap(Constant(type_)) if type_.dtype is float0 else next(computed) for type_ in self.results]
