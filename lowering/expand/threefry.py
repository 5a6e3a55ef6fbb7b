"""Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, SC11), unrolled so that it fuses with its users."""

from __future__ import annotations

from lowering import dtypes
from lowering.ir.ops import elementwise_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


@elementwise_op
def threefry_op(b: Builder, key0: Term, key1: Term, x0: Term, x1: Term, stores: bool = False) -> Term:
    """If it `stores`, the result is written to memory, and does not fuse with its users."""
    schedule = (key0, key1, key0 ^ key1 ^ _PARITY)
    x0 = x0 + key0
    x1 = x1 + key1
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << distance) | (x1 >> (32 - distance))) ^ x0
        x0 = x0 + schedule[group % 3]
        x1 = x1 + schedule[(group + 1) % 3] + group
    bits = (x0.to(dtypes.uint64) << 32) | x1.to(dtypes.uint64)
    return b.map(hlo.optimization_barrier, bits) if stores else bits
