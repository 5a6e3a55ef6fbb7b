"""What a loop's gradient keeps, and what it moves out of the loop."""

import pytest
from support import assert_derivatives, assert_trees_close, python_scan

import xtensor as xt


def loop_bodies(function, *arguments):
    graph = xt.jit(function).lower(*arguments).graph
    return [node.instruction.subgraphs[0] for node in graph.walk() if node.instruction.op.name == "scan"]


def products_in(body):
    return sum(node.instruction.op.name == "dot" for node in body.walk())


# The product in a step, the shapes of its state and weight, and how many products the backward loop keeps.
CELLS = {
    "rows": (lambda h, w: h @ w, (3, 4), (4, 4), 1),
    "a vector": (lambda h, w: w @ h, (4,), (4, 4), 1),
    "a weight for each head": (lambda h, w: h @ w, (2, 3, 4), (2, 4, 4), 1),
    "a factor that is not stacked": (lambda h, w: xt.sin(h @ w), (3, 4), (4, 4), 2),
    "a weight used twice": (lambda h, w: h @ w + (h * h) @ w, (3, 4), (4, 4), 4),
}


def recurrence(product, scan, reverse=False):
    def loss(w, h, xs):
        last, ys = scan(lambda h, x: (xt.tanh(product(h, w) + x),) * 2, h, xs, reverse=reverse)
        return xt.sum(last) + xt.sum(xt.cos(ys))

    return loss


@pytest.mark.parametrize("name", CELLS)
def test_a_weight_s_gradient_is_one_product_of_stacks(name, rng):
    product, state, weight, kept = CELLS[name]
    arguments = [rng.normal(size=shape) for shape in (weight, state, (3, *state))]
    reverse = name == "rows"
    found, wanted = (xt.grad(recurrence(product, scan, reverse), (0, 1, 2)) for scan in (xt.scan, python_scan))
    assert products_in(loop_bodies(found, *arguments)[1]) == kept
    assert_trees_close(*xt.jit(lambda *given: (found(*given), wanted(*given)))(*arguments), 1e-12)


def test_the_stacked_product_has_derivatives_of_its_own(rng):
    arguments = [rng.normal(size=shape) for shape in ((2, 2), (1, 2), (3, 1, 2))]
    assert_derivatives(xt.grad(recurrence(xt.matmul, xt.scan), (0, 2)), arguments, order=1)


def test_the_stacked_product_keeps_its_step_s_policy():
    def strict(h, w):
        with xt.config.override(fast_math=False):
            return h @ w

    gradient = xt.jit(xt.grad(recurrence(strict, xt.scan), (0, 2)), fast_math=True)
    text = gradient.lower(*(xt.ones(shape) for shape in ((4, 4), (3, 4), (5, 3, 4))), device="cuda").as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 3


def test_no_steps_give_a_zero_gradient():
    gradient, _ = xt.grad(recurrence(xt.matmul, xt.scan), (0, 2))(xt.ones((4, 4)), xt.ones((3, 4)), xt.ones((0, 3, 4)))
    assert gradient.tolist() == [[0.0] * 4] * 4


@pytest.mark.parametrize("dtype", [xt.float32, xt.bfloat16], ids=str)
def test_an_lstm_stacks_its_gates_and_not_their_slopes(dtype):
    layer = xt.nn.LSTM(3, 4, key=xt.random.key(0), dtype=dtype)
    gradient = xt.grad(lambda layer, x: layer(x)[0].sum())
    forward, backward = loop_bodies(gradient, layer, xt.ones((2, 5, 3), dtype))
    carried, outputs, gates, old_states, squashed_cell = 2, 1, 4, 2, 1
    assert len(forward.outputs) == carried + outputs + gates + old_states + squashed_cell
    assert products_in(backward) == 1
