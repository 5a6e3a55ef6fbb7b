"""`xtensor promotion`."""

from __future__ import annotations

import argparse
import re

from lowering import dtypes
from lowering.dtypes import Element
from lowering.ir.promotion import RefusedPair, promotion_for
from xtensor._cli.table import table
from xtensor._core.config import config

_SHORT = {"bool": "b", "uint": "u", "int": "i", "bfloat": "bf", "float": "f", "complex": "c"}
_LEGEND = "b: bool, u: uint, i: int, bf: bfloat, f: float, c: complex. * marks a weak type, and - a refused pair."


def _abbreviated(name: str) -> str:
    return re.sub("[a-z]+", lambda word: _SHORT[word[0]], name)


def run(options: argparse.Namespace) -> int:
    mode = options.mode or config.promotion
    promotion = promotion_for(mode, config.x64, config.default_dtype_bits)
    weak = [promotion.settled(dtypes.SCALARS[kind]) for kind in "ifc"]
    if promotion.follows_tensorflow:
        weak = [dtypes.BY_NAME[name].weak for name in ("int32", "int64", "float32", "float64", "complex128")]
    elements = [dtype.strong for dtype in dtypes.DEVICE_DTYPES] + weak

    def joined(a: Element, b: Element) -> str:
        try:
            return repr(promotion.join([a, b]))
        except RefusedPair:
            return "-"

    rows = [["", *map(repr, elements)]]
    for a in elements:
        rows.append([repr(a), *(joined(a, b) for b in elements)])
    if options.csv:
        print("\n".join(",".join(row) for row in rows))
    else:
        short = [[name, *map(_abbreviated, results)] for name, *results in rows]
        print(f"Promotion mode: {mode}\n\n{table(short)}\n\n{_LEGEND}")
    return 0
