"""Padding reaches no result and no gradient: with poison in it, reproducible mode gives the plain call's bits."""

import warnings

import numpy as np
import pytest
import uses
from padded import assert_plain_bits, count_parts, part_for, with_gradients
from support import OPS, JitOn, assert_trees_close

import xtensor as xt
from lowering.expand import reduction
from xtensor import nn
from xtensor._reference.samples import SAMPLES
from xtensor._transforms.varying.rules import rule_for
from xtensor._transforms.varying.rules.table import RULES

AXES = {0: ("batch", "length"), 1: ("batch", "length")}
ONE_BUCKET = {"batch": (4,), "length": (8,)}
USES = uses.FOR_ALL_SIZES | uses.FOR_LONGER_AXES


def varying(function, **options):
    return xt.jit(function, varying=AXES, buckets=ONE_BUCKET, **options)


def batch_of(rng, batch, length, special=False):
    x = rng.uniform(-2, 2, (batch, length, 4)).astype(np.float32)
    if special:
        x.flat[rng.choice(x.size, 4, replace=False)] = np.inf, -np.inf, np.nan, -0.0
    return x, rng.integers(0, 6, (batch, length)).astype(np.int32)


@pytest.mark.parametrize("name", USES)
def test_one_program_serves_what_models_do(name, rng):
    jitted = varying(with_gradients(USES[name]))
    for sizes in [(2, 5), (1, 3 if name in uses.FOR_LONGER_AXES else 1), (3, 3), (4, 8)]:
        assert_plain_bits(jitted, *batch_of(rng, *sizes))
    assert count_parts(jitted) == 1


@pytest.mark.parametrize("name", [name for name in USES if name != "while_loop"])
def test_infinities_and_nans_among_the_true_elements_go_only_where_they_would(name, rng):
    jitted = varying(with_gradients(USES[name]))
    with xt.config.override(checks=False):
        for sizes in [(2, 5), (3, 4), (1, 7)]:
            assert_plain_bits(jitted, *batch_of(rng, *sizes, special=True))


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"padding": "valid", "stride": 3}, {"dilation": 2}])
def test_an_infinity_at_the_end_reaches_only_its_own_taps_of_a_kernel(options):
    def gradient(x, _):
        return xt.grad(lambda w: nn.conv(x, w, **options).sum())(uses.KERNEL)

    jitted = varying(gradient)
    for length in (5, 6, 7):
        x = np.ones((2, length, 4), np.float32)
        x[0, -1, 0] = np.inf
        assert_plain_bits(jitted, x, x[..., 0], side="device" if length == 5 else "reference")


def together(names):
    return lambda x, ids: {name: with_gradients(USES[name])(x, ids) for name in names}


GROUPS = [list(USES)[n::10] for n in range(10)]


@pytest.mark.quick_for(group=0)
@pytest.mark.parametrize("group", range(len(GROUPS)))
def test_compiled_programs_agree_with_the_reference(group, rng):
    """With the kernels and passes of the default mode, and with the checks, which the reference does not run."""
    function = together(GROUPS[group])
    jitted = varying(function)
    for sizes in [(2, 5), (4, 8), (3, 3)]:
        args = batch_of(rng, *sizes)
        assert_trees_close(jitted(*args), on_the_reference(function, *args), 2e-4)


def on_the_reference(function, *args):
    return JitOn("reference", function)(*args)


def test_a_compiled_program_has_the_plain_bits(rng):
    jitted = varying(together(["means", "group_norm", "scan backward", "causal attention", "concat", "dropout"]))
    for sizes in [(2, 5), (1, 1), (4, 8)]:
        assert_plain_bits(jitted, *batch_of(rng, *sizes), side="device")


@pytest.mark.cuda_compile
def test_cuda_s_kernels_have_the_plain_bits(rng):
    jitted = varying(together(["means", "group_norm", "scan backward", "causal attention", "concat", "conv", "gather"]))
    assert_plain_bits(jitted, *batch_of(rng, 3, 5), side="cuda-sim")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [xt.float32, xt.bfloat16])
def test_the_attention_kernel_keeps_clear_of_padding(causal, dtype, rng):
    def attend(q, k, v, bias):
        return nn.attention(q, k, v, causal=causal, bias=bias)

    function = with_gradients(attend)
    axes = {**dict.fromkeys(range(3), ("batch", None, "length")), 3: ("length",)}
    jitted = xt.jit(function, varying=axes, buckets={"batch": (4,), "length": (200,)})
    plain = xt.jit(function)
    for batch, length, special in [(3, 131, False), (3, 131, True), (1, 2, False)]:
        q, k, v = (rng.normal(size=(batch, heads, length, 16)).astype(dtype.dtype) for heads in (4, 2, 2))
        if special:
            v[0, 0, 7, 3], k[1, 1, 100, 0] = np.inf, -np.inf
        args = q, k, v, rng.normal(size=length).astype(dtype.dtype)
        assert_trees_close(jitted(*args), plain(*args), 2e-5 if dtype is xt.float32 else 0.07)
    kernels = part_for(jitted, *args).program.graph.walk()
    assert sum(node.instruction.op.name == "kernel" for node in kernels) == 2


@pytest.mark.long
@pytest.mark.parametrize("options", [{"causal": True}, {"dropout": 0.25, "key": uses.KEY}])
def test_long_attention_in_blocks(options, rng):
    function = with_gradients(lambda q: nn.attention(q, q, q, **options))
    jitted = xt.jit(function, varying={0: (None, None, "length")})
    for length in (1100, 1300):
        q = rng.normal(size=(1, 1, length, 2)).astype(np.float32)
        assert_trees_close(jitted(q), xt.jit(function)(q), 1e-4)
    assert count_parts(jitted) == 1


def test_layers_with_weights(rng):
    keys = xt.random.split(xt.random.key(0), 3)
    layers = nn.LSTM(4, 3, key=keys[0]), nn.LSTM(4, 3, reverse=True, key=keys[1]), nn.Embedding(6, 4, key=keys[2])

    def outputs(layers, x, ids):
        return sum(lstm(x + layers[2](ids))[0].mean() for lstm in layers[:2])

    def function(x, ids):
        return xt.grad(outputs)(layers, x, ids)

    jitted = varying(function)
    for sizes in [(2, 5), (1, 1)]:
        args = batch_of(rng, *sizes)
        assert_plain_bits(jitted, *args)
        assert_trees_close(jitted(*args), on_the_reference(function, *args), 1e-5)
    assert count_parts(jitted) == 2  # one for each mode


def test_a_quantized_product_keeps_its_kernel(rng):
    layer = nn.quantize(nn.Linear(32, 32, key=xt.random.key(0)), bits=8)
    jitted = xt.jit(lambda x: layer(x), varying={0: ("batch", "length")}, buckets=ONE_BUCKET)
    x = rng.normal(size=(3, 5, 32)).astype(np.float32)
    assert_trees_close(jitted(x), x @ np.asarray(layer.weight.dequantize()) + np.asarray(layer.bias), 1e-5)
    assert any(node.instruction.op.name == "kernel" for node in part_for(jitted, x).program.graph.walk())


# These need a fixed size for the axis that they work along. All of them take a batch that varies.
EXACT_ALONG_THEIR_AXES = {
    *("solve", "solve_triangular", "det", "slogdet", "lu_factor", "cholesky", "qr", "eigh", "eig", "svd"),
    *("fft", "rfft", "true_positions", "conv"),
}
FIXED_BY_THEIR_SAMPLES = {"softmax", "broadcast_to"}  # which hold a mask or a shape of their own


def dtype_for(sample):
    return next(dtype for dtype in (xt.float32, xt.complex64, xt.int32, xt.uint32) if sample.takes(dtype))


def assert_as_plain(function, axes, args):
    """Whether a rule served. The factorizations refuse reproducible mode, so they are held to a tolerance."""
    jitted = xt.jit(function, varying=axes, buckets=(32,))
    with warnings.catch_warnings(action="ignore", category=xt.RecompileWarning):
        has_rule = part_for(jitted, *args).obstacle is None
        try:
            assert_plain_bits(jitted, *args, side="reference" if has_rule else "device")
        except xt.DeviceError as refusal:
            assert "reproducible" in str(refusal)
            assert_trees_close(jitted(*args), xt.jit(function)(*args), 1e-4)
    return has_rule


def samples():
    slow = [pytest.mark.long]
    return [pytest.param(s, id=s.name, marks=slow if s.name in EXACT_ALONG_THEIR_AXES else []) for s in SAMPLES]


@pytest.mark.parametrize("sample", samples())
def test_each_sample_in_a_batch_that_varies(sample, rng):
    args = sample.arguments(dtype_for(sample), rng, leading=(3,))
    assert assert_as_plain(with_gradients(xt.vmap(sample.function)), dict.fromkeys(range(len(args)), "batch"), args)


@pytest.mark.parametrize("sample", samples())
def test_each_sample_with_its_own_axes_varying(sample, rng):
    """Each length varies in turn, on every axis that has it."""
    args = sample.arguments(dtype_for(sample), rng)
    lengths = sorted({n for shape in sample.shapes for n in shape} - {1})
    served = []
    for chosen in [lengths] if sample.elementwise or sample.name in EXACT_ALONG_THEIR_AXES else [[n] for n in lengths]:
        axes = {k: [f"n{n}" if n in chosen else None for n in shape] for k, shape in enumerate(sample.shapes)}
        served.append(assert_as_plain(with_gradients(sample.function), axes, args))
    assert any(served) or sample.name in EXACT_ALONG_THEIR_AXES | FIXED_BY_THEIR_SAMPLES


def test_every_op_has_a_rule_or_nothing_that_could_vary():
    without = {name for name, op in OPS.items() if rule_for(op) is None}
    assert without == {"embedded"}


def test_an_op_without_a_rule_is_compiled_for_its_size(monkeypatch, rng):
    monkeypatch.delitem(RULES, reduction.sum_op)
    x = rng.normal(size=5).astype(np.float32)
    with pytest.warns(xt.RecompileWarning, match="sum has no rule"):
        assert_trees_close(xt.jit(xt.sum, varying={0: "n"})(x), x.sum())


STEPS = [
    lambda x, y, n: x + y,
    lambda x, y, n: xt.tanh(x) * y,
    lambda x, y, n: x - x.mean(n % 2, keepdims=True),
    lambda x, y, n: x / (1 + abs(y).max((0, 1))),
    lambda x, y, n: nn.softmax(x @ y.mT) @ y,
    lambda x, y, n: xt.cumsum(x, n % 2) / x.shape[1],
    lambda x, y, n: xt.flip(x, n % 2),
    lambda x, y, n: xt.sort(x, n % 2, descending=n > 1),
    lambda x, y, n: (x.reshape(-1, 4) @ uses.WEIGHT).reshape(x.shape),
    lambda x, y, n: xt.cumsum(x.reshape(-1, 4), 0).reshape(x.shape[1], x.shape[0], 4).swapaxes(0, 1),
    lambda x, y, n: (x.reshape(-1, 4) * y.swapaxes(0, 1).reshape(-1, 4)).reshape(x.shape),
    lambda x, y, n: xt.concat([x, y], 1)[:, n % 2 :: 2],
    lambda x, y, n: xt.concat([x[:, -1:], y[:, :-1]], 1),
    lambda x, y, n: x.at[:, -1].add(y[:, 0]),
    lambda x, y, n: xt.take_along_axis(x, xt.argsort(y, 1), 1),
    lambda x, y, n: xt.repeat(nn.max_pool(x, 3, 2, 1), 2, axis=1)[:, : x.shape[1]],
    lambda x, y, n: nn.conv(x, xt.stack([uses.WEIGHT] * (n + 1))),
    lambda x, y, n: nn.layer_norm(x.mT).mT,
    lambda x, y, n: nn.dropout(x, 0.25, uses.KEY),
    lambda x, y, n: xt.scan(lambda h, row: (h * 0.5 + row,) * 2, y[:, 0], x.swapaxes(0, 1), reverse=n > 1)[1].swapaxes(
        0, 1
    ),
    lambda x, y, n: xt.checkpoint(lambda z: z * z.sum(1, keepdims=True))(x),
    lambda x, y, n: xt.cond(y.sum() > 0, lambda: x * y, lambda: xt.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]),
]


@pytest.mark.parametrize("seed", [*range(20), *[pytest.param(n, marks=pytest.mark.long) for n in range(20, 100)]])
def test_random_programs_with_gradients(seed):
    generator = np.random.default_rng(seed)
    plan = [(generator.integers(len(STEPS)), *generator.integers(0, n + 1, 2), generator.integers(4)) for n in range(8)]

    def program(x, ids):
        values = [x]
        for step, first, second, choice in plan:
            values.append(STEPS[step](values[-1 if choice else first], values[second], int(choice)))
        return values[-1], values[4].sum((0, 1))

    buckets = [None, ONE_BUCKET, (3, 11)][seed % 3]
    jitted = xt.jit(with_gradients(program), varying=AXES, buckets=buckets)
    for _ in range(3):
        assert_plain_bits(jitted, *batch_of(generator, generator.integers(1, 5), generator.integers(1, 10)))
