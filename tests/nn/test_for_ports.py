"""Layers, losses and training tools that ported models need, against PyTorch and JAX."""

import numpy as np
import pytest
from support import assert_bits, assert_trees_close

import xtensor as xt
from xtensor import nn, optim


@pytest.mark.torch
def test_values_and_gradients_match_pytorch(rng):
    import torch
    from torch.nn import functional as f

    given = [rng.normal(size=shape) for shape in [(2, 4, 5, 6), (3, 2, 2, 6), (6,), (2, 4, 5, 6)]]

    def ours(x, w, scale, target):
        norm = nn.GroupNorm(3, 6)
        norm.scale = scale
        loss = nn.cross_entropy(x, nn.softmax(target), label_smoothing=0.1)
        return [
            nn.conv_transpose(x, w, (2, 3), (1, 0), (2, 1), 2, (1, 2)),
            norm(x),
            nn.elu(x, 0.7),
            nn.log_sigmoid(x * 99),
            loss,
        ]

    def theirs(x, w, scale, target):
        first = x.movedim(3, 1)
        images = [
            f.conv_transpose2d(first, w.permute(3, 2, 0, 1), None, (2, 3), (1, 0), (1, 2), 2, (2, 1)),
            f.group_norm(first, 3, scale),
        ]
        loss = f.cross_entropy(first, target.softmax(3).movedim(3, 1), label_smoothing=0.1)
        return [*[y.movedim(1, 3) for y in images], f.elu(x, 0.7), f.logsigmoid(x * 99), loss]

    leaves = [torch.tensor(x, requires_grad=True) for x in given]
    expected = theirs(*leaves)
    sum((y**3).sum() for y in expected).backward()
    assert_trees_close(xt.jit(ours)(*given), [y.detach().numpy() for y in expected], 1e-11)
    gradients = xt.jit(xt.grad(lambda given: sum((y**3).sum() for y in ours(*given))))(given)
    assert_trees_close(gradients, [x.grad.numpy() for x in leaves], 1e-10)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (4, 2), (1, 3)])
def test_same_padding_transposes_conv(window, stride, rng):
    layer, x = nn.ConvTranspose(4, 3, (window,), stride, key=xt.random.key(0)), rng.normal(size=(2, 5, 4)).astype("f")
    _, pull = xt.vjp(lambda y: nn.conv(y, layer.weight, stride), xt.zeros((2, 5 * stride, 3)))
    assert_trees_close(layer(x), pull(x)[0] + layer.bias)


@pytest.mark.jax
@pytest.mark.parametrize("method", ["nearest", "bilinear", "cubic"])
def test_resize_matches_jax(method, rng):
    import jax

    image = rng.normal(size=(2, 13, 5, 3)).astype(np.float32)
    for antialias in (True, False):
        expected = jax.image.resize(image, (2, 4, 12, 3), method, antialias)
        assert_trees_close(nn.resize(image, (2, 4, 12, 3), method, antialias), np.asarray(expected), 1e-5)
    image[0, 0, 0, 0] = np.nan
    assert 0 < np.isnan(nn.resize(image, (2, 26, 10, 3), method)).sum() <= 25


def test_a_masked_class_costs_a_soft_label_nothing():
    loss, slopes = xt.value_and_grad(nn.cross_entropy)(np.array([0, 0, -np.inf]), np.array([0.5, 0.5, 0]))
    assert_trees_close([loss, slopes], [np.log(2), np.zeros(3)])


def test_a_moving_average_of_weights():
    average, model = optim.ema(0.9), lambda value: {"w": xt.full(2, value, xt.bfloat16), "count": xt.int32(value)}
    state = average.init(model(0))
    for value in (4, 8):
        found, state = average.update(model(value), state)
    assert_trees_close(state.average["w"], np.full(2, (0.09 * 4 + 0.1 * 8) / 0.19))
    assert (found["w"].dtype, found["count"].item()) == (xt.bfloat16, 8)


def test_joined_schedules_count_from_their_boundary():
    rate = optim.join_schedules([optim.linear_schedule(0, 1, 4), lambda count: 10 - count], [2])
    assert_bits(xt.vmap(rate)(xt.arange(5)), np.float32([0, 0.25, 10, 9, 8]))


def test_a_checkpoint_computes_again_only_what_its_policy_does_not_save(rng):
    x, w = rng.normal(size=(2, 4, 4))
    f = lambda x, w: xt.sin(xt.jit(xt.matmul)(xt.tanh(x @ w), w)).sum()
    expected = xt.grad(f, (0, 1))(x, w)
    policies = {
        None: 8,
        "nothing_saveable": 8,
        "dots_saveable": 6,
        "everything_saveable": 6,
        (lambda op: op == "dot"): 6,
    }
    for policy, products in policies.items():
        both = xt.jit(xt.value_and_grad(xt.checkpoint(f, policy=policy), (0, 1)))
        assert_trees_close(both(x, w)[1], expected, 1e-13)
        assert both.lower(x, w).as_text().count("dot_general") == products, policy
    twice = lambda f: xt.grad(lambda x: xt.grad(f)(x, w).sum())(x)
    assert_trees_close(twice(xt.checkpoint(f, policy="dots_saveable")), twice(f), 1e-13)
    with pytest.raises(xt.ArgumentError, match="dots_saveable"):
        xt.checkpoint(f, policy="dots")
