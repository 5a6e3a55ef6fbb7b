"""On CUDA, a convolution keeps the promise whichever engines cuDNN has. The oracle is the NumPy reference."""

import re

import numpy as np
import pytest
from support import JitOn, assert_bits

import xtensor as xt
from lowering.expand import patches
from xtensor import nn
from xtensor._reference.interpreter import interpret

CUDNN = xt.FastMath(fast_convolution=True)
# The shapes of an input and a kernel, and the options. The first two are where cuDNN favours Winograd and FFT.
LAYERS = {
    "3 by 3": ((32, 8, 8, 64), (3, 3, 64, 64), {}),
    "5 by 5": ((32, 6, 6, 64), (5, 5, 64, 16), {}),
    "1 by 1": ((2, 6, 6, 8), (1, 1, 8, 4), {}),
    "stem": ((2, 14, 14, 3), (7, 7, 3, 8), {"stride": 2, "padding": 3}),
    "shortcut": ((2, 6, 6, 8), (1, 1, 8, 4), {"stride": 2}),
    "depthwise": ((2, 7, 7, 6), (3, 3, 1, 6), {"groups": 6}),
    "grouped": ((2, 9, 6), (3, 2, 12), {"groups": 3, "stride": 2, "dilation": 2}),
    "volume": ((2, 4, 5, 4, 2), (2, 3, 2, 2, 3), {"padding": [(3, 0), (0, 1), (1, 1)]}),
}


def layer(name, rng, dtype=np.float32):
    """The output and both gradients, and small integers for the input, the kernel and the cotangent."""
    x, w, options = LAYERS[name]
    convolve = lambda x, w: nn.conv(x, w, **options)

    def passes(x, w, cotangent):
        y, pullback = xt.vjp(convolve, x, w)
        return [y, *pullback(cotangent)]

    y = xt.eval_shape(convolve, np.zeros(x, dtype), np.zeros(w, dtype)).shape
    return passes, [rng.integers(-8, 9, shape).astype(dtype) for shape in (x, w, y)]


def assert_as_the_reference(jitted, operands):
    with np.errstate(invalid="ignore"):
        wanted = interpret(jitted.lower(*operands).graph, operands)
    for found, expected in zip(jitted(*operands), wanted, strict=True):
        assert_bits(found, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_nan_and_infinity_reach_only_the_sums_that_hold_them(cuda_jit, name, rng):
    passes, operands = layer(name, rng)
    jitted = cuda_jit(passes)
    assert_as_the_reference(jitted, operands)
    for x in operands:
        saved = x.copy()
        x.flat[0], x.flat[-1] = np.inf, np.nan
        assert_as_the_reference(jitted, operands)
        x[...] = saved


@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float16], ids=str)
@pytest.mark.parametrize("name", ["3 by 3", "depthwise", "grouped"])
def test_16_bit_sums_are_rounded_once(cuda_jit, name, dtype, rng):
    passes, operands = layer(name, rng, dtype.dtype)
    assert_as_the_reference(cuda_jit(passes), [x * dtype.dtype.type(3) for x in operands])


@pytest.mark.parametrize(("name", "dtype"), [("stem", xt.bfloat16), ("depthwise", xt.float32), ("volume", xt.float32)])
def test_patches_that_do_not_fit_are_taken_a_few_taps_at_a_time(cuda_jit, name, dtype, rng, monkeypatch):
    passes, operands = layer(name, rng, dtype.dtype)
    x, _, y = operands
    monkeypatch.setattr(patches, "_MOST_PATCH_BYTES", 5 * y[..., 0].size * x.shape[-1] * x.itemsize)
    jitted = cuda_jit(passes)
    assert "stablehlo.while" in jitted.lower(*operands).as_text()
    assert_as_the_reference(jitted, operands)


def compiled(function, *shapes, dtype=xt.float32, fast_math=False):
    operands = [xt.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    return xt.jit(function, fast_math=fast_math).lower(*operands, device="cuda").compile(target="sm_90")


@pytest.mark.cuda_compile
def test_cublas_has_no_16_bit_result_to_keep_a_partial_sum_in(rng):
    passes, operands = layer("3 by 3", rng)
    hlo = compiled(passes, *[x.shape for x in operands], dtype=xt.bfloat16).hlo()
    assert re.findall(r"= \((\w+)\[.*__cublas", hlo) == ["f32"] * 3 and "__cudnn" not in hlo


@pytest.mark.cuda_compile
def test_the_memory_of_patches_is_bounded():
    signal, taps = (64, 2**16, 4), (1001, 4, 4)
    assert compiled(nn.conv, signal, taps).memory().temp_bytes < 2**30  # all the patches would take 62 GiB


@pytest.mark.cuda_compile
def test_the_patches_of_the_forward_pass_are_not_kept_for_the_backward_pass():
    def loss(x, *kernels):
        for w in kernels:
            x = nn.conv(x, w)
        return xt.sum(x * x)

    image, activation_bytes = (8, 32, 32, 64), 8 * 32 * 32 * 64 * 4
    program = compiled(xt.grad(loss, (1, 2, 3, 4, 5, 6)), image, *[(3, 3, 64, 64)] * 6)
    assert program.memory().temp_bytes < (6 + 2 * 9 + 4) * activation_bytes


@pytest.mark.cuda_compile
def test_a_depthwise_convolution_stores_no_patches():
    gradient = xt.grad(lambda x, w: xt.sum(nn.conv(x, w, groups=64) ** 2), (0, 1))
    assert compiled(gradient, (8, 32, 32, 64), (7, 7, 1, 64)).memory().temp_bytes < 4 * 8 * 32 * 32 * 64 * 4


@pytest.mark.cuda_compile
@pytest.mark.parametrize("name", ["3 by 3", "stem", "depthwise", "volume"])
def test_with_permission_the_simulator_takes_an_engine_that_spreads_nan(name, rng):
    passes, operands = layer(name, rng)
    jitted = JitOn("cuda-sim", passes, CUDNN)
    for found, wanted in zip(jitted(*operands), passes(*operands)):
        np.testing.assert_allclose(found, wanted, 0, 1e-5 * float(abs(wanted).max()))
    operands[0].flat[0] = np.inf
    found, wanted = jitted(*operands)[0], np.asarray(passes(*operands)[0])
    assert np.isinf(wanted).any() and np.isnan(found).sum() > 2 * (~np.isfinite(wanted)).sum()
    assert np.isfinite(found[1:]).all()


@pytest.mark.cuda_compile
def test_with_permission_the_simulator_keeps_16_bit_partial_sums():
    x = np.tile(np.float16([2048, 1, 0, 0, -2048, 0, 0, 0]), (2, 9, 1))
    w = np.ones((2, 8, 8), np.float16)
    dilated = lambda x, w: nn.conv(x, w, padding="valid", dilation=2)
    assert JitOn("cuda-sim", dilated)(x, w).min() == 2
    assert JitOn("cuda-sim", dilated, CUDNN)(x, w).max() == 0


@pytest.mark.cuda_compile
def test_with_permission_cudnn_gets_its_backward_kernels():
    gradient = xt.grad(lambda x, w: xt.sum(nn.conv(x, w, stride=2) ** 2), (0, 1))
    hlo = compiled(gradient, (16, 16, 16, 32), (3, 3, 32, 32), fast_math=CUDNN).hlo()
    assert "__cudnn$convBackwardFilter" in hlo and "__cudnn$convBackwardInput" in hlo
