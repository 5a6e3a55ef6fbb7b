"""Division at repeated positions, for `x.at[index].divide`."""

from __future__ import annotations

from typing import Any

from lowering.dtypes import tensor_type
from xtensor._core.tensor import Tensor
from xtensor._ops.comparison import isfinite
from xtensor._ops.dtype_functions import finfo
from xtensor._ops.elementary import sqrt
from xtensor._ops.gather import read_or_zero, scatter_op
from xtensor._ops.primitives import cast, filled, where_op


def scatter_quotient(x: Tensor, divisors: Tensor, *indices: Tensor, **place: Any) -> Tensor:
    """Each element over the product of its divisors.

    That product can leave the dtype's range while the quotient does not. Its square root stays inside, so it shows
    where that happened, and there the element is divided in two halves.
    """

    def combined(values: Tensor, combine: str = "multiply") -> Tensor:
        start = filled(tensor_type(x.shape, values.dtype.strong), int(combine == "multiply"), like=x)
        return scatter_op(start, values, *indices, **place, combine=combine)

    wide = x.dtype.accumulator
    divisors = cast(divisors, wide.strong)
    roots = sqrt(abs(divisors))
    count = combined(filled(roots._value.type, 1, like=x), "add")
    half = combined(divisors / roots)
    agrees = abs(combined(divisors) / half / abs(half) - 1) <= 8 * finfo(wide).eps * count
    in_halves = isfinite(half) & (half != 0) & ~agrees
    second = where_op(read_or_zero(in_halves, *indices, **place), roots, 1)
    quotient = x / combined(divisors / second) / combined(second)
    return where_op(count > 0, cast(quotient, x._value.type.element), x)
