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
from lowering.ir.graph import Graph, Literal, Var
from lowering.pipeline import flatten
from xtensor._core.context import Scope
from xtensor._core.state import local
from xtensor._core.tensor import read
from xtensor._sides.side import without_debugging
from xtensor._transforms.flat import leaf_path, name_of, require_callable
from xtensor._transforms.jitted import Jitted
from xtensor.errors import ArgumentError


def with_data(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Leaves out the arrays of float0, which hold nothing."""
    return [x for x in arrays if x.dtype != float0.dtype]


class Subject:
    """A traced function with its arguments, captured tensors first.

    `graph` is the function as traced, and takes `arguments`. `flat` is the graph that is run op by op. It has no nested
    calls and no values of float0, and takes `inputs`.
    """

    def __init__(self, caller: str, function: Callable[..., Any], args: Sequence[Any], policy: Policy) -> None:
        require_callable(caller, function)
        if local.state.context is not None:
            raise ArgumentError(
                f"[{caller}] This runs its function, so it cannot be traced. Call it outside any transform."
            )
        self.name = name_of(function)
        kwargs = {}
        if isinstance(function, functools.partial) and isinstance(function.func, Jitted):  # such as a jitted method
            args = (*function.args, *args)
            kwargs = function.keywords
            function = function.func
        jitted = function if isinstance(function, Jitted) else Jitted(function)
        with Scope(None, without_debugging(local.state.settings).under(policy), None):
            given = jitted._arguments(tuple(args), kwargs)
            self.graph, captured, out_tree = jitted._trace(given)
        self.arguments = [read(caller, value) for value in captured + given.values]
        self.inputs = with_data(self.arguments)
        self.flat = flatten(self.graph)
        outputs = enumerate(self.graph.output_types)
        self.output_names = [f"result{leaf_path(out_tree, n)}" for n, t in outputs if t.dtype is not float0]

    def with_inputs(self, inputs: list[np.ndarray]) -> Subject:
        """Returns the same function with other values for its `inputs`."""
        subject = copy.copy(self)
        given = iter(inputs)
        subject.arguments = [next(given) if x.dtype.itemsize else x for x in self.arguments]
        subject.inputs = inputs
        return subject

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the computation. It does not depend on the file, the line numbers, the device or fast math."""
        return hashlib.sha256("\n".join(_canonical_lines(self.flat)).encode()).hexdigest()


def _canonical_lines(graph: Graph) -> Iterator[str]:
    """Spells out a graph. Records hold the hash of this text, so it must never change."""
    numbers = {var: n for n, var in enumerate(graph.inputs)}

    def uses(variables: Sequence[Var]) -> list[object]:
        return [(var.type, var.value) if isinstance(var, Literal) else numbers[var] for var in variables]

    yield repr(graph.input_types)
    for node in graph.nodes:
        params = sorted(item for item in node.instruction.params.items() if item[0] not in ("graphs", "device"))
        without_addresses = re.sub(r" at 0x[0-9a-f]+", "", repr(params))
        types = [var.type for var in node.outputs]
        yield f"{types} = {node.instruction.op}{uses(node.inputs)}{without_addresses}"
        for subgraph in node.instruction.subgraphs:
            yield from _canonical_lines(subgraph)
        for var in node.outputs:
            numbers[var] = len(numbers)
    yield f"return {uses(graph.outputs)}"
