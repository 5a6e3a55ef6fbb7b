"""Checks that many tests share. The oracles here are NumPy, finite differences and Python loops."""

import gc
import importlib
import os
import pkgutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import xtensor as xt
from lowering import dtypes
from lowering.fast_math import REPRODUCIBLE_POLICY, parse_policy
from lowering.pipeline import flatten, inspecting
from xtensor._compare.choice import side_for
from xtensor._conformance import inputs
from xtensor._core.op import Op
from xtensor._sides.subject import Subject

ROOT = Path(__file__).parents[1]
FLOATS = dtypes.FLOATS
INTEGERS = dtypes.UNSIGNED + dtypes.SIGNED
ALL_DTYPES = dtypes.DEVICE_DTYPES
CUDA_SIDES = [pytest.param("cuda-sim", marks=pytest.mark.cuda_compile), pytest.param("cuda", marks=pytest.mark.gpu)]


class JitOn:
    """Like `xt.jit`, on a side of `compare`. Its results are NumPy arrays."""

    def __init__(self, side, function, fast_math=False):
        self.side, self.policy = (
            side_for(side),
            REPRODUCIBLE_POLICY if xt.config.reproducible else parse_policy(fast_math),
        )
        self.jitted = xt.jit(function, fast_math=fast_math)

    def __call__(self, *args):
        subject = Subject("test", self.jitted, args, self.policy)
        structure = xt.tree.structure(xt.eval_shape(self.jitted, *args))
        return xt.tree.unflatten(structure, self.side.run(subject.graph, subject.arguments))

    def lower(self, *args):
        return self.jitted.lower(*args, device=self.side.backend)


def same_bits(actual, expected):
    """Elementwise. Any NaN equals any other, and -0 differs from 0."""
    if expected.dtype.kind == "c":
        return same_bits(actual.real, expected.real) & same_bits(actual.imag, expected.imag)
    if expected.dtype.kind in "biu":
        return actual == expected
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return ((actual == expected) & (np.signbit(actual) == np.signbit(expected))) | (
        np.isnan(actual) & np.isnan(expected)
    )


def assert_bits(actual, expected, dtype=None, note=""):
    """`expected` is a NumPy value, whose dtype must match too, or Python numbers, to be read as `dtype`."""
    actual = np.asarray(actual)
    typed = isinstance(expected, np.ndarray | np.generic | xt.Tensor)
    expected = np.asarray(expected, dtype=dtype or (None if typed else actual.dtype))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), note
    wrong = ~same_bits(actual, expected)
    assert not wrong.any(), f"{note} at {np.argwhere(wrong)[:5].tolist()}: {actual[wrong][:5]} != {expected[wrong][:5]}"


def assert_trees_close(actual, expected, tolerance=1e-6):
    actual, expected = xt.tree.flatten(actual), xt.tree.flatten(expected)
    assert actual[1] == expected[1]
    for got, wanted in zip(actual[0], expected[0]):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.shape == wanted.shape
        if dtypes.float0.dtype in (got.dtype, wanted.dtype):
            assert got.dtype == wanted.dtype
        else:
            np.testing.assert_allclose(got.astype(complex), wanted.astype(complex), rtol=tolerance, atol=tolerance)


def edge_values(dtype):
    if dtype.kind in "biu":
        return inputs.edge_values(dtype)
    info = xt.finfo(dtype)
    tiny = [info.smallest_subnormal, info.smallest_normal * 0.75, info.smallest_normal, info.eps]
    sizes = [0.0, *tiny, 0.1, 0.5, 1.0, 1 + info.eps, 1.5, 2.5, 3.0, 49.0, 1 / info.eps, info.max / 2, info.max, np.inf]
    real = np.array([*sizes, *[-x for x in sizes], np.nan]).astype(dtype.component.dtype)
    if dtype.kind == "f":
        return real
    grid = np.empty((len(real), len(real)), dtype.dtype)
    grid.real, grid.imag = real[:, None], real
    return grid.ravel()


def _like(generator, x):
    direction = generator.normal(size=x.shape)
    return direction + 1j * generator.normal(size=x.shape) if x.dtype.kind == "c" else direction


def _inexact_results(function):
    return lambda *args: [y for y in xt.tree.leaves(function(*args)) if y.dtype.kind in "fc"]


def assert_derivatives(function, args, order=2, tolerance=2e-5, seed=0):
    """Checks both modes against central differences, in every mixed order. `args` are 64-bit arrays.

    Higher derivatives take long to compile, and each op in them has a sample of its own. So they are only lowered, and
    the reference computes them, unless they hold a loop or a branch, which passes rewrite.
    """
    generator, step = np.random.default_rng(seed), 1e-6
    args = [np.asarray(x) for x in args]
    checked = [_inexact_results(function)]
    if not xt.eval_shape(checked[0], *args):
        return
    graph = xt.jit(checked[0]).lower(*args).graph
    has_control_flow = any(node.instruction.subgraphs for node in flatten(graph).nodes)

    def forward(f):
        directions = [_like(generator, x) for x in args]
        return directions, lambda *xs: xt.jvp(f, xs, directions)[1]

    def reverse(f):
        weights = [_like(generator, y).astype(y.dtype) for y in xt.eval_shape(f, *args)]
        return weights, lambda *xs: list(xt.vjp(f, *xs)[1](weights))

    for level in range(order):
        plans = [(f, *forward(f), *reverse(f)) for f in checked]
        checked = [g for _, _, pushed, _, pulled in plans for g in (pushed, pulled)]

        def everything(*xs):  # one program, because compiling takes longer than running
            def either_side(f, directions):
                moved = lambda _, size: (None, f(*[x + size * d for x, d in zip(xs, directions)]))
                return xt.scan(moved, None, np.array([step, -step]))[1]

            return [(either_side(f, d), pushed(*xs), pulled(*xs)) for f, d, pushed, _, pulled in plans]

        if level == 0 or has_control_flow:
            with inspecting(optimized=False):  # this tests rules, and the program is large
                results = xt.tree.map(np.asarray, xt.jit(everything)(*args))
        else:
            on_reference = JitOn("reference", everything)
            results = on_reference(*args)
            assert on_reference.jitted.lower(*args).as_text()
        for (_, directions, _, weights, _), (sides, tangents, cotangents) in zip(plans, results):
            slopes = [(above - below) / (2 * step) for above, below in sides]
            assert_trees_close(tangents, slopes, tolerance)
            along = sum(np.sum(c * d).real for c, d in zip(cotangents, directions))
            assert_trees_close(along, sum(np.sum(w * s).real for w, s in zip(weights, slopes)), tolerance)


def python_scan(f, carry, xs, reverse=False):
    ys = []
    for n in range(len(xs))[:: -1 if reverse else 1]:
        carry, y = f(carry, xs[n])
        ys.append(y)
    return carry, xt.stack(ys[:: -1 if reverse else 1])


def loop_over(function, args, in_axes):
    """What `vmap` must equal."""
    size = next(x.shape[axis] for x, axis in zip(args, in_axes) if axis is not None)
    lanes = [
        function(*[x if axis is None else xt.take(x, n, axis=axis) for x, axis in zip(args, in_axes)])
        for n in range(size)
    ]
    return xt.tree.map(lambda *rows: xt.stack(rows), *lanes)


def run_python(script, *arguments, check=True, timeout=300, **variables):
    """Runs a script, or a file, in a new process with default settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XT_", "XLA_"))}
    environment |= {"PYTHONPATH": str(ROOT), "XT_CACHE_DIR": os.environ.get("XT_CACHE_DIR", ""), **variables}
    program = [str(script)] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    command = [sys.executable, *program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def _front_end_ops():
    # These define no op. The last would import PyTorch, which takes seconds and may be absent.
    comparing = ("_compare", "_conformance", "_records", "_reference", "_sides", "_simulator", "_verdict")
    skipped = [f"xtensor.{name}" for name in ("_cli", *comparing, "__main__", "torch")]
    for part in pkgutil.iter_modules(xt.__path__, "xtensor."):
        if part.name not in skipped:
            folders = getattr(importlib.import_module(part.name), "__path__", [])
            for module in pkgutil.walk_packages(folders, f"{part.name}."):
                importlib.import_module(module.name)
    return {x.name: x.traced for x in gc.get_objects() if issubclass(type(x), Op)}


OPS = _front_end_ops()  # every op that tracing can give, by name
