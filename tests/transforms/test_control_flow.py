import numpy as np
import pytest
from support import assert_bits, assert_derivatives, assert_trees_close, loop_over, python_scan

import xtensor as xt


def ops_in(function, *args):
    return [node.instruction.op.name for node in xt.jit(function).lower(*args).graph.walk()]


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_equals_a_python_loop_with_its_derivatives(mode, reverse, rng):
    def run(scan):
        def total(w, h, xs):
            def step(carry, x):
                h, count = carry
                return (xt.tanh(h @ xt.sin(w) + x), count + 1), h * x * count

            (h, _), ys = scan(step, (h, 0), xs, reverse=reverse)
            return xt.sum(h) + xt.sum(ys * ys)

        return mode(xt.value_and_grad(total, (0, 1, 2)))(*args)

    args = rng.normal(size=(3, 3)), rng.normal(size=3), rng.normal(size=(4, 3))
    assert_trees_close(run(xt.scan), run(python_scan), 1e-12)


def test_scan_takes_pytrees_lengths_and_no_steps(mode):
    count = mode(lambda: xt.scan(lambda c, _: (c + 2, {"c": c}), 0, length=3))()
    assert_trees_close(count, (6, {"c": np.array([0, 2, 4])}))
    carry, ys = mode(lambda xs: xt.scan(lambda c, x: (c + x, x), 1.0, xs))(np.zeros(0, np.float32))
    assert (carry.item(), ys.shape) == (1.0, (0,))


def test_activity_reaches_a_carry_that_starts_constant(rng):
    def shifted(x):
        return xt.scan(lambda c, _: ((c[1], c[2], c[2] * x), None), (xt.ones(2, "float64"),) * 3, length=4)[0][0]

    assert_derivatives(shifted, [rng.normal(size=2)])
    stack = rng.normal(size=(3, 2))
    assert_trees_close(xt.vmap(shifted)(stack), stack**2)


def test_a_long_scan_is_the_same_program_as_a_short_one():
    def text(steps):
        gradient = xt.grad(lambda w: xt.scan(lambda c, _: (xt.sin(c * w), None), 1.0, length=steps)[0])
        return xt.jit(gradient).lower(np.float32(2)).as_text()

    assert abs(len(text(10).splitlines()) - len(text(10_000).splitlines())) <= 2  # a long one allocates differently


def test_scan_stacks_nothing_that_is_the_same_in_every_step():
    def temporary_bytes(steps):
        def loss(w):
            return xt.sum(xt.scan(lambda h, _: (xt.tanh(xt.exp(w) @ h), None), xt.ones(64), length=steps)[0])

        return xt.jit(xt.grad(loss)).lower(xt.ShapeDtypeStruct((64, 64), "float32")).compile().memory().temp_bytes

    few, more, most = map(temporary_bytes, (1000, 2000, 3000))
    assert most - more == pytest.approx(more - few, rel=0.05)
    assert (more - few) / 1000 <= 4 * 64 * 4


def test_scan_sums_a_16_bit_constant_s_gradient_in_float32():
    gradient = xt.grad(lambda w: xt.sum(xt.scan(lambda c, x: (c, w * x), 0, xt.ones(1024, xt.bfloat16))[1]))
    assert_bits(gradient(xt.bfloat16(1)), 1024, xt.bfloat16)


def test_an_eager_scan_with_a_fresh_lambda_compiles_once(monkeypatch):
    def run(scale):
        return xt.scan(lambda c, x: (c + x * scale, None), 0.0, np.arange(4, dtype=np.float32))[0]

    first, second = xt.asarray(np.float32(2)), xt.asarray(np.float32(3))
    assert run(first).item() == 12
    monkeypatch.setattr("xtensor._core.eager.build_program", None)
    assert run(second).item() == 18


def test_a_weak_carry_takes_the_body_s_dtype_without_rounding_twice(mode):
    carry, _ = mode(lambda xs: xt.scan(lambda c, x: (c + x, None), 0.1, xs))(np.zeros(2))
    assert_bits(carry, 0.1, np.float64)


@pytest.mark.parametrize(
    "loop",
    [
        lambda body, init: xt.scan(lambda c, _: (body(c), None), init, length=2),
        lambda body, init: xt.while_loop(lambda c: False, body, init),
        lambda body, init: xt.fori_loop(0, 2, lambda _, c: body(c), init),
    ],
)
def test_a_carry_that_changes_names_the_leaf(loop):
    init = {"a": xt.zeros(2), "b": [xt.zeros(2, xt.int32)]}
    with pytest.raises(xt.DTypeError, match=r"carry\['b'\]\[0\] enters the body as int32\[2\], but leaves as float32"):
        loop(lambda c: {"a": c["a"], "b": [c["b"][0] + c["a"]]}, init)
    with pytest.raises(xt.ShapeError, match=r"carry\['a'\].*float32\[2\].*float32\[1\]"):
        loop(lambda c: {"a": c["a"][:1], "b": c["b"]}, init)
    with pytest.raises(xt.ArgumentError, match="same structure"):
        loop(lambda c: c["a"], init)


def test_scan_checks_its_steps():
    with pytest.raises(xt.ShapeError, match=r"xs\[0\] has 2, xs\[1\] has 3"):
        xt.scan(lambda c, x: (c, x), 0, (xt.ones(2), xt.ones(3)))
    with pytest.raises(xt.ShapeError, match="Give xs or length"):
        xt.scan(lambda c, x: (c, x), 0)
    with pytest.raises(xt.ArgumentError, match=r"must return \(carry, y\)"):
        xt.scan(lambda c, x: c, 0, length=1)


def newton_sqrt(a, **options):
    return xt.while_loop(lambda x: abs(x * x - a) > 1e-13 * a, lambda x: (x + a / x) / 2, a, **options)


def test_while_loop_has_a_forward_derivative(mode):
    root, slope = mode(lambda a: xt.jvp(newton_sqrt, (a,), (1.0,)))(np.float64(9))
    assert_trees_close((root, slope), (3.0, 1 / 6))


def test_reverse_mode_through_while_loop_needs_max_steps(mode):
    with pytest.raises(xt.ArgumentError, match=r"test_control_flow.py:\d+.*max_steps"):
        mode(xt.grad(newton_sqrt))(np.float64(9))
    second = mode(xt.grad(xt.grad(lambda a: newton_sqrt(a, max_steps=20))))(np.float64(9))
    assert second.item() == pytest.approx(-1 / 108)


@xt.config.override(checks=False)
def test_max_steps_ends_the_loop_in_every_mode():
    doubling = lambda x: xt.while_loop(lambda x: True, lambda x: 2 * x, x, max_steps=3)
    assert (doubling(1.0).item(), xt.grad(doubling)(1.0).item(), xt.jvp(doubling, (1.0,), (1.0,))[1].item()) == (
        8,
        8,
        8,
    )


def test_a_batched_while_loop_holds_finished_lanes(mode):
    def collatz(n):
        return xt.while_loop(
            lambda s: s[0] != 1, lambda s: (xt.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )

    assert mode(xt.vmap(collatz))(np.array([1, 6, 27]))[1].tolist() == [0, 8, 111]
    slopes = mode(xt.grad(lambda a: xt.sum(xt.vmap(lambda a: newton_sqrt(a, max_steps=30))(a))))(np.array([4.0, 1e4]))
    assert_trees_close(slopes, np.array([0.25, 0.005]))


def test_fori_loop(mode):
    power = lambda x, n: xt.fori_loop(0, n, lambda i, y: y * x + i, 1.0)
    assert mode(power)(2.0, 3).item() == 12
    assert mode(xt.grad(lambda x: power(x, 3)))(2.0).item() == 13
    assert xt.vmap(power, (None, 0))(2.0, np.array([0, 3, -1])).tolist() == [1, 12, 1]
    assert xt.fori_loop(5, 2, lambda i, y: y + 1, 0).item() == 0


@xt.config.override(checks=False)
def test_cond_and_switch_run_one_branch(mode):
    pick = mode(lambda i, x: xt.switch(i, [xt.negative, lambda v: v * x, lambda v: 7.0], x))
    assert [pick(i, np.float64(3)).item() for i in (-4, 0, 1, 2, 2**40)] == [-3, -3, 9, 7, 7]
    assert mode(lambda p: xt.cond(p, lambda: 1, lambda: 2))(0.5).item() == 1
    assert "stablehlo.case" in xt.jit(lambda p: xt.cond(p, lambda: 1, lambda: 2)).lower(True).as_text()


def test_branches_must_agree():
    with pytest.raises(
        xt.DTypeError, match=r"result\[1\] is float32\[2\] from true_fun, but int32\[2\] from false_fun"
    ):
        xt.cond(True, lambda: (1, xt.ones(2)), lambda: (1, xt.ones(2, xt.int32)))
    with pytest.raises(xt.ArgumentError, match="same structure"):
        xt.cond(True, lambda: (1, 2), lambda: 1)
    with pytest.raises(xt.ShapeError, match=r"xt\.where"):
        xt.cond(xt.ones(2) > 0, lambda: 1, lambda: 1)


@pytest.mark.parametrize("xs", [[4.0, -1.0, 9.0], [-4.0, -1.0, -9.0]])
def test_a_batched_cond_keeps_untaken_branches_out_of_shared_gradients(mode, xs):
    def guarded(w, x):
        return xt.cond(x[0] > 0, lambda: xt.sqrt(x) @ w, lambda: x @ w)

    w, xs = np.array([2.0]), np.array(xs)[:, None]
    mapped = mode(xt.grad(lambda w, xs: xt.sum(xt.vmap(guarded, (None, 0))(w, xs)), (0, 1)))(w, xs)
    assert_trees_close(mapped, xt.grad(lambda w, xs: xt.sum(loop_over(guarded, (w, xs), (None, 0))), (0, 1))(w, xs))
    assert np.isfinite(mapped[0]).all()


def test_a_batched_cond_does_not_run_a_guarded_loop_on_other_lanes():
    def halvings(n):
        count = lambda: xt.while_loop(lambda s: s[0] != 0, lambda s: (s[0] // 2, s[1] + 1), (n, 0), max_steps=2**62)[1]
        return xt.cond(n >= 0, count, lambda: -1)

    assert xt.vmap(xt.vmap(halvings))(np.array([[5, -5], [-1, -2]])).tolist() == [[3, -1], [-1, -1]]


def test_float0_is_stripped_from_carries_and_branches():
    def f(z, x):
        (z, x), zs = xt.scan(lambda c, row: ((c[0] + row, c[1] * 2), row), (z[0], x), z)
        z, x = xt.cond(x > 0, lambda z, x: (z, x), lambda z, x: (-z, -x), z, x)
        return xt.while_loop(lambda c: c[1] < 100, lambda c: (c[0], c[1] * 2), (z, x)), zs

    arguments = xt.zeros((2, 7), xt.float0), np.float32(1)
    (z, x), zs = xt.jit(f)(*arguments)
    assert (z.dtype, z.shape, x.item(), zs.dtype, zs.shape) == (xt.float0, (7,), 128, xt.float0, (2, 7))
    assert "7x" not in xt.jit(f).lower(*arguments).as_text()


def test_nested_loops_and_branches_differentiate(rng):
    def nested(x, w):
        def outer(h, row):
            inner = xt.fori_loop(0, 2, lambda i, v: xt.cond(v[0] > 0, lambda: xt.sin(v) * w, lambda: v * row), h)
            return inner + row, inner

        return xt.scan(outer, w, x)

    assert_derivatives(nested, [rng.normal(size=(3, 2)), rng.normal(size=2)])


def test_ieee_results_hold_inside_loops_and_branches(mode):
    def kahan(values):
        def step(carry, x):
            total, lost = carry
            y = x - lost
            new = total + y
            return (new, (new - total) - y), None

        return xt.scan(step, (0.0, 0.0), values)[0][0]

    assert mode(kahan)(np.array([2**24] + [1] * 8, np.float32)).item() == 16777224
    tiny = np.full(3, 2.0**-140, np.float32)
    assert_bits(mode(lambda x: xt.fori_loop(0, 2, lambda _, v: v + v, x))(tiny), tiny * 4)
    a = np.full(40, 0.3, np.float32)
    assert_bits(mode(lambda a, b: xt.cond(a[0] > 0, lambda: a * a - b * b, lambda: a))(a, a.copy()), a - a)


@pytest.mark.parametrize("settings", [{"x64": False}, {"promotion": "strict"}, {"promotion": "safe"}], ids=str)
def test_loops_work_under_every_setting(settings):
    def cube(x):
        once = xt.while_loop(lambda c: c < 3, lambda c: c * x, x, max_steps=5)
        return xt.fori_loop(0, 2, lambda i, c: xt.cond(i > 0, lambda: c * x, lambda: c), once)

    with xt.config.override(**settings):
        assert_bits(xt.jit(xt.vmap(xt.hessian(cube)))(xt.full(2, 2, xt.float16)), np.full(2, 12, np.float16))
