"""Each test plants a difference, and expects it at its line and with its kind."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from support import OPS

import xtensor as xt
from lowering.ir.graph import Graph, Literal, Node
from lowering.passes.stablehlo import simplify
from lowering.stablehlo import ops as hlo
from xtensor._verdict import observing
from xtensor.errors import ArgumentError, DeviceError

X = np.random.default_rng(0).uniform(0.5, 2, 64).astype(np.float32)
MATRIX = X.reshape(8, 8)
FUSING = xt.Target("cpu", fast_math=xt.FastMath(contract=True))


def against_reference(function, *args, **options):
    return xt.compare(function, *args, on=(xt.config.device, "reference"), **options)


def loss(w, x):
    hidden = xt.tanh(x @ w / 8)
    scaled = hidden * hidden + x
    return xt.sum(xt.exp(scaled))


def test_legal_rounding_passes_and_bounds_tighten_it(line_of):
    gradient = xt.value_and_grad(loss)
    report = against_reference(gradient, MATRIX, MATRIX)
    assert report.ok
    assert report.first is None
    assert report.outputs
    assert "every op is within its bound" in str(report)
    assert against_reference(gradient, MATRIX, MATRIX, rtol=1e-3).ok
    assert against_reference(gradient, MATRIX, MATRIX, atol=1e-12).first.kind == "rounding"
    first = against_reference(gradient, MATRIX, MATRIX, exact=True).first
    assert (first.op, first.lineno, first.kind) == ("dot", line_of(loss, "x @ w"), "value")


def test_equal_bits_agree_without_a_search(monkeypatch):
    monkeypatch.setattr("xtensor._verdict.verdict.BlameSearch", None)
    report = against_reference(lambda x, n: {"a": x * n + x, "b": xt.grad(lambda k: x.sum(), allow_int=True)(n)}, X, 3)
    assert str(report) == f"<lambda>: {report.sides[0].label} and reference agree bit for bit."


def negating(x):
    y = x + x
    z = -y
    return z * x


@pytest.mark.parametrize(
    ("kind", "spoil", "count"),
    [
        ("value", lambda y, x: y.builder.select(x > 3, y * 1.0000002, y), 1),
        ("nan", lambda y, x: y.builder.select(x > 3, math.nan, y), 1),
        ("inf", lambda y, x: y.builder.select(x > 3, math.inf, y), 1),
        ("signed_zero", lambda y, x: 0 - x, 2),
    ],
)
def test_a_wrong_lowering(plant, line_of, kind, spoil, count):
    plant("negative", spoil)
    report = against_reference(negating, np.float32([0, 1, 2, 0]))
    first = report.first
    assert not report.ok
    assert (first.op, first.filename, first.lineno) == ("negative", __file__, line_of(negating, "-y"))
    assert (first.kind, first.count, first.size, first.fused) == (kind, count, 4, False)
    assert first.examples[0].inputs == (("0.0",) if kind == "signed_zero" else ("4.0",))
    assert "z = -y" in str(report)
    assert json.loads(report.to_json())["first"]["kind"] == kind


def test_flushed_subnormals():
    flushing = xt.Target("cpu", fast_math="flush_subnormals")
    first = xt.compare(lambda x: x * x, np.float32([1, 1e-20, 2, 3]), on=("cpu", flushing)).first
    assert (first.op, first.kind, first.side) == ("multiply", "subnormal", "cpu with fast_math=flush_subnormals")
    assert first.examples[0].outputs == {first.side: "0.0", "cpu": "1e-40", "reference": "1e-40"}


@pytest.mark.parametrize(("op", "function"), [("sin", xt.sin), ("sum", xt.sum)])
def test_an_op_just_inside_and_outside_its_bound(plant, op, function):
    x = np.float32([0.25, 0.25, 0.25, 0.25])
    plant(op, lambda y, *_: y * (1 + 2**-23))
    assert against_reference(function, x).ok
    plant(op, lambda y, *_: y * (1 + 2**-20))
    assert against_reference(function, x).first.op == op


def test_a_backward_op_points_to_its_forward_line(plant, line_of):
    def f(x):
        y = x * x
        return xt.sin(y).max()

    plant("cos", lambda y, *_: y * 1.001)
    first = against_reference(xt.grad(f), X).first
    assert (first.op, first.backward, first.lineno) == ("cos", True, line_of(f, "xt.sin"))


def cancelling(a, b):
    square = a * a
    other = b * b
    gap = square - other
    return gap * 2, xt.max(a)


def test_a_contraction_is_found_by_bisecting(line_of):
    first = xt.compare(cancelling, X, X, on=("cpu", FUSING)).first
    assert (first.op, first.lineno, first.kind, first.fused) == (
        "subtract",
        line_of(cancelling, "gap ="),
        "value",
        True,
    )
    assert first.examples[0].outputs["the op alone"] == "0.0"


@pytest.mark.parametrize("budget", [1 << 24, 0])
def test_a_contraction_between_sums_is_not_taken_for_their_rounding(monkeypatch, line_of, budget):
    monkeypatch.setattr(observing, "_LEAST_BUDGET", budget)
    first = xt.compare(loss, MATRIX, MATRIX, on=(FUSING, "reference")).first
    assert (first.op, first.lineno, first.fused) == ("add", line_of(loss, "scaled ="), True)


@pytest.mark.parametrize("seed", range(4))
def test_a_planted_op_is_found_anywhere_in_a_random_program(plant, seed):
    generator = np.random.default_rng(seed)
    harmless = [lambda a, b: a * b, lambda a, b: a - b, lambda a, b: xt.tanh(a), lambda a, b: a @ b / 8]
    steps = [harmless[n] for n in generator.integers(len(harmless), size=5)]
    steps.insert(generator.integers(5), lambda a, b: -a)

    def program(x):
        for step in steps:
            x = step(x, MATRIX)
        return x

    assert against_reference(program, MATRIX).ok
    plant("negative", lambda y, x: y * 1.001)
    assert against_reference(program, MATRIX).first.op == "negative"


def test_a_rewrite_that_removes_an_infinity(line_of):
    def f(x):
        big = x * 1e30
        bigger = big * 1e-30
        return bigger

    first = xt.compare(f, X * 1e20, on=("cpu", xt.Target("cpu", fast_math=True))).first
    assert (first.lineno, first.kind, first.fused) == (line_of(f, "bigger ="), "inf", True)


def test_a_wrong_simplification(monkeypatch):
    def drops_transposes(self, node, x, y):
        inner = self.made_by(x, hlo.transpose)
        return inner and self.build(
            node, hlo.dot_general, [inner.inputs[0], y], node.outputs[0].type, **node.instruction.params
        )

    monkeypatch.setitem(simplify._RULES, hlo.dot_general, drops_transposes)
    first = against_reference(lambda x: x.T @ x + x, MATRIX).first
    assert (first.op, first.kind, first.fused) == ("dot", "value", True)


@pytest.mark.parametrize("consumer", ["transpose", "negate"])
@pytest.mark.parametrize(("factor", "legal"), [(1 + 2**-23, True), (1.001, False)])
def test_an_op_that_gets_its_own_copy_of_a_sum(monkeypatch, consumer, factor, legal):
    def with_a_copy(self, node, x):
        if not self.made_by(x, hlo.dot_general):
            return None
        copy = self.build(node, hlo.multiply, [x, Literal(x.type, factor)], x.type)
        return self.build(node, node.instruction.op, [copy], node.outputs[0].type, **node.instruction.params)

    monkeypatch.setitem(simplify._RULES, getattr(hlo, consumer), with_a_copy)
    report = against_reference(lambda x: ((x @ x).T if consumer == "transpose" else -(x @ x)) + x, MATRIX)
    assert report.outputs
    assert report.notes == ()
    assert report.ok if legal else report.first.op == consumer.replace("negate", "negative")


def test_a_strict_function_stays_strict_on_a_fast_side():
    strict = xt.jit(lambda a, b, name: a * a - b * b, static_argnums=2, fast_math=False)
    assert xt.compare(strict, X, X, "static", on=("cpu", FUSING), exact=True).ok


def test_rounding_that_changes_an_outcome(plant, line_of):
    def f(x):
        unrelated = xt.sum(x) >= 1.0000001
        total = xt.sum(x)
        above = total > 1
        return unrelated | True, xt.where(above, 1, 0)

    plant("sum", lambda y, *_: y * (1 + 2**-23))
    first = against_reference(f, np.float32([0.25] * 4)).first
    assert (first.op, first.lineno, first.kind, first.side) == ("greater", line_of(f, "above ="), "rounding", None)
    assert first.examples[0].inputs[0] == "1.0000001"


def stepping(x, rows):
    def body(carry, row):
        carry = xt.cond(row[0] > 0, lambda: carry * row + x, lambda: carry)
        return carry, -carry

    return xt.scan(body, x, rows)


def test_a_loop_names_its_iteration(line_of):
    rows = MATRIX.copy()
    rows[:3] = 1  # products with one are exact
    first = xt.compare(stepping, MATRIX[0], rows, on=("reference", FUSING)).first
    assert (first.op, first.lineno, first.iteration, first.fused) == ("add", line_of(stepping, "xt.cond"), 3, True)
    assert f"in iteration 3 of the loop at {__file__}:{line_of(stepping, 'xt.scan')}" in str(first)
    assert "in branch 1" in str(first)


def counting(x):
    return xt.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, -s[1] * 2), (0, x))[1]


def test_a_wrong_op_in_a_while_loop(plant):
    plant("negative", lambda y, x: y.builder.select(x > 10, x, y))
    first = against_reference(counting, np.float32([1, 1, 1, 1])).first
    assert (first.op, first.iteration, first.fused) == ("negative", 4, False)


def jump(x):
    return x + xt.where(x > 2, 9.0, 1.0)


@pytest.mark.parametrize(
    ("op", "loop"),
    [
        ("scan", lambda x: xt.fori_loop(0, 5, lambda _, x: jump(x), x)),
        ("while", lambda x: xt.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, jump(s[1])), (0, x))),
    ],
)
def test_a_wrong_lowering_of_the_loop_itself(monkeypatch, op, loop):
    def without_nines(node):
        inputs = [Literal(var.type, 0) if getattr(var, "value", 0) == 9 else var for var in node.inputs]
        return Node(node.instruction, inputs, node.outputs, node.source)

    def spoiled(b, *operands, graphs, **params):
        *tests, body = graphs
        body = Graph(body.inputs, list(map(without_nines, body.nodes)), body.outputs)
        return right(b, *operands, graphs=(*tests, body), **params)

    right = OPS[op].expand
    monkeypatch.setattr(OPS[op], "expand", spoiled)
    first = against_reference(loop, np.float32(0)).first
    assert (first.op, first.iteration) == (op, 3)


def test_memory_does_not_grow_with_depth(plant):
    def deep(layers):
        def f(x):
            for _ in range(layers):
                x = x * x + 0.1
            return x + xt.sum(x)

        return f

    x = np.random.default_rng(0).uniform(0, 0.5, 1 << 17).astype(np.float32)
    plant("sum", lambda y, *_: y * 1.001)
    tracemalloc.start()
    try:
        assert against_reference(deep(60), x, exact=True).first.op == "sum"
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 24 * x.nbytes  # keeping every value would take 120 times


def test_arguments_survive_and_the_debugging_settings_stay_out():
    x = xt.asarray(np.float32([0, 1, 2, 0]))
    with xt.config.override(debug_nans=True):
        assert against_reference(xt.jit(lambda x: x / x, donate_argnums=0), x).ok
    assert x.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    "options",
    [{"on": "cpu"}, {"on": ("cpu",)}, {"on": ("cpu", 3)}, {"on": ("cpu", "gpu")}, {"rtol": -1}, {"atol": "1"}],
)
def test_bad_options(options):
    with pytest.raises(ArgumentError, match=r"\[compare\]"):
        xt.compare(negating, X, **{"on": ("cpu", "reference")} | options)


def test_bad_sides_and_uses():
    with pytest.raises(DeviceError):
        xt.compare(negating, X, on=("cpu", "cuda:99"))
    with pytest.raises(DeviceError):
        xt.Target("tpu")
    with pytest.raises(ArgumentError, match="unknown permission"):
        xt.Target("cpu", fast_math="fma")
    with pytest.raises(ArgumentError, match="cannot be traced"):
        xt.jit(lambda x: against_reference(negating, x))(X)
