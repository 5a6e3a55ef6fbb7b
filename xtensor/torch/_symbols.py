"""PyTorch's symbolic sizes, as the polynomials of axes that vary."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

from xtensor._base.polynomials import Polynomial, product_of
from xtensor.torch._nodes import traced_tensor, traced_value


class NotPolynomial(Exception):
    """A size depends on data, or on arithmetic that a polynomial does not have."""


def polynomial_of_size(size: int | torch.SymInt, symbols: Collection[str]) -> Polynomial:
    return Polynomial.constant(size) if isinstance(size, int) else _converted(size.node.expr, symbols)


def _converted(expression: sympy.Expr, symbols: Collection[str]) -> Polynomial:
    if expression.is_Integer:
        return Polynomial.constant(int(expression))
    if expression.is_Symbol and expression.name in symbols:
        return Polynomial.variable(expression.name)
    parts = [_converted(part, symbols) for part in expression.args]
    if expression.is_Add:
        return sum(parts, Polynomial.constant(0))
    if expression.is_Mul:
        return product_of(parts)
    second = parts[1].number if len(parts) == 2 else None
    if second is not None and second > 0:
        if expression.is_Pow:
            return product_of([parts[0]] * second)
        if isinstance(expression, FloorDiv):
            return parts[0] // second
        if isinstance(expression, Mod | PythonMod):
            return parts[0] - parts[0] // second * second
    raise NotPolynomial


def _symbol_of(size: object) -> str | None:
    return size.node.expr.name if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


class Symbols:
    """The symbols that are lengths of a graph's inputs, and where a call has the value of each."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        tensors = {
            place: traced for place, node in enumerate(placeholders) if (traced := traced_tensor(node)) is not None
        }
        sizes = [size for traced in tensors.values() for size in traced.shape if isinstance(size, torch.SymInt)]
        in_shapes = {symbol.name for size in sizes for symbol in size.node.expr.free_symbols}
        self._places: dict[str, tuple[int, int | None]] = {}  # an argument, and its axis unless it is the number itself
        for place, node in enumerate(placeholders):
            found = enumerate(tensors[place].shape) if place in tensors else [(None, traced_value(node))]
            for axis, size in found:
                name = _symbol_of(size)
                if name is not None and name in in_shapes:
                    self._places.setdefault(name, (place, axis))

    @property
    def names(self) -> Collection[str]:
        return self._places.keys()

    def sizes_in(self, arguments: Sequence[Any]) -> dict[str, int]:
        return {
            name: arguments[place] if axis is None else arguments[place].shape[axis]
            for name, (place, axis) in self._places.items()
        }
