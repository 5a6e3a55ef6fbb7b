"""The passes that choose what a GPU keeps for the backward pass."""

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering import pipeline
from lowering.passes import recompute_activations as recomputing
from lowering.passes.store_residuals import store_residuals


def blocks(weights, x):
    for mix, up, scale in weights:
        heads = x.reshape(len(x), -1, 4, x.shape[2] // 4).swapaxes(1, 2)
        x = x + xt.nn.attention(heads, heads, heads, causal=True).swapaxes(1, 2).reshape(x.shape) @ mix
        normal = xt.nn.layer_norm(x, scale)
        x = x + (xt.nn.silu(normal @ up) * (normal @ (up * 2))) @ up.T
    return (x * x).sum()


def arguments(rng, batch, length, width):
    draw = lambda *shape: (rng.normal(size=shape) / 8).astype(np.float32)
    weights = [(draw(width, width), draw(width, 4 * width), draw(width)) for _ in range(2)]
    return weights, draw(batch, length, width)


def test_they_change_no_bit(monkeypatch, rng):
    given = arguments(rng, 2, 8, 16)
    monkeypatch.setattr(recomputing, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(recomputing, "_FEWEST_PRODUCTS_PER_ELEMENT", 1)
    for name in ("store_residuals", "recompute_activations"):
        monkeypatch.setattr(pipeline, name, lambda graph: graph)
    wanted, converts, added = xt.jit(xt.grad(blocks))(*given), pipeline.insert_converts, []

    def with_both(graph):
        graph = store_residuals(recomputing.recompute_activations(converts(graph)))
        added.extend(
            node.instruction.params.get("fuses", False) for node in graph.nodes if node.instruction.op == "barrier"
        )
        return graph

    monkeypatch.setattr(pipeline, "insert_converts", with_both)
    found = xt.jit(xt.grad(blocks))(*given)
    assert set(added) == {False, True}
    for result, expected in zip(*map(xt.tree.leaves, (found, wanted)), strict=True):
        assert_bits(result, expected)


def test_a_forward_pass_is_left_alone(monkeypatch, rng):
    given = arguments(rng, 8, 512, 64)
    text = xt.jit(blocks).lower(*given, device="cuda").as_text()
    for name in ("store_residuals", "recompute_activations"):
        monkeypatch.setattr(pipeline, name, lambda graph: graph)
    assert xt.jit(blocks).lower(*given, device="cuda").as_text() == text


@pytest.mark.cuda_compile
@pytest.mark.parametrize(("name", "fast_math"), [("recompute_activations", False), ("store_residuals", True)])
def test_each_saves_memory(name, fast_math, monkeypatch, rng):
    given = arguments(rng, 32, 64, 128)

    def temporary_bytes():
        lowered = xt.jit(xt.grad(blocks), fast_math=fast_math).lower(*given, device="cuda")
        return lowered.compile(target="sm_90").memory().temp_bytes

    with_it = temporary_bytes()
    monkeypatch.setattr(pipeline, name, lambda graph: graph)
    assert with_it < temporary_bytes() - 2**20
