"""A rule is transposed only if it is known to be linear."""

import numpy as np
import pytest
from support import assert_trees_close

import xtensor as xt
from xtensor import linalg, nn
from xtensor._core.stage import trace
from xtensor._core.tensor import wrap
from xtensor._reference.samples import SAMPLES
from xtensor._transforms.linear_solve import dependence_of

X = np.array([0.5, -1.5, 2.0])
ZEROS = np.zeros(3)
MATRIX = np.array([[4.0, 1, 0], [2, 3, 1], [0, -1, 5]])


def with_jvp(rule):
    f = xt.custom_jvp(lambda x: x)
    f.defjvp(lambda primals, tangents: (primals[0], rule(primals[0], tangents[0])))
    return f


def with_vjp(rule):
    f = xt.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return f


def transposing(rule):
    """The two derivatives that transpose `rule`, and so give the transpose of its matrix."""
    return [xt.jacrev(with_jvp(rule)), lambda x: xt.jacfwd(with_vjp(rule))(x).T]


def halving(x, t):
    return xt.while_loop(lambda t: xt.max(abs(t)) > 1e-3, lambda t: t / 2, t, max_steps=50)


NOT_LINEAR = {
    "multiply": lambda x, t: t * t,
    "divide": lambda x, t: x / t,
    "dot": lambda x, t: (t @ t) * x,
    "sign": lambda x, t: xt.sign(t),
    "maximum": lambda x, t: xt.clip(t, -1, 1),
    "greater": lambda x, t: xt.where(t > 0, t, 0),
    "convert": lambda x, t: xt.astype(xt.astype(t, xt.int32), t.dtype),
    "stop_gradient": lambda x, t: xt.stop_gradient(t),
    "sin": lambda x, t: xt.jit(xt.checkpoint(xt.sin))(t),
    "cos": lambda x, t: xt.cond(x[0] > 9, xt.cos, xt.negative, t),
    "tanh": lambda x, t: xt.scan(lambda c, _: ((t, xt.tanh(c[0])), None), (x, x), length=2)[0][1],
    "less": lambda x, t: xt.cond(t[0] < 0, xt.positive, xt.negative, t),
    "the condition of the loop": halving,
    "exp": lambda x, t: with_jvp(lambda x, t: t)(xt.exp(t)),
    "solve": lambda x, t: linalg.solve(xt.diag(t), x),
    "the matrix of cg": lambda x, t: linalg.cg(lambda v: t * v, x)[0],
    "callback": lambda x, t: xt.pure_callback(np.negative, t, t),
}


@pytest.mark.parametrize("fault", NOT_LINEAR)
def test_a_rule_that_is_not_linear_is_refused(fault):
    for derivative in transposing(NOT_LINEAR[fault]):
        with pytest.raises(xt.ArgumentError, match=f"not known to be linear: its argument reaches {fault}"):
            xt.eval_shape(derivative, X)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, xt.jit, xt.vmap, xt.checkpoint], ids=["plain", "jit", "vmap", "checkpoint"]
)
def test_the_refusal_names_the_line_and_spares_the_other_mode(wrap, mode):
    f = wrap(with_jvp(lambda x, t: t * t))
    with pytest.raises(xt.ArgumentError, match=r"multiply at .*test_linearity.py:\d+\. Make the rule linear"):
        mode(xt.grad(lambda x: f(x).sum()))(X)
    assert_trees_close(mode(lambda x: xt.jvp(f, (x,), (x,))[1])(X), X * X)


@pytest.mark.parametrize("rule", [lambda x, t: xt.cos(x), lambda x, t: t + 1], ids=["no tangent", "affine"])
def test_a_rule_that_adds_a_constant_is_refused_when_it_runs(rule, mode):
    for derivative in transposing(rule):
        with pytest.raises(xt.ArgumentError, match="is not linear: it maps zero to"):
            mode(derivative)(X).tolist()


def test_python_cannot_branch_on_a_tangent():
    with pytest.raises(xt.ConcretizationError, match="computed from the tangent"):
        xt.grad(with_jvp(lambda x, t: t if t > 0 else 0 * t))(1.0)


def test_a_rule_that_applies_its_own_iterative_function_is_refused():
    f = xt.custom_jvp(lambda x: halving(None, x))
    f.defjvp(lambda primals, tangents: (f(*primals), f(*tangents)))
    with pytest.raises(xt.ArgumentError, match="the condition of the loop"):
        xt.eval_shape(xt.jacrev(f), X)


LINEAR = [
    lambda x, t: xt.where(x > 0, t / x, 0) - xt.fma(x, t, t),
    lambda x, t: xt.zeros_like(t).at[np.array([2, 0])].set(t[:2]).at[1].add(t[2]).at[0].multiply(x[1]),
    lambda x, t: xt.asarray(ZEROS).at[1:].set(t[:2]),
    lambda x, t: (MATRIX @ xt.stack([x, t], axis=1))[:, 1] - MATRIX @ ZEROS,
    lambda x, t: xt.cumsum(t) + xt.mean(t) + xt.roll(t, 1) + xt.convolve(t, x, "same") + xt.pad(xt.diff(t), (1, 0)),
    lambda x, t: xt.real(xt.fft.ifft(xt.fft.fft(t) * x)),
    lambda x, t: linalg.solve(MATRIX, t) + linalg.lu_solve(linalg.lu_factor(MATRIX), t) + linalg.lstsq(MATRIX, t)[0],
    lambda x, t: linalg.gmres(MATRIX, t, t)[0],
    lambda x, t: xt.vmap(lambda x, t: xt.cond(x > 0, lambda t: t * x, xt.zeros_like, t))(x, t),
    lambda x, t: xt.scan(lambda c, row: (c * row[0] + row[1],) * 2, 0.0, (x, t))[1],
    lambda x, t: xt.while_loop(lambda c: c[0] < x[2], lambda c: (c[0] + 1, MATRIX @ c[1]), (x[0], t), max_steps=3)[1],
    lambda x, t: xt.jvp(lambda x: nn.softmax(x) * linalg.norm(x), (x,), (t,))[1],
    lambda x, t: xt.vjp(lambda x: xt.sort(x) * xt.std(x), x)[1](t)[0],
    lambda x, t: (xt.exp(t), t * x)[1],
]


@pytest.mark.parametrize("mode", ["jit", pytest.param("eager", marks=pytest.mark.long)], indirect=True)
def test_a_linear_rule_serves_both_modes(mode):
    def rule(x, t):
        return sum((n + 1) * each(x, t) for n, each in enumerate(LINEAR))

    def matrices(x):
        return xt.vmap(lambda t: rule(x, t), out_axes=1)(np.eye(3)), *[found(x) for found in transposing(rule)]

    expected, by_reverse, by_forward = mode(matrices)(X)
    assert_trees_close([by_reverse, by_forward], [expected] * 2, 1e-10)


@pytest.mark.parametrize(
    "sample", [sample for sample in SAMPLES if set(sample.kinds) & set("fc")], ids=lambda x: x.name
)
def test_the_derivatives_of_every_op_are_known_to_be_linear(sample, rng):
    """So a rule, or the map of an iterative solve, may be made of `jvp` and `vjp`."""
    dtype = xt.complex128 if "c" in sample.kinds else xt.float64
    arguments = list(map(xt.asarray, sample.arguments(dtype, rng)))

    def inexact(*given):
        return [y for y in xt.tree.leaves(sample.function(*given)) if y.dtype.kind in "fc"]

    def there_and_back(*tangents):
        _, pushed = xt.jvp(inexact, arguments, list(map(wrap, tangents)))
        return [x._value for x in (*pushed, *xt.vjp(inexact, *arguments)[1](pushed))]

    found = dependence_of(trace("test", there_and_back, [x._value.type for x in arguments]))
    assert (found.fault, found.offset) == (None, False)
