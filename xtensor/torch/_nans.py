"""`debug_nans` and `debug_infs` for a compiled call.

Only what the user is given is searched: the forward graph's own results, and the gradients. A saved activation may
hold a NaN that does no harm. After a bad result, the call runs again with both graphs joined into one, so that a NaN
in a gradient can be followed back to the forward op that made it.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Graph, GraphModule, Node

from xtensor import Tensor, _pjrt
from xtensor._core.hazards import INFINITY, NAN, Hazard
from xtensor._core.settings import Settings
from xtensor._debug.blame import report
from xtensor._debug.trail import Trail
from xtensor.errors import NonFiniteError, XtensorError
from xtensor.torch._executors import run_directly
from xtensor.torch._interpreter import attribute
from xtensor.torch._programs import PieceProgram
from xtensor.torch._runner import GraphRunner
from xtensor.torch._sources import calling_line, input_name

_TESTS = {NAN: torch.isnan, INFINITY: torch.isinf}


class _GraphCall(NamedTuple):
    runner: GraphRunner
    arguments: Sequence[object]
    keys: np.ndarray
    results: Sequence[object]


class NanWatch:
    def __init__(self, settings: Settings) -> None:
        self._hazards = [hazard for hazard in (NAN, INFINITY) if getattr(settings, hazard.setting)]
        self._forward: _GraphCall | None = None

    def inspect(
        self,
        runner: GraphRunner,
        arguments: Sequence[object],
        keys: np.ndarray,
        results: Sequence[object],
        device: _pjrt.Device | None,
    ) -> None:
        """Raises for a bad result. The first call is of the forward graph, and any later one of the backward graph."""
        call = _GraphCall(runner, arguments, keys, results)
        calls = [call] if self._forward is None else [self._forward, call]
        for hazard in self._hazards:
            for position, result in enumerate(results[: runner.visible]):
                if _holds(hazard, result):
                    raise _explained(hazard, calls, position, device)
        if self._forward is None:
            self._forward = _GraphCall(runner, [_as_it_is_now(x) for x in arguments], keys, list(map(_alias, results)))


def _holds(hazard: Hazard, x: object) -> bool:
    return isinstance(x, torch.Tensor) and bool(_TESTS[hazard](x).any())


def _alias(x: object) -> object:
    """The same memory, without the autograd graph, which in turn holds this watch."""
    return x.detach() if isinstance(x, torch.Tensor) else x


def _as_it_is_now(x: object) -> object:
    """The call may write to an argument. A parameter changes only after the backward pass, so it is not copied."""
    return x.detach().clone() if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter) else x


def _memory_of(x: object) -> Hashable:
    return (x.data_ptr(), x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else None


def _joined(calls: Sequence[_GraphCall], position: int) -> tuple[GraphModule, list[object]]:
    """One graph for all the calls, and its arguments. Its only result is a copy of the last call's at `position`."""
    graph = Graph()
    constants: dict[str, object] = {}
    arguments = []
    made: dict[Hashable, Node] = {}
    for runner, given, _, results in calls:
        copies: dict[Node, Node] = {}
        for node, argument in zip(runner.placeholders, given):
            if _memory_of(argument) in made:
                copies[node] = made[_memory_of(argument)]
            else:
                copies[node] = graph.node_copy(node)
                arguments.append(argument)
        for node in runner.module.graph.find_nodes(op="get_attr"):
            name = f"constant_{len(constants)}"
            constants[name] = attribute(runner.module, node)
            copies[node] = graph.get_attr(name)
            copies[node].meta = copy.copy(node.meta)
        outputs = graph.graph_copy(runner.module.graph, copies)
        made = {_memory_of(x): node for x, node in zip(results, outputs) if isinstance(x, torch.Tensor)}
    last = graph.call_function(torch.ops.aten.clone.default, (outputs[position],))
    last.meta["val"] = outputs[position].meta["val"]
    graph.output((last,))
    return GraphModule(constants, graph), arguments


def _explained(hazard: Hazard, calls: Sequence[_GraphCall], position: int, device: _pjrt.Device | None) -> XtensorError:
    trail = Trail(calling_line())
    computed: list[Tensor] = []

    def run_and_follow(program: PieceProgram, operands: list[Tensor]) -> list[Tensor]:
        results = run_directly(program, operands)
        if program.piece.is_eager:
            trail.pass_on(operands, results)
        else:
            names = [input_name(node) for node in program.tensor_inputs]
            trail.follow(program.function, operands, names + [None] * (len(operands) - len(names)), results)
        computed[:] = results
        return results

    module, arguments = _joined(calls, position)
    keys = np.concatenate([call.keys for call in calls])
    GraphRunner("the compiled call", module).run(arguments, keys, run_and_follow, device)
    subject = "A result of the compiled call" if len(calls) == 1 else "A gradient"
    if (blame := trail.blame_of(hazard, computed[-1])) is not None:
        return report(hazard, blame, subject)
    return NonFiniteError(
        f"[{hazard.setting}] {subject} holds {hazard.noun}, but did not when the call ran again. "
        "A tensor was changed between the forward and the backward pass, or fast_math allows another result."
    )
