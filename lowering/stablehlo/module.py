"""Assembles the module: the signature of `main`, regions, constants and host callbacks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.ir.graph import Literal, Var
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
    types = graph.input_types
    names = [f"%arg{n}" for n in range(len(types))]
    if takes_one:
        types.append(ONE_TYPE)
        names.append(_ONE)

    printer = _Printer(backend, partitioned=partitioning is not None)
    lines = printer.lines
    lines.append("module @xtensor {")
    if partitioning is not None:
        lines += sharding.mesh_declarations(partitioning.mesh)
    for body in bodies:
        printer.function(body)
    arguments = _declared_arguments(names, types, aliases, partitioning)
    results = _declared_results(graph.output_types, partitioning)
    lines.append(f"  func.func public @main({arguments}) -> ({results}) {{")
    if keep_subnormals:
        lines += ["    " + line for line in _subnormal_handler(partitioning)]
    printer.block(graph, names, "    ", "return")
    lines += ["  }", "}\n"]
    return PrintedModule("\n".join(lines), takes_one, tuple(printer.callbacks))


def _declared_arguments(
    names: Sequence[str], types: Sequence[TensorType], aliases: Mapping[int, int], partitioning: Partitioning | None
) -> str:
    declared = []
    for n, (name, type_) in enumerate(zip(names, types)):
        attributes = []
        if n in aliases:
            attributes.append(f"tf.aliasing_output = {aliases[n]} : i32")
        if partitioning is not None:
            split = None if name == _ONE else partitioning.arguments[n]
            attributes.append(sharding.split_attribute(split or (), type_))
        declared.append(f"{name}: {_annotated(type_, attributes)}")
    return ", ".join(declared)


def _declared_results(types: Sequence[TensorType], partitioning: Partitioning | None) -> str:
    splits = () if partitioning is None else partitioning.results
    declared = [type_.mlir for type_ in types]
    for n, (type_, split) in enumerate(zip(types, splits)):
        if split is not None:
            declared[n] = _annotated(type_, [sharding.split_attribute(split, type_)])
    return ", ".join(declared)


def _subnormal_handler(partitioning: Partitioning | None) -> list[str]:
    if partitioning is None:
        return handler_on_one_device()
    return handler_on_every_device(sharding.MESH, [name for name, _ in partitioning.mesh])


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
        self.constants: dict[Hashable, str] = {}  # the name of each constant that the current block has defined
        self.callees: dict[HloGraph, tuple[str, str]] = {}  # the text before and after a call's operand

    def function(self, body: HloGraph) -> None:
        """Defines a function of one tensor, and of the run-time 1.0 if it reads that."""
        name = f"@function{len(self.callees)}"
        (taken,) = body.input_types
        (given,) = body.output_types
        declared = f"%x: {taken.mlir}"
        more_operands = ""
        operand_types = taken.mlir
        if _reads_one(body):
            declared += f", {_ONE}: {ONE_TYPE.mlir}"
            more_operands = f", {_ONE}"
            operand_types += f", {ONE_TYPE.mlir}"
        self.lines.append(f"  func.func private {name}({declared}) -> {given.mlir} {{")
        self.block(body, ["%x"], "    ", "return")
        self.lines.append("  }")
        self.callees[body] = f"func.call {name}(", f"{more_operands}) : ({operand_types}) -> {given.mlir}"

    def block(self, graph: HloGraph, arguments: Sequence[str], indent: str, terminator: str) -> None:
        """Prints the graph's nodes and its terminator. `arguments` are the names of its inputs."""
        outer = self.indent, self.constants
        self.indent = indent
        self.constants = {}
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
        if graph.outputs:
            returned = ", ".join(map(name_of, graph.outputs))
            types = ", ".join(var.type.mlir for var in graph.outputs)
            terminator += f" {returned} : {types}"
        self.lines.append(indent + terminator)
        self.indent, self.constants = outer

    def define(self, text: str) -> str:
        name = f"%{next(self.numbers)}"
        self.lines.append(f"{self.indent}{name} = {text}")
        return name

    def define_once(self, text: str) -> str:
        if text not in self.constants:
            self.constants[text] = self.define("stablehlo." + text)
        return self.constants[text]

    def fill(self, scalar: str, result: TensorType) -> str:
        if not result.shape:
            return scalar
        types = f"(tensor<{result.dtype.mlir}>) -> {result.mlir}"
        return self.define_once(f"broadcast_in_dim {scalar}, dims = [] : {types}")

    def literal(self, var: Literal) -> str:
        key = var.key
        if key not in self.constants:
            dtype = var.type.dtype
            scalar = self.define_once(f"constant dense<{spell_constant(var.value, dtype)}> : tensor<{dtype.mlir}>")
            self.constants[key] = self.fill(scalar, var.type)
        return self.constants[key]

    def runtime_one(self, result: TensorType) -> str:
        one = _ONE
        if result.dtype is not ONE_TYPE.dtype:
            one = self.define_once(f"convert {one} : ({ONE_TYPE.mlir}) -> tensor<{result.dtype.mlir}>")
        return self.fill(one, result)

    def generic(self, node: HloNode, operands: list[str]) -> list[str]:
        """Prints a node in MLIR's generic form, and returns the names of its results."""
        instruction = node.instruction
        op = instruction.op
        types = signature(node)
        captured = None
        attributes = op.attributes(node, **instruction.params) if op.attributes else ""
        if op is hlo.callback:
            attributes = self.callback_attributes(node)
            if self.partitioned:
                attributes += ", " + sharding.on_first_device(len(node.outputs))
        elif op is hlo.case:  # its regions take no arguments; they read the enclosing block's values
            captured = operands[1:]
            operands = operands[:1]
            types = signature(node.with_inputs(node.inputs[:1]))

        name = f"%{next(self.numbers)}"
        count = len(node.outputs)
        line = self.indent
        if count == 1:
            line += f"{name} = "
        elif count > 1:
            line += f"{name}:{count} = "
        line += f'"stablehlo.{op}"({", ".join(operands)})'
        for index, region in enumerate(instruction.subgraphs):
            opening = " ({" if index == 0 else ", {"
            self.lines.append(line + opening)
            self.region(region, captured)
            line = self.indent + "}"
        if instruction.subgraphs:
            line += ")"
        if attributes:
            line += f" {{{attributes}}}"
        self.lines.append(f"{line} : {types}")
        return [name] if count == 1 else [f"{name}#{index}" for index in range(count)]

    def region(self, graph: HloGraph, captured: list[str] | None) -> None:
        """`captured` names the outer values that stand for the graph's inputs. Without it, the region declares them."""
        arguments = captured
        if arguments is None:
            arguments = [f"%{next(self.numbers)}" for _ in graph.inputs]
            declared = ", ".join(f"{name}: {var.type.mlir}" for name, var in zip(arguments, graph.inputs))
            self.lines.append(f"{self.indent}^bb0({declared}):")
        self.block(graph, arguments, self.indent + "  ", "stablehlo.return")

    def callback_attributes(self, node: HloNode) -> str:
        self.callbacks.append(node.instruction.params["function"])
        platform = "cpu" if self.backend == "cpu" else "gpu"
        return (
            f'call_target_name = "xla_ffi_python_{platform}_callback", '
            f"api_version = 4 : i32, has_side_effect = {str(node.instruction.effectful).lower()}, "
            f"backend_config = {{index = {len(self.callbacks) - 1} : ui64}}, {layouts(node)}"
        )
