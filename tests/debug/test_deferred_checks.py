"""When a failed check raises, and what checks cost."""

import copy
import pickle
import threading

import numpy as np
import pytest
from support import run_python

import xtensor as xt
from xtensor._checks.pending import CheckedRun
from xtensor._sides.simulated import SimulatedSide

X = np.float32([10, 20, 30])
look_up = xt.jit(lambda x, i: x[i])


def spoiled():
    return look_up(xt.asarray(X), xt.asarray([0, 7]))


@pytest.mark.parametrize(
    "read", [np.asarray, repr, pickle.dumps, xt.block_until_ready, np.from_dlpack, lambda y: bool(y.sum())]
)
def test_every_read_raises_and_names_the_line(read):
    y = copy.copy(xt.jit(lambda a, b: a + b)(spoiled() * 2, look_up(X, np.int32([0, 1])))).to_device("cpu:1")
    for _ in range(2):
        with pytest.raises(IndexError, match="Index 7") as caught:
            read(y)
        assert "x[i]" in str(caught.value)


def test_save_keeps_the_good_checkpoint(tmp_path):
    xt.save(tmp_path / "w", {"w": xt.ones(2)})
    y = spoiled()
    with pytest.raises(IndexError):
        xt.save(tmp_path / "w", {"w": y})
    assert xt.load(tmp_path / "w")["w"].tolist() == [1, 1]
    with xt.config.override(checks=False):
        np.testing.assert_array_equal(y, [10, np.nan])


def test_other_results_and_threads_are_not_blamed():
    y, found = spoiled(), []
    thread = threading.Thread(target=lambda: found.extend(look_up(X, np.int32([n % 3])).item() for n in range(100)))
    thread.start()
    thread.join()
    assert len(found) == 100
    with pytest.raises(IndexError):
        y.tolist()


@pytest.mark.parametrize("wrap", [np.int32, lambda i: xt.int32(i).copy()])
def test_a_donating_loop_that_reads_nothing_stops(wrap):
    step = xt.jit(lambda w, i: w.at[i].add(1), donate_argnums=0)
    w = xt.zeros(1000)
    assert step.lower(w, wrap(0)).compile().memory().alias_bytes == 4000
    with pytest.raises(IndexError, match="Index 1000"):
        for n in range(10_000):
            w = step(w, wrap(1000 if n == 3 else 0))
    with xt.config.override(checks=False):
        assert w[0].item() == n - 1


def test_true_raises_at_the_call_and_spares_what_was_donated():
    w = xt.zeros(3)
    with xt.config.override(checks=True), pytest.raises(IndexError):
        xt.jit(lambda w, i: w.at[i].add(1), donate_argnums=0)(w, 5)
    assert w.tolist() == [0, 0, 0]


def test_an_eager_op_on_the_cpu_raises_at_its_own_line():
    logits = xt.ones((1, 3), device="cpu")
    for label in (0, 0, 3):
        try:
            xt.nn.cross_entropy(logits, xt.asarray([label]))
        except IndexError as error:
            first = error.lineno
    with pytest.raises(IndexError) as caught:
        xt.nn.cross_entropy(logits, xt.asarray([3]))
    assert caught.value.lineno == first + 4


@pytest.mark.long
@pytest.mark.parametrize(("ending", "status"), [("", 1), ("try: y.item()\nexcept IndexError: pass", 0)])
def test_what_nothing_read_is_reported_at_exit(ending, status):
    script = "import atexit; atexit.register(print, 'bye'); import xtensor as xt\n"
    result = run_python(f"{script}y = xt.jit(lambda x, i: x[i])(xt.ones(2), 5)\n{ending}", check=False)
    assert (result.returncode, "Index 5" in result.stderr, result.stdout) == (status, bool(status), "bye\n")


def test_on_a_mesh():
    mesh = xt.Mesh({"data": 2}, devices=xt.devices("cpu")[:2])
    assert look_up(X, xt.shard(np.int32([0, 1, 2, 0]), mesh, "data")).tolist() == [10, 20, 30, 10]
    with pytest.raises(IndexError, match="Index -4"):
        look_up(X, xt.shard(np.int32([0, 1, 2, -4]), mesh, "data")).tolist()


@pytest.mark.cuda_compile
def test_in_cuda_s_kernels():
    f = xt.jit(lambda x, rows: xt.scan(lambda c, i: (c + x[i].sum(), None), 0.0, rows)[0])
    rows = np.zeros((4, 3000), np.int32)
    lowered, side = f.lower(X, rows, device="cuda"), SimulatedSide("cuda-sim", "sm_90")

    def failure():
        record = side._simulate(lowered.graph, lowered._lowering, [X, rows])[-1]
        return CheckedRun(xt.asarray(record)._value.array, lowered._lowering.checks, None).failure()

    assert failure() is None
    rows[2, 2999] = -4
    assert "Index -4" in str(failure().origin) and "iteration 2" in str(failure().origin)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[xt.arange(3)[::-1]] + x[xt.argsort(x)] + x[xt.argmax(x)],
        lambda x, n: x[n % 3] + x[xt.clip(n, 0, 2)] + n // 2 + xt.sum(x > 0) + xt.cumsum(x > 0),
        lambda x, n: xt.fori_loop(0, 3, lambda i, c: c + x[i] + xt.dynamic_slice(x, [i], [1])[0], 0.0),
        lambda x, n: xt.scan(lambda c, i: (c + x[i], None), 0.0, xt.arange(3))[0],
        lambda x, n: xt.where(x > 0, 0.0, -np.inf) + x.astype(xt.float16),
    ],
)
def test_a_check_that_tracing_settles_costs_nothing(function):
    text = xt.jit(function).lower(X, np.int32(1)).as_text()
    with xt.config.override(checks=False):
        assert xt.jit(function).lower(X, np.int32(1)).as_text() == text


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[xt.arange(4)],
        lambda x, n: x[n % 8 - 3],
        lambda x, n: x[(xt.arange(3) * 100).astype(xt.int8) // 100 - 3],
        lambda x, n: xt.fori_loop(0, 4, lambda i, c: c + x[i], 0.0),
        lambda x, n: xt.scan(lambda i, _: (i + i + 1, x[i]), 0, length=3)[1],
    ],
)
def test_tracing_settles_no_check_that_can_fail(function):
    with pytest.raises(IndexError):
        xt.jit(function)(X, np.int32(7)).tolist()
