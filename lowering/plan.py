"""What the passes of one lowering share."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lowering import fast_math
from lowering.dtypes import DType, TensorType
from lowering.ir.checks import Check
from lowering.ir.graph import Var
from lowering.target import LoweringTarget, Partitioning, Split


class ScalarUse(NamedTuple):
    """A scalar argument that an op takes as `dtype`, so each call must check that it fits."""

    argument: int
    dtype: DType
    where: str  # the op and its line


@dataclasses.dataclass
class Plan:
    """The caller's request, followed by the fields that passes fill in."""

    target: LoweringTarget
    inputs: Sequence[Var]
    donated: Collection[int]
    partitioning: Partitioning | None
    checking: bool
    checks: tuple[Check, ...] = ()
    results: tuple[TensorType, ...] = ()
    scalar_uses: tuple[ScalarUse, ...] = ()
    result_splits: list[Split | None] = dataclasses.field(default_factory=list)
    permissions: fast_math.FastMath = fast_math.STRICT  # the permissions that every op on floats grants
    keeps_subnormals: bool = False
    has_bfloat16: bool = False
    arguments: tuple[int, ...] = ()
    aliases: dict[int, int] = dataclasses.field(default_factory=dict)  # the result that reuses each donated argument
    splits_ops: bool = True  # XLA may divide a single op between the CPU's threads
