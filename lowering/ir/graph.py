"""The graph that ops are traced to and that every pass rewrites."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from lowering.dtypes import DType, TensorType
from lowering.fast_math import Policy
from lowering.ir import scalars
from lowering.ir.source import Source

Params = dict[str, Any]

# The two IRs are graphs that differ in their kind of op. A bare `Graph`, `Node` or `Instruction` is of the traced IR.
if TYPE_CHECKING:
    import typing_extensions

    from lowering.ir.ops import Operation, TracedOp

    AnyOp = typing_extensions.TypeVar("AnyOp", bound=Operation, default=TracedOp)
else:
    AnyOp = TypeVar("AnyOp")


class Var:
    """A value in a graph. It has no name: variables are told apart by identity."""

    __slots__ = ("type",)

    def __init__(self, type: TensorType) -> None:
        self.type = type


class Literal(Var):
    """A tensor whose every element is the Python scalar `value`."""

    __slots__ = ("value",)

    def __init__(self, type: TensorType, value: Any) -> None:
        self.type = type
        self.value = value

    @property
    def key(self) -> tuple[TensorType, object]:
        return self.type, scalars.identity(self.value)


def is_positive_zero(var: Var) -> bool:
    """Whether `var` is a literal zero. It compares text, because `==` would also accept -0.0 and False."""
    return isinstance(var, Literal) and repr(var.value) in ("0", "0.0", "0j")


class LoopGroups(NamedTuple):
    """The sizes of the three groups of a loop's operands, in their order."""

    fixed: int  # these are the same at each step
    carried: int  # each step passes these on to the next
    sliced: int = 0  # these give one row to each step

    @property
    def first_sliced(self) -> int:
        return self.fixed + self.carried

    @property
    def carry_span(self) -> slice:
        """Where the carry lies among the loop's operands, and among the inputs of its subgraphs."""
        return slice(self.fixed, self.first_sliced)


class Instruction(Generic[AnyOp]):
    """An op with its parameters and policy, but without operands. Many nodes can share an instruction.

    A traced graph has no nodes for promotion. Where `compute` is set, `insert_converts` converts the operands that are
    marked in `promoted` to that dtype. Where `checked` is set, `insert_checks` adds the op's run-time checks.
    """

    __slots__ = ("checked", "compute", "effectful", "op", "params", "policy", "promoted", "subgraphs")

    def __init__(
        self,
        op: AnyOp,
        params: Params,
        policy: Policy,
        compute: DType | None = None,
        promoted: tuple[bool, ...] = (),
        checked: bool = False,
    ) -> None:
        self.op = op
        self.params = params
        self.policy = policy
        self.compute = compute
        self.promoted = promoted
        self.checked = checked
        self.subgraphs: tuple[Graph[AnyOp], ...] = params.get("graphs", ())
        self.effectful: bool = params.get("effectful", False)
        if self.subgraphs:
            self.effectful = self.effectful or any(graph.effectful for graph in self.subgraphs)

    @property
    def is_loop(self) -> bool:
        """Whether this is a traced `while` or `scan`. Only those two have `groups`."""
        return "groups" in self.params

    @property
    def groups(self) -> LoopGroups:
        return LoopGroups(*self.params["groups"])

    def with_params(self, **changes: object) -> Instruction[AnyOp]:
        return Instruction(self.op, self.params | changes, self.policy, self.compute, self.promoted, self.checked)

    def map_subgraphs(self, transform: Callable[[Graph[AnyOp]], Graph[AnyOp]]) -> Instruction[AnyOp]:
        if not self.subgraphs:
            return self
        return self.with_params(graphs=tuple(map(transform, self.subgraphs)))


class Node(Generic[AnyOp]):
    __slots__ = ("inputs", "instruction", "outputs", "source")

    def __init__(
        self, instruction: Instruction[AnyOp], inputs: Sequence[Var], outputs: Sequence[Var], source: Source | None
    ) -> None:
        self.instruction = instruction
        self.inputs = inputs
        self.outputs = outputs
        self.source = source

    def largest_size(self) -> int:
        """The most elements that an operand or a result has."""
        largest = 0
        for var in (*self.inputs, *self.outputs):
            if var.type.size > largest:
                largest = var.type.size
        return largest

    def with_inputs(self, inputs: Sequence[Var]) -> Node[AnyOp]:
        return Node(self.instruction, inputs, self.outputs, self.source)

    def map_subgraphs(self, transform: Callable[[Graph[AnyOp]], Graph[AnyOp]]) -> Node[AnyOp]:
        return Node(self.instruction.map_subgraphs(transform), self.inputs, self.outputs, self.source)

    def changed(self, inputs: Sequence[Var], outputs: Sequence[Var], **params: object) -> Node[AnyOp]:
        """The same op on other values, with some parameters replaced."""
        return Node(self.instruction.with_params(**params), inputs, outputs, self.source)

    def sibling(self, op: AnyOp, inputs: Sequence[Var], outputs: Sequence[Var], **params: object) -> Node[AnyOp]:
        """A node of another op, with this node's policy and source line."""
        return Node(Instruction(op, params, self.instruction.policy), inputs, outputs, self.source)


class Graph(Generic[AnyOp]):
    """Nodes in execution order. A graph is closed: it reads only its inputs and literals.

    Graphs are equal when they have the same structure and source lines, so they can key a cache.
    """

    __slots__ = ("__weakref__", "_effectful", "_hash", "_structure", "derived", "inputs", "nodes", "outputs")

    def __init__(self, inputs: Sequence[Var], nodes: list[Node[AnyOp]], outputs: Sequence[Var]) -> None:
        self.inputs = inputs
        self.nodes = nodes
        self.outputs = outputs
        self.derived: dict[Hashable, Any] = {}  # what transforms have made of this graph, freed with it
        self._effectful: bool | None = None
        self._structure: tuple[Hashable, ...] | None = None
        self._hash: int | None = None

    @property
    def effectful(self) -> bool:
        if self._effectful is None:
            self._effectful = any(node.instruction.effectful for node in self.nodes)
        return self._effectful

    @property
    def input_types(self) -> list[TensorType]:
        return [var.type for var in self.inputs]

    @property
    def output_types(self) -> list[TensorType]:
        return [var.type for var in self.outputs]

    def with_nodes(self, nodes: list[Node[AnyOp]]) -> Graph[AnyOp]:
        return Graph(self.inputs, nodes, self.outputs)

    def replacing(self, replacements: Mapping[Node[AnyOp], Node[AnyOp]]) -> Graph[AnyOp]:
        return self.with_nodes([replacements.get(node, node) for node in self.nodes])

    def walk(self) -> Iterator[Node[AnyOp]]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.instruction.subgraphs:
                yield from subgraph.walk()

    def nodes_of(self, *ops: AnyOp) -> list[Node[AnyOp]]:
        return [node for node in self.nodes if node.instruction.op in ops]

    def producers(self) -> dict[Var, Node[AnyOp]]:
        return {var: node for node in self.nodes for var in node.outputs}

    def readers(self) -> defaultdict[Var, list[Node[AnyOp]]]:
        found = defaultdict(list)
        for node in self.nodes:
            for var in node.inputs:
                found[var].append(node)
        return found

    def use_counts(self) -> Counter[Var]:
        """How often each value is used. Being an output of the graph counts as a use."""
        operands = [var for node in self.nodes for var in node.inputs]
        return Counter([*self.outputs, *operands])

    def structure(self) -> tuple[Hashable, ...]:
        """The graph as a flat key, in which each variable is replaced by its number in order of definition."""
        if self._structure is None:
            numbers = {var: n for n, var in enumerate(self.inputs)}
            parts: list[Hashable] = [*self.input_types]
            for node in self.nodes:
                parts += (node.instruction, node.source)
                parts += [var.key if isinstance(var, Literal) else numbers[var] for var in node.inputs]
                for var in node.outputs:
                    numbers[var] = len(numbers)
            parts.append(tuple(var.key if isinstance(var, Literal) else numbers[var] for var in self.outputs))
            self._structure = tuple(parts)
        return self._structure

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.structure())
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self.structure() == other.structure())

    def __repr__(self) -> str:
        return "\n".join(_lines(self, {}))


def _lines(graph: Graph[AnyOp], names: dict[Var, str]) -> list[str]:
    """Prints a graph for people. `names` holds the variables named so far, those of enclosing graphs included."""

    def declare(variables: Sequence[Var]) -> str:
        for var in variables:
            names.setdefault(var, f"%{len(names)}")
        return ", ".join(f"{names[var]}: {var.type}" for var in variables)

    def use(variables: Sequence[Var]) -> list[str]:
        return [f"{var.value!r}: {var.type}" if isinstance(var, Literal) else names[var] for var in variables]

    lines = [f"graph({declare(graph.inputs)}) {{"]
    for node in graph.nodes:
        instruction = node.instruction
        arguments = use(node.inputs)
        arguments += [f"{name}={value!r}" for name, value in instruction.params.items() if name != "graphs"]
        if policy := repr(instruction.policy):
            arguments.append(f"fast_math={policy}")
        if instruction.policy.reproducible:
            arguments.append("reproducible")
        results = declare(node.outputs) if node.outputs else "()"
        lines.append(f"  {results} = {instruction.op}({', '.join(arguments)})")
        for subgraph in instruction.subgraphs:
            lines += ["    " + line for line in _lines(subgraph, names)]
    return [*lines, f"  return {', '.join(use(graph.outputs))}", "}"]
