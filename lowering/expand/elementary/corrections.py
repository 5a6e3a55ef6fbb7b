"""The float32 inputs whose result is so near a tie that the float64 formula falls on the wrong side of it.

`make check-rounding` tries every input, and prints any that is missing here.
"""

from __future__ import annotations

from lowering import dtypes
from lowering.expand.elementary.floats import select
from lowering.stablehlo.builder import Term

_RIGHT_RESULTS: dict[str, dict[float, float]] = {}


def corrected(name: str, x: Term, result: Term) -> Term:
    for given, right in _RIGHT_RESULTS.get(name, {}).items() if x.dtype is dtypes.float32 else ():
        result = select(x.eq(given), right, result)
    return result
