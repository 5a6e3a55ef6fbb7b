import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from xtensor import random
from xtensor._ops.threefry import threefry_op
from xtensor._reference.threefry import _threefry as reference_threefry

KEY = np.array([0, 42], np.uint32)
# Key, counter and output of Threefry-2x32-20, from the known-answer tests that Random123 publishes.
KNOWN_ANSWERS = np.array(
    [
        [0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x6B200159, 0x99BA4EFE],
        [0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7],
        [0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0],
    ],
    np.uint32,
)


@pytest.mark.parametrize("cipher", [threefry_op, reference_threefry])
def test_the_published_answers(cipher):
    *operands, high, low = KNOWN_ANSWERS.T
    assert_bits(cipher(*operands), high.astype(np.uint64) << 32 | low)


def stream(key):
    return {
        "split": random.split(key, 3),
        "fold_in": random.fold_in(key, 7),
        "bits": random.bits(key, (2, 2), xt.uint32),
        "bytes": random.bits(key, (3,), xt.uint8),
        "uniform": random.uniform(key, (3,), xt.float32),
        "randint": random.randint(key, (5,), -3, 100, xt.int32),
    }


# No release may change these.
PINNED = {
    "split": np.uint32([[1832780943, 270669613], [64467757, 2916123636], [2465931498, 255383827]]),
    "fold_in": np.uint32([2547012911, 1371500959]),
    "bits": np.uint32([[2098992034, 2919706841], [2646866425, 2409546199]]),
    "bytes": np.uint8([162, 217, 249]),
    "uniform": np.float32([0.48870957, 0.6797972, 0.6162715]),
    "randint": np.int32([21, 25, 89, 97, 42]),
}
SETTINGS = [
    {},
    {"promotion": "strict"},
    {"promotion": "safe"},
    {"promotion": "tensorflow"},
    {"x64": False},
    {"default_dtype_bits": 64},
    {"fast_math": True},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_stream_is_pinned_under_every_setting(settings):
    with xt.config.override(**settings):
        drawn = xt.jit(lambda seed: stream(random.key(seed)))(42)
        assert_bits(random.key(2**40 + 3), np.uint32([256, 3]))
    for name, expected in PINNED.items():
        assert_bits(drawn[name], expected, note=name)


def test_the_stream_is_the_same_eagerly():
    for name, drawn in stream(random.key(42)).items():
        assert_bits(drawn, PINNED[name], note=name)


@pytest.mark.parametrize("settings", SETTINGS[:6], ids=str)
def test_every_distribution_has_the_default_dtype_under_every_setting(settings):
    def draws(key, x):
        floats = [
            random.uniform(key, (2,), minval=-1, maxval=x),
            random.normal(key),
            random.truncated_normal(key, -1, x),
            random.gumbel(key, mode="high"),
        ]
        integers = [
            random.randint(key, (), 0, np.uint8(3)),
            random.categorical(key, x),
            random.categorical(key, x, shape=(2,), replace=False),
            random.permutation(key, 3),
            random.choice(key, 2, p=x),
            random.choice(key, 2, p=x, replace=False),
        ]
        return floats, integers, [random.bernoulli(key, 0.1), random.bernoulli(key, x, mode="high")], [random.bits(key)]

    with xt.config.override(**settings):
        for group, dtype in zip(
            xt.eval_shape(draws, KEY, np.ones(2, np.float16)), [xt.float_, xt.int_, xt.bool, xt.uint]
        ):
            assert {(x.dtype, x.weak_type) for x in group} == {(dtype, False)}


def test_seeds(mode):
    seeds = [0, -1, 2**64 - 1, -(2**63), np.int32(-1), np.uint8(7)]
    top = 2**32 - 1
    keys = mode(lambda seeds: xt.stack([random.key(seed) for seed in seeds]))(seeds)
    assert_bits(keys, np.uint32([[0, 0], [top, top], [top, top], [2**31, 0], [0, top], [0, 7]]))


def test_vmap_and_scan_equal_a_loop():
    def step(key, n):
        key, part = random.split(key)
        return key, random.bits(random.fold_in(part, n), (2, 2), xt.uint32)

    steps = np.arange(3, dtype=np.int32)
    key, keys, expected = KEY, [], []
    for n in steps:
        keys.append(key)
        key, drawn = step(key, n)
        expected.append(np.asarray(drawn))
    assert_bits(xt.scan(step, KEY, steps)[1], np.stack(expected))
    assert_bits(xt.jit(xt.vmap(step))(np.stack(keys), steps)[1], np.stack(expected))
    assert_bits(xt.jit(xt.vmap(random.key))(steps), np.uint32([[0, 0], [0, 1], [0, 2]]))


def test_positions_past_32_bits_reach_the_counter():
    corner = xt.jit(lambda key: random.bits(key, (2**17, 2**16), xt.uint64)[-1, -2:])(KEY)
    assert_bits(corner, reference_threefry(*np.uint32([[0, 0], [42, 42], [1, 1], [2**32 - 2, 2**32 - 1]])))


def test_a_draw_traces_to_one_cipher_op():
    ops = [node.instruction.op.name for node in xt.jit(lambda key: random.normal(key, (8, 8))).lower(KEY).graph.walk()]
    assert ops.count("threefry") == 1
    assert len(ops) < 30


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: random.normal(0), xt.ArgumentError, r"got 0. Make one with xt.random.key"),
        (lambda: random.normal(None), xt.ArgumentError, "Expected a key"),
        (lambda: random.normal(np.int32([0, 1])), xt.ArgumentError, "Expected a key"),
        (lambda: random.split(np.zeros((3, 2), np.uint32)), xt.ShapeError, "vmap"),
        (lambda: random.split(KEY, -1), xt.ShapeError, "negative"),
        (lambda: random.key(1.5), xt.ArgumentError, "one integer"),
        (lambda: random.key("a"), xt.ArgumentError, "one integer"),
        (lambda: random.key(2**64), OverflowError, "does not fit"),
        (lambda: random.fold_in(KEY, 2**32), OverflowError, r"fold_in.*does not fit"),
        (lambda: random.fold_in(KEY, -1), OverflowError, r"fold_in.*does not fit"),
        (lambda: random.bits(KEY, (), xt.int32), xt.DTypeError, "unsigned"),
        (lambda: random.bits(KEY, (2**21, 2**21)), xt.ShapeError, "limit"),
        (lambda: random.uniform(KEY, (), xt.int32), xt.DTypeError, "floating"),
        (lambda: random.uniform(KEY, (), minval=1, maxval=0), xt.ArgumentError, "exceed"),
        (lambda: random.uniform(KEY, (), maxval=np.inf), xt.ArgumentError, "finite"),
        (lambda: random.uniform(KEY, (), xt.float16, maxval=1e6), OverflowError, "does not fit"),
        (lambda: random.uniform(KEY, (), minval=np.zeros(3)), xt.ShapeError, "broadcast"),
        (lambda: random.randint(KEY, (), 3, 3), xt.ArgumentError, "empty"),
        (lambda: random.randint(KEY, (), 0, 257, xt.uint8), OverflowError, "uint8"),
        (lambda: random.randint(KEY, (), 0, 2.5), xt.DTypeError, "integers"),
        (lambda: random.bernoulli(KEY, 1.5), xt.ArgumentError, "between 0 and 1"),
        (lambda: random.gumbel(KEY, mode="best"), xt.ArgumentError, "mode"),
        (lambda: random.categorical(KEY, np.zeros((2, 0))), xt.ShapeError, "empty"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), xt.ShapeError, "replace=True"),
        (lambda: random.choice(KEY, 3, p=np.ones(2)), xt.ShapeError, "one weight"),
        (lambda: random.choice(KEY, 2, p=np.array([2.0, -1.0])), xt.ArgumentError, "negative"),
        (lambda: random.choice(KEY, 2, p=np.zeros(2)), xt.ArgumentError, "positive"),
        (lambda: random.choice(KEY, 2, (2,), False, np.array([1.0, 0.0])), xt.ArgumentError, "positive"),
        (lambda: random.permutation(KEY, 2.5), xt.ArgumentError, "integer"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.jax
def test_draws_equal_jax():
    import jax

    def draws(random, key, x):
        exact = [
            random.split(key, (2, 3)),
            random.fold_in(key, 2**32 - 1),
            *[random.bits(key, (3, 1, 5), dtype) for dtype in ("uint8", "uint16", "uint32", "uint64")],
            *[random.uniform(key, (99,), dtype) for dtype in ("bfloat16", "float16", "float32", "float64")],
            random.randint(key, (99,), -9, 50257, "int32"),
            random.bernoulli(key, x),
            random.categorical(key, x, 0, (7, 5)),
            random.categorical(key, x, 1, (3, 4), replace=False),
            random.permutation(key, 2000),
            random.permutation(key, x, 1, independent=True),
        ]
        close = [
            random.normal(key, (99,), "float32"),
            random.truncated_normal(key, -1.0, 2.0, (99,), "float32"),
            random.gumbel(key, (99,), "float32", "high"),
        ]
        return exact, close

    x = np.random.default_rng(0).random((4, 5), np.float32)
    seed = 2**45 + 12345
    with jax.enable_x64():
        expected = jax.jit(lambda key, x: draws(jax.random, key, x))(jax.random.PRNGKey(seed), x)
    exact, close = xt.jit(lambda key, x: draws(random, key, x))(random.key(seed), x)
    for n, (ours, theirs) in enumerate(zip(exact, expected[0])):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), err_msg=str(n))
    for ours, theirs in zip(close, expected[1]):
        np.testing.assert_allclose(np.asarray(ours), theirs, atol=1e-5)
