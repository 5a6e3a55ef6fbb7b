"""Every op's derivatives against finite differences, and its batching against a loop."""

import itertools

import numpy as np
import pytest
from support import OPS, JitOn, assert_derivatives, assert_trees_close, loop_over

import xtensor as xt
from xtensor._reference.samples import SAMPLES

# Tested on their own, because no sample can run them everywhere.
UNSAMPLED = {"callback", "embedded", "transfer", "shard", "barrier", "cudnn_attention", "cudnn_attention_gradient"}
UNSAMPLED.add("kernel")


def is_long(sample, dtype):
    """Second derivatives of these take seconds each to compile."""
    return dtype.kind == "c" or sample.name in ("eig", "svd", "det", "cholesky", "qr", "eigh")


def cases(*dtypes):
    return [
        pytest.param(sample, dtype, id=f"{sample.name}-{dtype}", marks=[pytest.mark.long] * is_long(sample, dtype))
        for sample in SAMPLES
        for dtype in dtypes
        if sample.takes(dtype)
    ]


def widest(sample):
    return next(dtype for dtype in (xt.float64, xt.complex128, xt.int32, xt.uint32, xt.bool) if sample.takes(dtype))


def test_every_op_has_a_sample(rng):
    graphs = [xt.jit(s.function).lower(*s.arguments(widest(s), rng)).graph for s in SAMPLES]
    assert set(OPS) - {node.instruction.op.name for graph in graphs for node in graph.walk()} <= UNSAMPLED


@pytest.mark.parametrize(("sample", "dtype"), cases(xt.float64, xt.complex128))
def test_derivatives_to_second_order(sample, dtype, rng):
    assert_derivatives(sample.function, sample.arguments(dtype, rng))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
def test_batching_equals_a_loop(sample, rng):
    stacks = sample.arguments(widest(sample), rng, leading=(2,))
    choices = [axes for axes in itertools.product((None, -1), repeat=len(stacks)) if -1 in axes] + [(0,) * len(stacks)]

    def for_each_choice(run):
        arranged = lambda stacks, axes: [x[0] if n is None else xt.moveaxis(x, 0, n) for x, n in zip(stacks, axes)]
        return lambda *stacks: [run(arranged(stacks, axes), axes) for axes in choices]

    mapped = xt.jit(for_each_choice(lambda args, axes: xt.vmap(sample.function, axes)(*args)))(*stacks)
    looped = JitOn("reference", for_each_choice(lambda args, axes: loop_over(sample.function, args, axes)))(*stacks)
    assert_trees_close(mapped, looped, 1e-11)
    assert [x.dtype for x in xt.tree.leaves(mapped)] == [x.dtype for x in xt.tree.leaves(looped)]


@pytest.mark.quick_for(narrow=xt.bfloat16)
@pytest.mark.parametrize("narrow", [xt.bfloat16, xt.float32, xt.int16, xt.complex64], ids=str)
def test_differentiating_and_promoting_commute(narrow, rng):
    """A narrow operand's derivative is that of its promoted value, narrowed once."""
    samples = [s for s in SAMPLES if len(s.shapes) == 2 and (s.elementwise or "matmul" in s.name)]
    samples = [s for s in samples if s.takes(xt.float64) and s.takes(narrow)]
    arguments = [(s.arguments(narrow, rng)[0], s.arguments(xt.float64, rng)[1]) for s in samples]

    def derivatives(function, x, y):
        out, pullback = xt.vjp(function, x, y)
        seed = xt.ones_like(out) if out.dtype.kind in "fc" else None
        return pullback(seed), xt.jvp(function, (x, y), (x if x.dtype.kind in "fc" else None, y))[1]

    @xt.jit
    def both(arguments):
        def promoting(f):
            return lambda x, y: f(*[xt.astype(v, xt.result_type(x, y)) for v in (x, y)])

        implicit = [derivatives(s.function, *pair) for s, pair in zip(samples, arguments)]
        return implicit, [derivatives(promoting(s.function), *pair) for s, pair in zip(samples, arguments)]

    implicit, explicit = both(arguments)
    assert_trees_close(implicit, explicit, 0)
    assert all(found[0][0].dtype == (xt.float0 if narrow is xt.int16 else narrow) for found in implicit)


@pytest.mark.parametrize("in_axes", [(None, 0, None), (0, 0, None), (0, 0, 0), (None, 0, 0)])
@xt.config.override(checks=False)
def test_batching_over_indices(in_axes, rng):
    def indexed(x, i, y):
        return (
            x[i],
            x[i[0], 1:],
            x[:, i],
            x.at[i].set(y),
            x.at[i].add(y),
            x.at[i[0]].set(y[0]),
            xt.take_along_axis(x, i[:, None] * np.ones((2, 4), int), axis=0),
            xt.dynamic_slice(x, i, (2, 3)),
            xt.dynamic_update_slice(x, y[:, :2], i),
        )

    stacks = rng.normal(size=(3, 5, 4)), np.array([[0, 3], [7, -1], [2, 2]]), rng.normal(size=(3, 2, 4))
    args = [x if axis == 0 else x[0] for x, axis in zip(stacks, in_axes)]
    assert_trees_close(xt.jit(xt.vmap(indexed, in_axes))(*args), loop_over(xt.jit(indexed), args, in_axes))
