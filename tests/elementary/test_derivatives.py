"""Derivatives where the textbook rule overflows, underflows or cancels. mpmath differentiates numerically."""

import mpmath
import numpy as np
import pytest
from support import assert_bits, edge_values, same_bits

import xtensor as xt
from xtensor._ops import special
from xtensor._reference.interpreter import REFERENCES

ASYMPTOTES = [1e-30, 1e-6, 0.3, -0.7, 9, -30, 1e10, -1e19, 1e25]
INSIDE_ONE = [1e-30, -1e-6, 0.3, 0.5, -0.7, 1 - 2**-12, 2**-24 - 1]
TAILS = [1e-30, -1e-6, 0.3, 3, -9]
CASES = {
    "asinh": (xt.asinh, mpmath.asinh, ASYMPTOTES),
    "atan": (xt.atan, mpmath.atan, ASYMPTOTES),
    "acosh": (xt.acosh, mpmath.acosh, [1 + 2**-23, 1.5, 1e10, 1e25, 3e38]),
    "asin": (xt.asin, mpmath.asin, INSIDE_ONE),
    "atanh": (xt.atanh, mpmath.atanh, INSIDE_ONE),
    "tanh": (xt.tanh, mpmath.tanh, [*TAILS, 20, -43, 50]),
    "logistic": (special.logistic_op, lambda x: 1 / (1 + mpmath.exp(-x)), [*TAILS, 40, -86, 100]),
    "softplus": (lambda x: xt.logaddexp(x, 0), lambda x: mpmath.log1p(mpmath.exp(x)), [*TAILS, 40, -86]),
    "erf": (xt.erf, mpmath.erf, [*TAILS, 8.7]),
    "expm1": (xt.expm1, mpmath.expm1, [*TAILS, -80]),
    "log10": (xt.log10, mpmath.log10, [2e-39, 0.3, 3e38]),
    "rsqrt": (special.rsqrt_op, lambda x: 1 / mpmath.sqrt(x), [1e-25, 0.3, 1e20]),
    "hypot": (lambda x: xt.hypot(x, 2.0**-140), lambda x: mpmath.hypot(x, 2.0**-140), [2.0**-120, 2.0**-100, 1e30]),
    "atan2": (lambda x: xt.atan2(2.0**70, x), lambda x: mpmath.atan2(2.0**70, x), [1e20, -1e25, 3]),
    "root": (lambda x: x**0.1, lambda x: x ** float(np.float32(0.1)), [1e-42, 1e-15, 0.3, 1e38]),
    "exp2": (lambda x: 2**x, lambda x: 2**x, [-120, 0.3, 127]),
    "lgamma": (xt.lgamma, lambda x: mpmath.loggamma(x).real, [1e-10, 0.3, 1, 1.4616321, 7, 9, 1e15, -0.25, -3.9]),
}


def derivatives(function, x):
    """The first and second, and the second again in forward mode."""
    first = xt.grad(lambda x: xt.sum(function(x)))
    return first(x), xt.grad(lambda x: xt.sum(first(x)))(x), xt.jvp(first, (x,), (xt.ones_like(x),))[1]


def exact_derivative(function, x, order):
    with mpmath.workprec(700):
        x = mpmath.mpf(float(x))
        return float(mpmath.diff(function, x, order, h=abs(x) * mpmath.mpf(2) ** -100))


@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_right_wherever_representable(name):
    function, exact, points = CASES[name]
    x = np.float32(points)
    for order, found in zip((1, 2, 2), xt.jit(lambda x: derivatives(function, x))(x)):
        expected = np.array([exact_derivative(exact, point, order) for point in x])
        representable = abs(expected) < np.finfo(np.float32).max
        np.testing.assert_allclose(np.asarray(found)[representable], expected[representable], rtol=1.5e-6, atol=6e-45)


def test_lgamma_to_high_order():
    x = np.array([1e-5, 0.3, 0.6, 1.4616321449683622, 3.3, 7.9, 8.1, 40, 1e9, -0.3, -2.75, -20.01])

    @xt.jit
    def orders(x):
        found, function = [], xt.lgamma
        for _ in range(5):
            function = xt.grad(lambda x, f=function: xt.sum(f(x)))
            found.append(function(x))
        return found

    for order, found in enumerate(orders(x)):
        with mpmath.workprec(200):
            np.testing.assert_allclose(found, [float(mpmath.polygamma(order, point)) for point in x], rtol=4e-15)


def test_a_float64_power_has_its_slope_at_the_ends_of_the_range():
    x, y = np.array([(1e300, 0.1), (1e-320, 1e-15), (1e-300, -0.028), (-1, 2.0**60), (3, 2), (-2, 3)]).T
    with mpmath.workprec(200):
        expected = [float(mpmath.re(b * mpmath.mpf(a) ** (mpmath.mpf(b) - 1))) for a, b in zip(x, y)]
    np.testing.assert_allclose(xt.grad(lambda x: xt.sum(x**y))(x), expected, rtol=1e-15)


@pytest.mark.parametrize("exponents", [np.arange(3), np.arange(3, dtype=np.float32)], ids=["integers", "floats"])
def test_a_polynomial_has_its_slope_at_zero(exponents, mode):
    assert mode(xt.grad(lambda x: xt.sum(x**exponents)))(xt.asarray(0.0)) == 1


def test_removable_singularities_have_finite_derivatives():
    @xt.jit
    def slopes(zero, inf):
        functions = [xt.abs, lambda x: x**0, lambda y: zero ** (y + 1), lambda x: xt.hypot(x, zero), lambda x: x**2.5]
        functions += [lambda x: xt.atan2(x, zero), lambda x: xt.abs(x + 0j)]
        found = [xt.grad(f)(zero) for f in functions]
        found += [
            xt.grad(xt.grad(lambda x: x ** (zero + 1)))(zero),
            xt.grad(xt.grad(lambda x: xt.hypot(x, x) ** 2))(zero),
        ]
        return xt.stack(found), xt.stack(
            [xt.grad(xt.logaddexp)(x, y) for x, y in ((-inf, -inf), (inf, 0.0), (0.0, inf))]
        )

    at_zero, at_infinity = slopes(np.zeros((), np.float32), np.full((), np.inf, np.float32))
    assert not np.asarray(at_zero)[:-1].any() and np.isfinite(at_zero).all()
    assert_bits(at_infinity, [0.5, 1, 0])


def test_lengths_have_slopes_at_the_ends_of_the_range():
    scale = np.float32([2.0**-148, 2.0**125.9])
    found = xt.grad(lambda x, y: xt.sum(xt.hypot(x, y)), (0, 1))(3 * scale, 4 * scale)
    np.testing.assert_allclose(found, [[0.6, 0.6], [0.8, 0.8]], rtol=2e-7)


def test_a_derivative_on_a_branch_cut_takes_the_side_of_the_zero():
    z = np.array([complex(2, 0.0), complex(2, -0.0), complex(-2, 0.0), complex(-2, -0.0)])
    slopes = xt.jit(lambda z: [xt.jvp(f, (z,), (xt.ones_like(z),))[1] for f in (xt.asin, xt.acosh)])(z)
    beside = z + 1j * np.copysign(1e-30, z.imag)
    np.testing.assert_allclose(slopes, [1 / np.sqrt(1 - beside**2), 1 / np.sqrt(beside - 1) / np.sqrt(beside + 1)])


@pytest.mark.parametrize("promotion", ["standard", "strict", "tensorflow", "safe"])
def test_derivatives_keep_the_dtype_in_every_promotion_mode(promotion):
    functions = [getattr(xt, name) for name in ("log2", "tan", "asin", "atan", "tanh", "acosh", "erf", "lgamma", "abs")]
    functions += [lambda x, f=f: f(x, x) for f in (xt.pow, xt.hypot, xt.atan2, xt.logaddexp)]
    x = xt.ones(2, dtype=xt.bfloat16)
    with xt.config.override(promotion=promotion):
        found = xt.eval_shape(lambda x: [derivatives(f, x) for f in functions], x)
    assert {y.dtype for y in xt.tree.leaves(found)} == {xt.bfloat16}


@pytest.mark.jax
def test_the_complex_convention_is_that_of_jax():
    import jax
    import jax.numpy as jnp

    z, weight = np.complex64(3 - 4j), np.complex64(0.5 + 2j)
    np.testing.assert_allclose(xt.grad(xt.abs)(z), jax.grad(jnp.abs)(z), rtol=1e-6)
    expected = jax.vjp(lambda z: z / jnp.abs(z), z)[1](weight)
    np.testing.assert_allclose(xt.vjp(xt.sign, z)[1](weight), expected, rtol=1e-6)


def test_complex_derivatives_far_out():
    """Cotangents are not conjugated, so a pullback of 1 is the derivative."""
    cases = [
        (xt.tan, 0.5 + 30j, lambda z: 1 / np.cos(z) ** 2),
        (xt.tanh, -30 + 2j, lambda z: 1 / np.cosh(z) ** 2),
        (xt.asinh, 1e25 + 3e24j, lambda z: 1 / z),
        (xt.atan, 2e19 + 1e19j, lambda z: 1 / z**2),
    ]
    points = [np.complex64([z]) for _, z, _ in cases]
    found = xt.jit(lambda zs: [xt.vjp(f, z)[1](xt.ones_like(z))[0] for (f, *_), z in zip(cases, zs)])(points)
    np.testing.assert_allclose(found, [exact(z.astype(complex)) for (*_, exact), z in zip(cases, points)], rtol=2e-6)


@pytest.mark.parametrize("order", [1, 2])
def test_the_reference_of_polygamma_agrees(order):
    x = np.concatenate([edge_values(xt.float64), np.linspace(-9.7, 12, 200)])
    reference = REFERENCES["polygamma"]
    with np.errstate(all="ignore"):
        expected = reference.evaluate(x, order=order).astype(np.float64)
        found = np.asarray(special.polygamma_op(x, order=order))
        close = (abs(found - expected) <= reference.tolerance(expected, x, order=order)) | same_bits(found, expected)
    assert close.all(), (x[~close], found[~close], expected[~close])
