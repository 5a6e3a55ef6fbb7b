"""Checks what XLA has fused into the reductions that it hands to the CPU's library, YNNPACK.

The library computes many ops differently from XLA, so it may take only the sums, differences, products and movements
that feed a reduction. The lowering puts barriers before the others. This check covers what the lowering cannot foresee:
reductions that XLA's own rewrites make, and programs that an earlier version exported.
"""

import re

from xtensor._pjrt.bindings import JAXLIB_SERIES
from xtensor._pjrt.hlo_text import Computation, HloInstruction, HloModule

_LIBRARY_FUSION = re.compile(r"kind=kCustom, calls=%([\w.-]+).*__ynn_fusion")
_REDUCTIONS = {"reduce", "reduce-window"}
_MOVEMENTS = {
    "parameter", "constant", "reshape", "bitcast", "copy", "transpose", "broadcast", "slice", "pad", "concatenate",
}  # fmt: skip
_ARITHMETIC = {"add", "subtract", "multiply", "abs"}
# The library adds two axes to a sum of products, and in jaxlib 0.10 it overruns its memory if that makes more than 8.
_HIGHEST_RANK_OF_A_PRODUCT = 6 if JAXLIB_SERIES < (0, 11) else 8


def has_untrusted_fusion(hlo: str) -> bool:
    """`hlo` is the text of a program that was compiled for the CPU."""
    names = _LIBRARY_FUSION.findall(hlo)
    if not names:
        return False
    module = HloModule(hlo)
    return not all(_is_trusted(module[name]) for name in names)


def _is_trusted(fusion: Computation) -> bool:
    instructions = {instruction.name: instruction for instruction in fusion.instructions}
    if _REDUCTIONS.isdisjoint(instruction.opcode for instruction in fusion.instructions):
        return True  # a product or a convolution by itself
    reduced: set[str] = set()
    for instruction in fusion.instructions:
        operands = [instructions[name] for name, _ in instruction.operands]
        follows_reduction = any(operand.name in reduced for operand in operands)
        if instruction.opcode in _REDUCTIONS or (instruction.opcode in _MOVEMENTS and follows_reduction):
            reduced.add(instruction.name)
        elif follows_reduction or not _may_feed_reduction(instruction, operands):
            return False
    return True


def _may_feed_reduction(instruction: HloInstruction, operands: list[HloInstruction]) -> bool:
    if instruction.opcode in _MOVEMENTS:
        return True
    dtype, rank = instruction.shape.dtype, len(instruction.shape.dimensions)
    if dtype.name not in ("float32", "float64"):
        return False
    if instruction.opcode == "convert":
        return operands[0].shape.dtype.itemsize < dtype.itemsize
    if instruction.opcode == "multiply":
        return rank <= _HIGHEST_RANK_OF_A_PRODUCT
    return instruction.opcode in _ARITHMETIC
