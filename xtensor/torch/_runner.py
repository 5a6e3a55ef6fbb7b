"""Runs one of PyTorch's graphs on its tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import xtensor as xt
from xtensor import _pjrt
from xtensor._core.cache import BoundedCache
from xtensor.torch._executors import Execute
from xtensor.torch._interpreter import attribute, require_rules
from xtensor.torch._layouts import Order, Stored, traced_order
from xtensor.torch._memory import borrow, device_for, hand_over
from xtensor.torch._nodes import base_of, is_view, takes_any_strides, traced_tensor
from xtensor.torch._options import Bucketing
from xtensor.torch._pieces import Piece, cut
from xtensor.torch._programs import PieceProgram
from xtensor.torch._symbols import Symbols
from xtensor.torch._varying import VaryingPieceProgram, input_sizes, operand_key

_PROGRAMS_PER_PIECE = 512


def draw_keys(count: int, generator: torch.Generator | None = None) -> np.ndarray:
    """One key for each random op. They are integers from PyTorch's CPU generator, which every machine draws alike."""
    device = "cpu" if generator is None else generator.device
    words = torch.empty(count, dtype=torch.int64, device=device).random_(generator=generator)
    return words.cpu().numpy().view(np.uint32).reshape(count, 2)


class GraphRunner:
    """xtensor computes each tensor that owns memory, and PyTorch then makes the views of those that the graph returns.

    So results share memory exactly where the graph says. The first `visible` results have the strides that PyTorch
    traced. The others are only saved for the backward graph, which takes any strides.
    """

    def __init__(self, name: str, module: GraphModule, visible: int | None = None) -> None:
        require_rules(module)
        graph = module.graph
        self.name = name
        self.module = module
        self.placeholders: list[Node] = graph.find_nodes(op="placeholder")
        self.outputs: Sequence[object] = graph.output_node().args[0]
        self.visible = len(self.outputs) if visible is None else visible
        self._constants = {node: attribute(module, node) for node in graph.find_nodes(op="get_attr")}
        self._views, self._kept = _views_and_their_operands(module, self.outputs)
        self._orders = self._required_orders()
        self.pieces = cut(graph, self._kept)
        self.key_count = sum(piece.key_count for piece in self.pieces)
        self._last_uses = self._find_last_uses()
        self._programs: dict[Piece, BoundedCache[Hashable, PieceProgram]] = {
            piece: BoundedCache(_PROGRAMS_PER_PIECE) for piece in self.pieces
        }
        self._symbols = Symbols(self.placeholders)
        self._input_sizes = {piece: input_sizes(piece, self._symbols.names) for piece in self.pieces}
        self._varying_programs: BoundedCache[Hashable, VaryingPieceProgram] = BoundedCache(
            _PROGRAMS_PER_PIECE * len(self.pieces)
        )
        devices = {traced.device for node in graph.nodes if (traced := traced_tensor(node)) is not None}
        self._home = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def _required_orders(self) -> dict[Node, Order]:
        strict_views = [view for view in self._views if not takes_any_strides(view)]
        fixed = [base_of(node) for node in (*self.outputs[: self.visible], *strict_views) if isinstance(node, Node)]
        return {node: traced_order(traced) for node in fixed if (traced := traced_tensor(node)) is not None}

    def _find_last_uses(self) -> dict[Piece, list[Node]]:
        last_reader = {node: piece for piece in self.pieces for node in (*piece.outputs, *piece.inputs)}
        last_uses: dict[Piece, list[Node]] = {piece: [] for piece in self.pieces}
        for node, piece in last_reader.items():
            if node not in self._kept:
                last_uses[piece].append(node)
        return last_uses

    def run(
        self,
        arguments: list[object],
        keys: np.ndarray,
        execute: Execute,
        device: _pjrt.Device | None = None,
        bucketing: Bucketing | None = None,
    ) -> list[object]:
        """Empties `arguments`, so that each is freed after its last use.

        Without `bucketing`, each piece is compiled for its exact sizes, and `execute` runs them all.
        """
        sizes = self._symbols.sizes_in(arguments) if bucketing else {}
        values: dict[Node, object] = dict(zip(self.placeholders, arguments, strict=True))
        values.update(self._constants)
        arguments.clear()
        site = device or device_for(self._home)

        def run_piece(piece: Piece, own_keys: np.ndarray | None) -> Sequence[object]:
            given = [values[node] for node in piece.inputs]
            inputs = [borrow(x) if isinstance(x, torch.Tensor) else x for x in given]
            tensors = [x.data for x in inputs if isinstance(x, Stored)]
            if own_keys is not None:
                tensors.append(xt.asarray(own_keys, device=site))
            if bucketing and self._input_sizes[piece]:
                return self._varying_program_for(piece, inputs, site, bucketing).run(tensors, sizes)
            operands = [x.layout if isinstance(x, Stored) else x for x in inputs]
            program = self._program_for(piece, operands, site)
            return program.results(execute(program, tensors))

        for piece in self.pieces:
            own_keys, keys = np.split(keys, [piece.key_count]) if piece.key_count else (None, keys)
            values.update(zip(piece.outputs, run_piece(piece, own_keys)))
            for node in self._last_uses[piece]:
                del values[node]
        return self._results(values)

    def _varying_program_for(
        self, piece: Piece, inputs: Sequence[object], device: _pjrt.Device, bucketing: Bucketing
    ) -> VaryingPieceProgram:
        sizes = self._input_sizes[piece]
        assert sizes is not None
        operands = list(map(operand_key, inputs, sizes))
        key = piece, device, bucketing, *operands
        if (found := self._varying_programs.get(key)) is not None:
            return found
        program = VaryingPieceProgram(self.name, piece, sizes, operands, self._orders, device, bucketing.sizes)
        return self._varying_programs.store(key, program)

    def _program_for(self, piece: Piece, operands: list[Hashable], device: _pjrt.Device) -> PieceProgram:
        key = device, *operands
        if not piece.is_eager and (found := self._programs[piece].get(key)) is not None:
            return found
        program = PieceProgram(self.name, piece, operands, self._orders, device)
        return program if piece.is_eager else self._programs[piece].store(key, program)

    def _results(self, values: dict[Node, object]) -> list[object]:
        for node in self._kept:
            if isinstance(value := values[node], Stored):
                traced = traced_tensor(node)
                values[node] = value.data.item() if traced is None else hand_over(value, traced.device)
        for view in self._views:
            args, kwargs = map_arg((view.args, view.kwargs), values.__getitem__)
            values[view] = view.target(*args, **kwargs)
        return [values[node] if isinstance(node, Node) else node for node in self.outputs]


def _views_and_their_operands(module: GraphModule, outputs: Sequence[object]) -> tuple[list[Node], set[Node]]:
    """The views that lead to the outputs, in order, and every other node that those views or the outputs need."""
    needed = {node for node in outputs if isinstance(node, Node)}
    views = []
    for node in reversed(module.graph.nodes):
        if node in needed and is_view(node):
            views.append(node)
            needed.remove(node)
            needed.update(node.all_input_nodes)
    return views[::-1], needed
