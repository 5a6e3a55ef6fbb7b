"""A product is rounded before it is added, whatever op it passes through on the way.

The cases are listed here, and not read from the ops' traits, so that a dropped trait fails its case.
"""

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering.pipeline import inspecting
from lowering.stablehlo import ops as hlo

SHAPE = (4, 16)
ROWS = np.array([2, 0, 3, 1], np.int32)


def same(function):
    """For a function that reads alike in both libraries."""
    return lambda p, one: function(xt, p, one), lambda p, one: function(np, p, one)


def written(x, index, values):
    x = x.copy()
    x[index] = values
    return x


def on_a_mesh(p, one):
    return xt.shard(p, xt.Mesh({"a": 2}, xt.devices("cpu")[:2]), "a")


# For each StableHLO op that can hand a product on unchanged: xtensor's function and NumPy's. They take the product,
# which is at least 1, and a tensor of ones.
CARRIERS = {
    "negate": same(lambda lib, p, one: -p),
    "abs": same(lambda lib, p, one: lib.abs(p)),
    "maximum": same(lambda lib, p, one: lib.maximum(p, one)),
    "minimum": same(lambda lib, p, one: lib.minimum(p, one + one + one + one)),
    "select": same(lambda lib, p, one: lib.where(one > 0, p, one)),
    "convert": same(lambda lib, p, one: p.astype(lib.float64).astype(lib.float32)),
    "bitcast_convert": (lambda p, one: xt.bitcast(xt.bitcast(p, xt.int32), xt.float32), lambda p, one: p),
    "complex": same(lambda lib, p, one: p.astype(lib.complex64)),
    "real": same(lambda lib, p, one: lib.real(lib.flip(p.astype(lib.complex64)))),
    "imag": same(lambda lib, p, one: lib.imag(lib.flip(p.astype(lib.complex64)))),
    "reshape": same(lambda lib, p, one: p.reshape(2, 32)),
    "transpose": same(lambda lib, p, one: p.T),
    "broadcast_in_dim": same(lambda lib, p, one: lib.broadcast_to(p, (2, *SHAPE))),
    "reverse": same(lambda lib, p, one: lib.flip(p)),
    "slice": same(lambda lib, p, one: p[1:]),
    "concatenate": same(lambda lib, p, one: lib.concatenate([one, p])),
    "pad": same(lambda lib, p, one: lib.pad(p, 1)),
    "gather": same(lambda lib, p, one: p[ROWS]),
    "reduce": same(lambda lib, p, one: lib.max(p[None], axis=0)),
    "divide": same(lambda lib, p, one: p / lib.abs(lib.full(SHAPE, -2, lib.float32))),
    "dynamic_slice": (lambda p, one: xt.dynamic_slice(p, [one[0, 0].astype(xt.int32), 0], (3, 16)), lambda p, _: p[1:]),
    "dynamic_update_slice": (lambda p, one: one.at[1:].set(p[1:]), lambda p, one: written(one, np.s_[1:], p[1:])),
    "scatter": (lambda p, one: one.at[ROWS].set(p), lambda p, one: written(one, ROWS, p)),
    "while_": (lambda p, one: xt.fori_loop(0, 1, lambda i, c: -c, p), lambda p, one: -p),
    "case": (lambda p, one: xt.cond(one[0, 0] > 0, lambda x: -x, lambda x: x, p), lambda p, one: -p),
    "sharding_constraint": (on_a_mesh, lambda p, one: p),
}
# Ops whose own last step may be a product.
MAKERS = {
    "multiply": lambda x: x * x,
    "dot_general": lambda x: x[0, :, None] @ x[None, 1],
    "exponential": xt.exp,
    "exponential_minus_one": xt.expm1,
    "log": xt.log,
    "log_plus_one": xt.log1p,
    "power": lambda x: x**x,
    "rsqrt": xt.rsqrt,
    "sine": xt.sin,
    "cosine": xt.cos,
    "tan": xt.tan,
    "tanh": xt.tanh,
    "atan2": lambda x: xt.atan2(x, x[0]),
}
# These round their result or make none from a float, or else only passes put them between a product and a sum.
OTHERS = [
    "add", "subtract", "remainder", "sqrt", "sign", "floor", "ceil", "round_nearest_even", "erf", "and_", "or_", "xor",
    "not_", "shift_left", "shift_right_arithmetic", "shift_right_logical", "compare", "iota", "constant", "convolution",
    "variadic_reduce", "reduce_window", "sort", "fft", "triangular_solve", "custom_call", "optimization_barrier",
    "propagation_barrier", "runtime_one", "isolate", "function", "callback",
]  # fmt: skip


@pytest.fixture
def factors(rng):
    return [rng.uniform(1, 2, SHAPE).astype(np.float32) for _ in range(2)]


def fenced_graph(function, *arguments):
    graphs = {}
    with inspecting(after=graphs.__setitem__):
        xt.jit(function).lower(*arguments).as_text()
    return graphs["enforce_ieee"]


def assert_fenced(function, name, *arguments):
    """Whether LLVM contracts across an op varies with its version and the CPU, so this looks for the fence itself."""
    graph = fenced_graph(function, *arguments)
    assert any(node.instruction.op is getattr(hlo, name) for node in graph.walk())
    producers = graph.producers()
    fence = producers[producers[graph.outputs[0]].inputs[0]]
    if fence.instruction.op is hlo.complex:
        fence = producers[fence.inputs[0]]
    assert fence.instruction.op is hlo.multiply
    assert producers[fence.inputs[1]].instruction.op is hlo.runtime_one


def test_every_op_is_listed():
    names = [name for name, op in vars(hlo).items() if isinstance(op, hlo.HloOp)]
    assert sorted(names) == sorted([*CARRIERS, *MAKERS, *OTHERS])


@pytest.mark.parametrize("name", CARRIERS)
def test_a_product_that_passes_through_an_op_is_rounded_before_a_sum(name, factors):
    ours, numpys = CARRIERS[name]
    (a, b), one = factors, np.ones(SHAPE, np.float32)
    rounded = numpys(a * b, one)

    def cancel(a, b, one, c):
        return ours(a * b, one) - c

    # An FMA would leave the product's rounding error, where this leaves nothing.
    assert not np.asarray(xt.jit(cancel)(a, b, one, rounded)).any()
    if xt.config.device.kind == "cpu":
        assert_fenced(cancel, name, a, b, one, rounded)


@pytest.mark.parametrize("name", MAKERS)
def test_a_result_that_may_be_a_product_is_fenced(name, factors):
    with xt.config.override(fast_math=xt.FastMath(approx=True), device="cpu"):
        assert_fenced(lambda x, c: MAKERS[name](x) + c, name, factors[0], np.ones(16, np.float32))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_kind_of_sum_takes_a_rounded_product(dtype, rng):
    a, b = rng.uniform(1, 2, (2, *SHAPE)).astype(dtype)
    sums = {
        "a * b + c": lambda a, b, c: a * b + -c,
        "c + a * b": lambda a, b, c: -c + a * b,
        "a * b - c": lambda a, b, c: a * b - c,
        "c - a * b": lambda a, b, c: c - a * b,
        "a scatter": lambda a, b, c: (-c).at[xt.arange(4)].add(a * b),
        "a scatter into the product": lambda a, b, c: (a * b).at[xt.arange(4)].add(-c),
        "a running sum": lambda a, b, c: xt.cumulative_sum(xt.stack([-c, a * b]), axis=0)[1],
        "inside a loop": lambda a, b, c: xt.fori_loop(0, 1, lambda i, p: p - c, a * b),
        "inside a branch": lambda a, b, c: xt.cond(xt.asarray(2) > 1, lambda p: p - c, lambda p: p, a * b),
    }
    each = xt.jit(lambda operands: {name: sums[name](*operands[name]) for name in sums})
    for name, found in each(dict.fromkeys(sums, (a, b, a * b))).items():
        assert_bits(abs(np.asarray(found)), np.zeros(SHAPE, dtype), note=name)


def has_fence(function, *arguments):
    return any(node.instruction.op is hlo.runtime_one for node in fenced_graph(function, *arguments).walk())


def strict_product(a, b):
    return xt.jit(xt.multiply, fast_math=False)(a, b)


def once(body, start):
    return xt.fori_loop(0, 1, lambda i, carry: body(carry), start)


CONTRACT = xt.FastMath(contract=True)
# A policy, a function that needs a fence under it, and a similar one that does not.
NEEDS_A_FENCE = {
    "a strict product in a sum that may contract": (
        CONTRACT,
        lambda a, b: strict_product(a, b) + a,
        lambda a, b: a * b + a,
    ),
    "a strict product that is moved before a sum that may contract": (
        CONTRACT,
        lambda a, b: xt.flip(strict_product(a, b)) + a,
        lambda a, b: xt.flip(a * b) + a,
    ),
    "a choice between a strict product and another": (
        CONTRACT,
        lambda a, b: xt.where(a > b, strict_product(a, b), a * a) + a,
        lambda a, b: xt.where(a > b, a * b, a * a) + a,
    ),
    "a product in a function whose first step is a sum": (False, lambda a, b: xt.sin(a * b), lambda a, b: xt.sin(a)),
    "a product that leaves a branch": (
        xt.FastMath(no_signed_zeros=True),
        lambda a, b: xt.cond(a[0, 0] > 0, xt.multiply, xt.maximum, a, b) + a,
        lambda a, b: xt.maximum(a, b) + a,
    ),
    "a zero that enters a loop": (
        CONTRACT,
        lambda a, b: once(lambda carry: carry + a, xt.zeros_like(a)),
        lambda a, b: once(lambda carry: carry + a, b),
    ),
    "a zero that a known condition chooses": (
        False,
        lambda a, b: xt.where(xt.arange(16) >= 0, 0.0, b) + a,
        lambda a, b: xt.where(a >= 0, 0.0, b) + a,
    ),
    "a zero that a comparison of a value with itself chooses": (
        False,
        lambda a, b: xt.where(a < a, b, 0.0) + a,
        lambda a, b: xt.where(a < b, b, 0.0) + a,
    ),
}


@pytest.mark.parametrize("name", NEEDS_A_FENCE)
def test_a_fence_is_where_it_is_needed_and_not_beside_it(name, factors):
    policy, needing, similar = NEEDS_A_FENCE[name]
    with xt.config.override(fast_math=policy, device="cpu"):
        assert has_fence(needing, *factors)
        assert not has_fence(similar, *factors)
