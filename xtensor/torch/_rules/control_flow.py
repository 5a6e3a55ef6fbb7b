"""`torch.cond`, `while_loop` and their kin, whose bodies are graphs of their own.

One whose shapes depend on data runs eagerly, and then Python makes its choices.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import GraphModule

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._nodes import depends_on_data
from xtensor.torch._rules.operands import cast
from xtensor.torch._rules.table import AtenCall, NodeValue, Operand, rule

Values = Sequence[NodeValue]


def _run(call: AtenCall, graph: GraphModule, arguments: Values, step: Tensor | int = 0) -> list[NodeValue]:
    """Each step of a loop draws other random numbers."""
    return call.run_graph(graph, arguments, None if call.random_key is None else xt.random.fold_in(call.key, step))


def _truth(condition: NodeValue) -> Tensor:
    assert isinstance(condition, Tensor | bool | int)
    return cast(condition, xt.bool_).reshape(())


@rule("higher_order::cond")
def _branch(
    call: AtenCall, condition: Operand, if_true: GraphModule, if_false: GraphModule, operands: Values
) -> Values:
    if not isinstance(condition, Tensor) or depends_on_data(call.node):
        return _run(call, if_true if condition else if_false, operands)
    return xt.cond(_truth(condition), lambda: _run(call, if_true, operands), lambda: _run(call, if_false, operands))


@rule("higher_order::while_loop")
def _loop(call: AtenCall, test: GraphModule, body: GraphModule, state: Values, others: Values) -> Values:
    def goes_on(counted: tuple[Tensor, Values]) -> Tensor:
        step, state = counted
        return _truth(_run(call, test, [*state, *others], 2 * step)[0])

    def advance(counted: tuple[Tensor, Values]) -> tuple[Tensor, Values]:
        step, state = counted
        return step + 1, _run(call, body, [*state, *others], 2 * step + 1)

    counted: tuple[Tensor, Values] = cast(0, xt.uint32), list(state)
    if not depends_on_data(call.node):
        return xt.while_loop(goes_on, advance, counted)[1]
    while goes_on(counted):
        counted = advance(counted)
    return counted[1]


@rule("higher_order::while_loop_stack_output")
def _loop_with_history(call: AtenCall, test: GraphModule, body: GraphModule, state: Values, others: Values) -> Values:
    """For the gradient, it gives the state after each step. With no step, that is the first state."""
    history: list[Values] = []
    while _truth(_run(call, test, [*state, *others], 2 * len(history))[0]):
        state = _run(call, body, [*state, *others], 2 * len(history) + 1)
        history.append(state)
    return [xt.stack(each) for each in zip(*history or [state])]


def _steps(rows: Sequence[Tensor]) -> Tensor:
    return xt.arange(rows[0].shape[0], dtype=xt.uint32)


@rule("higher_order::scan")
def _scan(call: AtenCall, body: GraphModule, state: Values, rows: Sequence[Tensor], others: Values) -> Values:
    def advance(state: Values, counted: tuple[Tensor, Values]) -> tuple[Values, Values]:
        step, row = counted
        results = _run(call, body, [*state, *row, *others], step)
        return results[: len(state)], results[len(state) :]

    last, stacked = xt.scan(advance, list(state), (_steps(rows), list(rows)))
    return [*last, *stacked]


@rule("higher_order::map_impl")
def _map(call: AtenCall, body: GraphModule, rows: Sequence[Tensor], others: Values) -> Values:
    return _scan(call, body, [], rows, others)


@rule("higher_order::invoke_subgraph")
def _region(call: AtenCall, body: GraphModule, name: str, *operands: NodeValue) -> Values:
    return _run(call, body, operands)


@rule("higher_order::with_effects", keeps_traced_types=False)
def _in_order(call: AtenCall, token: Tensor, op: object, *args: object, **kwargs: object) -> Values:
    """PyTorch passes an empty tensor from each op that has an effect to the next, to keep them in order."""
    assert isinstance(call.traced, Sequence)
    return token, call.delegate(op, call.traced[1], *args, **kwargs)
