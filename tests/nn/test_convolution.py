"""Convolution and pooling, against PyTorch and the NumPy reference."""

import re

import numpy as np
import pytest
from support import assert_bits, assert_derivatives, assert_trees_close, loop_over

import xtensor as xt
from xtensor import nn
from xtensor._reference.interpreter import interpret


def random_conv(rng, rank):
    """An input, a kernel and options, with windows shorter than the stride and padding past the window."""
    window, stride = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    dilation = rng.integers(1, 3, rank) if rng.random() < 0.4 else np.ones(rank, int)
    groups, inputs, outputs = rng.integers(1, 4, 3)
    if rng.random() < 0.25:  # a first layer
        groups, outputs = 1, inputs * window.prod()
    lengths = (window - 1) * dilation + rng.integers(1, 6, rank)
    padding = rng.integers(0, 4, (rank, 2)).tolist()
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (
        rng.normal(size=(2, *lengths, inputs * groups)),
        rng.normal(size=(*window, inputs, outputs * groups)),
        options,
    )


def with_gradients(function, *args):
    """The result, and the gradients of half its squared norm."""
    y, pullback = xt.vjp(function, *args)
    return [y, *pullback(y)]


def torch_with_gradients(function, *args):
    import torch

    args = [torch.tensor(x, requires_grad=True) for x in args]
    y = function(*args)
    y.backward(y.detach())
    return [y.detach().numpy(), *[x.grad.numpy() for x in args]]


def assert_relatively_close(found, wanted, tolerance):
    for got, expected in zip(found, wanted, strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(np.asarray(got), expected, 0, tolerance * abs(expected).max())


@pytest.mark.torch
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_and_its_gradients_match_pytorch(rank, dtype, tolerance, rng):
    import torch.nn.functional as F

    def theirs(x, w, stride, padding, dilation, groups):
        x = F.pad(x.movedim(-1, 1), [n for pair in padding[::-1] for n in pair])
        w = w.permute(rank + 1, rank, *range(rank)).flatten().clone().view(*w.shape[:-3:-1], *w.shape[:-2])
        return getattr(F, f"conv{rank}d")(x, w, None, stride.tolist(), 0, dilation.tolist(), groups).movedim(1, -1)

    cases = [random_conv(rng, rank) for _ in range(6 if dtype is np.float32 else 2)]

    @xt.jit
    def ours(operands):
        return [with_gradients(lambda x, w: nn.conv(x, w, **case[2]), *pair) for case, pair in zip(cases, operands)]

    for (x, w, options), found in zip(cases, ours([(x.astype(dtype), w.astype(dtype)) for x, w, _ in cases])):
        assert_relatively_close(found, torch_with_gradients(lambda x, w: theirs(x, w, **options), x, w), tolerance)


# The input, the kernel and the options. Their windows, positions and channels each span several of a kernel's blocks.
LARGE_CONVS = [
    ((3, 45, 47, 3), (7, 7, 3, 20), {"stride": 2, "padding": 3}),
    ((2, 50, 49, 5), (3, 2, 5, 7), {"padding": ((1, 2), (0, 1))}),
    ((2, 9, 11, 100), (3, 3, 100, 270), {"padding": 1}),
    ((1, 14, 15, 37), (2, 4, 37, 33), {"stride": (2, 1), "dilation": (3, 2), "padding": 2}),
    ((2, 301, 70), (5, 70, 65), {"stride": 3, "padding": 2}),
]


def test_each_native_kernel_sums_every_product_once(matmul_kernel, rng):
    """Small integers make every sum exact."""
    operands = [rng.integers(-2, 3, shape).astype(np.float32) for case in LARGE_CONVS for shape in case[:2]]

    @xt.jit
    def passes(*xs):
        results = []
        for (_, _, options), x, w in zip(LARGE_CONVS, xs[::2], xs[1::2]):
            y, pullback = xt.vjp(lambda x, w, options=options: nn.conv(x, w, **options), x, w)
            results += [y, *pullback(y % 3)]
        return results

    lowered = passes.lower(*operands, device="cpu")
    assert ("stablehlo.convolution" in lowered.as_text()) == (matmul_kernel is None)
    assert_trees_close(passes(*operands), interpret(lowered.graph, operands), 0)


def test_each_native_kernel_multiplies_an_infinite_weight_by_the_padding(matmul_kernel):
    w = np.float32([np.inf, 1, 1]).reshape(3, 1, 1)
    y, pullback = xt.vjp(xt.jit(lambda x: nn.conv(x, w)), xt.ones((1, 3, 1)))
    assert_bits(y[0, :, 0], [np.nan, np.inf, np.inf])
    assert_bits(pullback(xt.ones((1, 3, 1)))[0][0, :, 0], [np.inf, np.inf, np.nan])


@pytest.mark.parametrize(("fast_math", "tolerance"), [(False, 2e-6), ("fast_convolution", 1e-4)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_forms_for_cuda_give_the_reference_values(cuda_jit, rank, fast_math, tolerance, rng):
    cases = [random_conv(rng, rank) for _ in range(3 if rank < 3 else 1)]
    operands = [x.astype(np.float32) for case in cases for x in case[:2]]

    def passes(*xs):
        pairs = zip(cases, xs[::2], xs[1::2])
        return [y for case, *pair in pairs for y in with_gradients(lambda x, w: nn.conv(x, w, **case[2]), *pair)]

    f = cuda_jit(passes, fast_math)
    assert_relatively_close(f(*operands), interpret(f.lower(*operands).graph, operands), tolerance)


@pytest.mark.parametrize(("groups", "reproducible"), [(2, False), (1, False), (1, True)])
def test_padding_past_the_window_at_one_end_shifts_the_gradient(groups, reproducible, rng):
    """The cotangent is then padded at one end and cut at the other, and keeps its shape."""
    x, w = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((1, 4, 2), (2, 2 // groups, 2)))

    @xt.jit(reproducible=reproducible)
    def f(x, w):
        convolutions = [lambda x, w, p=p: nn.conv(x, w, padding=[p], groups=groups) for p in ((2, 0), (0, 2))]
        return [y for each in convolutions for y in with_gradients(each, x, w)]

    assert_trees_close(f(x, w), interpret(f.lower(x, w).graph, [x, w]), 0)


def test_same_padding_puts_the_odd_zero_last():
    x = np.arange(1.0, 6).reshape(1, 5, 1)
    assert nn.conv(x, np.ones((2, 1, 1)))[0, :, 0].tolist() == [3, 5, 7, 9, 5]
    assert nn.conv(x, np.ones((3, 1, 1)), stride=2)[0, :, 0].tolist() == [3, 9, 9]
    assert nn.conv(x, np.ones((2, 1, 1)), padding="VALID", dilation=3)[0, :, 0].tolist() == [5, 7]


def test_strided_conv_has_third_derivatives(rng):
    f = lambda x, w: xt.grad(lambda x, w: xt.sum(nn.conv(x, w, (2, 1)) ** 3), (0, 1))(x, w)
    assert_derivatives(f, [rng.uniform(-1, 1, (1, 3, 2, 1)), rng.uniform(-1, 1, (2, 1, 1, 2))], order=1)


def test_gradients_for_each_example(rng):
    x, w = rng.normal(size=(2, 1, 5, 4, 2)), rng.normal(size=(3, 2, 1, 4))
    f = xt.jit(lambda x, w: with_gradients(lambda x, w: nn.conv(x, w, 2, groups=2), x, w))
    assert_trees_close(xt.jit(xt.vmap(f, (0, None)))(x, w), loop_over(f, (x, w), (0, None)), 1e-12)


def test_a_nan_reaches_only_the_inputs_that_its_output_read():
    _, pullback = xt.vjp(lambda x: nn.conv(x, np.ones((3, 1, 1), "f"), 2, "valid"), xt.ones((1, 8, 1)))
    assert_bits(pullback(np.array([np.nan, 1, 1], "f").reshape(1, 3, 1))[0][0, :, 0], [*[np.nan] * 3, 1, 2, 1, 1, 0])


@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float16], ids=str)
def test_half_precision_accumulates_in_float32(dtype):
    x = xt.ones((1, 2, 4096), dtype)
    assert_bits(nn.conv(x, xt.ones((2, 4096, 1), dtype), padding="valid"), [[[8192]]], dtype)
    assert_bits(nn.avg_pool(xt.full((1, 4096, 1), 48, dtype), 4096), [[[48]]], dtype)


def test_an_empty_batch():
    y, dx, dw = xt.jit(lambda *args: with_gradients(nn.conv, *args))(xt.ones((0, 4, 2)), xt.ones((3, 2, 1)))
    assert (y.shape, dx.shape, dw.tolist()) == ((0, 4, 1), (0, 4, 2), [[[0]] * 2] * 3)


def cnn_gradient():
    def loss(x, w, v):
        return xt.sum(nn.max_pool(nn.conv(nn.conv(x, w, stride=2), v, groups=4), 2) ** 2)

    shapes = (16, 16, 16, 32), (3, 3, 32, 32), (3, 3, 8, 32)
    return xt.jit(xt.grad(loss, (0, 1, 2))), [xt.ShapeDtypeStruct(shape, xt.float32) for shape in shapes]


def test_the_cpu_gets_no_slow_form():
    f, operands = cnn_gradient()
    hlo = f.lower(*operands, device="cpu").compile().hlo()
    assert " convolution(" in hlo
    assert not re.findall(r"lhs_dilate|batch_group_count|select-and-scatter|\bscatter\(|\bgather\(", hlo)


POOLS = [
    ((2, 7, 3), 3, None, 0),
    ((2, 6, 7, 2), 2, None, 0),
    ((1, 7, 8, 2), 3, 2, 1),
    ((1, 6, 6, 1), 2, 3, 1),
    ((1, 4, 5, 4, 2), (2, 3, 2), (1, 2, 2), 0),
    ((1, 60, 2), 19, 3, 4),
]


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_pools_match_pytorch_ties_included(kind, rng):
    import torch.nn.functional as F

    inputs = [rng.integers(-3, 3, shape).astype(float) for shape, *_ in POOLS]
    pool = getattr(nn, f"{kind}_pool")
    ours = xt.jit(lambda xs: [with_gradients(lambda x: pool(x, *case[1:]), x) for x, case in zip(xs, POOLS)])(inputs)
    for x, (shape, *options), found in zip(inputs, POOLS, ours):
        theirs = getattr(F, f"{kind}_pool{len(shape) - 2}d")
        wanted = torch_with_gradients(lambda x: theirs(x.movedim(-1, 1), *options).movedim(1, -1), x)
        assert_trees_close(found, wanted, 1e-14)


@pytest.mark.parametrize("stride", [1, 2])
def test_max_pool_keeps_nan_and_gives_the_gradient_to_the_first(stride):
    x = xt.reshape(xt.asarray([1.0, 1.0, 0.0, np.nan, np.nan, 0.0]), (1, 6, 1))
    y, pullback = xt.vjp(lambda x: nn.max_pool(x, 2, stride), x)
    assert_bits(y[0, :, 0], [1, 1, np.nan, np.nan, np.nan][::stride])
    assert_bits(pullback(xt.ones_like(y))[0][0, :, 0], [1, 1, 0, 2, 1, 0] if stride == 1 else [1, 0, 0, 1, 1, 0])


def test_max_pool_pads_integers_with_their_lowest():
    assert_bits(nn.max_pool(np.full((1, 3, 1), -100, np.int8), 2, padding="same"), [[[-100], [-100]]], np.int8)
