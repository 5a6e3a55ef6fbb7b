"""The Threefry-2x32 block cipher with 20 rounds, from which all random numbers come."""

from __future__ import annotations

from lowering import dtypes
from lowering.expand import threefry
from xtensor._ops.primitives import Elementwise

# Takes the two uint32 words of a key and the two of a counter. The result holds both output words, the first high.
threefry_op = Elementwise(threefry.threefry_op, accepts="u", result=lambda _: dtypes.uint64)
