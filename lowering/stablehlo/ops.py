"""The ops of StableHLO that we use, and a few of our own that the passes or the printer replace."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Callable
from typing import NamedTuple

from lowering.dtypes import DType
from lowering.ir import type_rules as shapes
from lowering.ir.graph import Graph, Node
from lowering.ir.ops import Operation
from lowering.stablehlo import sharding, spelling
from lowering.stablehlo import type_rules as rules
from lowering.stablehlo.spelling import Spelling


class Flow(enum.Enum):
    """What an op does with a value that a compiler would like to leave unrounded. `enforce_ieee` follows these."""

    STARTS = enum.auto()  # its result is such a value
    PASSES = enum.auto()  # the value comes through; this is the safe choice when in doubt
    JOINS = enum.auto()  # the compiler would merge this op into the op that made the value
    ENDS = enum.auto()  # the value is rounded first


STARTS, PASSES, JOINS, ENDS = Flow


@dataclasses.dataclass(eq=False, repr=False)
class HloOp(Operation):
    """An op of StableHLO, with its traits. The flows have no default, since a wrong one would silently drop a fence."""

    product: Flow  # of a product, which the CPU's compiler would contract into an FMA
    library: Flow  # of a result of cuBLAS or cuDNN, which would take over what follows it
    spell: Spelling | None = None  # prints the op; if this is None, it is printed in MLIR's generic form
    attributes: Callable[..., str] | None = None  # prints the attributes of the generic form
    inlined: bool = False  # XLA writes this function out, so its first step could be folded or contracted
    moves: int = 0  # its result is made of the elements of this many leading operands
    shortens: bool = False  # its result is a window of its operand
    stored: bool = False  # XLA stores its result, and does not compute it again at each use


HloNode = Node[HloOp]
HloGraph = Graph[HloOp]


class CallTraits(NamedTuple):
    """What the passes may assume about a `custom_call`. They are its parameter `traits`, which is not printed."""

    reproducible: bool = False  # its results have the same bits on every machine, so reproducible mode may call it
    narrow_operands: tuple[DType, ...] = ()  # it also reads these dtypes in place of float32
    rounds_to_bfloat16: bool = False  # it can give bfloat16 in place of float32


def traits_of(call: HloNode) -> CallTraits:
    """Nothing is assumed about a call that declares no traits."""
    return call.instruction.params.get("traits", CallTraits())


def _arithmetic(name: str, product: Flow, library: Flow) -> HloOp:
    return HloOp(name, rules.same_type, product, library, spelling.same_type)


def _function(name: str) -> HloOp:
    return HloOp(name, rules.same_type, STARTS, ENDS, spelling.same_type, inlined=True)


def _movement(
    name: str, rule: shapes.TypeRule, library: Flow, spell: Spelling, moves: int = 1, shortens: bool = False
) -> HloOp:
    return HloOp(name, rules.of_one_dtype(rule, moves), PASSES, library, spell, moves=moves, shortens=shortens)


add = _arithmetic("add", JOINS, JOINS)
subtract = _arithmetic("subtract", JOINS, ENDS)
multiply = _arithmetic("multiply", STARTS, JOINS)
divide = _arithmetic("divide", ENDS, ENDS)
remainder = _arithmetic("remainder", ENDS, ENDS)
negate = _arithmetic("negate", PASSES, ENDS)
maximum = _arithmetic("maximum", PASSES, JOINS)
minimum = _arithmetic("minimum", PASSES, ENDS)
sqrt = _arithmetic("sqrt", ENDS, ENDS)
sign = _arithmetic("sign", ENDS, ENDS)
floor = _arithmetic("floor", ENDS, ENDS)
ceil = _arithmetic("ceil", ENDS, ENDS)
round_nearest_even = _arithmetic("round_nearest_even", ENDS, ENDS)
and_ = _arithmetic("and", ENDS, ENDS)
or_ = _arithmetic("or", ENDS, ENDS)
xor = _arithmetic("xor", ENDS, ENDS)
not_ = _arithmetic("not", ENDS, ENDS)
shift_left = _arithmetic("shift_left", ENDS, ENDS)
shift_right_arithmetic = _arithmetic("shift_right_arithmetic", ENDS, ENDS)
shift_right_logical = _arithmetic("shift_right_logical", ENDS, ENDS)

exponential = _function("exponential")
exponential_minus_one = _function("exponential_minus_one")
log = _function("log")
log_plus_one = _function("log_plus_one")
power = _function("power")
rsqrt = _function("rsqrt")
sine = _function("sine")
cosine = _function("cosine")
tan = _function("tan")
tanh = _function("tanh")
atan2 = _function("atan2")
erf = HloOp("erf", rules.same_type, ENDS, ENDS, spelling.erf)

abs = HloOp("abs", rules.takes_component, PASSES, ENDS, spelling.plain)
real = HloOp("real", rules.takes_component, PASSES, ENDS, spelling.plain)
imag = HloOp("imag", rules.takes_component, PASSES, ENDS, spelling.plain)
complex = HloOp("complex", rules.makes_complex, PASSES, ENDS, spelling.plain)
convert = HloOp("convert", rules.converts, PASSES, PASSES, spelling.plain)
# LLVM sees through a float's round trip as an integer, so a float that is made from bits may be a product.
bitcast_convert = HloOp("bitcast_convert", rules.bitcasts, STARTS, ENDS, spelling.plain)
compare = HloOp("compare", rules.compares, ENDS, ENDS, spelling.compare)
select = HloOp("select", rules.selects, PASSES, ENDS, spelling.plain)
iota = HloOp("iota", rules.has_no_operands, ENDS, ENDS, spelling.iota)
constant = HloOp("constant", rules.has_no_operands, ENDS, ENDS, attributes=spelling.constant)

reshape = _movement("reshape", rules.reshapes, PASSES, spelling.plain)
transpose = _movement("transpose", shapes.transposes, PASSES, spelling.with_dims)
broadcast_in_dim = _movement("broadcast_in_dim", shapes.stretches, ENDS, spelling.with_dims)
reverse = _movement("reverse", shapes.keeps_shape, ENDS, spelling.with_dims)
slice = _movement("slice", shapes.slices, PASSES, spelling.static_slice, shortens=True)
dynamic_slice = _movement("dynamic_slice", rules.reads_window, ENDS, spelling.dynamic_slice, shortens=True)
dynamic_update_slice = _movement("dynamic_update_slice", rules.writes_window, ENDS, spelling.plain, moves=2)
pad = _movement("pad", rules.pads, ENDS, spelling.pad, moves=2)
concatenate = _movement("concatenate", shapes.concatenates, ENDS, spelling.concatenate, moves=sys.maxsize)
gather = HloOp("gather", rules.of_one_dtype(rules.gathers, 1), PASSES, ENDS, attributes=spelling.gather, moves=1)
scatter = HloOp("scatter", rules.scatters, PASSES, ENDS, attributes=spelling.scatter, stored=True)

dot_general = HloOp(
    "dot_general", rules.fed_one_dtype(shapes.contracts), STARTS, STARTS, spelling.dot_general, stored=True
)
convolution = HloOp(
    "convolution", rules.fed_one_dtype(rules.keeps_rank), ENDS, STARTS, attributes=spelling.convolution, stored=True
)
reduce = HloOp("reduce", rules.of_one_dtype(shapes.reduces), PASSES, ENDS, spelling.reduce, stored=True)
variadic_reduce = HloOp("reduce", rules.reduces_each, PASSES, ENDS, attributes=spelling.variadic_reduce, stored=True)
reduce_window = HloOp("reduce_window", shapes.passes_on, ENDS, ENDS, attributes=spelling.reduce_window)
sort = HloOp("sort", rules.sorts, ENDS, ENDS, attributes=spelling.sort, stored=True)
fft = HloOp("fft", rules.keeps_rank, ENDS, ENDS, attributes=spelling.fft)
triangular_solve = HloOp(
    "triangular_solve", rules.of_one_dtype(rules.keeps_rank), ENDS, ENDS, attributes=spelling.triangular_solve
)
custom_call = HloOp("custom_call", rules.foreign, ENDS, ENDS, attributes=spelling.custom_call, stored=True)

while_ = HloOp("while", shapes.loops, STARTS, ENDS, stored=True)
case = HloOp("case", shapes.branches, STARTS, ENDS, stored=True)
optimization_barrier = HloOp("optimization_barrier", shapes.passes_on, PASSES, ENDS)
sharding_constraint = HloOp("sharding_constraint", rules.same_type, PASSES, ENDS, sharding.constraint)
propagation_barrier = HloOp("propagation_barrier", rules.same_type, PASSES, ENDS, sharding.barrier)

# Our own.
runtime_one = HloOp("runtime_one", rules.has_no_operands, ENDS, ENDS)  # a 1.0 that arrives as an argument
isolate = HloOp("isolate", rules.same_type, ENDS, ENDS, inlined=True)  # see `Term.isolated`
function = HloOp("function", rules.calls_body, STARTS, ENDS, inlined=True)  # a call of an expansion that recurs
callback = HloOp("custom_call", rules.foreign, ENDS, ENDS)  # a call of Python
