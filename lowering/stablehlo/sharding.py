"""The spelling of meshes and shardings in Shardy's dialect."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from lowering.dtypes import TensorType
from lowering.ir.graph import Node
from lowering.target import MeshShape, Split

MESH = "mesh"
# An op with a side effect must name the one device that runs it.
_FIRST_DEVICE = "first_device"


def mesh_declarations(mesh: MeshShape) -> list[str]:
    axes = ", ".join(f'"{name}"={size}' for name, size in mesh)
    return [f"  sdy.mesh @{MESH} = <[{axes}]>", f"  sdy.mesh @{_FIRST_DEVICE} = <[], device_ids=[0]>"]


def spell_split(split: Split, rank: int, open_axes: Collection[int] = ()) -> str:
    """The dimensions in `open_axes` are left for XLA to split."""
    padded = split + ((),) * (rank - len(split))
    dimensions = []
    for n, mesh_axes in enumerate(padded):
        names = "?" if n in open_axes else ", ".join(f'"{axis}"' for axis in mesh_axes)
        dimensions.append("{" + names + "}")
    return f"<@{MESH}, [{', '.join(dimensions)}]>"


def split_attribute(split: Split, type_: TensorType) -> str:
    return f"sdy.sharding = #sdy.sharding{spell_split(split, type_.ndim)}"


def on_first_device(results: int) -> str:
    shardings = ", ".join([f"<@{_FIRST_DEVICE}, []>"] * max(results, 1))
    return f"sdy.sharding = #sdy.sharding_per_value<[{shardings}]>"


def constraint(node: Node[Any], operands: Sequence[str]) -> str:
    params = node.instruction.params
    type_ = node.outputs[0].type
    split = spell_split(params["split"], type_.ndim, params["open_axes"])
    return f"sdy.sharding_constraint {operands[0]} {split} : {type_.mlir}"


def barrier(node: Node[Any], operands: Sequence[str]) -> str:
    return f"sdy.propagation_barrier {operands[0]} allowed_direction=NONE : {node.outputs[0].type.mlir}"


def resharding_module(mesh: MeshShape, type_: TensorType, source: Split, result: Split) -> str:
    """A program that only moves its argument from one split to another."""
    before, after = (f"{type_.mlir} {{{split_attribute(split, type_)}}}" for split in (source, result))
    main = f"  func.func public @main(%x: {before}) -> ({after}) {{ return %x : {type_.mlir} }}"
    return "\n".join(["module @xtensor {", *mesh_declarations(mesh), main, "}\n"])
