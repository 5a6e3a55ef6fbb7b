"""The cases that the samples, which every op's derivatives are checked on to second order, leave out."""

import itertools

import numpy as np
import pytest
from support import assert_derivatives, assert_trees_close

import xtensor as xt

la = xt.linalg


@pytest.mark.long
def test_wide_full_and_values_only_decompositions(rng):
    def function(a):
        return la.svd(a), la.qr(a), la.qr(a.mT, mode="complete")

    assert_derivatives(function, [rng.normal(size=(2, 3)) + 1j * rng.normal(size=(2, 3))], order=1)
    assert_derivatives(lambda a: (la.svdvals(a), la.eigvalsh(a), la.eigvals(a)), [rng.normal(size=(3, 3))], order=1)


def test_pinv_at_repeated_singular_values_and_at_low_rank(rng):
    function = lambda a: la.pinv(xt.stack([a, a[:, :1] * a[:1]]), rtol=1e-9)
    assert_derivatives(function, [np.eye(2, 3) * (1 + 1j)], order=1)


def det_derivative(a, order):
    """Exact, since the determinant is affine in each element."""
    units = np.eye(a.size).reshape(-1, *a.shape)
    result = np.zeros((a.size,) * order, a.dtype)
    for index in itertools.product(range(a.size), repeat=order):
        for chosen in itertools.product((0, 1), repeat=order):
            moved = a + sum(units[n] * on for n, on in zip(index, chosen))
            result[index] += (-1) ** (order - sum(chosen)) * np.linalg.det(moved)
    return result.reshape(a.shape * order)


@pytest.mark.quick_for(factor=1.0)
@pytest.mark.parametrize("factor", [1.0, 1 + 2j])
def test_det_has_two_derivatives_at_singular_matrices(factor):
    regular = [np.eye(3), [[1, 2, 3], [4, 5, 6], [7, 8, 10]]]
    singular = [[[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[1, 2, 3], [2, 4, 6], [0, 1, 5]], np.eye(3, k=1)]
    stack = np.array([*regular, *singular, np.ones((3, 3)), np.zeros((3, 3))]) * factor

    def slopes(a):
        return xt.vjp(la.det, a)[1](xt.ones_like(a[..., 0, 0]))[0]

    direction = np.arange(9).reshape(3, 3) ** 2 * np.ones_like(stack)
    first, pullback = xt.jit(lambda a: (slopes(a), xt.vjp(slopes, a)[1](direction)[0]))(stack)
    assert_trees_close(first, np.array([det_derivative(a, 1) for a in stack]), 1e-11)
    assert_trees_close(pullback, np.array([np.tensordot(det_derivative(a, 2), direction[0]) for a in stack]), 1e-10)


def test_det_has_further_derivatives_wherever_there_is_an_inverse():
    def third(t, a):
        return xt.grad(xt.grad(xt.grad(lambda t: la.det(a + t * np.diag([1.0, 2.0, 4.0])))))(t)

    found = xt.jit(xt.vmap(third, (None, 0)))(np.float64(0), np.array([np.eye(3), np.ones((3, 3))]))
    assert_trees_close(found, np.array([48, np.nan]))


def test_the_gradient_of_det_survives_its_underflow():
    gradient = xt.jit(xt.grad(la.det))(np.float32([[2, 1], [1, 3]]) * np.float32(1e-25))
    np.testing.assert_allclose(gradient, np.array([[3, -1], [-1, 2]]) * 1e-25, rtol=1e-5)


def test_a_solve_and_its_gradient_factor_once():
    step = xt.jit(xt.value_and_grad(lambda a, b: la.solve(a, b).sum() + la.slogdet(a)[1], argnums=(0, 1)))
    mapped = xt.jit(xt.vmap(la.solve, (None, 0)))
    for lowered in (step.lower(np.eye(3), np.ones(3)), mapped.lower(np.eye(3), np.ones((7, 3)))):
        (call,) = [line for line in lowered.as_text().splitlines() if "getrf" in line]
        assert ": (tensor<3x3xf64>)" in call
