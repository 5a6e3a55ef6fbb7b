"""The model of tensor cores, against exact rational arithmetic, and `compare`'s bound against the model."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import JitOn, assert_bits

import xtensor as xt
from xtensor._pjrt import gpu_targets
from xtensor._sides.subject import Subject
from xtensor._simulator import tensor_cores
from xtensor._verdict.judge import judge

F16, BF16, F32, E4M3 = np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn


def exponent_of(x, least):
    return max(math.frexp(x)[1] - 1, least) if x else -126


def chopped(x, exponent):
    unit = Fraction(2) ** exponent
    return math.trunc(x / unit) * unit


def by_fractions(row, column, terms, aligned_bits, result_bits):
    least = ml_dtypes.finfo(row.dtype).minexp
    pairs = list(zip(row.astype(float), column.astype(float)))
    total = Fraction(0)
    for start in range(0, len(pairs), terms):
        step = pairs[start : start + terms]
        largest = max(exponent_of(total, -126), *(exponent_of(a, least) + exponent_of(b, least) for a, b in step))
        summands = [total, *(Fraction(a) * Fraction(b) for a, b in step)]
        exact = sum(chopped(x, largest - aligned_bits) for x in summands)
        total = chopped(exact, exponent_of(exact, -126) - result_bits)
    return float(total)


@pytest.mark.parametrize(
    ("target", "dtype", "adder"),
    [
        ("sm_80", F16, (8, 24, 23)),
        ("sm_80", BF16, (8, 24, 23)),
        ("sm_80", F32, (4, 24, 23)),
        ("sm_89", E4M3, (16, 13, 13)),
        ("sm_90", F16, (16, 25, 23)),
        ("sm_90", BF16, (16, 25, 23)),
        ("sm_90", F32, (8, 25, 23)),
        ("sm_90", E4M3, (32, 13, 13)),
        ("sm_100", E4M3, (32, 25, 23)),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_each_step_aligns_adds_and_chops(target, dtype, adder, rng):
    def draw(*shape):
        return rng.normal(size=shape) * 2.0 ** rng.integers(-4, 5, shape) * (rng.random(shape) < 0.9)

    scales = np.reshape([1, 1, ml_dtypes.finfo(dtype).smallest_normal / 32], (3, 1)).astype(float)
    x, y = (draw(2, 3, 70) * scales).astype(dtype), draw(2, 70, 5).astype(dtype)
    fed = [tensor_cores.rounded_to_tf32(z) if dtype is F32 else z for z in (x, y)]
    wanted = [[[by_fractions(row, column, *adder) for column in b.T] for row in a] for a, b in zip(*fed)]
    assert_bits(tensor_cores.product(x, y, target), wanted)


def dot(row, column, target, dtype=F16):
    return tensor_cores.product(np.array([row], dtype), np.array([column], dtype).T, target).item()


def test_sums_that_tell_the_cards_apart():
    small = [1, *[2.0**-12] * 4], [1, *[2.0**-13] * 4]  # four products of 2**-25
    assert dot(*small, "sm_80") == 1
    assert dot(*small, "sm_90") == 1 + 2.0**-23
    for target in gpu_targets._CARDS:
        assert dot([1, 3 * 2.0**-12], [1, 2.0**-12], target) == 1 + 2.0**-23  # to nearest, it would be 2**-22
        assert dot([1 + 2.0**-11], [1], target, F32) == 1 + 2.0**-10  # TF32 rounds a tie away from zero


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_nan_and_infinities_reach_only_their_own_sums(target, rng):
    x, y = rng.integers(-2, 3, (2, 70, 70)).astype(np.float64)
    x[1, 3], x[2, 40], x[3, [0, 69]], y[50, 65] = np.nan, np.inf, [np.inf, -np.inf], -np.inf
    with np.errstate(invalid="ignore"):
        wanted = (x[:, :, None] * y).sum(1) + 0.0
    assert_bits(tensor_cores.product(x.astype(BF16), y.astype(BF16), target), wanted.astype(F32))
    assert dot([2.0**127] * 2, [1, 1], target, BF16) == np.inf


def widely(x, y):
    return xt.matmul(x, y, preferred_element_type=xt.float32)


def fault_in(x, y, result):
    (node,) = Subject("test", widely, (x, y), JitOn("cpu", widely).policy).flat.nodes
    return judge(node, [x, y], {"model": [result]})


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("terms", [1, 2, 16, 256, 257, 4096])
def test_the_bound_of_a_product_holds_the_model(target, dtype, terms, rng):
    info = ml_dtypes.finfo(dtype)
    normal = rng.normal(size=(4, terms))
    one_large_then_small = np.where(np.arange(terms) == 0, 1, np.full((1, 1), 1.99 * 2.0**-12))
    varied = normal * 2.0 ** rng.integers(info.minexp - 8, info.maxexp // 4, normal.shape)
    tiny = normal * float(info.smallest_normal) / 50
    rows = np.concatenate([normal, abs(normal), one_large_then_small, varied, tiny, tiny * (normal > 0)]).astype(dtype)
    assert fault_in(rows, rows.T, tensor_cores.product(rows, rows.T, target)) is None


def test_the_bound_still_catches_flushed_subnormals(rng):
    x, y = rng.normal(0, 1e-7, (64, 16)).astype(F16), rng.normal(size=(16, 64)).astype(F16)
    assert fault_in(x, y, np.zeros((64, 64), F32)).count > 4000


@pytest.mark.cuda_compile
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_subnormal_factors_raise_no_false_alarm(target, rng):
    x, y = rng.normal(0, 1e-7, (64, 16)).astype(F16), rng.normal(size=(16, 64)).astype(F16)
    assert_bits(JitOn(f"cuda-sim:{target}", widely)(x, y), tensor_cores.product(x, y, target))
    report = xt.compare(widely, x, y, on=("cpu", f"cuda-sim:{target}"))
    assert report.ok and report.outputs


@pytest.mark.cuda_compile
@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_a_float8_product_under_tf32_keeps_13_bits(target, rng):
    def layers(x, y, bias, matrix):
        scaled = widely(x, y) * 0.5
        return widely(y, x), scaled + matrix, widely(x, x) + bias.astype("float32")

    x, y = rng.normal(size=(2, 64, 64)).astype(E4M3)
    bias, matrix = rng.normal(size=64).astype(BF16), rng.normal(size=(64, 64)).astype(F32)
    plain, scaled, biased = JitOn(f"cuda-sim:{target}", layers, "tf32,contract,excess_precision")(x, y, bias, matrix)
    assert_bits(plain, tensor_cores.product(y, x, target))
    assert_bits(scaled, tensor_cores.product(x, y, target) / 2 + matrix)
    assert_bits(biased, tensor_cores.product(x, x, target) + bias.astype(F32))
    assert not (plain.view(np.uint32) % 2**10).any()
