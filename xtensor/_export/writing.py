"""Traces a function, lowers it for each backend, and stores the result."""

from __future__ import annotations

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
from xtensor._export import format
from xtensor._export.statics import statics_of
from xtensor._pjrt.artifacts import to_artifact
from xtensor._records.archive import write_record
from xtensor._transforms.flat import name_of, require_callable
from xtensor._transforms.jitted import Jitted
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


def write_program(f: Callable[..., Any], args: Sequence[Any], path: Any, devices: Any) -> None:
    require_callable("export", f)
    if local.state.context is not None:
        raise ArgumentError("[export] This writes a file, so it cannot be traced. Call it outside any transform.")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"[export] path must be a path, not {path!r}.")
    backends = [devices] if isinstance(devices, str) else devices
    if not isinstance(backends, list | tuple) or not backends or not all(name in BACKENDS for name in backends):
        raise ArgumentError(f"[export] devices lists some of {BACKENDS}, not {devices!r}.")
    jitted: Jitted[..., Any] = Jitted(f)
    given = jitted._arguments(tuple(args), {})
    graph, captured, out_tree = jitted._trace(given)
    _require_self_contained(graph)
    lowerings = {backend: lower_for(graph, backend, exported=True) for backend in backends}
    paths = format.leaf_paths(tuple(args))
    if len(set(paths)) != len(given.values):
        raise ArgumentError("[export] Two leaves of the arguments have paths that read alike. Give one another key.")
    fields = {
        "name": name_of(f),
        "captured": [format.write_type(value.type) for value in captured],
        "arguments": [[steps, format.write_type(value.type)] for steps, value in zip(paths, given.values)],
        "statics": list(statics_of(tuple(args)).items()),
        "result": format.write_structure(out_tree.unflatten(range(out_tree.num_leaves))),
        "backends": {backend: format.write_lowering(lowering) for backend, lowering in lowerings.items()},
    }
    modules = [np.frombuffer(to_artifact(lowering.text), np.uint8) for lowering in lowerings.values()]
    arrays = [*modules, *[read("export", value) for value in captured]]
    write_record(path, format.KIND, fields, arrays, "export", format.VERSION)
