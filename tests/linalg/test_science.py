"""Against SciPy."""

import numpy as np
import pytest
import scipy.linalg
from support import assert_derivatives, assert_trees_close

import xtensor as xt
from xtensor import linalg


def draw(rng, kind, *shape):
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind == "c" else 0)


@pytest.mark.parametrize("kind", "fc")
@pytest.mark.long
def test_factors_and_their_solvers(kind, rng):
    a, b = draw(rng, kind, 2, 40, 40), draw(rng, kind, 40, 3)
    positive = a[0] @ a[0].conj().T + np.eye(40)

    def everything(m, a):
        found = [m.lu_factor(a), *[m.cho_solve(m.cho_factor(positive, lower), b[:, 0]) for lower in (False, True)]]
        for trans in range(3):
            found += [m.lu_solve(found[0], b, trans), m.solve_triangular(a + 9 * np.eye(40), b, trans, lower=True)]
        return found

    expected = xt.tree.map(lambda *rows: np.stack(rows), *[everything(scipy.linalg, each) for each in a])
    assert_trees_close(xt.jit(xt.vmap(lambda a: everything(linalg, a)))(a), expected, 1e-10)
    assert_trees_close(linalg.lu_solve(linalg.lu_factor(a), b), expected[3], 1e-10)


@pytest.mark.quick_for(kind="f")
@pytest.mark.parametrize("kind", "fc")
def test_the_exponential(kind, rng):
    a = draw(rng, kind, 5, 6, 6) * np.array([0, 1e-3, 0.3, 3, 30])[:, None, None]
    a[0] = np.diag([1e8] * 5, 1) * 1e-6 - np.eye(6)
    for found, matrix in zip(np.asarray(linalg.expm(a)), a):
        expected = scipy.linalg.expm(matrix)
        assert abs(found - expected).max() <= 1e-12 * abs(expected).max()
    assert np.isnan(linalg.expm(np.float32([[np.inf, 0], [0, 1]]))).all()
    with pytest.raises(xt.LoopLimitError, match="Raise max_squarings"):
        linalg.expm(a * 1e12).tolist()


def test_derivatives(rng):
    a, b = rng.normal(size=(3, 3)) * 2, rng.normal(size=3)
    assert_derivatives(lambda a, b: [linalg.expm(a), linalg.lu_solve(linalg.lu_factor(a), b, 1)], [a, b], order=1)


def test_custom_root_differentiates_the_equation_and_not_the_solver(rng):
    def root(w, shift):
        def fixed_point(f, x):
            count, x = xt.while_loop(lambda s: abs(f(s[1])).max() > 1e-15, lambda s: (s[0] + 1, s[1] + f(s[1])), (0, x))
            return x, count

        linear = lambda g, y: linalg.solve(xt.jacfwd(g)(y), y)
        return xt.custom_root(lambda x: xt.tanh(w @ x + shift) - x, xt.zeros_like(shift), fixed_point, linear, True)

    w, shifts = rng.normal(size=(2, 2)) / 4, rng.normal(size=(3, 2))
    roots, counts = xt.vmap(root, (None, 0))(w, shifts)
    assert_trees_close(roots, np.tanh(np.asarray(roots) @ w.T + shifts), 1e-13)
    assert counts.min() > 3
    assert_derivatives(lambda *given: root(*given)[0], [w, shifts[0]])
    with pytest.raises(xt.ArgumentError, match="f must return the structure and shapes"):
        xt.custom_root(xt.sum, xt.ones(2), lambda f, x: x, lambda g, y: y)
