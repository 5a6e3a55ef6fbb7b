"""`"cuda-sim"` as users meet it."""

import json
import re

import numpy as np
import pytest
from support import ALL_DTYPES, FLOATS, JitOn, assert_bits, assert_trees_close, run_python

import xtensor as xt
from lowering.expand import indexing
from lowering.passes.stablehlo import enforce_ieee
from xtensor._cli.main import main
from xtensor._pjrt import cuda_schedule
from xtensor._sides import simulated
from xtensor.errors import SimulationError

pytestmark = pytest.mark.cuda_compile

BOTH = ("cpu", "cuda-sim")
X = np.random.default_rng(0).uniform(0.5, 2, (64, 64)).astype(np.float32)


def layer(x):
    shifted = x + 1
    ratio = shifted / x.T
    return ratio @ x


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def test_a_report_says_that_it_is_simulated_and_what_was_modelled():
    exact = xt.compare(lambda x: xt.sqrt(x / x.T), X, on=BOTH, exact=True)
    assert exact.ok and "not on a GPU" in str(exact) and "modelled" not in str(exact)
    report = xt.compare(lambda x: xt.exp(layer(x) / 99), X, on=BOTH)
    assert report.ok and "rests on these, which were modelled and not executed: cuBLAS, ex2.approx." in str(report)
    sides = json.loads(report.to_json())["sides"]
    assert [(side["simulated"], side["modelled"]) for side in sides] == [(False, []), (True, ["cuBLAS", "ex2.approx"])]


@pytest.mark.parametrize(
    ("permission", "function", "x", "op", "kind", "line"),
    [
        (True, layer, X, "divide", "value", 2),
        ("reciprocal", layer, X, "divide", "value", 2),
        ("tf32", layer, X, "dot", "value", 3),
        ("flush_subnormals", lambda x: x * 2 + x.T, X * np.float32(2.0**-128), "multiply", "subnormal", 0),
    ],
    ids=["all", "reciprocal", "tf32", "flush"],
)
def test_fast_math_differs_at_its_line(permission, function, x, op, kind, line):
    first = xt.compare(function, x, on=("cpu", xt.Target("cuda-sim", fast_math=permission))).first
    assert (first.op, first.kind, first.lineno) == (op, kind, line_of(function, line))


def test_without_the_cure_for_division_it_differs_at_its_line(monkeypatch):
    assert xt.compare(layer, X, on=BOTH).ok
    monkeypatch.setattr(enforce_ieee._Enforcer, "_approximates", lambda self, operand: False)
    report = xt.compare(layer, X, on=BOTH)
    assert (report.first.op, report.first.lineno, report.first.side) == ("divide", line_of(layer, 2), "cuda-sim")
    assert "div.full" in report.sides[1].modelled


def test_without_the_cure_for_scatter_max_executed_code_alone_differs(monkeypatch):
    def largest(x, i, y):
        return x.at[i].max(y)

    arguments = np.float32([-0.0]), np.array([0, 0]), np.float32([0, 0])
    assert xt.compare(largest, *arguments, on=BOTH).ok
    monkeypatch.setattr(indexing, "_ORDERED_BY_BITS", ())
    report = xt.compare(largest, *arguments, on=BOTH)
    assert (report.first.kind, report.first.lineno, report.sides[1].modelled) == (
        "signed_zero",
        line_of(largest, 1),
        (),
    )


def test_atomics_are_a_finding_unless_they_are_permitted(monkeypatch, rng):
    add, arguments = lambda i, y: xt.zeros(2, "float64").at[i].add(y), (rng.integers(0, 2, 999), rng.normal(size=999))
    report = xt.compare(add, *arguments, on=("cpu", xt.Target("cuda-sim", fast_math="nondeterministic")))
    assert report.ok and "one of many orders of atomic updates" in report.sides[1].modelled
    schedule = simulated._schedule
    atomic = {"xla_gpu_deterministic_ops": False, "xla_gpu_exclude_nondeterministic_ops": False}
    monkeypatch.setattr(indexing, "_sorts", lambda b: False)
    monkeypatch.setattr(
        simulated, "_schedule", lambda text, options, *rest: schedule(text, (*options, *atomic.items()), *rest)
    )
    with pytest.raises(SimulationError, match="depends on the order of its threads"):
        xt.compare(add, *arguments, on=BOTH)


@pytest.mark.parametrize(
    ("part", "old", "new", "message"),
    [
        ("ptx", ".rn.f32", ".f32", "ptxas may fuse `mul.f32 .*` and `add.f32"),
        ("thunks", "kCustomKernel", "kTeleport", "does not know the Teleport thunk"),
    ],
)
def test_a_dump_with_a_flaw_raises(monkeypatch, part, old, new, message):
    def flawed(text, options, target, cache_dir):
        dump = cuda_schedule._dump(text, dict(options), target)
        return cuda_schedule.LaunchSchedule(dump | {part: json.loads(json.dumps(dump[part]).replace(old, new))})

    monkeypatch.setattr(simulated, "_schedule", flawed)
    with pytest.raises(SimulationError, match=message):
        xt.compare(lambda x: x * x + x, X, on=BOTH)


@pytest.mark.parametrize("dtype", [dtype for dtype in ALL_DTYPES if dtype.kind != "c"], ids=str)
def test_loops_branches_sorts_and_scatters_in_every_dtype(cuda_jit, dtype, rng):
    def program(x, ids):
        def step(carry, row):
            placed = xt.cond(row[0] > row[1], lambda: carry.at[ids].max(row), lambda: carry.at[ids].set(row))
            return xt.sort(placed), (xt.argsort(row), xt.argmax(placed), xt.max(row))

        last, stacks = xt.scan(step, x[0], x)
        return xt.while_loop(
            lambda state: state[0] < ids[0] % 3 + 1, lambda s: (s[0] + 1, xt.flip(s[1])), (0, last)
        ), stacks

    x, ids = rng.integers(0, 2 if dtype is xt.bool else 100, (5, 301)).astype(dtype.dtype), rng.integers(0, 301, 301)
    for found, wanted in zip(*map(xt.tree.leaves, (cuda_jit(program)(x, ids), xt.jit(program, device="cpu")(x, ids)))):
        assert_bits(found, np.asarray(wanted))


def recurrent_loss(w, table, ids):
    def step(h, x):
        h = xt.nn.layer_norm(xt.tanh(h @ w + x))
        return h, xt.sort(h)[:, -1]

    h, tops = xt.scan(step, table[ids[0]], table[ids])
    return xt.nn.cross_entropy(h @ table.T, ids[0]) + tops.mean()


@pytest.mark.parametrize(
    ("side", "dtype"),
    [*[("cuda-sim", dtype) for dtype in FLOATS], *[(f"cuda-sim:sm_{n}", xt.bfloat16) for n in (80, 100, 120)]],
    ids=str,
)
def test_a_gradient_through_a_loop(side, dtype, rng):
    w, table = ((rng.normal(size=shape) / 4).astype(dtype.dtype) for shape in [(16, 16), (20, 16)])
    gradient, ids = xt.grad(recurrent_loss, (0, 1)), rng.integers(0, 20, (3, 4))
    wanted = xt.jit(gradient, device="cpu")(w, table, ids)
    assert_trees_close(JitOn(side, gradient)(w, table, ids), wanted, 16 * xt.finfo(dtype).eps)


def test_fast_products_are_modelled_with_what_is_fused_into_them(rng):
    f = lambda x, w, bias: xt.nn.gelu(xt.nn.relu(x.astype("float32").mT @ w + bias) @ w + bias)
    x, w, bias = (
        rng.normal(size=(2, 128, 128)).astype(xt.bfloat16.dtype),
        X.repeat(2, 0).repeat(2, 1) / 99,
        X[:2].ravel(),
    )
    for policy, part in [(True, "tensor-core kernels"), ("contract,excess_precision,no_nans,simplify", "cuBLAS")]:
        fast = JitOn("cuda-sim", f, policy)
        assert_trees_close(fast(x, w, bias), xt.jit(f, device="cpu")(x, w, bias), 2e-3)
        assert part in fast.side.origin().modelled


def test_a_fully_masked_softmax_is_zero(cuda_jit):
    mask = np.arange(12).reshape(3, 4) // 4 != 1
    assert_bits(cuda_jit(lambda x: xt.nn.softmax(x, where=mask))(np.ones((3, 4), "f")), mask / np.float32(4))


def test_constants_empty_tensors_float0_and_callbacks(cuda_jit):
    def f(x, n, nothing):
        folded = (xt.arange(300.0).reshape(3, 100).T, xt.full(2, complex(np.nan, -0.0)), xt.arange(3) > 0)
        return folded, nothing + 1, xt.grad(lambda n: x.sum(), allow_int=True)(n), xt.pure_callback(np.flip, x, x), x

    arguments = X, 3, np.zeros((0, 2))
    assert_trees_close(cuda_jit(f)(*arguments), xt.jit(f, device="cpu")(*arguments), 0)


def test_records_and_conformance_stay_marked(tmp_path, capsys):
    ours, theirs, page = (str(tmp_path / name) for name in ("cpu.xtr", "simulated.xtr", "diff.html"))
    xt.record(layer, X, path=theirs, device="cuda-sim")
    report = xt.compare(layer, X, on=("cpu", theirs))
    assert report.ok and report.sides[1].simulated and report.sides[1].modelled == ("cuBLAS",)
    for device, path in (("cpu", ours), ("cuda-sim", theirs)):
        assert main(["conformance", "--device", device, "--only", "x / y / z", "--only", "fft", "--out", path]) == 0
    capsys.readouterr()
    assert main(["diff", ours, theirs, "--html", page]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "diff.html").read_text()):
        assert "not on a GPU" in text and "cuFFT" in text
    assert (
        main(["conformance", "--device", "cuda-sim", "--only", "x / y / z", "--fast-math", "true", "--out", theirs])
        == 0
    )
    assert main(["diff", ours, theirs, "--common"]) == 1


def test_it_is_no_device_and_never_stands_in_for_one():
    with pytest.raises(xt.DeviceError, match="only a side"):
        xt.ones(1, device="cuda-sim")
    with pytest.raises(xt.DeviceError, match="sm_90"):
        xt.compare(layer, X, on=("cpu", "cuda-sim:sm_1"))
    script = "import xtensor as xt; xt.compare(xt.exp, 1.0)"
    assert "CUDA is not available" in run_python(script, check=False, CUDA_VISIBLE_DEVICES="").stderr


def test_a_second_process_compiles_nothing(tmp_path):
    script = """
        import sys, xtensor as xt
        from xtensor._pjrt import cuda_schedule
        if sys.argv[1] == "second":
            cuda_schedule._dump = None
        assert xt.compare(xt.sqrt, xt.ones(3), on=("cpu", "cuda-sim")).ok
    """
    for turn in ("first", "second"):
        assert run_python(script, turn, XT_CACHE_DIR=str(tmp_path)).stderr == ""


@pytest.mark.parametrize("model", ["digits", "gpt2"])
def test_a_real_training_step_agrees_with_the_cpu(model):
    script = "from examples.compare_steps import main; main()"
    assert re.search(
        f"not on a GPU.*{model}: the sides agree", run_python(script, model, "cuda-sim", timeout=900).stdout, re.S
    )
