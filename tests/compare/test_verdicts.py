"""No false "agree", and no false alarm, at the sizes that users run."""

import io
import json
import sys

import numpy as np
import pytest
from support import OPS

import xtensor as xt
from lowering import dtypes
from xtensor._reference.interpreter import BLOCK
from xtensor._sides.side import DeviceSide
from xtensor._verdict import fusion
from xtensor._verdict.demands import Demands, strictest
from xtensor.errors import ArgumentError

FUSING = xt.Target("cpu", fast_math=xt.FastMath(contract=True))
X = np.random.default_rng(0).uniform(0.5, 2, 64).astype(np.float32)


def against_reference(function, *args, **options):
    return xt.compare(function, *args, on=(xt.config.device, "reference"), **options)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("op", "function", "shapes"),
    [
        ("dot", xt.matmul, [(64, 1024), (1024, 32)]),
        ("dot", xt.matmul, [(64, 4096), (4096, 32)]),
        ("conv", xt.nn.conv, [(1, 6, 6, 1024), (2, 2, 1024, 32)]),
    ],
)
def test_tf32_is_caught(op, function, shapes, monkeypatch, rng):
    def tf32(x):
        return ((x.bitcast(dtypes.int32) + 0x1000) & ~0x1FFF).bitcast(x.dtype)

    arguments, right = [normal(rng, *shape) for shape in shapes], OPS[op].expand
    assert against_reference(function, *arguments).ok
    monkeypatch.setattr(OPS[op], "expand", lambda b, x, y, **params: right(b, tf32(x), tf32(y), **params))
    first = against_reference(function, *arguments).first
    assert (first.op, first.kind) == (op, "value")


@pytest.mark.parametrize(
    ("op", "function", "make"),
    [
        ("sum", xt.sum, lambda rng: np.ones(2**20, np.float32)),
        ("sum", xt.sum, lambda rng: normal(rng, 2**22)),
        ("mean", xt.nanmean, lambda rng: np.ones(2**21, np.float32)),
        ("mean_square", xt.var, lambda rng: normal(rng, 2**21)),
        ("cumulative_sum", xt.cumulative_sum, lambda rng: np.ones(2**20, np.float32)),
        ("softmax", xt.nn.softmax, lambda rng: normal(rng, 2**21)),
        ("scatter", lambda x: x[:2].at[np.zeros(2**20, int)].add(x), lambda rng: normal(rng, 2**20)),
        ("prod", xt.prod, lambda rng: np.exp(normal(rng, 2000) / 4)),
    ],
)
@pytest.mark.long
def test_a_tenth_is_caught_at_any_size(op, function, make, plant, rng):
    x = make(rng)
    assert against_reference(function, x).ok
    plant(op, lambda y, *_: y * 0.9)
    assert against_reference(function, x).first.op == op


def test_an_underflow_does_not_excuse_a_product(plant):
    plant("prod", lambda y, *_: y + 12345)
    assert against_reference(xt.prod, np.float32([1e-30, 1e-30, 2])).first.op == "prod"


def test_a_nan_loosens_only_what_depends_on_it(plant, rng):
    x, w = normal(rng, 1, 8, 3), normal(rng, 3, 3, 4)
    w[0, 0, 0] = np.nan
    assert against_reference(xt.nn.conv, x, w).ok
    plant("conv", lambda y, *_: y + 100)
    assert against_reference(xt.nn.conv, x, w).first.count == 8 * 3


AWKWARD = {
    "constant": lambda rng, n: np.full(n, 0.1),
    "sorted": lambda rng, n: np.sort(rng.normal(size=n)),
    "two runs": lambda rng, n: np.where(np.arange(n) < n * 3 // 4, 0.1, -0.3),
    "periodic": lambda rng, n: np.resize([0.1, 0.2, -0.3, 0], n),
    "one large": lambda rng, n: np.append(1e8, np.full(n - 1, 3.9)),
}


def every_sum(x):
    matrix, image = xt.stack([x] * 9), x.reshape(1, -1, 1)
    by_channel = xt.nn.conv(x.reshape(1, 1, -1), xt.ones((1, len(x), 2)))
    of_kernel = xt.grad(lambda w: xt.nn.conv(image, w).sum())(xt.ones((3, 1, 2)))
    products = x @ xt.ones_like(x), matrix @ xt.ones_like(x), matrix @ xt.ones((len(x), 16)), by_channel, of_kernel
    return x.sum(), x.mean(), x.var(), matrix.T.sum(0), x.cumsum(), x[:1].at[np.zeros(len(x), int)].add(x), products


@pytest.mark.quick_for(length=300)
@pytest.mark.parametrize("length", [300, 4096, 60_000])
@pytest.mark.parametrize("side", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.cuda_compile)])
def test_right_sums_of_awkward_data_pass(side, length, rng):
    for name, make in list(AWKWARD.items())[: 2 if (side, length) == ("cuda-sim", 60_000) else None]:
        report = xt.compare(every_sum, make(rng, length).astype(np.float32), on=(side, "reference"))
        assert report.ok, f"{name}: {report}"


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("greater", lambda x: xt.where(xt.sum(x) > 0.5, 1000.0, -1000.0)),
        ("greater", lambda x: xt.cond(xt.sum(x) > 0.5, lambda: x * 2, lambda: -x)),
        ("argmax", lambda x: x[xt.argmax(xt.stack([0.5, xt.sum(x)]))]),
        ("floor", lambda x: xt.floor(xt.sum(x))),
    ],
)
def test_a_flip_that_changes_the_outputs_fails(op, function, plant):
    plant("sum", lambda y, *_: y * 0)  # as 1e8 + 1 - 1e8 is from left to right
    report = against_reference(function, np.float32([1e8, 1, -1e8]))
    assert (report.first.op, report.first.kind) == (op, "rounding")


def test_a_flip_that_changes_little_passes(plant):
    plant("sum", lambda y, *_: y * (1 + 2**-23))
    assert against_reference(lambda x: xt.where(xt.sum(x) > 1, xt.sum(x), 1.0), np.float32([0.25] * 4)).ok


def test_each_carry_is_judged_by_its_own_ops(monkeypatch):
    def f(count, x):
        return xt.fori_loop(0, 4, lambda _, s: (s[0] + np.float32([0, 32]), xt.tanh(s[1])), (count, x))

    def spoiled(b, *operands, **params):
        results = right(b, *operands, **params)
        return [b.select(y.eq(128), 0, y) if y.shape == (2,) else y for y in results]

    right = OPS["scan"].expand
    monkeypatch.setattr(OPS["scan"], "expand", spoiled)
    assert against_reference(f, np.float32([1e6, 0]), X).first.op == "scan"


def test_what_could_not_be_checked_does_not_pass(monkeypatch):
    monkeypatch.setattr(fusion, "_ROUNDS", 0)
    options = {"on": ("reference", FUSING)}
    report = xt.compare(lambda x: xt.tanh(x * x - x), X, **options)
    assert (report.ok, report.first.kind) == (False, "unchecked")
    assert xt.compare(lambda x: xt.tanh(x * x - x), X, kinds=("nan", "inf"), **options).ok


@pytest.mark.parametrize(("factor", "legal"), [(1 + 2**-23, True), (1.001, False)])
def test_a_sum_that_changes_when_it_is_observed(monkeypatch, factor, legal):
    def plain_run_differs(self, graph, arguments):
        results = right(self, graph, arguments)
        return [results[0] * np.float32(factor)] if len(graph.outputs) == 1 and len(graph.nodes) == 2 else results

    right = DeviceSide.run
    monkeypatch.setattr(DeviceSide, "run", plain_run_differs)
    report = against_reference(lambda x: xt.sum(x) * 2, X)
    assert report.ok is legal
    assert ("changed the order of some sums" in str(report)) is legal


def test_every_output_has_its_largest_difference(plant):
    plant("negative", lambda y, x: y + 0.25)
    report = against_reference(lambda x: {"wrong": -x, "right": [x * 2], "nan": xt.sqrt(-x + 0.4)}, X * 0 + 0.5)
    assert report.largest == {"result['nan']": np.inf, "result['right'][0]": 0, "result['wrong']": 0.25}
    assert "result['wrong']: 64 of 64 float32 elements have other bits. The largest difference is 0.25." in str(report)
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["largest"]["result['nan']"] == "inf"


def permitted_then_nan(a, b):
    early = a * b + a
    gap = a * a - b * b
    return early, xt.sqrt(gap)


def test_a_last_digit_does_not_hide_a_nan(line_of, tmp_path):
    xt.record(permitted_then_nan, X, X, path=tmp_path / "fused", device=FUSING)
    for other in (FUSING, tmp_path / "fused"):
        report = xt.compare(permitted_then_nan, X, X, on=("cpu", other))
        nan, value = report.differences
        assert report.first is nan
        assert (nan.kind, nan.op, nan.lineno) == ("nan", "subtract", line_of(permitted_then_nan, "gap ="))
        assert (nan.output, value.kind, value.lineno) == ("result[1]", "value", line_of(permitted_then_nan, "early ="))


def test_asking_about_nan_alone():
    options = {"on": ("cpu", FUSING), "kinds": ("nan", "inf")}
    report = xt.compare(permitted_then_nan, X * 2, X, **options)
    assert report.ok and report.only_non_finite and not report.differences
    assert "agree in the kinds that were asked about" in str(report)
    assert not xt.compare(permitted_then_nan, X * 2, X, exact=True, **options).ok
    with pytest.raises(AssertionError, match=r"First difference \(nan\)"):
        xt.testing.assert_same(permitted_then_nan, X, X, **options)
    for kinds in ((), ("NaN",), 3):
        with pytest.raises(ArgumentError, match="kinds must list"):
            xt.compare(xt.sqrt, X, on=("cpu", "reference"), kinds=kinds)


def test_asking_about_nan_alone_searches_for_nothing_else(monkeypatch):
    programs = []
    run = DeviceSide.run
    monkeypatch.setattr(DeviceSide, "run", lambda side, graph, given: programs.append(graph) or run(side, graph, given))
    report = xt.compare(lambda x: xt.tanh(x * x - x), X, on=("reference", FUSING), kinds=("nan", "inf"))
    assert report.ok and report.outputs
    assert len(programs) == 2  # the plain run, and one that gives its inner results


def test_asking_about_nan_alone_finds_one_that_the_outputs_hide(plant):
    plant("tanh", lambda y, x: y.builder.select(x > 1, np.nan, y))
    report = against_reference(lambda x: xt.nan_to_num(xt.tanh(x)), X, kinds=("nan", "inf"))
    assert (report.first.op, report.first.kind) == ("tanh", "nan")


@pytest.mark.cuda_compile
@pytest.mark.parametrize("kinds", [None, ("nan", "inf")])
def test_a_maximum_that_cublas_takes_over_is_one_entry_with_values(kinds, rng):
    x, w = normal(rng, 2, 64, 64)
    x[1, 1] = np.nan
    sides = "cpu", xt.Target("cuda-sim", fast_math="no_nans")
    (entry,) = xt.compare(lambda x, w: xt.maximum(x @ w, 0), x, w, on=sides, kinds=kinds).differences
    assert (entry.op, entry.kind, entry.fused, entry.count) == ("maximum", "nan", True, 64)
    assert entry.examples[0].inputs == ("nan", "0.0")
    assert list(entry.examples[0].outputs.values()) == ["0.0", "nan", "nan"]


def test_a_nan_that_rounding_makes_is_not_listed_again_as_rounding(plant):
    plant("sum", lambda y, *_: y * (1 + 2**-23))
    report = against_reference(lambda x: xt.sqrt(xt.asarray([1.0, 5.0]) - xt.sum(x)), np.float32([0.25] * 4))
    assert [each.kind for each in report.differences] == ["nan"]


def test_a_product_has_no_inputs_at_the_index_of_its_result(plant, rng):
    plant("dot", lambda y, *_: y * 2)
    first = against_reference(xt.matmul, *normal(rng, 2, 8, 8)).first
    assert first.op == "dot" and first.examples[0].inputs == () and "inputs" not in str(first)


def test_each_kind_in_one_op_is_listed(plant):
    plant("negative", lambda y, x: y.builder.select(x > 1, np.nan, 0 - x))
    report = against_reference(lambda x: -x, np.float32([0, 2]), kinds="signed_zero")
    assert [each.kind for each in report.differences] == ["nan", "signed_zero"]
    assert report.first.kind == "signed_zero"


def test_a_terminal_shows_progress(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for stream in (Terminal(), io.StringIO()):
        monkeypatch.setattr(sys, "stderr", stream)
        xt.compare(permitted_then_nan, X, X, on=("cpu", FUSING))
        assert ("Checking permitted_then_nan on cpu" in stream.getvalue()) is stream.isatty()


def test_what_could_not_be_checked_may_hide_any_finite_kind(monkeypatch):
    monkeypatch.setattr(fusion, "_ROUNDS", 0)
    report = xt.compare(lambda x: xt.tanh(x * x - x), X, on=("reference", FUSING), kinds="signed_zero")
    assert (report.ok, report.first.kind) == (False, "unchecked")


def test_a_tolerance_holds_when_only_nan_is_asked_about():
    options = {"on": ("cpu", FUSING), "kinds": ("nan", "inf"), "rtol": 1e-12}
    report = xt.compare(lambda x: x * x - x, X, **options)
    assert not report.ok and not report.only_non_finite


def test_a_relative_tolerance_is_of_the_second_side():
    half = Demands(rtol=0.5)
    assert not half.exceeded(np.float32([1]), np.float32([2]))
    assert half.exceeded(np.float32([2]), np.float32([1]))


def test_two_records_are_held_to_the_stricter_of_each_demand():
    both = strictest([Demands(rtol=1e-3, atol=1e-6, kinds=("nan",)), Demands(1e-5, 1e-2, True, ("inf",))])
    assert both == Demands(rtol=1e-5, atol=1e-6, exact=True, kinds=("nan", "inf"))


def test_a_fault_far_into_a_large_tensor_has_its_own_index(plant):
    x = np.zeros(2 * BLOCK, np.float32)
    x[BLOCK + 7] = 1
    plant("negative", lambda y, x: y * 2)
    (example,) = against_reference(xt.negative, x).first.examples
    assert (example.index, example.inputs) == ((BLOCK + 7,), ("1.0",))
