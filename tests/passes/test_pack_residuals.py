import numpy as np
from support import assert_bits

import xtensor as xt
from lowering import pipeline
from lowering.passes.pack_residuals import pack_residuals


def loss(w, xs):
    def step(h, x):
        gate = xt.tanh(h @ w + x)
        size = xt.sum(gate * gate, axis=1)
        return xt.sin(gate) * xt.cos(h) * xt.exp(-size)[:, None], h

    first, stack = xt.scan(step, xs[0], xs)
    return xt.sum(xt.scan(step, first, stack, reverse=True)[0]), stack


def stacks_filled(lowered):
    return lowered.as_text().count("dynamic_update_slice")


def test_packing_changes_no_bit_and_fills_fewer_stacks(monkeypatch, rng):
    w, xs = rng.normal(size=(4, 4)), rng.normal(size=(6, 3, 4))
    gradient = lambda: xt.jit(xt.grad(loss, (0, 1), has_aux=True))
    packed = stacks_filled(gradient().lower(w, xs, device="cuda"))
    monkeypatch.setattr(pipeline, "pack_residuals", lambda graph: graph)
    assert packed < stacks_filled(gradient().lower(w, xs, device="cuda")) - 4
    wanted = gradient()(w, xs)
    converts = pipeline.insert_converts
    monkeypatch.setattr(pipeline, "insert_converts", lambda graph: pack_residuals(converts(graph)))
    assert stacks_filled(gradient().lower(w, xs)) == packed
    for found, expected in zip(*map(xt.tree.leaves, (gradient()(w, xs), wanted)), strict=True):
        assert_bits(found, np.asarray(expected))
