"""The sharding constraint."""

from __future__ import annotations

from typing import Any

from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term


@traced_op(type_rules.passes_on, moves=True, keeps_bounds=True)
def shard_op(b: Builder, x: Term, device: Any, mapped: int) -> Term:
    """The first `mapped` axes are those of `vmap`, which the constraint says nothing about."""
    if not b.target.partitioned:
        return x
    params = {"split": device._split, "open_axes": tuple(range(mapped))}
    return b.emit_many(hlo.sharding_constraint, [x], [x.var.type], **params)[0]
