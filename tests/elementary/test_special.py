"""Errors against mpmath, special values against SciPy, and derivatives against differences."""

import itertools

import numpy as np
import pytest
import scipy.special
from support import assert_derivatives

import xtensor as xt
from benchmarks.special import CASES, worst_error

EDGES = [-np.inf, -1.0, 0.0, 0.5, 1.0, 30.0, np.inf, np.nan]


def arity(name):
    return getattr(scipy.special, name).nin


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_errors_tails_included(name):
    for dtype, bound in zip((np.float32, np.float64), CASES[name].bounds):
        assert worst_error(name, dtype, 24) <= bound


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_special_values_are_scipy_s(name):
    values = {"betaln": [0.5, 1.0, 30.0, -0.25, np.nan], "gammaln": EDGES[1:]}.get(name, EDGES)
    operands = np.array(list(itertools.product(values, repeat=arity(name)))).T
    np.testing.assert_allclose(
        getattr(xt.special, name)(*operands), getattr(scipy.special, name)(*operands), rtol=1e-12
    )


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    chances, sizes = np.array([0.02, 0.3, 0.5, 0.9]), np.array([0.4, 2.0, 13.0, 25.0])
    operands = [sizes, sizes[[1, 0, 3, 2]] + 0.5, chances][: arity(name)]
    if name in ("ndtri", "logit", "erfinv", "ndtr", "log_ndtr", "i1e"):
        operands = [chances if name in ("ndtri", "logit", "erfinv") else np.array([-25, -3, 0.2, 4])]
    assert_derivatives(getattr(xt.special, name), operands, order=1 if "inc" in name else 2)


def test_a_far_tail_has_a_slope_and_a_huge_parameter_ends():
    assert xt.grad(xt.special.log_ndtr)(np.float32(-1e4)).item() == pytest.approx(1e4)
    assert xt.special.gammainc(np.float64(1e18), 1e18 + 1e9).item() == pytest.approx(0.8413447, 1e-6)
    with pytest.raises(xt.ArgumentError, match="past the limit of 1e8"):
        xt.special.betainc(1e12, 1e12, 0.5).item()
