import dataclasses
import functools
import types

import numpy as np
import pytest
from support import assert_derivatives, assert_trees_close

import xtensor as xt


def with_jvp(scale):
    """`sin`, with a derivative that is `scale` times too large, so that a test sees whether the rule ran."""
    f = xt.custom_jvp(lambda x: xt.sin(x))
    f.defjvp(lambda primals, tangents: (f(*primals), scale * xt.cos(primals[0]) * tangents[0]))
    return f


def with_vjp(scale):
    f = xt.custom_vjp(lambda x: xt.sin(x))
    f.defvjp(lambda x: (f(x), {"cos": xt.cos(x), "note": "any object"}), lambda saved, g: (scale * saved["cos"] * g,))
    return f


WRAPPERS = {
    "plain": lambda f: f,
    "jit": xt.jit,
    "checkpoint": xt.checkpoint,
    "vmap": lambda f: lambda x: xt.vmap(f)(xt.stack([x, x]))[1],
    "vmap of jit": lambda f: lambda x: xt.vmap(xt.jit(f))(x[None])[0],
    "cond": lambda f: lambda x: xt.cond(x > 0, f, lambda v: v, x),
    "scan": lambda f: lambda x: xt.scan(lambda c, _: (f(c), None), x, length=1)[0],
}
rules = pytest.mark.parametrize("make", [with_jvp, with_vjp])
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
X = np.float64(0.7)


@rules
@wrappers
def test_a_rule_survives_every_transform_in_both_modes(make, wrap, mode):
    f = wrap(make(3))
    found = mode(lambda x: (f(x), xt.grad(f)(x), xt.jvp(f, (x,), (1.0,))[1], xt.hessian(f)(x)))(X)
    assert_trees_close(found, (np.sin(X), 3 * np.cos(X), 3 * np.cos(X), -3 * np.sin(X)))


@rules
def test_a_true_rule_is_right_to_second_order(make, rng):
    assert_derivatives(xt.vmap(xt.jit(make(1))), [rng.normal(size=3)])


@rules
@wrappers
def test_a_rule_may_close_over_traced_and_concrete_tensors(make, wrap):
    traced = wrap(lambda x: make(xt.floor(x) + 3)(x))
    concrete = wrap(make(xt.asarray(np.float64(3))))
    assert_trees_close([xt.grad(traced)(X), xt.grad(concrete)(X)], [3 * np.cos(X)] * 2)


@dataclasses.dataclass(slots=True)
class Slotted:
    p: object


@pytest.mark.parametrize("holder", [types.SimpleNamespace, Slotted, lambda p: type("Box", (), {"p": p})])
@pytest.mark.parametrize("wrap", [xt.jit, WRAPPERS["vmap"]])
def test_a_rule_may_reach_a_traced_tensor_through_objects_and_containers(holder, wrap):
    def outer(x):
        box = holder(p={"w": [types.SimpleNamespace(scale=xt.floor(x) + 3)]})
        f = xt.custom_vjp(lambda x: xt.sin(x))
        f.defvjp(lambda x: (f(x), xt.cos(x)), lambda cos, g: (box.p["w"][0].scale * cos * g,))
        return f(x)

    assert_trees_close(xt.grad(wrap(outer))(X), 3 * np.cos(X))


@rules
def test_a_rule_may_close_over_a_batched_tensor(make):
    total = lambda x: xt.sum(xt.vmap(lambda scale: make(scale)(x))(np.array([1.0, 10.0])))
    assert_trees_close(xt.grad(total)(X), 11 * np.cos(X))


@wrappers
def test_what_a_function_closes_over_is_differentiated_through_its_ops(wrap):
    def outer(y):
        f = xt.custom_vjp(lambda x: x * y)
        f.defvjp(lambda x: (f(x), None), lambda _, g: (100 * g,))
        return f(2 * y)

    assert_trees_close([xt.grad(wrap(outer))(X), xt.jvp(wrap(outer), (X,), (1.0,))[1]], [200 + 2 * X] * 2)


def test_eager_rules_run_through_python_and_numpy():
    @xt.custom_vjp
    def root(a):
        x = a
        while abs(x * x - a) > 1e-12:
            x = xt.asarray(np.asarray((x + a / x) / 2))
        return x

    root.defvjp(lambda a: (root(a),) * 2, lambda x, g: (g / (2 * x),))
    assert xt.grad(root)(np.float64(9)).item() == pytest.approx(1 / 6)


def test_nondiff_arguments_keywords_and_defaults(mode):
    @functools.partial(xt.custom_jvp, nondiff_argnums=(0,))
    def apply(function, x, shift=1.0):
        return function(x) + shift

    @apply.defjvp
    def _(function, primals, tangents):
        return apply(function, *primals), 2 * tangents[0] + tangents[1]

    assert_trees_close(mode(xt.grad(lambda x: apply(xt.sin, x) + apply(xt.cos, shift=x, x=x)))(X), 5.0)


def test_a_rule_gets_float0_and_may_hand_it_to_jvp(mode):
    def plain(x, where):
        return x[where["index"]] * where["scale"], where["index"] + 1

    seen = []
    ruled = xt.custom_jvp(plain)

    @ruled.defjvp
    def _(primals, tangents):
        seen.append(tangents[1]["index"].dtype)
        return xt.jvp(plain, primals, tangents)

    arguments = np.arange(3.0), {"index": np.int32(2), "scale": np.float64(5)}
    with_rule, without = (mode(xt.grad(lambda *a: f(*a)[0], (0, 1)))(*arguments) for f in (ruled, plain))
    assert_trees_close(with_rule, without)
    assert seen == [xt.float0]


def test_bwd_may_return_none_and_gets_float0(mode):
    seen = []
    f = xt.custom_vjp(lambda x, others, n: (x * n, n))
    f.defvjp(lambda x, others, n: (f(x, others, n), n), lambda n, g: (seen.append(g[1].dtype) or g[0] * n, None, None))
    found = mode(xt.grad(lambda *a: f(*a)[0], (0, 1)))(X, {"a": X}, 4)
    assert_trees_close(found, (4.0, {"a": 0.0}))
    assert seen == [xt.float0]


def test_a_batched_bwd_sums_over_lanes_for_a_shared_argument(mode):
    f = xt.custom_vjp(lambda w, x: w * x)
    f.defvjp(lambda w, x: (w * x, x), lambda x, g: (g * x, None))
    assert mode(xt.grad(lambda w: xt.sum(xt.vmap(f, (None, 0))(w, np.array([1.0, 2.0])))))(X).item() == 3


def test_a_wrong_rule_is_named(mode):
    f = xt.custom_vjp(lambda x: 2 * x)
    gradient = lambda: mode(xt.grad(lambda x: xt.sum(f(x))))(xt.ones(3))
    with pytest.raises(xt.ArgumentError, match="Call defvjp"):
        gradient()
    f.defvjp(lambda x: (2 * x, None), lambda _, g: g)
    with pytest.raises(xt.ArgumentError, match="tuple of 1 cotangents"):
        gradient()
    f.defvjp(lambda x: (2 * x, None), lambda _, g: (g[:2],))
    with pytest.raises(xt.ShapeError, match=r"shape \(2,\), but must have its primal's, \(3,\)"):
        gradient()


@wrappers
def test_stop_gradient_survives(wrap):
    f = wrap(lambda x: x * xt.stop_gradient({"x": x})["x"])
    assert_trees_close([xt.grad(f)(X), xt.jvp(f, (X,), (1.0,))[1]], [X, X])


def test_checkpoint_saves_memory_and_keeps_the_gradient(rng):
    def block(h, w):
        for _ in range(6):
            h = xt.sin(h @ w)
        return h

    def gradient(block):
        return xt.jit(xt.grad(lambda w, h: xt.sum(functools.reduce(block, [w] * 6, h))))

    arguments = rng.normal(size=(16, 16)) / 4, rng.normal(size=(2048, 16))
    plain, saving = gradient(block), gradient(xt.checkpoint(block))
    assert_trees_close(saving(*arguments), plain(*arguments), 1e-10)
    needed = [f.lower(*arguments).compile().memory().temp_bytes for f in (plain, saving)]
    assert needed[1] < 0.5 * needed[0]


def test_checkpoint_takes_static_arguments():
    f = xt.checkpoint(lambda name, x, *, scale: getattr(xt, name)(x) * scale, static_argnums=0)
    assert_trees_close(xt.grad(lambda x: f("sin", x, scale=x))(X), np.sin(X) + X * np.cos(X))


def test_a_rule_is_read_anew_each_time_that_a_loop_is_traced():
    scales = [2.0]
    f = xt.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (scales[-1] * g,))
    gradient = xt.grad(lambda x: xt.fori_loop(0, 2, lambda _, v: f(v), x))
    assert gradient(X).item() == 4
    scales.append(3.0)
    assert gradient(X).item() == 9


def test_a_second_derivative_uses_the_rule_where_the_rule_calls_its_function(mode):
    opaque_exp = xt.custom_jvp(lambda x: xt.stop_gradient(xt.exp(x)))
    opaque_exp.defjvp(lambda primals, tangents: (opaque_exp(*primals), opaque_exp(*primals) * tangents[0]))
    assert mode(xt.grad(xt.grad(xt.grad(opaque_exp))))(0.0).item() == 1
