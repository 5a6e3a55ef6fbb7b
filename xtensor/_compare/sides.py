"""What runs graphs for a comparison: a device, a simulated GPU, or the reference. All take and give NumPy arrays."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph, Literal, Node, Var
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.traced.inline import inline
from lowering.passes.traced.strip_float0 import strip_float0
from xtensor import _pjrt
from xtensor._base.version import __version__
from xtensor._compare.api import simulated_target
from xtensor._compare.reference.interpreter import Arrays, Interpreter, interpret
from xtensor._core.placement import placement_on, to_device
from xtensor._core.program import program_on
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.values import Buffer, Constant, Value

REFERENCE = "reference"


def unwatched(settings: Settings) -> Settings:
    return settings.replace(debug_nans=False, debug_infs=False, checks=False)


def part_of(nodes: Sequence[Node], outputs: Sequence[Var]) -> Graph:
    """Some of a graph's nodes, as a graph whose inputs are what they read from the rest."""
    made = {var for node in nodes for var in node.outputs}
    read = [*(var for node in nodes for var in node.inputs), *outputs]
    inputs = dict.fromkeys(var for var in read if var not in made and not isinstance(var, Literal))
    return Graph(list(inputs), list(nodes), outputs)


def flattened(graph: Graph) -> Graph:
    """`graph` without calls, float0 and side effects. No node appears twice in it."""

    def pruned(graph: Graph) -> Graph:
        nodes = [
            Node(node.instruction.map_subgraphs(pruned), node.inputs, node.outputs, node.source)
            for node in graph.nodes
            if node.outputs or node.instruction.subgraphs
        ]
        return remove_dead_code(Graph(graph.inputs, nodes, graph.outputs))

    return pruned(strip_float0(inline(graph, keep_checks=False)))


@dataclasses.dataclass(frozen=True)
class Origin:
    """Who made a run. For a `simulated` one, `modelled` names the parts that were not executed."""

    label: str
    hardware: str
    versions: dict[str, str]
    simulated: bool = False
    modelled: tuple[str, ...] = ()

    @property
    def caveats(self) -> list[str]:
        """What a reader of any verdict on this run must know."""
        lines = [f"{self.label} is simulated: CUDA's kernels ran on the CPU, not on a GPU."] * self.simulated
        if self.modelled:
            lines.append(
                f"The verdict rests on these, which were modelled and not executed: {', '.join(self.modelled)}."
            )
        return lines

    def __str__(self) -> str:
        return f"{self.label} ({self.hardware}; {', '.join(f'{k} {v}' for k, v in self.versions.items())})"


class Side:
    """The reference, which a subclass replaces with a device."""

    label = REFERENCE
    hardware = "NumPy"
    compiles = False

    def run(self, graph: Graph, arguments: Arrays) -> list[np.ndarray]:
        return interpret(graph, arguments)

    def step(self, node: Node, operands: Arrays) -> Arrays:
        """One node, with nothing around it."""
        return Interpreter().step(node, list(operands), ())

    def origin(self) -> Origin:
        versions = {"xtensor": __version__, "jaxlib": _pjrt.JAXLIB_VERSION, "numpy": np.__version__}
        return Origin(self.label, self.hardware, versions | {"python": platform.python_version()})


class CompiledSide(Side):
    compiles = True

    def __init__(self, label: str, backend: str) -> None:
        self.label, self.backend = label, backend
        self._alone: dict[Node, Graph] = {}

    def step(self, node: Node, operands: Arrays) -> Arrays:
        graph = self._alone.get(node) or self._alone.setdefault(node, part_of([node], node.outputs))
        given = dict(zip(node.inputs, operands))
        return self.run(graph, [given[var] for var in graph.inputs])


class DeviceSide(CompiledSide):
    def __init__(self, device: Any) -> None:
        super().__init__(str(device).removesuffix(":0"), device.kind)
        self.device = device
        self._placement = placement_on(device, True)
        self._programs: dict[Graph, Any] = {}

    @property
    def hardware(self) -> str:  # type: ignore[override]
        return self.device.name

    def run(self, graph: Graph, arguments: Arrays) -> list[np.ndarray]:
        try:
            values = [self._value(var.type, x) for var, x in zip(graph.inputs, arguments, strict=True)]
        except _pjrt.XlaError as error:
            raise _pjrt.explain(error) from None
        program = self._programs.get(graph)
        if program is None:
            settings = unwatched(local.state.settings)
            program = self._programs[graph] = program_on(
                "compare", graph, values, self._placement, settings, checking=False
            )
        results: list[Any] = program.run(values)
        del values
        return [results.pop(0).to_numpy("compare") for _ in graph.outputs]

    def _value(self, type_: TensorType, x: np.ndarray) -> Value:
        if type_.dtype is float0:
            return Constant(type_)
        if type_.scalar:
            return Constant(type_, x.item())
        return Buffer(self._placement.spec(type_), _pjrt.upload(np.asarray(x), self.device))


def side_for(device: Any, policy: Any = None) -> Side:
    """`policy` only names the side. What counts is the policy that each node was traced under."""
    if isinstance(device, str) and device == REFERENCE:
        return Side()
    side: CompiledSide
    if target := simulated_target(device):
        from xtensor._compare.simulated import SimulatedSide  # which builds on this module

        side = SimulatedSide(device, target)
    else:
        side = DeviceSide(to_device(device) or local.state.settings.device)
    if policy is not None and (granted := policy.on(side.backend)):
        side.label += f" with fast_math={'True' if repr(policy) == 'True' else ','.join(granted.granted)}"
    return side
