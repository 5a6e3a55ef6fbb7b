"""What runs graphs for a comparison: a device, a simulated GPU, or the reference. All take and give NumPy arrays."""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor import _pjrt
from xtensor._base.version import __version__
from xtensor._core.placement import placement_on
from xtensor._core.program import Program, program_on
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.values import Buffer, Constant, Value
from xtensor._reference.interpreter import Interpreter, interpret
from xtensor._reference.table import Arrays
from xtensor._reference.walk import ArrayWalker, Nesting
from xtensor._sides.provenance import Provenance

REFERENCE = "reference"
# A function that is told a node, the loops and branches around it, its operands and its results.
StepListener = Callable[[Node, Nesting, Arrays, Arrays], None]


def ignore_step(node: Node, nesting: Nesting, operands: Arrays, results: Arrays) -> None:
    """The listener that does nothing."""


def without_debugging(settings: Settings) -> Settings:
    return settings.replace(debug_nans=False, debug_infs=False, checks=False)


def part_of(nodes: Sequence[Node], outputs: Sequence[Var]) -> Graph:
    """Returns some of a graph's nodes as a graph, whose inputs are the values that they read from the other nodes."""
    made = {var for node in nodes for var in node.outputs}
    read = [var for node in nodes for var in node.inputs]
    read += outputs
    inputs = dict.fromkeys(var for var in read if var not in made and not isinstance(var, Literal))
    return Graph(list(inputs), list(nodes), outputs)


class Side:
    """Runs graphs with the reference. Subclasses run them on a device."""

    label = REFERENCE
    hardware = "NumPy"
    compiles = False

    def run(self, graph: Graph, arguments: Arrays) -> list[np.ndarray]:
        return interpret(graph, arguments)

    def values_of(self, graph: Graph, arguments: Arrays) -> dict[Var, np.ndarray]:
        """Runs `graph`, and returns its results by their variables."""
        return dict(zip(graph.outputs, self.run(graph, arguments)))

    def step(self, node: Node, operands: Arrays) -> Arrays:
        """Runs one node with nothing around it."""
        return Interpreter().step(node, operands, ())

    def origin(self) -> Provenance:
        versions = {
            "xtensor": __version__,
            "jaxlib": _pjrt.JAXLIB_VERSION,
            "numpy": np.__version__,
            "python": platform.python_version(),
        }
        return Provenance(self.label, self.hardware, versions)


class CompiledSide(Side):
    """A side that lowers and compiles each graph for `backend`."""

    compiles = True

    def __init__(self, label: str, backend: str) -> None:
        self.label = label
        self.backend = backend
        self._one_node_graphs: dict[Node, Graph] = {}

    def step(self, node: Node, operands: Arrays) -> Arrays:
        if node not in self._one_node_graphs:
            self._one_node_graphs[node] = part_of([node], node.outputs)
        graph = self._one_node_graphs[node]
        given = dict(zip(node.inputs, operands))
        return self.run(graph, [given[var] for var in graph.inputs])


class DeviceSide(CompiledSide):
    def __init__(self, device: Any) -> None:
        super().__init__(str(device).removesuffix(":0"), device.kind)
        self.device = device
        self._placement = placement_on(device, True)
        self._programs: dict[Graph, Program] = {}

    @property
    def hardware(self) -> str:  # type: ignore[override]
        return self.device.name

    def run(self, graph: Graph, arguments: Arrays) -> list[np.ndarray]:
        try:
            values = [self._value(var.type, x) for var, x in zip(graph.inputs, arguments, strict=True)]
        except _pjrt.XlaError as error:
            raise _pjrt.explain(error) from None
        if graph not in self._programs:
            settings = without_debugging(local.state.settings)
            self._programs[graph] = program_on("compare", graph, values, self._placement, settings, checking=False)
        results: list[Any] = self._programs[graph].run(values)
        # Each buffer is freed as soon as it has been read, so that no result is in memory twice for long.
        del values
        return [results.pop(0).to_numpy("compare") for _ in graph.outputs]

    def _value(self, type_: TensorType, x: np.ndarray) -> Value:
        if type_.dtype is float0:
            return Constant(type_)
        if type_.scalar:
            return Constant(type_, x.item())
        return Buffer(self._placement.spec(type_), _pjrt.upload(np.asarray(x), self.device))


class OpByOp(ArrayWalker):
    """Runs each op of a graph by itself on a side, and tells `on_step` the operands and results of each step."""

    def __init__(self, side: Side, on_step: StepListener = ignore_step) -> None:
        self.side = side
        self.on_step = on_step

    def step(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        results = super().step(node, operands, nesting)
        self.on_step(node, nesting, operands, results)
        return results

    def apply(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        return self.side.step(node, operands)
