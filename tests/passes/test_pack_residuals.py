from support import assert_bits, assert_trees_close

import xtensor as xt
from lowering import pipeline


def loss(w, xs):
    def step(h, x):
        gate = xt.tanh(h @ w + x)
        size = xt.sum(gate * gate, axis=1)
        return xt.sin(gate) * xt.cos(h) * xt.exp(-size)[:, None], h

    first, stack = xt.scan(step, xs[0], xs)
    return xt.sum(xt.scan(step, first, stack, reverse=True)[0]), stack


def stacks_filled(lowered):
    return lowered.as_text().count("dynamic_update_slice")


def test_packing_changes_no_bit_and_fills_fewer_stacks(cuda_jit, rng):
    w, xs = rng.normal(size=(4, 4)), rng.normal(size=(6, 3, 4))
    gradient = cuda_jit(xt.grad(loss, (0, 1), has_aux=True))
    packed, found = stacks_filled(gradient.lower(w, xs)), gradient(w, xs)
    assert_trees_close(found, xt.jit(gradient.jitted, device="cpu")(w, xs), 1e-12)
    with pipeline.inspecting(skip=["pack_residuals"]):
        gradient = cuda_jit(xt.grad(loss, (0, 1), has_aux=True))
        assert packed < stacks_filled(gradient.lower(w, xs)) - 4
        for result, expected in zip(*map(xt.tree.leaves, (found, gradient(w, xs))), strict=True):
            assert_bits(result, expected)
