"""A program from `torch.export`, as a function of xtensor's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch._export.utils import _is_cia_op
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree

import xtensor as xt
from xtensor import Tensor
from xtensor._transforms.underivable import refusing_derivatives
from xtensor.errors import ArgumentError
from xtensor.torch import _rules
from xtensor.torch._attention_op import THEIR_ATTENTION, whole_attention
from xtensor.torch._decompositions import decompositions
from xtensor.torch._dtypes import from_torch_dtype
from xtensor.torch._interpreter import GraphInterpreter, count_keys, require_rules, unsupported
from xtensor.torch._nodes import depends_on_data
from xtensor.torch._options import FIXED_SETTINGS
from xtensor.torch._rules.table import NodeValue
from xtensor.torch._symbols import NotPolynomial, polynomial_of_size

_NAME = "torch.from_exported"
_without_derivative = refusing_derivatives(
    f"[{_NAME}] An exported program cannot be differentiated, since it has lost its detach calls and custom backward "
    'functions. Train the model with torch.compile(model, backend="xtensor"), or use xt.stop_gradient on its arguments.'
)


def from_exported(program: ExportedProgram) -> Callable[..., object]:
    """A function that `xt.jit`, `xt.compare` and `xt.export` accept, which holds a copy of the program's weights.

    It takes the program's tensor inputs, flattened and in order, with those that were keywords last. Its result is
    made of tuples, lists and dicts.
    """
    if not isinstance(program, ExportedProgram):
        raise ArgumentError(f"[{_NAME}] It takes what torch.export.export returns, not a {type(program).__name__}.")
    program = _in_ops_with_rules(program)
    _require_pure(program)
    placeholders = program.graph.find_nodes(op="placeholder")
    weights = program.state_dict | program.constants
    known: dict[Node, NodeValue] = {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind is not InputKind.USER_INPUT:
            known[node] = _copied(weights[spec.target])
        elif not isinstance(spec.arg, TensorArgument):
            known[node] = spec.arg.value  # the program was traced for this number alone
    inputs = [node for node in placeholders if node not in known]

    def exported(*arrays: object) -> object:
        with xt.config.override(**FIXED_SETTINGS):
            values = known | _checked_inputs(inputs, arrays)
            results = GraphInterpreter(iter(())).run_graph(
                program.graph_module, [values[node] for node in placeholders]
            )
        return _in_plain_containers(program.call_spec.out_spec, iter(results))

    return exported


def example_inputs(program: ExportedProgram) -> list[xt.ShapeDtypeStruct]:
    """The types of the tensors that the program was exported with."""
    tensors = [x for x in pytree.tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    return [xt.ShapeDtypeStruct(tuple(x.shape), from_torch_dtype(x.dtype)) for x in tensors]


def _in_ops_with_rules(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions().materialize()
    table = {op: each for op, each in table.items() if _is_cia_op(op) or _rules.find(op) is None}
    return program.run_decompositions(table | decompositions() | {THEIR_ATTENTION: whole_attention})


def _require_pure(program: ExportedProgram) -> None:
    require_rules(program.graph_module)
    for spec in program.graph_signature.output_specs:
        if spec.kind is not OutputKind.USER_OUTPUT:
            raise ArgumentError(
                f"[{_NAME}] The program writes to {spec.target}, which a function cannot do. Call model.eval() before "
                "torch.export.export, or return the new value."
            )
    for node in program.graph.nodes:
        if count_keys([node]):
            raise unsupported(node, "An exported program draws no random numbers, so call model.eval() first.")
        if depends_on_data(node):
            raise unsupported(node, "Its shape depends on data, and an exported program has fixed shapes.")


def _copied(weight: torch.Tensor) -> Tensor:
    with xt.config.override(**FIXED_SETTINGS):
        return xt.asarray(weight.detach().cpu(), copy=True)


def _checked_inputs(nodes: Sequence[Node], arrays: Sequence[object]) -> dict[Node, NodeValue]:
    """A length that was exported as dynamic may be any other in its range, and must be the same wherever it recurs."""
    if len(arrays) != len(nodes):
        names = ", ".join(node.name for node in nodes)
        raise ArgumentError(f"[{_NAME}] The program takes the tensors ({names}), but got {len(arrays)} arguments.")
    given = {node: xt.asarray(x) for node, x in zip(nodes, arrays)}
    lengths = [pair for node, x in given.items() for pair in zip(node.meta["val"].shape, x.shape)]
    symbols = {str(theirs.node.expr): ours for theirs, ours in lengths if isinstance(theirs, torch.SymInt)}
    for node, x in given.items():
        traced = node.meta["val"]
        fits = x.ndim == traced.ndim and all(
            _allows(theirs, ours, symbols) for theirs, ours in zip(traced.shape, x.shape)
        )
        if not fits or x.dtype is not from_torch_dtype(traced.dtype):
            raise ArgumentError(
                f"[{_NAME}] The input {node.name} was exported as {traced.dtype} of shape {tuple(traced.shape)}, "
                f"but is {x.dtype} of shape {x.shape}. Export again for it, or with dynamic_shapes= that allow it."
            )
    return {node: _without_derivative(x) for node, x in given.items()}


def _allows(traced: int | torch.SymInt, length: int, symbols: dict[str, int]) -> bool:
    if isinstance(traced, int):
        return traced == length
    allowed = traced.node.shape_env.bound_sympy(traced.node.expr)
    # PyTorch traces a dynamic length as at least 2, and still lets it be 0 or 1.
    lowest = 0 if allowed.lower == 2 else int(allowed.lower)
    if not lowest <= length <= float(allowed.upper):
        return False
    try:
        return polynomial_of_size(traced, symbols).evaluate(symbols) == length
    except NotPolynomial:  # it has a symbol that no input gives
        return True


def _in_plain_containers(structure: pytree.TreeSpec, leaves: Iterator[NodeValue]) -> object:
    """A file can hold none of the model's own classes, such as the outputs of the transformers library."""
    if structure.is_leaf():
        return next(leaves)
    children = [_in_plain_containers(child, leaves) for child in structure.children()]
    if issubclass(structure.type, dict) and isinstance(structure.context, list):
        return dict(zip(structure.context, children))
    return children if structure.type is list else tuple(children)
