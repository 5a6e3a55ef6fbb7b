"""A user's function, traced for a comparison."""

from __future__ import annotations

import copy
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import float0
from lowering.fast_math import Policy
from lowering.ir.graph import Graph, Literal
from lowering.pipeline import flatten
from xtensor._core.context import Scope
from xtensor._core.state import local
from xtensor._core.tensor import read
from xtensor._sides.side import unwatched
from xtensor._transforms.flat import leaf_path, name_of, require_callable
from xtensor._transforms.jitted import Jitted
from xtensor.errors import ArgumentError


def with_data(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [x for x in arrays if x.dtype != float0.dtype]


class Subject:
    """`graph` is the function as traced and takes `arguments`. `flat` is what is run op by op, and takes `inputs`."""

    def __init__(self, caller: str, function: Callable[..., Any], args: Sequence[Any], policy: Policy) -> None:
        require_callable(caller, function)
        if local.state.context is not None:
            raise ArgumentError(
                f"[{caller}] This runs its function, so it cannot be traced. Call it outside any transform."
            )
        self.name = name_of(function)
        kwargs = {}
        if isinstance(function, functools.partial) and isinstance(function.func, Jitted):  # a jitted method, for one
            args, kwargs = (*function.args, *args), function.keywords
            function = function.func
        jitted = function if isinstance(function, Jitted) else Jitted(function)
        with Scope(None, unwatched(local.state.settings).under(policy), None):
            given = jitted._arguments(tuple(args), kwargs)
            self.graph, captured, out_tree = jitted._trace(given)
        self.arguments = [read(caller, value) for value in captured + given.values]
        self.inputs = with_data(self.arguments)
        self.flat = flatten(self.graph)
        outputs = enumerate(self.graph.output_types)
        self.output_names = [f"result{leaf_path(out_tree, n)}" for n, t in outputs if t.dtype is not float0]

    def with_inputs(self, inputs: list[np.ndarray]) -> Subject:
        subject, given = copy.copy(self), iter(inputs)
        subject.arguments = [next(given) if x.dtype.itemsize else x for x in self.arguments]
        subject.inputs = inputs
        return subject

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same for the same computation, whatever its file, line numbers, device and fast-math policy."""
        return hashlib.sha256("\n".join(_spelled(self.flat)).encode()).hexdigest()


def _spelled(graph: Graph) -> Iterator[str]:
    numbers = {var: n for n, var in enumerate(graph.inputs)}

    def uses(variables: Sequence[Any]) -> list[Any]:
        return [(var.type, var.value) if isinstance(var, Literal) else numbers[var] for var in variables]

    yield repr(graph.input_types)
    for node in graph.nodes:
        params = sorted((k, v) for k, v in node.instruction.params.items() if k not in ("graphs", "device"))
        spelled = re.sub(r" at 0x[0-9a-f]+", "", repr(params))
        yield f"{[var.type for var in node.outputs]} = {node.instruction.op}{uses(node.inputs)}{spelled}"
        for subgraph in node.instruction.subgraphs:
            yield from _spelled(subgraph)
        for var in node.outputs:
            numbers[var] = len(numbers)
    yield f"return {uses(graph.outputs)}"
