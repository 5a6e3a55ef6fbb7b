"""A repeated call takes the native fast path, which must behave as the general one does."""

import gc
import sys

import numpy as np
import pytest

import xtensor as xt
from xtensor._core.program import Program


def test_repeated_calls_skip_the_general_path(monkeypatch):
    x, captured = xt.asarray([1.0, 2.0]), xt.asarray([10.0, 20.0])
    flat = xt.jit(lambda x, s: x * s + captured)
    nested = xt.jit(lambda d, *, n: {"sum": [d["x"][:n] + d["y"]]}, static_argnames="n")

    def calls(s):
        return xt.tree.map(xt.Tensor.tolist, [x + x, x * s, x[1], x.sum(), flat(x, s), nested({"x": x, "y": s}, n=1)])

    calls(2.0)
    monkeypatch.setattr(Program, "run", None)
    assert calls(3.0) == [[2, 4], [3, 6], 2, 3, [13, 26], {"sum": [[4]]}]


def test_a_repeated_jit_call_runs_no_python():
    add, x, entered = xt.jit(lambda x, y: x + y), xt.ones(2), []
    add(x, x)
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name) if event == "call" else None)
    try:
        positional = add(x, x, **{})
        assert entered == []
        by_name = add(x, y=positional)
    finally:
        sys.setprofile(None)
    assert entered and by_name.tolist() == [3, 3]


def test_a_repeated_call_still_checks_everything(mode):
    scale, x = mode(lambda x, s: x * s), xt.ones(2, xt.uint8)
    assert [scale(x, s).tolist() for s in (1, 2, 255)] == [[1, 1], [2, 2], [255, 255]]
    with pytest.raises(OverflowError):
        scale(x, 256)
    assert [(y.dtype, str(y[0].item())) for y in (scale(x, s) for s in (True, 0.0, -0.0, np.nan, 0.0))] == [
        (xt.uint8, "1"),
        *[(xt.float32, shown) for shown in ("0.0", "-0.0", "nan", "0.0")],
    ]
    with xt.config.override(promotion="strict"), pytest.raises(xt.TypePromotionError):
        scale(x, 0.0)
    assert xt.grad(lambda s: xt.sum(scale(x, s)))(0.0).item() == 2
    xt.jit(xt.negative, donate_argnums=0)(x)
    with pytest.raises(xt.DonatedTensorError):
        scale(x, 1)


def test_a_repeated_call_that_donates_skips_the_general_path(monkeypatch):
    step = xt.jit(lambda state, x: {"w": state["w"] + x}, donate_argnums=0)
    x = xt.ones(2)
    state = step({"w": xt.zeros(2), "unused": xt.zeros(2)}, x) | {"unused": xt.zeros(2)}
    with monkeypatch.context() as patched:
        patched.setattr(Program, "run", None)
        result, line = step(state, x), sys._getframe().f_lineno
    assert result["w"].tolist() == [2, 2] and x.tolist() == [1, 1]
    for use in (state["w"].tolist, state["unused"].tolist, lambda: step(state, x)):
        with pytest.raises(xt.DonatedTensorError, match=f"test_dispatch.py:{line}"):
            use()


def test_a_repeated_call_that_donates_spares_what_is_still_needed():
    step = xt.jit(lambda w, x: w + x, donate_argnums=0)
    for _ in range(3):
        x = xt.ones(2)
        assert step(x, x).tolist() == [2, 2] and step(1.0, 2.0).item() == 3
        x = xt.ones(2) * 3
        _, pullback = xt.vjp(xt.square, x)
        step(x, xt.ones(2))
        assert pullback(xt.ones(2))[0].tolist() == [6, 6]
        del pullback


def test_a_static_number_is_not_taken_for_a_traced_one():
    f = xt.jit(lambda x, n=1: x[:n], static_argnums=1)
    assert [f(xt.ones(4), *n).size for n in ([], [], [2], [2], [3], [])] == [1, 1, 2, 2, 3, 1]


def test_the_fast_path_leaks_no_references():
    x, f = xt.ones(2), xt.jit(lambda d, s: [d["x"] * s])
    donating = xt.jit(xt.add, donate_argnums=0)

    def counts_after(repeats):
        for _ in range(repeats):
            f({"x": x + x}, 2.0), x * 2.0, donating(x + x, x)
        gc.collect()
        return [sys.getrefcount(item) for item in (x, x._value, x._value.array, x._value.spec, x._value.type)]

    assert counts_after(3) == counts_after(100)
