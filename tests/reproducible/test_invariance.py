"""What must leave every bit unchanged."""

import functools
import os

import numpy as np
import pytest
from reproducible import training
from sharding.launcher import Launcher
from support import CUDA_SIDES, JitOn, assert_bits, run_python

import xtensor as xt
from lowering.pipeline import inspecting
from xtensor import nn
from xtensor.nn import _attention_blocks, _attention_keys
from xtensor.testing import digest


def test_the_pinned_digest():
    assert digest(training.trained()) == training.DIGEST


@pytest.mark.long
def test_the_default_policy_trains_alike_but_for_its_last_digits():
    weights = training.trained()
    with xt.config.override(reproducible=False):
        start = training.initial()
        usual = functools.reduce(lambda state, n: xt.jit(training.step)(state, *training.batch(n), n), range(3), start)
    xt.testing.assert_close(weights, usual[0], atol=2e-3)
    assert digest(usual[0]) != training.DIGEST


@pytest.mark.long
def test_eagerly():
    assert digest(training.trained(jit=lambda f: f)) == training.DIGEST


@pytest.mark.parametrize("side", ["reference", *CUDA_SIDES])
def test_on_another_side(side):
    assert digest(training.trained(jit=functools.partial(JitOn, side))) == training.DIGEST


@pytest.mark.long
def test_on_one_core_with_avx2():
    script = f"""
        import os, runpy
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        from lowering.pipeline import inspecting
        with inspecting(matmul_kernel="matmul_avx2"):
            runpy.run_path({training.__file__!r}, run_name="__main__")
    """
    assert (
        run_python(script, XLA_FLAGS="--xla_cpu_max_isa=AVX2", XT_DEVICE="cpu", XT_CACHE_DIR="").stdout.strip()
        == training.DIGEST
    )


@pytest.mark.long
def test_on_four_devices():
    mesh = xt.Mesh({"data": 2, "model": 2}, xt.devices("cpu")[:4])
    compiled = lambda f: (
        xt.jit(lambda *args: f(*args))
        if f is training.initial
        else xt.jit(lambda state, *args: f(xt.shard(state, mesh, "model"), *args))
    )
    weights = training.trained(
        compiled, lambda state: xt.shard(state, mesh, "model"), lambda x: xt.shard(x, mesh, "data")
    )
    assert digest(weights) == training.DIGEST


@pytest.mark.long
def test_in_two_processes():
    script = """
        from reproducible import training
        own_rows = lambda x: distributed.shard_local(np.split(x, 2)[index], mesh, "data")
        weights = training.trained(place=lambda state: xt.shard(state, mesh), feed=own_rows)
        print(xt.testing.digest(xt.shard(weights, mesh)))
    """
    for status, output in Launcher().run(script):
        assert status == 0 and training.DIGEST in output, output


@pytest.mark.long
def test_other_rows_vmap_and_masked_padding(rng):
    w = rng.normal(size=(48, 48)).astype(np.float32)

    def model(x, seen):
        heads = nn.rms_norm(nn.layer_norm(x + 300) @ w).reshape(len(x), -1, 3, 16).swapaxes(1, 2)
        y = nn.attention(heads, heads, heads, xt.arange(x.shape[1]) < seen)[:, :, :5]
        return nn.log_softmax(nn.silu(y)), xt.var(y, axis=-1), xt.prod(y, axis=-1)

    x = rng.normal(size=(40, 9, 48)).astype(np.float32)
    alone = xt.jit(model)(x[7:8, :5], 5)
    for found in (xt.jit(model)(x, 5), xt.jit(xt.vmap(lambda x: [y[0] for y in model(x[None], 5)]))(x)):
        for ours, expected in zip(found, alone):
            assert_bits(ours[7:8], expected)


@pytest.mark.long
@pytest.mark.parametrize(("causal", "mask", "dtype"), [("last", None, xt.float32), (False, (19, 22), xt.bfloat16)])
def test_long_attention_has_the_bits_of_short_attention(causal, mask, dtype, monkeypatch, rng):
    shapes = (1, 4, 19, 6), (1, 2, 22, 6), (1, 2, 22, 3), (4, 19, 22), (1, 4, 19, 3)
    *given, cotangent = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    if mask := mask and [rng.random(mask) < 0.7]:
        mask[0][:, 5] = mask[0][3] = False
        given[0][:, :, 3] = given[1][:, :, 5] = given[2][:, :, 5] = np.nan

    def both(*given):
        out, pull = xt.vjp(lambda q, k, v, bias: nn.attention(q, k, v, mask and mask[0], causal, bias), *given)
        return out, *pull(cotangent)

    expected = xt.jit(both)(*given)
    for module, name, value in [
        (_attention_blocks, "_MOST_SCORES", 0),
        (_attention_blocks, "_QUERIES", 8),
        (_attention_keys, "_KEYS", 8),
    ]:
        monkeypatch.setattr(module, name, value)
    for found, wanted in zip(xt.jit(lambda *x: both(*x))(*given), expected):
        assert np.isfinite(np.asarray(wanted, float)).all()
        assert_bits(found, wanted)


def test_compare_demands_equal_bits(rng):
    x = rng.normal(size=(20, 300)).astype(np.float32)
    work = lambda x: nn.softmax(x @ x.T / 99)
    with xt.config.override(reproducible=False):
        report = xt.compare(work, x, on=(xt.Target("cpu", reproducible=True), "reference"))
        assert report.ok and max(report.largest.values()) == 0
        with inspecting(skip=["exact_sums"]):
            report = xt.compare(work, x, on=(xt.Target("cpu", reproducible=True), "reference"))
        assert (report.first.op, report.first.kind) == ("dot", "value")


def test_a_digest_sees_bits_shapes_and_dtypes_but_no_nan_s_sign():
    x = np.float32([0, 1, np.nan])
    different = [
        x,
        x * np.float32([-1, 1, 1]),
        x[None],
        x.astype(xt.bfloat16),
        x.view(np.int32),
        [x[:1], x[1:]],
        x + 0j,
    ]
    assert len(set(map(digest, different))) == len(different)
    assert digest({"w": xt.asarray(x)}) == digest(x * np.float32([1, 1, -1])) == digest(np.float32([0, 1, -np.nan]))
    with pytest.raises(xt.ArgumentError, match=r"\[digest\] values\['name'\] is str"):
        digest({"name": "text"})
