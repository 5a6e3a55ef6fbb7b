"""How StableHLO's ops, attributes and constants are printed."""

from __future__ import annotations

import functools
import operator
import string
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import DType, Shape
from lowering.ir.graph import Node, Var
from lowering.ir.type_rules import AxesOfEach

# Takes the node and its operands' names, and gives the text after `%result = `.
Spelling = Callable[[Node[Any], Sequence[str]], str]
_PaddingWidths = Sequence[tuple[int, int]]  # before and after each axis
_spell_type = operator.attrgetter("type.mlir")


def signature(node: Node[Any]) -> str:
    inputs = ", ".join(map(_spell_type, node.inputs))
    if len(node.outputs) == 1:
        return f"({inputs}) -> {node.outputs[0].type.mlir}"
    return f"({inputs}) -> ({', '.join(map(_spell_type, node.outputs))})"


@functools.cache
def row_major(rank: int) -> Shape:
    """A layout lists the axes from minor to major."""
    return tuple(range(rank))[::-1]


def spell_constant(value: Any, dtype: DType) -> str:
    """Floats are printed as bits, so that nothing is rounded again."""
    if dtype.kind == "b":
        return "true" if value else "false"
    if dtype.kind == "c":
        part = dtype.component
        return f"({spell_constant(value.real, part)}, {spell_constant(value.imag, part)})"
    if dtype.kind == "f":
        bits = int.from_bytes(np.array(value, dtype.dtype).tobytes(), sys.byteorder)
        return f"0x{bits:0{dtype.bits // 4}X}"
    return str(int(value))


def same_type(node: Node[Any], operands: Sequence[str]) -> str:
    return f"stablehlo.{node.instruction.op.name} {', '.join(operands)} : {node.outputs[0].type.mlir}"


def followed_by(attributes: Callable[..., str]) -> Spelling:
    """An op whose operands are followed by attributes, which are made from its parameters."""
    remembered = functools.lru_cache(maxsize=1024)(attributes)

    def spell(node: Node[Any], operands: Sequence[str]) -> str:
        name = node.instruction.op.name
        params = node.instruction.params
        return f"stablehlo.{name} {', '.join(operands)}{remembered(**params)} : {signature(node)}"

    return spell


plain = followed_by(lambda: "")
with_dims = followed_by(lambda axes: f", dims = {list(axes)}")
concatenate = followed_by(lambda axis: f", dim = {axis}")
dynamic_slice = followed_by(lambda sizes: f", sizes = {list(sizes)}")


@followed_by
def pad(low: Shape, high: Shape, interior: Shape) -> str:
    return f", low = {list(low)}, high = {list(high)}, interior = {list(interior)}"


@followed_by
def dot_general(contract: AxesOfEach, batch: AxesOfEach, full_precision: bool) -> str:
    batching = f", batching_dims = {list(batch[0])} x {list(batch[1])}" if batch[0] else ""
    precision = ", precision = [HIGHEST, HIGHEST]" if full_precision else ""
    return f"{batching}, contracting_dims = {list(contract[0])} x {list(contract[1])}{precision}"


@followed_by
def static_slice(starts: Shape, stops: Shape, steps: Shape) -> str:
    ranges = [f"{start}:{stop}:{step}" for start, stop, step in zip(starts, stops, steps)]
    return f" [{', '.join(ranges)}]"


def compare(node: Node[Any], operands: Sequence[str]) -> str:
    return f"stablehlo.compare {node.instruction.params['direction']}, {', '.join(operands)} : {signature(node)}"


def reduce(node: Node[Any], operands: Sequence[str]) -> str:
    params = node.instruction.params
    return (
        f"stablehlo.reduce({operands[0]} init: {operands[1]}) applies stablehlo.{params['combiner'].name} "
        f"across dimensions = {list(params['axes'])} : {signature(node)}"
    )


def erf(node: Node[Any], operands: Sequence[str]) -> str:
    """XLA has this function and StableHLO has not, so it travels as a custom call that XLA unwraps."""
    attributes = "{mhlo.attributes = {}, mhlo.version = 1 : i64}"
    return f"stablehlo.custom_call @mhlo.erf({operands[0]}) {attributes} : {signature(node)}"


def iota(node: Node[Any], operands: Sequence[str]) -> str:
    return f"stablehlo.iota dim = {node.instruction.params['axis']} : {node.outputs[0].type.mlir}"


# The rest are printed in MLIR's generic form. Each function takes the node and its parameters, and gives attributes.


def _array(numbers: Iterable[int]) -> str:
    return f"array<i64: {', '.join(map(str, numbers))}>"


def _padding(widths: _PaddingWidths) -> str:
    rows = [list(pair) for pair in widths]
    return f"padding = dense<{rows}> : tensor<{len(rows)}x2xi64>"


Attribute = bool | int | str | np.integer | np.floating
Attributes = tuple[tuple[str, Attribute], ...]
# Any other byte of a string is escaped, so that a later search of the program's text cannot match a user's string.
_PLAIN_BYTES = frozenset((string.ascii_letters + string.digits + "_").encode())


def _escaped(byte: int) -> str:
    return chr(byte) if byte in _PLAIN_BYTES else f"\\{byte:02X}"


def _scalar(value: object) -> str:
    if isinstance(value, str):
        return '"' + "".join(map(_escaped, value.encode(errors="replace"))) + '"'
    if isinstance(value, np.integer):
        prefix = "ui" if value.dtype.kind == "u" else "i"
        return f"{value} : {prefix}{8 * value.itemsize}"
    if isinstance(value, np.floating):  # by its bits, since MLIR has no word for an infinity
        bits = int(value.view(f"u{value.itemsize}"))
        hex_digits = 2 * value.itemsize
        return f"0x{bits:0{hex_digits}X} : f{8 * value.itemsize}"
    return str(value).lower()


def constant(node: Node[Any], data: bytes) -> str:
    return f'value = dense<"0x{data.hex()}"> : {node.outputs[0].type.mlir}'


def sort(node: Node[Any], axis: int, stable: bool, **_: object) -> str:
    return f"dimension = {axis} : i64, is_stable = {_scalar(stable)}"


def variadic_reduce(node: Node[Any], axes: Shape, **_: object) -> str:
    return f"dimensions = {_array(axes)}"


def reduce_window(node: Node[Any], window: Shape, padding: _PaddingWidths, **_: object) -> str:
    return f"window_dimensions = {_array(window)}, {_padding(padding)}"


def fft(node: Node[Any], kind: str, lengths: Shape) -> str:
    return f"fft_type = #stablehlo<fft_type {kind.upper()}>, fft_length = {_array(lengths)}"


def triangular_solve(node: Node[Any], lower: bool, unit: bool, transposed: bool) -> str:
    return (
        f"left_side = true, lower = {_scalar(lower)}, unit_diagonal = {_scalar(unit)}, "
        f"transpose_a = #stablehlo<transpose {'TRANSPOSE' if transposed else 'NO_TRANSPOSE'}>"
    )


def gather(node: Node[Any], axes: Shape, batch: int, kept: Shape, index_axis: int) -> str:
    """`kept` says where the result has the operand's axes that are neither indexed nor batched."""
    sizes = [1 if axis < batch or axis in axes else n for axis, n in enumerate(node.inputs[0].type.shape)]
    return (
        f"dimension_numbers = #stablehlo.gather<offset_dims = {list(kept)}, collapsed_slice_dims = {sorted(axes)}, "
        f"operand_batching_dims = {list(range(batch))}, start_indices_batching_dims = {list(range(batch))}, "
        f"start_index_map = {list(axes)}, index_vector_dim = {index_axis}>, slice_sizes = {_array(sizes)}"
    )


def scatter(node: Node[Any], axes: Shape, batch: int, unique: bool, **_: object) -> str:
    rank = node.inputs[1].type.ndim - 1
    return (
        f"scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = "
        f"{list(range(rank, node.inputs[2].type.ndim))}, inserted_window_dims = {sorted(axes)}, "
        f"input_batching_dims = {list(range(batch))}, scatter_indices_batching_dims = {list(range(batch))}, "
        f"scatter_dims_to_operand_dims = {list(axes)}, index_vector_dim = {rank}>, unique_indices = {_scalar(unique)}"
    )


def convolution(
    node: Node[Any],
    labels: Sequence[str],
    padding: _PaddingWidths,
    feature_groups: int,
    batch_groups: int,
    full_precision: bool,
    **steps: Shape,
) -> str:
    """`labels` names the axes of both operands and of the result. A star stands for the spatial axes."""
    spatial = ",".join(map(str, range(len(padding))))
    x, w, result = (",".join(each).replace("*", spatial) for each in labels)
    precision = f"#stablehlo<precision {'HIGHEST' if full_precision else 'DEFAULT'}>"
    parts = [
        f"dimension_numbers = #stablehlo.conv<[{x}]x[{w}]->[{result}]>",
        _padding(padding),
        *[f"{name} = {_array(values)}" for name, values in steps.items()],
        f"feature_group_count = {feature_groups} : i64",
        f"batch_group_count = {batch_groups} : i64",
        f"precision_config = [{precision}, {precision}]",
    ]
    return ", ".join(parts)


@functools.lru_cache(maxsize=256)
def _layout(order: Shape) -> str:
    """MLIR prints brackets only around two or more axes."""
    axes = ", ".join(map(str, order))
    if len(order) > 1:
        axes = f"[{axes}]"
    return f"dense<{axes}> : tensor<{len(order)}xindex>"


def layouts(node: Node[Any], operand_layouts: Sequence[Shape] = (), result_layouts: Sequence[Shape] = ()) -> str:
    """The layouts of a custom call's operands and results. They are row-major unless they are given."""

    def spelled(orders: Sequence[Shape], variables: Sequence[Var]) -> str:
        if not orders:
            orders = [row_major(var.type.ndim) for var in variables]
        return ", ".join(map(_layout, orders))

    operands = spelled(operand_layouts, node.inputs)
    results = spelled(result_layouts, node.outputs)
    return f"operand_layouts = [{operands}], result_layouts = [{results}]"


def custom_call(
    node: Node[Any],
    target: str,
    config: str | Attributes = (),
    overwrites: int | None = None,
    traits: object = None,
    **orders: Sequence[Shape],
) -> str:
    """A `config` that is text is for XLA's older interface. The first result reuses the operand at `overwrites`.

    `traits` is only for the passes.
    """
    if isinstance(config, str):
        version = 2
        settings = '"' + config.replace('"', "\\22") + '"'
    else:
        version = 4
        settings = "{" + ", ".join(f"{name} = {_scalar(value)}" for name, value in config) + "}"
    parts = [f'call_target_name = "{target}", api_version = {version} : i32, backend_config = {settings}']
    if node.inputs:
        parts.append(layouts(node, **orders))
    if overwrites is not None:
        first_result = "0" if len(node.outputs) > 1 else ""  # a single result is not in a tuple
        parts.append(
            f"output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = "
            f"[{first_result}], operand_index = {overwrites}, operand_tuple_indices = []>]"
        )
    return ", ".join(parts)
