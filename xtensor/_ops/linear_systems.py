"""The ops that solve linear systems. Operands share their leading axes, and one dtype of at least 32 bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.expand import linear_systems
from lowering.ir.promotion import Promotion
from xtensor._core.op import Op, Typing
from xtensor._core.tensor import Tensor
from xtensor._ops.matrices import flipped, identity, offsets
from xtensor._ops.primitives import batch_all, broadcast, cast, reshaped, sum_of, transposed, where_op
from xtensor._ops.products import matmul


class _System(Op):
    """Solves `matrix(a) @ x = b`, where `matrix` is linear and is its own transpose as a map."""

    def matrix(self, a: Tensor, **params: Any) -> Tensor:
        raise NotImplementedError

    def solve_transposed(self, a: Tensor, b: Tensor, **params: Any) -> Tensor:
        raise NotImplementedError

    def infer(self, promotion: Promotion, a: TensorType, b: TensorType, **params: Any) -> Typing:
        return Typing([b.with_element(a.dtype.strong)], a.dtype, (True, True))

    def jvp(self, tangents: Sequence[Tensor | None], out: Tensor, a: Tensor, b: Tensor, **params: Any) -> Tensor:
        da, db = tangents
        return self(a, sum_of([db, None if da is None else -matmul(self.matrix(da, **params), out)]), **params)

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, a: Tensor, b: Tensor, **params: Any) -> Any:
        back = self.solve_transposed(a, cast(cotangent, a.dtype.strong), **params)
        return [self.matrix(-matmul(back, flipped(out)), **params) if wanted[0] else None, back]

    def batch(self, batched: Sequence[bool], a: Tensor, b: Tensor, **params: Any) -> Tensor:
        return self(*batch_all(batched, [a, b]), **params) if batched[0] else self.broadcasting(a, b, **params)

    def broadcasting(self, a: Tensor, b: Tensor, **params: Any) -> Tensor:
        """Axes that `b` has before those of `a` become further columns, so that `a` is factored once."""
        extra = b.ndim - a.ndim
        a = broadcast(a, b.shape[extra:-2] + a.shape[-2:])
        columns = transposed(b, [*range(extra, b.ndim), *range(extra)])
        flat = reshaped(columns, (*a.shape[:-1], math.prod(columns.shape[a.ndim - 1 :])))
        solved = reshaped(self(a, flat, **params), columns.shape)
        return transposed(solved, [*range(a.ndim, b.ndim), *range(a.ndim)])


class _Solve(_System):
    """With `transposed`, the matrix is the transpose of `a`."""

    def matrix(self, a: Tensor, **params: Any) -> Tensor:
        return flipped(a) if params["transposed"] else a

    def solve_transposed(self, a: Tensor, b: Tensor, **params: Any) -> Tensor:
        return self(a, b, transposed=not params["transposed"])


class _TriangularSolve(_System):
    """Reads the `lower` triangle or the upper one. With `unit`, it takes the diagonal for ones."""

    def matrix(self, a: Tensor, **params: Any) -> Tensor:
        depth = -offsets(a) if params["lower"] else offsets(a)
        return where_op(depth >= int(params["unit"]), a, 0)

    def solve_transposed(self, a: Tensor, b: Tensor, **params: Any) -> Tensor:
        return self(flipped(a), b, lower=not params["lower"], unit=params["unit"])


solve_op = _Solve(linear_systems.solve_op)
triangular_solve_op = _TriangularSolve(linear_systems.triangular_solve_op)


def inverse_of(a: Tensor) -> Tensor:
    return solve_op(a, identity(a, a.shape[-1]), transposed=False)
