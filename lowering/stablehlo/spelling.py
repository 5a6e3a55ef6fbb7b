"""The spelling of each StableHLO op that has no regions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from lowering.ir.graph import Node

# A spelling takes the node and its operands' names, and gives the text after `%result = stablehlo.`.
Spelling = Callable[[Node, Sequence[str]], str]


def signature(node: Node) -> str:
    inputs = ", ".join([var.type.mlir for var in node.inputs])
    outputs = ", ".join([var.type.mlir for var in node.outputs])
    return f"({inputs}) -> {outputs}" if len(node.outputs) == 1 else f"({inputs}) -> ({outputs})"


def row_major(rank: int) -> list[int]:
    return list(range(rank))[::-1]


def layouts(orders: Iterable[list[int]]) -> str:
    """The layouts of a custom call's operands or results. Each order lists the axes from minor to major."""
    spelled = [
        f"dense<{order[0] if len(order) == 1 else order or ''}> : tensor<{len(order)}xindex>" for order in orders
    ]
    return f"[{', '.join(spelled)}]"


def _same_type(node: Node, operands: Sequence[str]) -> str:
    return f"{node.instruction.op} {', '.join(operands)} : {node.outputs[0].type.mlir}"


def _with(attributes: Callable[..., str]) -> Spelling:
    """An op whose operands are followed by attributes, which are made from its parameters."""

    def spell(node: Node, operands: Sequence[str]) -> str:
        instruction = node.instruction
        return f"{instruction.op} {', '.join(operands)}{attributes(**instruction.params)} : {signature(node)}"

    return spell


def _dot_attributes(contract: Sequence[Sequence[int]], batch: Sequence[Sequence[int]], full_precision: bool) -> str:
    batching = f", batching_dims = {list(batch[0])} x {list(batch[1])}" if batch[0] else ""
    precision = ", precision = [HIGHEST, HIGHEST]" if full_precision else ""
    return f"{batching}, contracting_dims = {list(contract[0])} x {list(contract[1])}{precision}"


def _slice_attributes(starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> str:
    return f" [{', '.join(f'{a}:{b}:{step}' for a, b, step in zip(starts, stops, steps))}]"


def _compare(node: Node, operands: Sequence[str]) -> str:
    return f"compare {node.instruction.params['direction']}, {', '.join(operands)} : {signature(node)}"


def _reduce(node: Node, operands: Sequence[str]) -> str:
    params = node.instruction.params
    return (
        f"reduce({operands[0]} init: {operands[1]}) applies stablehlo.{params['combiner']} "
        f"across dimensions = {list(params['axes'])} : {signature(node)}"
    )


def _dynamic_slice(node: Node, operands: Sequence[str]) -> str:
    sizes = list(node.outputs[0].type.shape)
    return f"dynamic_slice {', '.join(operands)}, sizes = {sizes} : {signature(node)}"


def _erf(node: Node, operands: Sequence[str]) -> str:
    """XLA has this function and StableHLO has not, so it travels as a custom call that XLA unwraps."""
    attributes = "{mhlo.attributes = {}, mhlo.version = 1 : i64}"
    return f"custom_call @mhlo.erf({operands[0]}) {attributes} : {signature(node)}"


def _iota(node: Node, operands: Sequence[str]) -> str:
    return f"iota dim = {node.instruction.params['axis']} : {node.outputs[0].type.mlir}"


_SAME_TYPE_OPS = (
    *("add", "subtract", "multiply", "divide", "remainder", "negate", "maximum", "minimum", "sign"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *(
        "floor",
        "ceil",
        "round_nearest_even",
        "sqrt",
        "rsqrt",
        "power",
        "exponential",
        "exponential_minus_one",
    ),
    *("log", "log_plus_one", "sine", "cosine", "tan", "tanh", "atan2"),
)
_PLAIN_OPS = (
    "abs",
    "real",
    "imag",
    "complex",
    "convert",
    "bitcast_convert",
    "select",
    "reshape",
    "dynamic_update_slice",
)

SPELLINGS: dict[str, Spelling] = {
    **dict.fromkeys(_SAME_TYPE_OPS, _same_type),
    **dict.fromkeys(_PLAIN_OPS, _with(str)),
    **dict.fromkeys(("broadcast_in_dim", "transpose", "reverse"), _with(lambda axes: f", dims = {list(axes)}")),
    "concatenate": _with(lambda axis: f", dim = {axis}"),
    "pad": _with(lambda low, high, interior: f", low = {list(low)}, high = {list(high)}, interior = {list(interior)}"),
    "slice": _with(_slice_attributes),
    "dot_general": _with(_dot_attributes),
    "compare": _compare,
    "reduce": _reduce,
    "dynamic_slice": _dynamic_slice,
    "iota": _iota,
    "erf": _erf,
}
