"""A piece of a graph with dynamic shapes, as one jitted function whose axes vary."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Hashable, Mapping, Sequence

import torch
from torch.fx import Node

import xtensor as xt
from lowering.dtypes import float0, tensor_type
from xtensor import Tensor, _pjrt
from xtensor._base.polynomials import Polynomial
from xtensor._base.regions import Sizes
from xtensor._core.lengths import NeedsExactSize, polynomial_of, varies
from xtensor._core.tensor import wrap
from xtensor._core.values import Constant
from xtensor._transforms.varying.function import VaryingJitted
from xtensor.errors import RecompileWarning, _warn_once
from xtensor.torch._layouts import Layout, Order, Stored, inverse
from xtensor.torch._nodes import traced_value
from xtensor.torch._pieces import Piece
from xtensor.torch._programs import compute, name_of_program
from xtensor.torch._rules.table import NodeValue
from xtensor.torch._symbols import NotPolynomial, polynomial_of_size

# For each input of a piece: a tensor's shape, an integer, or None for anything else.
InputSizes = list[tuple[Polynomial, ...] | Polynomial | None]


def input_sizes(piece: Piece, symbols: Collection[str]) -> InputSizes | None:
    """None unless some size varies, and each is a polynomial in `symbols`."""
    sizes: InputSizes = []
    try:
        for traced in map(traced_value, piece.inputs):
            if isinstance(traced, torch.Tensor):
                sizes.append(tuple([polynomial_of_size(size, symbols) for size in traced.shape]))
            else:
                sizes.append(polynomial_of_size(traced, symbols) if isinstance(traced, torch.SymInt) else None)
    except NotPolynomial:
        return None
    return sizes if _symbols_in(sizes) and not piece.is_eager else None


def _symbols_in(sizes: InputSizes) -> list[str]:
    lengths = [length for each in sizes if each is not None for length in (each if isinstance(each, tuple) else [each])]
    return sorted({name for length in lengths for name in length.variables})


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """How a tensor lies in memory, whatever its lengths. `expanded` is in the order of memory."""

    order: Order
    expanded: tuple[bool, ...]


def operand_key(value: object, size: tuple[Polynomial, ...] | Polynomial | None) -> Hashable:
    """What a program must know of an input, beyond the sizes that vary."""
    if not isinstance(value, Stored):
        return value if size is None else None
    shape, order, _ = value.layout
    return Arrangement(order, tuple([shape[axis] != stored for axis, stored in zip(order, value.data.shape)]))


@dataclasses.dataclass(frozen=True)
class _Results:
    """The results' orders and numbers. Each trace may have its own, so they are static data of what it returns."""

    descriptions: tuple[Arrangement | Polynomial | NodeValue, ...]
    tensors: list[Tensor]


xt.tree.register_node(
    _Results,
    lambda results: (results.tensors, results.descriptions),
    lambda static, tensors: _Results(static, list(tensors)),
)


class _Jitted(VaryingJitted[..., _Results]):
    """PyTorch calls many axes dynamic that never change, so this warns only once a second size has been compiled."""

    obstacle: NeedsExactSize | None = None

    def _warn(self, obstacle: NeedsExactSize) -> None:
        self.obstacle = obstacle

    def warn_if_recompiling(self) -> None:
        obstacle = self.obstacle
        if obstacle is not None and len(self._traces) > 1:
            self.obstacle = None
            _warn_once(
                f"[xtensor.torch] Part of the model is compiled for each exact size, because {obstacle.cause}, at "
                f"{obstacle.source.quoted()}\nThe results are right. To compile less, pad the inputs to a few shapes.",
                RecompileWarning,
            )


class VaryingPieceProgram:
    """Its function takes a float0 tensor as long as each symbol, which holds no data, and then the piece's tensors."""

    def __init__(
        self,
        name: str,
        piece: Piece,
        sizes: InputSizes,
        operands: Sequence[Hashable],
        orders: Mapping[Node, Order],
        device: _pjrt.Device,
        buckets: Sequence[int] | None,
    ) -> None:
        self._piece = piece
        self._sizes = sizes
        self._operands = operands
        self._orders = orders
        self._symbols = _symbols_in(sizes)
        axes: list[list[Polynomial | None]] = [[Polynomial.variable(symbol)] for symbol in self._symbols]
        for operand, shape in zip(operands, sizes):
            if isinstance(operand, Arrangement):
                stored = [shape[axis] if isinstance(shape, tuple) else None for axis in operand.order]
                axes.append(
                    [None if flat or not (n and n.variables) else n for n, flat in zip(stored, operand.expanded)]
                )

        def function(*tensors: Tensor) -> _Results:
            return self._compute(tensors)

        function.__name__ = function.__qualname__ = name_of_program(name, piece)
        self._jitted = _Jitted(function, dict(enumerate(axes)), buckets, "xtensor.torch", device=device)

    def _compute(self, tensors: Sequence[Tensor]) -> _Results:
        lengths = {symbol: x.shape[0] for symbol, x in zip(self._symbols, tensors)}
        tensors = tensors[len(lengths) :]
        data = iter(tensors)
        operands: list[Layout | Hashable] = []
        for operand, size in zip(self._operands, self._sizes):
            if isinstance(operand, Arrangement):
                shape = tuple([length.evaluate(lengths) for length in size]) if isinstance(size, tuple) else ()
                operands.append(Layout(shape, operand.order, next(data).dtype))
            else:
                operands.append(size.evaluate(lengths) if isinstance(size, Polynomial) else operand)
        stored, results = compute(self._piece, operands, tensors, self._orders)
        return _Results(tuple(map(_described, results)), stored)

    def run(self, tensors: Sequence[Tensor], sizes: Sizes) -> list[Stored | NodeValue]:
        lengths = [wrap(Constant(tensor_type((sizes[symbol],), float0.strong))) for symbol in self._symbols]
        with xt.uninterrupted():  # the program may read PyTorch's memory, which an exception would free
            results = self._jitted(*lengths, *tensors)
            xt.block_until_ready(results.tensors[:1])
        self._jitted.warn_if_recompiling()
        computed = iter(results.tensors)
        outputs: list[Stored | NodeValue] = []
        for each in results.descriptions:
            if isinstance(each, Arrangement):
                data = next(computed)
                shape = tuple([data.shape[place] for place in inverse(each.order)])
                outputs.append(Stored(data, Layout(shape, each.order, data.dtype)))
            else:
                outputs.append(each.evaluate(sizes) if isinstance(each, Polynomial) else each)
        return outputs


def _described(result: Layout | NodeValue) -> Arrangement | Polynomial | NodeValue:
    if isinstance(result, Layout):
        return Arrangement(result.order, (False,) * len(result.order))
    return polynomial_of(result) if varies(result) else result
