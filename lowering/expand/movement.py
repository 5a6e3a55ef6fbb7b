"""Ops that make or move elements without computing on them."""

from __future__ import annotations

from lowering.dtypes import Shape
from lowering.expand.conversion import convert
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term


@traced_op(moves=True, keeps_bounds=True)
def full_op(b: Builder, value: Term, **_: object) -> Term:
    return convert(value, b.result.dtype).broadcast(b.result.shape)


@traced_op()
def iota_op(b: Builder, axis: int, **_: object) -> Term:
    return b.iota(b.result.shape, b.result.dtype, axis)


@traced_op(type_rules.stretches, moves=True, keeps_bounds=True)
def broadcast_to_op(b: Builder, x: Term, **_: object) -> Term:
    return x.broadcast(b.result.shape)


@traced_op(moves=True, keeps_bounds=True)
def reshape_op(b: Builder, x: Term, shape: Shape) -> Term:
    return x.reshape(shape)


@traced_op(type_rules.transposes, moves=True, keeps_bounds=True)
def transpose_op(b: Builder, x: Term, axes: Shape) -> Term:
    return x.transpose(axes)


@traced_op(moves=True, keeps_bounds=True)
def flip_op(b: Builder, x: Term, axes: Shape) -> Term:
    return b.emit(hlo.reverse, [x], x.shape, x.dtype, axes=axes)


@traced_op(type_rules.concatenates, moves=True)
def concat_op(b: Builder, *parts: Term, axis: int) -> Term:
    return b.concat(parts, axis)


@traced_op(type_rules.slices, moves=True, keeps_bounds=True)
def slice_op(b: Builder, x: Term, starts: Shape, stops: Shape, steps: Shape) -> Term:
    return x.slice(starts, stops, steps)


@traced_op(takes_float8=True)
def pad_op(b: Builder, x: Term, low: Shape, high: Shape, interior: Shape) -> Term:
    zero = b.constant(0, x.dtype)
    if x.size == 0:
        return zero.broadcast(b.result.shape)
    return b.emit(hlo.pad, [x, zero], b.result.shape, x.dtype, low=low, high=high, interior=interior)
