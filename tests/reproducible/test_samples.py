"""Each invariance, for each op that the mode allows, in each float dtype, up to second derivatives."""

import numpy as np
import pytest
from reproducible.sweep import assert_same, cases, with_derivatives
from support import CUDA_SIDES, JitOn

import xtensor as xt
from xtensor._reference.samples import SAMPLES, linalg

REFUSED = [sample for sample in linalg.SAMPLES if sample.name not in ("ratio", "vector_norm")]
ALLOWED = [sample for sample in SAMPLES if sample not in REFUSED]


def on_the_reference(function, args):
    return JitOn("reference", with_derivatives(function))(*args)


def last_row(tree):
    return xt.tree.map(lambda x: np.asarray(x)[-1], tree)


@pytest.mark.long
@pytest.mark.parametrize("sample", REFUSED, ids=lambda sample: sample.name)
def test_the_ops_that_are_left_out_raise(sample, rng):
    try:
        xt.jit(sample.function).lower(*sample.arguments(xt.float32, rng)).as_text()
    except xt.DeviceError as error:
        assert "no reproducible form" in str(error)
    else:
        pytest.fail("The mode allows this op, so it belongs in the sweep.")


@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 8, seed=0))
def test_jit_and_checkpoint(sample, dtype, rng):
    args = sample.arguments(dtype, rng)
    expected = on_the_reference(sample.function, args)
    for wrapper in (xt.jit, xt.checkpoint):
        assert_same(on_the_reference(wrapper(sample.function), args), expected)


@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 5, seed=1))
def test_scan_or_a_python_loop(sample, dtype, rng):
    def step(carry, _):
        return [x * 0.96875 for x in carry], sample.function(*carry)

    def scanned(*args):
        return xt.scan(step, list(args), None, length=2)

    def unrolled(*args):
        carry, first = step(args, None)
        carry, second = step(carry, None)
        return carry, xt.tree.map(lambda *rows: xt.stack(rows), first, second)

    args = sample.arguments(dtype, rng)
    assert_same(on_the_reference(scanned, args), on_the_reference(unrolled, args))


def assert_a_row_is_the_reference_alone(run, sample, dtype, rng):
    stacks = sample.arguments(dtype, rng, leading=(4,))
    found = run(xt.vmap(with_derivatives(sample.function)))(*stacks)
    assert_same(last_row(found), on_the_reference(sample.function, last_row(stacks)))


@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 5, seed=6))
def test_vmap_and_other_rows(sample, dtype, rng):
    assert_a_row_is_the_reference_alone(lambda f: JitOn("reference", f), sample, dtype, rng)


@pytest.mark.long
@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 3, seed=2))
def test_the_cpu(sample, dtype, rng):
    assert_a_row_is_the_reference_alone(lambda f: JitOn("cpu", f), sample, dtype, rng)


@pytest.mark.long
def test_a_bfloat16_convolution_does_not_overflow_the_compiler_s_stack(rng):
    (convolution,) = [sample for sample in SAMPLES if sample.name == "conv"]
    assert_a_row_is_the_reference_alone(lambda f: JitOn("cpu", f), convolution, xt.bfloat16, rng)


@pytest.mark.parametrize("side", CUDA_SIDES)
@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 2, seed=3))
def test_cuda(side, sample, dtype, rng):
    assert_a_row_is_the_reference_alone(lambda f: JitOn(side, f), sample, dtype, rng)


@pytest.mark.long
@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 2, seed=4))
def test_a_mesh(sample, dtype, rng):
    """Each operand is split along its last axis of even length, which is often the one that the op works along."""
    mesh = xt.Mesh({"halves": 2}, xt.devices("cpu")[:2])

    def split(x):
        even = [axis for axis, length in enumerate(x.shape) if length % 2 == 0]
        return xt.shard(x, mesh, *[None] * even[-1], "halves") if even else xt.shard(x, mesh)

    args = sample.arguments(dtype, rng)
    found = xt.jit(with_derivatives(sample.function))(*map(split, args))
    assert_same(found, on_the_reference(sample.function, args))


@pytest.mark.long
@pytest.mark.parametrize(("sample", "dtype"), cases(ALLOWED, 2, seed=5))
def test_eagerly(sample, dtype, rng):
    args = sample.arguments(dtype, rng)
    assert_same(with_derivatives(sample.function)(*map(xt.asarray, args)), on_the_reference(sample.function, args))
