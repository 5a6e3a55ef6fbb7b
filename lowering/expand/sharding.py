"""The sharding constraint."""

from __future__ import annotations

from typing import Any

from lowering.stablehlo.builder import Builder, Term, expansion


@expansion("shard")
def _shard(b: Builder, x: Term, device: Any, mapped: int) -> Term:
    """The first `mapped` axes are those of `vmap`, which the constraint says nothing about."""
    if not b.target.partitioned:
        return x
    return b.emit_many("sharding_constraint", [x], [x.var.type], split=device._split, open_axes=tuple(range(mapped)))[0]
