"""How each op runs on padded operands, by family. Importing a family lists its rules."""

from lowering.ir.ops import TracedOp
from xtensor._transforms.varying.rules import control, convolution, indexing, kernels, movement, pointwise, reductions
from xtensor._transforms.varying.rules.table import RULES, PaddingRule

__all__ = ["control", "convolution", "indexing", "kernels", "movement", "pointwise", "reductions", "rule_for"]


def rule_for(op: TracedOp) -> PaddingRule | None:
    return pointwise.elementwise if op.elementwise else RULES.get(op)
