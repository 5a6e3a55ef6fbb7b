"""A piece of PyTorch's graph, as a jitted function for one kind of operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence

from torch.fx import Node

import xtensor as xt
from xtensor import Tensor, _pjrt
from xtensor.torch._interpreter import GraphInterpreter
from xtensor.torch._layouts import Layout, Order, Stored
from xtensor.torch._pieces import Piece
from xtensor.torch._rules.table import NodeValue


class PieceProgram:
    """`function` takes the data of the tensors among the piece's inputs, and then its random keys if it has any.

    `operands` has the layout of each tensor, and the value of every other input. `orders` says how a result must lie in
    memory. One that it leaves out lies as it was computed.
    """

    def __init__(
        self,
        name: str,
        piece: Piece,
        operands: Sequence[Layout | Hashable],
        orders: Mapping[Node, Order],
        device: _pjrt.Device,
    ) -> None:
        self.piece = piece
        self.device = device
        self.tensor_inputs = [node for node, operand in zip(piece.inputs, operands) if isinstance(operand, Layout)]
        self._results: list[Layout | NodeValue] = []  # known once the function has been traced

        def function(*tensors: Tensor) -> list[Tensor]:
            stored, self._results = compute(piece, operands, tensors, orders)
            return stored

        function.__name__ = function.__qualname__ = name_of_program(name, piece)
        self.function: Callable[..., list[Tensor]] = function if piece.is_eager else xt.jit(function, device=device)

    def results(self, tensors: Sequence[Tensor]) -> list[Stored | NodeValue]:
        """What each output of the piece is, given the tensors that `function` returned."""
        given = iter(tensors)
        return [Stored(next(given), each) if isinstance(each, Layout) else each for each in self._results]


def name_of_program(graph_name: str, piece: Piece) -> str:
    return f"{graph_name} of {piece.block}" if piece.block else graph_name


def compute(
    piece: Piece, operands: Sequence[Layout | Hashable], tensors: Sequence[Tensor], orders: Mapping[Node, Order]
) -> tuple[list[Tensor], list[Layout | NodeValue]]:
    """The data of the piece's tensor results, and the layout or the value of each of its results."""
    interpreter = GraphInterpreter(iter(xt.unstack(tensors[-1]) if piece.key_count else ()))
    transposes = interpreter.transposes
    given = iter(tensors)
    for node, operand in zip(piece.inputs, operands):
        value = transposes.loaded(next(given), operand) if isinstance(operand, Layout) else operand
        interpreter.values[node] = value
    interpreter.run(piece.nodes)
    results: list[Layout | NodeValue] = []
    stored = []
    for node in piece.outputs:
        value = interpreter.values[node]
        if isinstance(value, Tensor):
            order = orders[node] if node in orders else transposes.untransposed(value)[1]
            stored.append(transposes.permuted(value, order))
            value = Layout(value.shape, order, value.dtype)
        results.append(value)
    return stored, results
