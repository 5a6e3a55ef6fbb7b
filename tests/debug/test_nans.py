import contextlib
import cProfile
import linecache
import sys

import numpy as np
import pytest

import xtensor as xt
from xtensor._core.program import Program
from xtensor.errors import DonatedTensorError

X = np.float32([-2, -0.5, 1, 4])


@pytest.fixture(autouse=True)
def debug_nans():
    with xt.config.override(debug_nans=True):
        yield
    assert sys.getprofile() is None


def blamed(function, *args):
    """The error, and the text of the line that it names."""
    with pytest.raises(FloatingPointError) as caught:
        function(*args)
    error = caught.value
    assert f"{error.filename}:{error.lineno}" in str(error)
    return error, linecache.getline(error.filename, error.lineno).strip()


def test_a_discarded_nan_is_passed_over():
    def f(x):
        safe = xt.where(x > 0, xt.log(x), 0)
        root = xt.sqrt(x + 1)
        return (safe + root).sum()

    error, line = blamed(xt.jit(f), X)
    assert (error.op, line) == ("sqrt", "root = xt.sqrt(x + 1)")
    assert "1 of 4 elements, first at [0]: sqrt(-1.0) = nan" in str(error)
    assert np.isfinite(xt.jit(f)(X + 1).item())


@pytest.mark.parametrize(("row", "op"), [(0, "log"), (1, "sqrt")])
def test_each_element_keeps_its_own_origin(row, op):
    def f(x, row):
        sums = xt.stack([xt.log(x), xt.sqrt(x)]) @ x
        return xt.where(xt.arange(2) == row, sums, 0)

    assert blamed(xt.jit(f), X, row)[0].op == op


@xt.config.override(checks=False)
def test_a_nan_made_beside_one_that_is_not_read():
    assert blamed(xt.jit(lambda x, i: xt.sqrt(x)[i]), X, np.int32([2, 9]))[0].op == "gather"


def test_arguments_and_constants():
    assert "already in the argument x" in str(blamed(xt.jit(lambda x: x + 1), np.float32([1, np.nan]))[0])
    assert "constant in where" in str(blamed(xt.jit(lambda x: xt.where(x > 0, x, np.nan)), X)[0])


def test_donated_arguments():
    step = xt.jit(lambda x: xt.sqrt(x), donate_argnums=0)
    bad, good = xt.asarray(X), xt.asarray(X * X)
    assert blamed(step, bad)[0].op == "sqrt"
    assert bad.tolist() == X.tolist()
    assert step(good).tolist() == np.abs(X).tolist()
    with pytest.raises(DonatedTensorError):
        good.tolist()


def test_a_gradient_names_the_forward_line(mode):
    def f(x):
        root = xt.sqrt(x)
        return (root * root).sum()

    error, line = blamed(mode(xt.grad(f)), np.float32([0, 1, 4, 9]))
    assert line == "root = xt.sqrt(x)"
    assert "gradient" in str(error)


def test_eager_ops():
    x = xt.asarray(X)
    error, line = blamed(lambda: xt.sqrt(x) + 1)
    assert (error.op, line) == ("sqrt", "error, line = blamed(lambda: xt.sqrt(x) + 1)")
    assert blamed(xt.vmap(lambda y: xt.sqrt(y)), x)[0].op == "sqrt"
    assert blamed(xt.jvp, lambda y: xt.sqrt(y), (x * 0,), (x * 0,))[0].op == "divide"


def test_a_library_function_with_a_branch():
    assert xt.linalg.vector_norm(np.float32([3, 4])).item() == 5


def test_a_library_function_may_discard_its_own_nan():
    x = xt.asarray(np.float32([np.nan, np.inf, 1, 4]))
    assert xt.nan_to_num(x, posinf=2.0).tolist() == [0, 2, 1, 4]
    assert xt.isclose(x, x).tolist() == [False, True, True, True]
    gradient = xt.grad(lambda y: xt.where(y > 0, xt.sqrt(y), y).sum())(np.float32([0, 1, 4, 16]))
    assert gradient.tolist() == [1, 0.5, 0.25, 0.125]


@contextlib.contextmanager
def hooked(get_hook, set_hook):
    def hook(frame, event, argument):
        frame.f_locals  # noqa: B018  a debugger reads these, which leaves a copy on the frame
        return hook

    before = get_hook()
    set_hook(hook)
    try:
        yield
    finally:
        set_hook(before)


@pytest.mark.parametrize(
    "tool",
    [cProfile.Profile, lambda: hooked(sys.getprofile, sys.setprofile), lambda: hooked(sys.gettrace, sys.settrace)],
    ids=["cProfile", "setprofile", "settrace"],
)
def test_a_profiler_or_a_tracer_changes_nothing_and_keeps_its_hook(tool):
    with tool():
        hooks = sys.getprofile(), sys.gettrace()
        gradient = xt.grad(lambda y: xt.where(y > 0, xt.sqrt(y), y).sum())(np.float32([0, 1, 4, 16]))
        assert gradient.tolist() == [1, 0.5, 0.25, 0.125]
        assert (sys.getprofile(), sys.gettrace()) == hooks
        assert blamed(xt.sqrt, X)[0].op == "sqrt"
        assert (sys.getprofile(), sys.gettrace()) == hooks
        with pytest.raises(xt.ArgumentError, match="temporary copy"):
            gradient[1:][0] = 7
        gradient[0] = 7
    assert gradient[0].item() == 7


def shrink(x):
    return xt.sqrt(x) - 1  # 9 -> 2 -> 0.41 -> -0.36 -> NaN


@pytest.mark.parametrize(
    ("loop", "iteration"),
    [
        (lambda x: xt.scan(lambda c, _: (shrink(c), c), x, length=6)[1], 3),
        (lambda x: xt.scan(lambda c, _: (shrink(c), None), x, length=6, reverse=True)[0], 2),
        (lambda x: xt.while_loop(lambda c: c > -1, lambda c: xt.cond(c < 99, shrink, xt.negative, c), x), 3),
    ],
)
def test_loops_name_the_iteration(loop, iteration):
    error, line = blamed(loop, np.float32(9))
    assert (error.op, error.iteration) == ("sqrt", iteration)
    assert line.startswith("return xt.sqrt(x) - 1")
    assert f"in iteration {iteration} of the loop" in str(error)


def test_infinities():
    def f(x):
        masked = xt.where(x > 0, x, -np.inf)
        return xt.maximum(masked, 0) + x / (x - 1)

    assert np.isinf(np.asarray(xt.jit(f)(X))).any()
    with xt.config.override(debug_nans=False, debug_infs=True):
        assert blamed(xt.jit(f), X)[0].op == "divide"


def test_a_nan_that_only_a_rewrite_makes():
    f = xt.jit(lambda x: (x * 1e30) * 1e30, fast_math=xt.FastMath(reassoc=True))
    error, _ = blamed(f, np.float32([0, 0]))
    assert error.op == "multiply"
    assert "fused" in str(error)


def test_the_setting_inside_a_function_and_off():
    with xt.config.override(debug_nans=False):
        assert blamed(xt.jit(xt.config.override(debug_nans=True)(lambda x: xt.sqrt(x))), X)[0].op == "sqrt"
        f = xt.jit(lambda x: xt.sqrt(x))
        assert np.isnan(f(X).tolist()[0])
        assert [type(entry.program) for entry in f._programs.values()] == [Program]


def test_a_nan_is_followed_back_through_its_infinity(mode):
    def layer(x, w):
        hidden = x @ w
        return xt.nn.layer_norm(hidden)

    x = xt.full((2, 4), 300, xt.float16)
    error, line = blamed(mode(layer), x, xt.full((4, 4), 300, xt.float16))
    assert (error.op, line) == ("dot", "hidden = x @ w")
    assert "standardize" in str(error) and "The cause is an infinity" in str(error)


def test_an_infinity_that_is_not_the_cause_is_not_blamed():
    error, _ = blamed(xt.jit(lambda x: xt.sqrt(xt.stack([xt.exp(x), -x]))), np.float32(1000))
    assert error.op == "sqrt" and "infinity" not in str(error)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_argument_is_named_by_its_path_and_index(value):
    params = {"layers": [{"w{}": np.ones((4, 6), np.float32)}]}
    params["layers"][0]["w{}"][2, 5] = value
    captured = xt.zeros(4)
    error, _ = blamed(xt.jit(lambda step, params: captured @ params["layers"][0]["w{}"]), 1, params)
    assert "the argument params['layers'][0]['w{}'] of" in str(error) and "first at [2, 5]" in str(error)
