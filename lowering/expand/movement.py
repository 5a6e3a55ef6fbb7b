"""Ops that make or move elements without computing on them."""

from __future__ import annotations

from lowering.dtypes import Shape
from lowering.expand.conversion import convert
from lowering.stablehlo.builder import Builder, Term, expansion


@expansion("full")
def _full(b: Builder, value: Term, **_: object) -> Term:
    return convert(value, b.result.dtype).broadcast(b.result.shape)


@expansion("iota")
def _iota(b: Builder, axis: int, **_: object) -> Term:
    return b.iota(b.result.shape, b.result.dtype, axis)


@expansion("broadcast_to")
def _broadcast_to(b: Builder, x: Term, **_: object) -> Term:
    return x.broadcast(b.result.shape)


@expansion("reshape")
def _reshape(b: Builder, x: Term, shape: Shape) -> Term:
    return x.reshape(shape)


@expansion("transpose")
def _transpose(b: Builder, x: Term, axes: Shape) -> Term:
    return x.transpose(axes)


@expansion("flip")
def _flip(b: Builder, x: Term, axes: Shape) -> Term:
    return b.emit("reverse", [x], x.shape, x.dtype, axes=axes)


@expansion("concat")
def _concat(b: Builder, *parts: Term, axis: int) -> Term:
    return b.concat(parts, axis)


@expansion("slice")
def _slice(b: Builder, x: Term, starts: Shape, stops: Shape, steps: Shape) -> Term:
    return x.slice(starts, stops, steps)


@expansion("pad")
def _pad(b: Builder, x: Term, low: Shape, high: Shape, interior: Shape) -> Term:
    zero = b.constant(0, x.dtype)
    if x.var.type.size == 0:
        return zero.broadcast(b.result.shape)
    return b.emit("pad", [x, zero], b.result.shape, x.dtype, low=low, high=high, interior=interior)
