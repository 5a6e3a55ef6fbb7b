"""Runs a function's padded program with poison in its padding, and holds it to the plain call's bits."""

import numpy as np
from support import JitOn, assert_bits

import xtensor as xt
from lowering.fast_math import REPRODUCIBLE_POLICY
from xtensor._compare.choice import side_for
from xtensor._core.tensor import read


def poison(shape, dtype):
    """NaN, or an integer that overflows any sum and is out of range as an index."""
    if dtype.kind in "biu":
        return np.full(shape, True if dtype.kind == "b" else np.iinfo(dtype).max, dtype)
    return np.full(shape, np.nan * (1 + 1j) if dtype.kind == "c" else np.nan).astype(dtype)


def part_for(jitted, *args):
    arguments = jitted._arguments(args, {})
    return jitted._part_for(arguments, jitted._measure(arguments))


def count_parts(jitted):
    return sum(map(len, jitted._parts.values()))


def run_padded(side, jitted, *args):
    """The leaves of the result, from the bucket's graph on a side of `compare`."""
    arguments = jitted._arguments(args, {})
    sizes = jitted._measure(arguments)
    part = jitted._part_for(arguments, sizes)
    assert part.obstacle is None, part.obstacle.cause
    graph = part.program.graph
    arrays = [np.int64(size) for size in sizes.values()]
    for value, var in zip(part.traced.captured + arguments.values, graph.inputs[len(sizes) :], strict=True):
        array = read("test", value)
        arrays.append(poison(var.type.shape, array.dtype))
        arrays[-1][(*map(slice, array.shape), ...)] = array
    results = side_for(side, REPRODUCIBLE_POLICY).run(graph, list(map(np.asarray, arrays)))
    shapes = [[length.evaluate(sizes) for length in shape] for shape in part.program.result_shapes]
    return [np.asarray(x)[(*map(slice, shape), ...)] for x, shape in zip(results, shapes, strict=True)]


def assert_plain_bits(jitted, *args, side="reference"):
    """The oracle is the function as it is traced for the true sizes, on the NumPy reference."""
    with xt.config.override(reproducible=True):
        expected, _ = xt.tree.flatten_with_path(JitOn("reference", jitted.__wrapped__)(*args))
        found = xt.tree.leaves(jitted(*args)) if side == "device" else run_padded(side, jitted, *args)
    for (path, wanted), got in zip(expected, found, strict=True):
        if wanted.dtype.itemsize:
            assert_bits(got, wanted, note=f"{xt.tree.keystr(path)} for {[np.shape(x) for x in args]}")
        else:
            assert got.shape == wanted.shape


def with_gradients(function):
    """Also gives the gradient for each float argument, of a sum that weighs each element of the results differently."""

    def weighed(floats, args):
        results = function(*[floats.get(n, x) for n, x in enumerate(args)])
        leaves = [xt.real(y) for y in map(xt.asarray, xt.tree.leaves(results)) if y.dtype.kind in "fc"]
        weights = [xt.astype(xt.arange(y.size) % 5 - 2, y.dtype).reshape(y.shape) for y in leaves]
        return sum([xt.sum(y * w, dtype=xt.float32) for y, w in zip(leaves, weights)], xt.zeros(())), results

    def both(*args):
        floats = {n: x for n, x in enumerate(args) if x.dtype.kind in "fc"}
        return xt.grad(weighed, has_aux=True)(floats, args)[::-1] if floats else function(*args)

    return both
