"""Assembles the module: the signature of `main`, regions, constants and host callbacks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.ir.graph import Literal, Node, Var
from lowering.stablehlo import ops as hlo
from lowering.stablehlo import sharding
from lowering.stablehlo.ops import HloGraph, HloNode
from lowering.stablehlo.spelling import layouts, signature, spell_constant
from lowering.stablehlo.subnormals import handler_on_every_device, handler_on_one_device
from lowering.target import Partitioning

_ONE = "%one"  # the argument that holds the run-time 1.0
ONE_TYPE = tensor_type((), dtypes.float32.strong)


class PrintedModule(NamedTuple):
    text: str
    takes_one: bool  # `main` has a last argument, which must be a float32 1.0
    callbacks: tuple[Callable[..., Any], ...]


def emit_module(
    graph: HloGraph,
    backend: str,
    aliases: Mapping[int, int],
    keep_subnormals: bool,
    partitioning: Partitioning | None = None,
) -> PrintedModule:
    """`aliases` maps each donated argument to the result that reuses its memory."""
    calls = [node.instruction for node in graph.walk() if node.instruction.op is hlo.function]
    bodies = dict.fromkeys(call.params["body"] for call in calls)
    takes_one = any(map(_reads_one, [graph, *bodies]))
    types = graph.input_types + [ONE_TYPE] * takes_one
    names = [f"%arg{n}" for n in range(len(graph.inputs))] + [_ONE] * takes_one
    attributes = [[f"tf.aliasing_output = {aliases[n]} : i32"] if n in aliases else [] for n in range(len(types))]
    result_attributes: list[list[str]] = [[] for _ in graph.outputs]
    meshes: list[str] = []
    if partitioning is None:
        prologue = handler_on_one_device()
    else:
        meshes = sharding.mesh_declarations(partitioning.mesh)
        prologue = handler_on_every_device(sharding.MESH, [name for name, _ in partitioning.mesh])
        for listed, type_, split in zip(attributes, types, [*partitioning.arguments, None]):
            listed.append(sharding.split_attribute(split or (), type_))
        for listed, type_, split in zip(result_attributes, graph.output_types, partitioning.results):
            if split is not None:
                listed.append(sharding.split_attribute(split, type_))

    printer = _Printer(backend, partitioning is not None)
    for body in bodies:
        printer.function(body)
    functions, printer.lines = printer.lines, []
    if keep_subnormals:
        printer.lines += ["    " + line for line in prologue]
    printer.block(graph, names, "    ", "return")
    declared = ", ".join(f"{name}: {typed}" for name, typed in zip(names, map(_annotated, types, attributes)))
    results = ", ".join(map(_annotated, graph.output_types, result_attributes))
    lines = [
        "module @xtensor {",
        *meshes,
        *functions,
        f"  func.func public @main({declared}) -> ({results}) {{",
        *printer.lines,
        "  }",
        "}\n",
    ]
    return PrintedModule("\n".join(lines), takes_one, tuple(printer.callbacks))


def _reads_one(graph: HloGraph) -> bool:
    return any(node.instruction.op is hlo.runtime_one for node in graph.walk())


def _annotated(type_: TensorType, attributes: Sequence[str]) -> str:
    return f"{type_.mlir} {{{', '.join(attributes)}}}" if attributes else type_.mlir


class _Names(dict[Var, str]):
    """The name of each value in a block. A literal is defined when it is first used."""

    def __init__(self, define: Callable[[Literal], str]) -> None:
        self.define = define

    def __missing__(self, var: Var) -> str:
        assert isinstance(var, Literal), "a value is used before it is defined"
        return self.define(var)


class _Printer:
    def __init__(self, backend: str, partitioned: bool) -> None:
        self.partitioned = partitioned
        self.backend = backend
        self.lines: list[str] = []
        self.callbacks: list[Callable[..., Any]] = []
        self.numbers = itertools.count()
        self.indent = ""
        self.filled: dict[Any, str] = {}  # the constants that the current block has defined
        self.callees: dict[HloGraph, tuple[str, str]] = {}  # the text before and after a call's operand

    def function(self, body: HloGraph) -> None:
        """Defines a function of one tensor, and of the run-time 1.0 if it reads that."""
        name, (taken,), (given,) = f"@function{len(self.callees)}", body.input_types, body.output_types
        one, one_type = (f", {_ONE}", f", {ONE_TYPE.mlir}") if _reads_one(body) else ("", "")
        declared = f"%x: {taken.mlir}" + (f", {_ONE}: {ONE_TYPE.mlir}" if one else "")
        self.lines.append(f"  func.func private {name}({declared}) -> {given.mlir} {{")
        self.block(body, ["%x"], "    ", "return")
        self.lines.append("  }")
        self.callees[body] = f"func.call {name}(", f"{one}) : ({taken.mlir}{one_type}) -> {given.mlir}"

    def block(self, graph: HloGraph, arguments: Sequence[str], indent: str, terminator: str) -> None:
        outer = self.indent, self.filled
        self.indent, self.filled = indent, {}
        names = _Names(self.literal)
        names.update(zip(graph.inputs, arguments))
        name_of = names.__getitem__
        for node in graph.nodes:
            op = node.instruction.op
            operands = [*map(name_of, node.inputs)]
            if op.spell is not None:
                names[node.outputs[0]] = self.define(op.spell(node, operands))
            elif op is hlo.runtime_one:
                names[node.outputs[0]] = self.runtime_one(node.outputs[0].type)
            elif op is hlo.function:
                before, after = self.callees[node.instruction.params["body"]]
                names[node.outputs[0]] = self.define(before + operands[0] + after)
            else:
                names.update(zip(node.outputs, self.generic(node, operands)))
        returned = f" {', '.join(map(name_of, graph.outputs))} : {', '.join(var.type.mlir for var in graph.outputs)}"
        self.lines.append(indent + terminator + returned * bool(graph.outputs))
        self.indent, self.filled = outer

    def define(self, text: str) -> str:
        name = f"%{next(self.numbers)}"
        self.lines.append(f"{self.indent}{name} = {text}")
        return name

    def define_once(self, text: str) -> str:
        if text not in self.filled:
            self.filled[text] = self.define("stablehlo." + text)
        return self.filled[text]

    def fill(self, scalar: str, result: TensorType) -> str:
        if not result.shape:
            return scalar
        types = f"(tensor<{result.dtype.mlir}>) -> {result.mlir}"
        return self.define_once(f"broadcast_in_dim {scalar}, dims = [] : {types}")

    def literal(self, var: Literal) -> str:
        key = var.key
        if key not in self.filled:
            dtype = var.type.dtype
            scalar = self.define_once(f"constant dense<{spell_constant(var.value, dtype)}> : tensor<{dtype.mlir}>")
            self.filled[key] = self.fill(scalar, var.type)
        return self.filled[key]

    def runtime_one(self, result: TensorType) -> str:
        one = _ONE
        if result.dtype is not ONE_TYPE.dtype:
            one = self.define_once(f"convert {one} : ({ONE_TYPE.mlir}) -> tensor<{result.dtype.mlir}>")
        return self.fill(one, result)

    def generic(self, node: HloNode, operands: list[str]) -> list[str]:
        instruction = node.instruction
        op, types, captured = instruction.op, signature(node), None
        attributes = op.attributes(node, **instruction.params) if op.attributes else ""
        if op is hlo.callback:
            attributes = self.callback_attributes(node)
            if self.partitioned:
                attributes += ", " + sharding.on_first_device(len(node.outputs))
        elif op is hlo.case:  # its regions take no arguments; they read the enclosing block's values
            operands, captured = operands[:1], operands[1:]
            types = signature(Node(instruction, node.inputs[:1], node.outputs, None))
        name, count = f"%{next(self.numbers)}", len(node.outputs)
        bound = "" if count == 0 else f"{name} = " if count == 1 else f"{name}:{count} = "
        line = f'{self.indent}{bound}"stablehlo.{op}"({", ".join(operands)})'
        for index, region in enumerate(instruction.subgraphs):
            self.lines.append(line + (", {" if index else " ({"))
            self.region(region, captured)
            line = self.indent + "}"
        closing = ")" if instruction.subgraphs else ""
        self.lines.append(f"{line}{closing} {{{attributes}}} : {types}" if attributes else f"{line}{closing} : {types}")
        return [name] if count == 1 else [f"{name}#{index}" for index in range(count)]

    def region(self, graph: HloGraph, captured: list[str] | None) -> None:
        arguments = captured if captured is not None else [f"%{next(self.numbers)}" for _ in graph.inputs]
        if captured is None:
            declared = ", ".join(f"{name}: {var.type.mlir}" for name, var in zip(arguments, graph.inputs))
            self.lines.append(f"{self.indent}^bb0({declared}):")
        self.block(graph, arguments, self.indent + "  ", "stablehlo.return")

    def callback_attributes(self, node: HloNode) -> str:
        self.callbacks.append(node.instruction.params["function"])
        return (
            f'call_target_name = "xla_ffi_python_{"cpu" if self.backend == "cpu" else "gpu"}_callback", '
            f"api_version = 4 : i32, has_side_effect = {str(node.instruction.effectful).lower()}, "
            f"backend_config = {{index = {len(self.callbacks) - 1} : ui64}}, {layouts(node)}"
        )
