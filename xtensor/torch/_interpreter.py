"""Turns nodes of PyTorch's graph into xtensor's ops, one rule for each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import xtensor as xt
from xtensor import Tensor
from xtensor._checks.sites import SITE, Origin, Site
from xtensor.errors import ConcretizationError, DTypeError, ShapeError, UnsupportedOpError, XtensorError
from xtensor.torch import _rules
from xtensor.torch._layouts import Transposes
from xtensor.torch._nodes import name_of, nodes_inside, traced_value
from xtensor.torch._rules.table import AtenCall, NodeValue, UnsupportedArguments, as_traced
from xtensor.torch._sources import source_of

_RUN_IT_OUTSIDE = "Write it with other ops, or let PyTorch run it in a function under @torch.compiler.disable."


def require_rules(module: GraphModule) -> None:
    """Raises for the first op that has no rule."""
    for graph in module.modules():
        for node in graph.graph.nodes if isinstance(graph, GraphModule) else ():
            if node.op == "call_function" and _rules.find(node.target) is None:
                raise unsupported(node, "xtensor has no rule for this op.")


def unsupported(node: Node, cause: str) -> XtensorError:
    site = Site.at(name_of(node.target), source_of(node))
    origin = Origin(f"[xtensor.torch] Cannot run {SITE}", site, detail=f"{cause} {_RUN_IT_OUTSIDE}")
    return origin.error(UnsupportedOpError)


def count_keys(nodes: Iterable[Node]) -> int:
    """How many random keys these nodes take: one for each random op."""
    return sum(map(_is_random, nodes))


def _is_random(node: Node) -> bool:
    """A branch or a loop takes one key for all of the random ops inside it."""
    rule = _rules.find(node.target) if node.op == "call_function" else None
    return rule is not None and (rule.is_random or any(map(_is_random, nodes_inside(node))))


class GraphInterpreter:
    """`values` holds what each node has given so far."""

    def __init__(self, keys: Iterator[Tensor], transposes: Transposes | None = None) -> None:
        self.values: dict[Node, NodeValue] = {}
        self.transposes = transposes or Transposes()
        self._keys = keys

    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.values[node] = self._apply(node)

    def run_graph(
        self, module: GraphModule, arguments: Sequence[NodeValue], key: Tensor | None = None
    ) -> list[NodeValue]:
        """The results of a whole graph, such as a branch or the body of a loop."""
        keys = self._keys if key is None else (xt.random.fold_in(key, n) for n in itertools.count())
        inner = GraphInterpreter(keys, self.transposes)
        graph = module.graph
        inner.values.update(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in graph.find_nodes(op="get_attr"):
            held = attribute(module, node)
            inner.values[node] = xt.from_dlpack(held.detach(), copy=True) if isinstance(held, torch.Tensor) else held
        inner.run(node for node in graph.nodes if node.op == "call_function")
        results = map_arg(graph.output_node().args[0], inner.values.__getitem__)
        return list(results) if isinstance(results, Sequence) else [results]

    def _apply(self, node: Node) -> NodeValue:
        rule = _rules.find(node.target)
        assert rule is not None  # `require_rules` has seen to that
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        key = next(self._keys) if _is_random(node) else None
        call = AtenCall(
            node, name_of(node.target), traced_value(node), self.transposes, key, self.run_graph, self.values
        )
        source = source_of(node)
        with xt.debug.written_at(source.filename, source.lineno, module=source.module, backward=source.backward):
            try:
                result = rule.apply(call, *args, **kwargs)
                return as_traced(result, call.traced) if rule.keeps_traced_types else result
            except (UnsupportedArguments, ConcretizationError, DTypeError, ShapeError) as error:
                raise unsupported(node, error.args[0]) from error


def attribute(module: GraphModule, node: Node) -> torch.Tensor | GraphModule:
    """What a `get_attr` node reads: a constant or a subgraph."""
    found: torch.Tensor | GraphModule = module
    for name in str(node.target).split("."):
        found = getattr(found, name)
    return found
