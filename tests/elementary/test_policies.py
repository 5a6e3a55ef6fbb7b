"""What constants, fast math and CUDA's compiler do to the elementary functions."""

import re

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from benchmarks.accuracy import FUNCTIONS

BY_NAME = {function.name: function for function in FUNCTIONS}
APPROXIMATE = ("exp", "expm1", "log", "log1p", "tanh", "erf", "logistic", "rsqrt")


def every_function(x, kind="f"):
    return [f.measured(*(x, x + 0.25)[: f.arity]) for f in FUNCTIONS if kind in f.kinds]


@pytest.mark.long
@pytest.mark.parametrize("dtype", [xt.float32, xt.float64], ids=str)
def test_a_constant_gives_the_bits_of_an_argument(dtype):
    def sevenths():
        return (xt.arange(64, dtype=dtype) - 4) / 7 / 4

    constant, argument = xt.jit(lambda x: (every_function(sevenths()), every_function(x)))(sevenths())
    for found, expected, function in zip(constant, argument, FUNCTIONS):
        assert_bits(found, expected, note=function.name)


def test_a_scalar_constant_gives_the_bits_of_an_argument():
    x = np.arange(64, dtype=np.float32) / 7
    folded = xt.jit(lambda: [xt.exp(xt.asarray(value)) for value in x])()
    assert_bits(np.array(folded), xt.exp(x))


def test_approx_selects_shorter_programs_that_are_roughly_right():
    x = np.linspace(0.01, 5, 100, dtype=np.float32)
    approx = xt.FastMath(approx=True)
    for name in APPROXIMATE:
        strict, plain = (xt.jit(BY_NAME[name].measured, fast_math=p).lower(x).as_text() for p in (False, approx))
        assert len(plain) < len(strict) or (
            plain == strict and name in ("exp", "log") and xt.asarray(x).device.kind == "cuda"
        )
    found = xt.jit(lambda x: [BY_NAME[name].measured(x) for name in APPROXIMATE], fast_math=approx)(x)
    for name, y in zip(APPROXIMATE, found):
        np.testing.assert_allclose(y, BY_NAME[name].exact(x.astype(np.longdouble)).astype(float), rtol=1e-5)


def test_other_permissions_leave_the_functions_alone():
    x = np.linspace(-3, 3, 500, dtype=np.float32)

    @xt.jit
    def both(x):
        with xt.config.override(fast_math=xt.FastMath(contract=True, reassoc=True, no_signed_zeros=True)):
            permitted = every_function(x)
        return permitted, every_function(x)

    for found, expected, function in zip(*both(x), FUNCTIONS):
        assert_bits(found, expected, note=function.name)


@pytest.mark.parametrize("policy", [xt.FastMath(simplify=True), True], ids=["simplify", "all"])
def test_fast_math_does_not_cancel_a_small_argument(policy):
    x = np.float32([1e-12])
    found = xt.jit(lambda x: [f(x) for f in (xt.log1p, xt.expm1, xt.asinh, xt.atanh, xt.sinh)], fast_math=policy)(x)
    np.testing.assert_allclose(found, [x] * 5, rtol=1e-6)


def test_every_function_is_roughly_right_under_all_of_fast_math():
    x = np.linspace(0.05, 2.6, 100, dtype=np.float32)
    with np.errstate(all="ignore"):
        for function, found in zip(FUNCTIONS, xt.jit(every_function, fast_math=True)(x)):
            operands = [v.astype(np.longdouble) for v in (x, x + np.float32(0.25))[: function.arity]]
            np.testing.assert_allclose(found, function.exact(*operands).astype(float), 2e-5, err_msg=function.name)


@pytest.mark.cuda_compile
def test_cuda_neither_divides_nor_takes_roots_approximately():
    def with_slopes(x):
        return xt.jvp(every_function, (x,), (x,))

    ptx = xt.jit(with_slopes).lower(np.ones(256, np.float32), device="cuda").compile(target="sm_90").ptx()
    # What is left is libdevice's: the core of its exponential, and first guesses that it refines in float64.
    allowed = {"ex2.approx.ftz.f32", "rcp.approx.ftz.f64", "rsqrt.approx.ftz.f64"}
    assert "div.rn.f64" in ptx and set(re.findall(r"\b\w+\.(?:approx|full)[.\w]*", ptx)) <= allowed
