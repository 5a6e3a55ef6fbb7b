"""The spelling of constants. Floats are printed as bits, so that nothing is rounded again."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowering.dtypes import DType


def spell_constant(value: Any, dtype: DType) -> str:
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind == "c":
        part = dtype.component
        return f"({spell_constant(value.real, part)}, {spell_constant(value.imag, part)})"
    if dtype.kind == "f":
        bits = np.array(value, dtype.dtype).view(f"u{dtype.itemsize}")
        return f"0x{int(bits):0{dtype.bits // 4}X}"
    return str(int(value))
