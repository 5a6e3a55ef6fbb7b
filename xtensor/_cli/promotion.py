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

    rows = [["", *map(repr, elements)], *([repr(a), *(joined(a, b) for b in elements)] for a in elements)]
    if options.csv:
        print("\n".join(map(",".join, rows)))
    else:
        short = [[re.sub("[a-z]+", lambda word: _SHORT[word[0]], name) for name in row[1:]] for row in rows]
        print(f"Promotion mode: {mode}\n\n{table([row[:1] + rest for row, rest in zip(rows, short)])}\n\n{_LEGEND}")
    return 0
