"""The parts of an exported program, to JSON and back. docs/export.md describes the format."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import Any

from lowering import dtypes, fast_math
from lowering.dtypes import TensorType, tensor_type
from lowering.ir.checks import Check, Enclosure, Requirement
from lowering.ir.source import Source
from lowering.pipeline import Lowering
from lowering.plan import ScalarUse
from xtensor import errors, tree
from xtensor._base.polynomials import Factor, Polynomial, Quotient
from xtensor._export.statics import LeafPath, Statics
from xtensor.errors import ArgumentError, XtensorError

KIND = "program"
VERSION = 3
_OPTIONAL = ("keep_bfloat16_subnormals", "native_float64_products")
_PASSES = {"", "algsimp", "gpu-algebraic-simplifier", "cpu-parallel-task-assigner", "reshape-mover"}


def write_type(type_: TensorType) -> list[Any]:
    return [type_.dtype.name, type_.shape, "scalar" if type_.scalar else "weak" if type_.weak else "strong"]


def read_type(fields: Any) -> TensorType:
    dtype, shape, firmness = dtypes.BY_NAME[fields[0]], tuple(map(int, fields[1])), fields[2]
    return tensor_type(shape, {"strong": dtype.strong, "weak": dtype.weak}.get(firmness) or dtypes.SCALARS[dtype.kind])


def write_polynomial(polynomial: Polynomial) -> list[Any]:
    """A list of terms, each a coefficient and then its factors: an axis's name, or a dividend and its divisor."""

    def factor_of(factor: Factor) -> Any:
        return factor if isinstance(factor, str) else [write_polynomial(factor.dividend), factor.divisor]

    return [[coefficient, *map(factor_of, monomial)] for monomial, coefficient in polynomial.terms]


def read_polynomial(terms: Any, axes: Collection[str]) -> Polynomial:
    def factor_of(factor: Any) -> Factor:
        if isinstance(factor, str) and factor in axes:
            return factor
        dividend, divisor = factor
        if int(divisor) < 1:
            raise ValueError(f"a length is divided by {divisor}")
        return Quotient(read_polynomial(dividend, axes), int(divisor))

    return Polynomial.of([(map(factor_of, factors), int(coefficient)) for coefficient, *factors in terms])


def leaf_paths(pytree: object) -> list[LeafPath]:
    """A module and a dict of its attributes have the same paths."""
    return [tuple(map(tree._step_of, path)) for path, _ in tree.flatten_with_path(pytree)[0]]


def read_statics(rows: Any) -> Statics:
    statics = {}
    for path, node in rows:
        statics[tuple(map(str, path))] = {str(name): str(text) for name, text in node.items()}
    return statics


def write_structure(node: Any) -> Any:
    """Of a tree whose leaves are their own positions. A class that needs its source becomes a dict."""
    if node is None or type(node) is int:
        return node
    if type(node) in (tuple, list):
        return [type(node).__name__, list(map(write_structure, node))]
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return ["namedtuple", list(map(write_structure, node)), type(node).__name__, node._fields]
    children = tree.flatten_with_path(node, lambda other: other is not node)[0]
    items = node if isinstance(node, dict) else {tree._step_of(path[0]): child for path, child in children}
    if odd := [key for key in items if not isinstance(key, str | int)]:
        raise ArgumentError(f"[export] A dict in the result has the key {odd[0]!r}. Use strings or integers as keys.")
    return ["dict", list(map(write_structure, items.values())), list(items)]


def read_structure(fields: Any) -> Any:
    if fields is None or type(fields) is int:
        return fields
    kind, children = fields[0], list(map(read_structure, fields[1]))
    if kind == "namedtuple":
        return collections.namedtuple(fields[2], fields[3])(*children)
    if kind == "dict":
        return dict(zip(fields[2], children, strict=True))
    return {"tuple": tuple, "list": list}[kind](children)


def _read_source(filename: str, lineno: int, text: str, backward: bool, module: str = "") -> Source:
    """Version 1 of the format has no `module`."""
    return Source(str(filename), int(lineno), bool(backward), str(module), str(text))


def _write_source(source: Source | None) -> Any:
    return source and [source.filename, source.lineno, source.text, source.backward, source.module]


def write_lowering(lowering: Lowering) -> dict[str, Any]:
    checks = [
        [rule[:4], _write_source(source), kind, [turn._replace(source=_write_source(turn.source)) for turn in turns]]
        for rule, source, kind, turns in lowering.checks
    ]
    return {
        "options": {name: value for name, value in lowering.options.items() if name != "unoptimized"},
        "arguments": lowering.arguments,
        "takes_one": lowering.takes_one,
        "results": list(map(write_type, lowering.results)),
        "scalar_uses": [[use.argument, use.dtype.name, use.where] for use in lowering.scalar_uses],
        "checks": checks,
    }


def _read_checks(rows: Any) -> Iterator[Check]:
    for rule, source, kind, turns in rows:
        if not issubclass(getattr(errors, rule[1]), XtensorError):
            raise ValueError(f"a check would raise {rule[1]}")
        loops = tuple([Enclosure(op, line and _read_source(*line), start, slot) for op, line, start, slot in turns])
        yield Check(Requirement(*rule), source and _read_source(*source), kind, loops)


def read_lowering(fields: Any, backend: str, text: str, count: int) -> Lowering:
    """`count` counts the captured tensors and arguments. Only our own options pass, since others could write files."""
    known = {*fast_math.compile_options(fast_math.STRICT, backend), *_OPTIONAL}
    options = fields["options"]
    for name, value in options.items():
        if name not in known or not (type(value) is bool or set(value.split(",")) <= _PASSES):
            raise ValueError(f"it has the compile option {name}={value!r}")
    positions = range(count)  # indexing this refuses a position that no argument has
    results = tuple(map(read_type, fields["results"]))
    uses = [ScalarUse(positions[n], dtypes.BY_NAME[dtype], str(where)) for n, dtype, where in fields["scalar_uses"]]
    arguments = tuple([positions[n] for n in fields["arguments"]])
    checks = tuple(_read_checks(fields["checks"]))
    return Lowering(text, dict(options), arguments, bool(fields["takes_one"]), results, tuple(uses), (), None, checks)
