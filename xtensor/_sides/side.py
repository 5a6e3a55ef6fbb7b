"""What runs graphs for a comparison: a device, a simulated GPU, or the reference. All take and give NumPy arrays."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType, float0
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor import _pjrt
from xtensor._base.version import __version__
from xtensor._core.placement import placement_on
from xtensor._core.program import program_on
from xtensor._core.settings import Settings
from xtensor._core.state import local
from xtensor._core.values import Buffer, Constant, Value
from xtensor._reference.interpreter import Arrays, Interpreter, interpret
from xtensor._reference.walk import Path, Walker

REFERENCE = "reference"
Note = Callable[[Node, Path, Arrays, Arrays], None]


def unwatched(settings: Settings) -> Settings:
    return settings.replace(debug_nans=False, debug_infs=False, checks=False)


def part_of(nodes: Sequence[Node], outputs: Sequence[Var]) -> Graph:
    """Some of a graph's nodes, as a graph whose inputs are what they read from the rest."""
    made = {var for node in nodes for var in node.outputs}
    read = [*(var for node in nodes for var in node.inputs), *outputs]
    inputs = dict.fromkeys(var for var in read if var not in made and not isinstance(var, Literal))
    return Graph(list(inputs), list(nodes), outputs)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Who made a run. For a `simulated` one, `modelled` names the parts that were not executed."""

    label: str
    hardware: str
    versions: dict[str, str]
    simulated: bool = False
    modelled: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Provenance:
        simulated, modelled = bool(data.get("simulated")), tuple(map(str, data.get("modelled", ())))
        return cls(str(data["label"]), str(data["hardware"]), dict(data["versions"]), simulated, modelled)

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
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.label} ({'; '.join(filter(None, [self.hardware, versions]))})"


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

    def origin(self) -> Provenance:
        versions = {"xtensor": __version__, "jaxlib": _pjrt.JAXLIB_VERSION, "numpy": np.__version__}
        return Provenance(self.label, self.hardware, versions | {"python": platform.python_version()})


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
        if graph not in self._programs:
            settings = unwatched(local.state.settings)
            self._programs[graph] = program_on("compare", graph, values, self._placement, settings, checking=False)
        results: list[Any] = self._programs[graph].run(values)
        del values
        return [results.pop(0).to_numpy("compare") for _ in graph.outputs]

    def _value(self, type_: TensorType, x: np.ndarray) -> Value:
        if type_.dtype is float0:
            return Constant(type_)
        if type_.scalar:
            return Constant(type_, x.item())
        return Buffer(self._placement.spec(type_), _pjrt.upload(np.asarray(x), self.device))


class Alone(Walker):
    """Runs each op of a graph by itself on a side, and tells `note` the operands and results of each step."""

    def __init__(self, side: Side, note: Note = lambda *_: None) -> None:
        self.side, self.note = side, note

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        results = super().step(node, operands, path)
        self.note(node, path, operands, results)
        return results

    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        return self.side.step(node, operands)
