"""Loops, branches, barriers and host callbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand.indexing import read_window, write_window
from lowering.expand.native_calls import allocate
from lowering.ir import type_rules
from lowering.ir.graph import Graph
from lowering.ir.ops import TracedOp, traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_FLOPS_OF_A_SMALL_PROGRAM = 1024
_LONG_LOOP = 10**7


def _unreachable(b: Builder, *_: Term, **__: object) -> Term:
    raise AssertionError("the inline pass removes this op")


call_op, checkpoint_op, custom_op = (
    TracedOp(name, types=type_rules.calls, expand=_unreachable, inlined=True)
    for name in ("call", "checkpoint", "custom")
)
stop_gradient_op, transfer_op, copy_op, marker_op = (
    TracedOp(name, expand=_unreachable, inlined=True) for name in ("stop_gradient", "transfer", "copy", "marker")
)


@traced_op(type_rules.branches, moves=True)
def switch_op(b: Builder, index: Term, *operands: Term, graphs: Sequence[Graph]) -> list[Term]:
    types = [term.var.type for term in operands]
    regions = tuple(b.region(types, lambda *terms, graph=graph: b.splice(graph, terms)) for graph in graphs)
    return b.emit_many(hlo.case, [index, *operands], b.results, graphs=regions)


def _off_the_calling_thread(b: Builder, state: Sequence[Term]) -> Sequence[Term]:
    """XLA counts a loop's body once, and runs a program of few flops in the caller, where Ctrl-C cannot end it. So the
    state passes a branch that is never taken, and that has enough of them."""
    sizes = {n: x.size for n, x in enumerate(state) if x.size}
    if b.backend != "cpu" or b.target.partitioned or not sizes:
        return state
    one = b.emit(hlo.runtime_one, [], (), dtypes.float32)

    def costly(one: Term) -> list[Term]:
        many = (_FLOPS_OF_A_SMALL_PROGRAM,)
        return [(b.iota(many, one.dtype, 0) > one.broadcast(many)).all([0])]

    (never,) = b.case((one < 0).to(dtypes.int32), [one], lambda one: [one < 0], costly)
    smallest = min(sizes, key=sizes.__getitem__)
    x = state[smallest]
    return [*state[:smallest], b.select(never.broadcast(x.shape), int(x.literal == 0), x), *state[smallest + 1 :]]


@traced_op(type_rules.loops, moves=True)
def while_op(b: Builder, *state: Term, graphs: Sequence[Graph], groups: tuple[int, int], **_: object) -> list[Term]:
    condition, body = graphs
    constants = groups[0]
    final = b.loop(
        _off_the_calling_thread(b, state),
        lambda *terms: b.splice(condition, terms)[0],
        lambda *terms: [*terms[:constants], *b.splice(body, terms)],
    )
    return final[constants:]


def _storage_type(b: Builder, stack: TensorType) -> TensorType:
    """To write one row of bfloat16 or float8, the CPU would take the whole stack through a wider float and back."""
    as_bits = b.backend == "cpu" and (stack.dtype is dtypes.bfloat16 or stack.dtype.storage_only)
    return stack.with_element(dtypes.sized("u", stack.dtype.bits).strong) if as_bits else stack


@traced_op(type_rules.scans, moves=True)
def scan_op(
    b: Builder,
    *operands: Term,
    graphs: Sequence[Graph],
    groups: tuple[int, int, int],
    length: int,
    reverse: bool,
    stops_early: bool = False,
) -> list[Term]:
    """If it `stops_early`, its first carry is the number of steps. The other rows of its stacks are left undefined."""
    fixed, carried = groups[:2]
    first_sliced = fixed + carried
    types = b.results[carried:]
    if length == 0:
        return [*operands[fixed:first_sliced], *[allocate(b, result) for result in types]]
    stacks = [allocate(b, _storage_type(b, result)) for result in types]

    def count_steps(state: Sequence[Term]) -> Term | int:
        return state[fixed] if stops_early else length

    def step(counter: Term, *state: Term) -> list[Term]:
        position = [(count_steps(state) - 1) - counter if reverse else counter]
        sliced, stacked = state[first_sliced : len(operands)], state[len(operands) :]
        rows = [read_window(x, position, (0,), (None,)).reshape(x.shape[1:]) for x in sliced]
        results = b.splice(graphs[0], [*state[:first_sliced], *rows])
        filled = [
            write_window(y, row.bitcast(y.dtype), position, (0,), (None,)) for y, row in zip(stacked, results[carried:])
        ]
        return [counter + 1, *state[:fixed], *results[:carried], *sliced, *filled]

    start = b.constant(0, dtypes.counting_to(length))
    (start,) = _off_the_calling_thread(b, [start]) if length > _LONG_LOOP else (start,)
    _, *final = b.loop([start, *operands, *stacks], lambda counter, *state: counter < count_steps(state), step)
    stacks = [y.bitcast(result.dtype) for y, result in zip(final[len(operands) :], types)]
    return [*final[fixed:first_sliced], *stacks]


def delayed(b: Builder, terms: Sequence[Term], awaited: Sequence[Term]) -> list[Term]:
    """`terms`, behind a condition that is true only at run time, and that reads each float in `awaited`."""
    ready = b.emit(hlo.runtime_one, [], (), dtypes.float32) > 0
    for x in awaited:
        if x.size and x.dtype.kind in "fc":
            ready |= x.slice((0,) * x.ndim, (1,) * x.ndim).reshape(()).is_nan()
    return [b.select(ready.broadcast(x.shape), x, 0) for x in terms]


@traced_op(type_rules.passes_on, moves=True)
def barrier_op(b: Builder, *operands: Term, fuses: bool = False, **_: object) -> list[Term]:
    """The leading operands, once the others are ready. Unless it `fuses`, a GPU stores them."""
    count = len(b.results)
    if b.backend != "cpu" and not fuses:
        return b.emit_many(hlo.optimization_barrier, operands, [x.var.type for x in operands])[:count]
    # Some CPU compilers drop a barrier before they merge equal ops.
    return delayed(b, operands[:count], operands[count:])


@traced_op()
def embedded_op(b: Builder, data: bytes, result: TensorType) -> Term:
    stored = dtypes.uint8 if result.dtype is dtypes.bool_ else result.dtype
    return b.emit(hlo.constant, [], result.shape, stored, data=data).to(result.dtype)


@traced_op(takes_float8=True)
def callback_op(
    b: Builder, *operands: Term, function: Callable[..., object], effectful: bool, **_: object
) -> list[Term]:
    return b.emit_many(hlo.callback, operands, b.results, function=function, effectful=effectful)
