"""The passes that choose what a GPU keeps for the backward pass."""

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering import pipeline
from lowering.passes.traced import recompute_activations as recomputing
from lowering.passes.traced import store_residuals as storing


def blocks(weights, x):
    x = xt.nn.layer_norm(x * weights[0][2])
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
    monkeypatch.setattr(storing, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(recomputing, "_FEWEST_PRODUCTS_PER_ELEMENT", 1)
    with pipeline.inspecting(skip=["store_residuals", "recompute_activations"]):
        wanted = xt.jit(xt.grad(blocks), device="cpu")(*given)
    converts, added, stores = pipeline.insert_converts, [], []

    def with_both(graph):
        graph = storing.store_residuals(recomputing.recompute_activations(converts(graph)))
        added.extend(
            node.instruction.params.get("fuses", False) for node in graph.nodes if node.instruction.op == "barrier"
        )
        stores.extend(node for node in graph.nodes if node.instruction.params.get("stores"))
        return graph

    monkeypatch.setattr(pipeline, "insert_converts", with_both)
    found = xt.jit(xt.grad(blocks), device="cpu")(*given)
    assert set(added) == {False, True} and stores
    for result, expected in zip(*map(xt.tree.leaves, (found, wanted)), strict=True):
        assert_bits(result, expected)


def test_on_cuda_they_give_the_cpu_s_gradient(cuda_jit, monkeypatch, rng):
    given, gradient = arguments(rng, 2, 8, 16), cuda_jit(xt.grad(blocks))
    plain = gradient.lower(*given).as_text().count("optimization_barrier")
    monkeypatch.setattr(recomputing, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(storing, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(recomputing, "_FEWEST_PRODUCTS_PER_ELEMENT", 1)
    assert gradient.lower(*given).as_text().count("optimization_barrier") > plain
    for found, wanted in zip(*map(xt.tree.leaves, (gradient(*given), xt.jit(gradient.jitted, device="cpu")(*given)))):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


def test_a_large_normalization_stores_its_statistics_for_the_backward_pass():
    def barriers(function, rows):
        x, scale = xt.ShapeDtypeStruct((rows, 512), "bfloat16"), xt.ShapeDtypeStruct((512,), "bfloat16")
        return xt.jit(function).lower(x, scale, device="cuda").as_text().count("optimization_barrier")

    loss = lambda x, scale: (xt.nn.layer_norm(x, scale) ** 2).sum()
    gradient = xt.grad(loss, (0, 1))
    assert (barriers(gradient, 4096), barriers(gradient, 64), barriers(loss, 4096)) == (2, 0, 0)


def test_a_forward_pass_is_left_alone(rng):
    given = arguments(rng, 8, 512, 64)
    text = xt.jit(blocks).lower(*given, device="cuda").as_text()
    with pipeline.inspecting(skip=["store_residuals", "recompute_activations"]):
        assert xt.jit(blocks).lower(*given, device="cuda").as_text() == text


@pytest.mark.cuda_compile
@pytest.mark.parametrize(("name", "fast_math"), [("recompute_activations", False), ("store_residuals", True)])
def test_each_saves_memory(name, fast_math, rng):
    given = arguments(rng, 32, 64, 128)

    def temporary_bytes():
        lowered = xt.jit(xt.grad(blocks), fast_math=fast_math).lower(*given, device="cuda")
        return lowered.compile(target="sm_90").memory().temp_bytes

    with_it = temporary_bytes()
    with pipeline.inspecting(skip=[name]):
        assert with_it < temporary_bytes() - 2**20
