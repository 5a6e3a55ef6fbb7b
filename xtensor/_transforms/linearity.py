"""Proves that a function is linear before it is transposed.

A transpose is a tape of the function at zero, which finds the function's slope there. That is the function itself only
if it is linear: `t * t` and an iterative solver both have a slope of zero at zero. So each op that reads a tangent must
be linear in it, and nothing constant may be added to the result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from lowering import dtypes
from lowering.expand import control
from lowering.expand.composite import composite_op
from lowering.ir.checks import Requirement
from lowering.ir.graph import Graph, Literal, Var
from lowering.ir.source import Source
from xtensor._core.context import Context, as_library, current_source
from xtensor._core.op import Call, Op
from xtensor._core.tensor import wrap
from xtensor._core.values import Constant, Tracer, Value
from xtensor._ops import arithmetic, primitives
from xtensor._ops.base import LinearOp
from xtensor._ops.checks import checked, checked_op
from xtensor._ops.elementary import fma_op
from xtensor._ops.gather import scatter_op
from xtensor._ops.linear_systems import solve_op, triangular_solve_op
from xtensor._ops.ratios import ratio_op
from xtensor._ops.shapes import concat_op
from xtensor._ops.windows import update_op
from xtensor._transforms.autodiff import stand_in_op, stop_gradient_op
from xtensor._transforms.forward import Tangents, is_inexact
from xtensor._transforms.graphs import derived
from xtensor.errors import ArgumentError


class NotLinearError(ArgumentError):
    """A function must be transposed, but is not known to be linear."""


class Dependence(NamedTuple):
    """How a value depends on the arguments in which its function should be linear."""

    varies: bool  # it is computed from those arguments
    offset: bool  # it may be nonzero where they are zero
    fault: str | None = None  # the first step that is not linear, in words


ZERO = Dependence(varies=False, offset=False)
CONSTANT = Dependence(varies=False, offset=True)
LINEAR = Dependence(varies=True, offset=False)

Dependences = tuple[Dependence, ...]
_Group = Sequence[int]

# For each op, the groups of operands in which it is linear while the other operands stay fixed.
_GROUPS: dict[Op, Sequence[_Group]] = {
    primitives.add_op: [(0, 1)],
    arithmetic.subtract_op: [(0, 1)],
    arithmetic.complex_op: [(0, 1)],
    update_op: [(0, 1)],
    primitives.where_op: [(1, 2)],
    arithmetic.multiply_op: [(0,), (1,)],
    fma_op: [(0, 2), (1, 2)],
    solve_op: [(1,)],
    triangular_solve_op: [(1,)],
    primitives.full_op: [(0,)],
    arithmetic.negative_op: [(0,)],
    arithmetic.divide_op: [(0,)],
    ratio_op: [(0,)],
    arithmetic.real_op: [(0,)],
    arithmetic.imag_op: [(0,)],
    arithmetic.conj_op: [(0,)],
}
# The same for a scatter, by how it combines the tensor (operand 0) with the updates (operand 1).
_SCATTER_GROUPS: dict[str, Sequence[_Group]] = {
    "set": [(0, 1)],
    "add": [(0, 1)],
    "multiply": [(0,)],
}


def _groups(call: Call) -> Sequence[_Group]:
    op = call.record
    if op is concat_op:
        return [range(len(call.operands))]
    if op is scatter_op:
        return _SCATTER_GROUPS.get(call.params["combine"], [])
    if isinstance(op, LinearOp):
        return [(0,)]
    if isinstance(op, primitives.Bilinear):
        return [(0,), (1,)]
    return _GROUPS.get(op, [])


def joined(parts: Sequence[Dependence]) -> Dependence:
    """Returns the dependence of a sum of the parts, or of a choice among them."""
    faults = [part.fault for part in parts if part.fault]
    return Dependence(
        varies=any(part.varies for part in parts),
        offset=any(part.offset for part in parts),
        fault=faults[0] if faults else None,
    )


def spoiled(operands: Sequence[Dependence], fault: str) -> Dependence:
    """Returns the dependence of a function of the operands that is not linear. `fault` names that function."""
    together = joined(operands)
    if not together.varies:
        return CONSTANT
    return Dependence(varies=True, offset=True, fault=together.fault or fault)


def _at(what: str, source: Source | None) -> str:
    return what if source is None else f"{what} at {source}"


def _of_plain_op(call: Call, operands: Dependences, source: Source | None) -> Dependence:
    varying = {n for n, operand in enumerate(operands) if operand.varies}
    groups = [group for group in _groups(call) if varying <= set(group)]
    rounds_to_integers = not all(map(is_inexact, call.results))
    if groups and not (varying and rounds_to_integers):
        candidates = [joined([operands[n] for n in group]) for group in groups]
        # A product is zero if either factor is, so a group without an offset decides.
        return min(candidates, key=lambda candidate: candidate.offset)
    if call.record is stop_gradient_op and not varying:
        return operands[0]
    return spoiled(operands, _at(call.op.name, source) if varying else "")


def _of_branches(call: Call, operands: Dependences) -> Dependences:
    index = operands[0]
    given = operands[1:]
    if index.varies:  # An integer is never linear, so it has a fault already.
        return (index,) * len(call.results)
    found = [of_graph(graph, given) for graph in call.subgraphs]
    return tuple([joined(results) for results in zip(*found)])


def _of_loop(call: Call, operands: Dependences, source: Source | None) -> Dependences:
    fixed, carried, _ = call.groups
    *conditions, body = call.subgraphs
    carry = operands[fixed : fixed + carried]
    while True:
        inputs = (*operands[:fixed], *carry, *operands[fixed + carried :])
        outputs = of_graph(body, inputs)
        grown = tuple([joined(pair) for pair in zip(carry, outputs)])
        if grown == carry:
            break
        carry = grown
    for condition in conditions:
        if of_graph(condition, inputs)[0].varies:
            return (spoiled([LINEAR], _at("the condition of the loop", source)),) * carried
        if call.params["max_steps"] is None:
            fault = _at("the loop without max_steps", source)
            return tuple([spoiled([each], fault) if each.varies else each for each in carry])
    return (*carry, *outputs[carried:])


def _of_call(call: Call, operands: Dependences, source: Source | None) -> Dependences:
    """Returns the dependence of each result of one op."""
    op = call.op
    if op is control.switch_op:
        return _of_branches(call, operands)
    if op in (control.scan_op, control.while_op):
        return _of_loop(call, operands, source)
    if op is control.custom_op:
        declared = call.params["rule"].dependences(operands[call.params["captured"] :])
        if declared is not None:
            return tuple(declared)
    if call.subgraphs:
        return of_graph(call.subgraphs[0], operands)
    if op in (control.barrier_op, control.marker_op, composite_op) or call.record in (checked_op, stand_in_op):
        return operands[: len(call.results)]
    return (_of_plain_op(call, operands, source),) * len(call.results)


@derived
def of_graph(graph: Graph, inputs: Dependences) -> Dependences:
    """Returns the dependence of each output of `graph`."""
    known = dict(zip(graph.inputs, inputs, strict=True))

    def read(var: Var) -> Dependence:
        if isinstance(var, Literal):
            return ZERO if var.value == 0 else CONSTANT
        return ZERO if var.type.dtype is dtypes.float0 else known[var]

    for node in graph.nodes:
        operands = tuple(map(read, node.inputs))
        known.update(zip(node.outputs, _of_call(cast(Call, node.instruction), operands, node.source)))
    return tuple(map(read, graph.outputs))


class _Varying(Tracer):
    """A value that is computed from a tangent. Python cannot read it, since it would only see the tape's zeros."""

    __slots__ = ("dependence", "inner")

    def __init__(self, context: Linearity, inner: Value, dependence: Dependence) -> None:
        self.context = context
        self.spec = self.type = inner.type
        self.inner = inner
        self.dependence = dependence

    def origin(self) -> str:
        return f"computed from the tangent in {self.context.description}, which is being transposed."


class Demand(NamedTuple):
    """Why a function must be linear, for the error if it is not."""

    name: str  # of the function that the user called
    subject: str  # the function that is transposed
    fix: str

    def refusal(self, fault: str) -> NotLinearError:
        return NotLinearError(
            f"[{self.name}] This derivative needs the transpose of {self.subject}, which is not known to be linear: "
            f"its argument reaches {fault}. {self.fix}"
        )

    def require_zero(self, value: Value) -> None:
        """Adds a run-time check of a result at zero, to which a constant may have been added."""
        problem = f"This derivative needs the transpose of {self.subject}, which is not linear: it maps zero to {{}}"
        with as_library():
            size = abs(stop_gradient_op(wrap(value)))
            requirement = Requirement(self.name, "ArgumentError", problem, self.fix)
            checked(size, requirement, size == 0, effectful=True)


class Linearity(Context):
    """Runs every op as it is, and follows how each result depends on the arguments."""

    __slots__ = ("_zeros", "demand")

    def __init__(self, demand: Demand) -> None:
        super().__init__(demand.name)
        self.demand = demand
        self._zeros: set[Value] = set()

    def arguments(self, zeros: Tangents) -> Tangents:
        return [None if zero is None else _Varying(self, zero, LINEAR) for zero in zeros]

    def owns(self, value: Value) -> bool:
        return type(value) is _Varying and value.context is self

    def inner(self, value: Value) -> Value:
        return value.inner if type(value) is _Varying and value.context is self else value

    def _dependence_of(self, value: Value) -> Dependence:
        if type(value) is _Varying and value.context is self:
            return value.dependence
        is_zero = value.number == 0 if isinstance(value, Constant) else value in self._zeros
        return ZERO if is_zero else CONSTANT

    def apply(self, call: Call, operands: Sequence[Value]) -> Sequence[Value]:
        given = tuple(map(self._dependence_of, operands))
        if not call.subgraphs and given.count(CONSTANT) == len(given):
            return self.pass_on(call, operands)
        results = self.pass_on(call, list(map(self.inner, operands)))
        marked: list[Value] = []
        for result, dependence in zip(results, _of_call(call, given, current_source())):
            if dependence == ZERO:
                self._zeros.add(result)
            marked.append(_Varying(self, result, dependence) if dependence.varies else result)
        return marked

    def proved(self, results: Tangents) -> Tangents:
        """Returns the results for use after this context has ended. Raises unless they are linear in the arguments."""
        for result in results:
            if result is None or not is_inexact(result.type):
                continue
            dependence = self._dependence_of(result)
            if dependence.fault:
                raise self.demand.refusal(dependence.fault)
            if dependence.offset:
                self.demand.require_zero(self.inner(result))
        return [None if result is None else self.inner(result) for result in results]
