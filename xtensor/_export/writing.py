"""Traces a function, lowers it for each backend, and stores the result."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.expand import control
from lowering.fast_math import BACKENDS
from lowering.ir.graph import Graph
from lowering.passes.traced.splits import requested_split
from xtensor._core.program import lower_for
from xtensor._core.state import local
from xtensor._core.tensor import read
from xtensor._core.values import Value
from xtensor._export import format
from xtensor._export.bucket_format import write_part
from xtensor._export.statics import statics_of
from xtensor._pjrt import PyTreeDef
from xtensor._pjrt.artifacts import to_artifact
from xtensor._records.archive import write_record
from xtensor._transforms.flat import name_of, require_callable
from xtensor._transforms.jitted import Arguments, Jitted
from xtensor._transforms.varying.axes import VaryingOption
from xtensor._transforms.varying.buckets import BucketsOption
from xtensor._transforms.varying.covering import covering_parts
from xtensor._transforms.varying.function import VaryingJitted
from xtensor.errors import ArgumentError


def _require_self_contained(graph: Graph) -> None:
    for node in graph.walk():
        where = f" at {node.source}" if node.source else ""
        if node.instruction.op is control.callback_op:
            raise ArgumentError(
                f"[export] The function calls back into Python{where}, which a file cannot hold. "
                "Remove that callback or print, or return its operands."
            )
        if requested_split(node.instruction) is not None:
            raise ArgumentError(
                f"[export] The function uses a mesh{where}, but a program runs on one device. Remove xt.shard."
            )


class _Contents:
    """The arrays of a file: its modules, and then the captured tensors."""

    def __init__(self, backends: Sequence[str]) -> None:
        self.backends = backends
        self.modules: list[np.ndarray] = []
        self.tensors: list[np.ndarray] = []
        self.types: list[object] = []
        self._by_value: dict[Value, int] = {}
        self._by_content: dict[object, int] = {}

    def add_graph(self, graph: Graph) -> dict[str, object]:
        """Lowers a graph for each backend, and gives the calling plans."""
        _require_self_contained(graph)
        lowerings = {backend: lower_for(graph, backend, exported=True) for backend in self.backends}
        self.modules += [np.frombuffer(to_artifact(lowering.text), np.uint8) for lowering in lowerings.values()]
        return {backend: format.write_lowering(lowering) for backend, lowering in lowerings.items()}

    def add_tensor(self, value: Value) -> int:
        self.tensors.append(read("export", value))
        self.types.append(format.write_type(value.type))
        return len(self.tensors) - 1

    def share_tensor(self, value: Value) -> int:
        """The position of a tensor that is stored once. Each trace makes its own copy of a captured NumPy array."""
        if value not in self._by_value:
            content = value.type, hashlib.sha256(read("export", value).tobytes()).digest()
            if content not in self._by_content:
                self._by_content[content] = self.add_tensor(value)
            self._by_value[value] = self._by_content[content]
        return self._by_value[value]


def _fixed_program(
    jitted: Jitted[..., Any], given: Arguments, contents: _Contents
) -> tuple[PyTreeDef, dict[str, object]]:
    graph, captured, out_tree = jitted._trace(given)
    for value in captured:
        contents.add_tensor(value)
    return out_tree, {"backends": contents.add_graph(graph)}


def _bucket_programs(
    jitted: VaryingJitted[..., Any], given: Arguments, contents: _Contents
) -> tuple[Arguments, PyTreeDef, dict[str, object]]:
    """Also gives stand-ins for the largest arguments."""
    ranges, parts = covering_parts(jitted, given)
    out_trees = []
    written = []
    for part, refusal in parts:
        fields = write_part(part, refusal)
        if part.traced is not None and part.program is not None:
            out_trees.append(part.traced.out_tree)
            fields["captured"] = list(map(contents.share_tensor, part.traced.captured))
            fields["backends"] = contents.add_graph(part.program.graph)
        written.append(fields)
    if not out_trees:
        raise ArgumentError(
            f"[export] No size in the buckets suits the function: {parts[-1].refusal} List larger ones."
        )
    if len(set(out_trees)) > 1:
        raise ArgumentError(
            "[export] The structure of the result depends on a length that varies. Return one structure."
        )
    names: list[list[str | None]] = [[] for _ in given.values]
    for leaf in jitted._axes.leaves(given.in_tree):
        ndim = given.values[leaf.position].type.ndim
        names[leaf.position] = [None if length is None else length.as_variable for length in leaf.lengths[:ndim]]
    buckets = {name: [high for _, high in own] for name, own in ranges.items()}
    largest = {name: sizes[-1] for name, sizes in buckets.items()}
    given = jitted._with_lengths(given, lambda length: length.evaluate(largest))
    return given, out_trees[0], {"varying": names, "buckets": buckets, "parts": written}


def write_program(
    f: Callable[..., Any],
    args: Sequence[Any],
    path: Any,
    devices: Any,
    varying: VaryingOption | None,
    buckets: BucketsOption | None,
) -> None:
    require_callable("export", f)
    if local.state.context is not None:
        raise ArgumentError("[export] This writes a file, so it cannot be traced. Call it outside any transform.")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[export] path must be a path, not {path!r}.")
    backends = [devices] if isinstance(devices, str) else devices
    if not isinstance(backends, list | tuple) or not backends or not all(name in BACKENDS for name in backends):
        raise ArgumentError(f"[export] devices lists some of {BACKENDS}, not {devices!r}.")
    if varying is None and buckets is not None:
        raise ArgumentError('[export] buckets= needs axes that vary. Name them, as in varying={"x": ("length",)}.')
    if varying is None and isinstance(f, VaryingJitted):  # it has named its axes already
        varying = f._varying
        buckets = f._buckets.listed
    jitted: Jitted[..., Any] = Jitted(f) if varying is None else VaryingJitted(f, varying, buckets, "export")

    given = jitted._arguments(tuple(args), {})
    paths = format.leaf_paths(tuple(args))
    if len(set(paths)) != len(given.values):
        raise ArgumentError("[export] Two leaves of the arguments have paths that read alike. Give one another key.")
    contents = _Contents(list(dict.fromkeys(backends)))
    if isinstance(jitted, VaryingJitted):
        given, out_tree, programs = _bucket_programs(jitted, given, contents)
    else:
        out_tree, programs = _fixed_program(jitted, given, contents)
    fields = {
        "name": name_of(f),
        "captured": contents.types,
        "arguments": [[steps, format.write_type(value.type)] for steps, value in zip(paths, given.values)],
        "statics": list(statics_of(tuple(args)).items()),
        "result": format.write_structure(out_tree.unflatten(range(out_tree.num_leaves))),
        **programs,
    }
    write_record(path, format.KIND, fields, contents.modules + contents.tensors, "export", format.VERSION)
