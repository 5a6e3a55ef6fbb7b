"""Hand-written kernels, against exact rational arithmetic and NumPy. These need no CUDA compiler."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from support import assert_bits, edge_values

import xtensor as xt
from xtensor._simulator.kernel import MemorySpace, PtxKernel
from xtensor._simulator.ptx_text import variables_in
from xtensor.errors import SimulationError

FORMATS = {"f16": xt.float16, "bf16": xt.bfloat16, "f32": xt.float32, "f64": xt.float64}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def kernel_of(body, dtypes):
    """Each thread loads its element of the inputs into %x0, %x1 and so on, runs `body`, and stores %y."""
    lines = [".reg .b64 %x<4>, %y, %at<5>, %t<4>; .reg .b32 %n, %m; .reg .pred %p;", ".shared .align 16 .b8 tile[512];"]
    lines += ["mov.u32 %n, %ctaid.x; mad.lo.u32 %n, %n, %ntid.x, %tid.x;"]
    for n, dtype in enumerate(dtypes):
        lines += [f"ld.param.b64 %at{n}, [p{n}]; mad.wide.u32 %at{n}, %n, {dtype.itemsize}, %at{n};"]
        lines += [f"ld.global.b{8 * dtype.itemsize} %x{n}, [%at{n}];"] * (n < len(dtypes) - 1)
    lines += [body, f"st.global.b{8 * dtype.itemsize} [%at{n}], %y; ret;"]
    parameters = ", ".join(f".param .u64 p{n}" for n in range(len(dtypes)))
    return PtxKernel(f".visible .entry k({parameters}) {{ {' '.join(lines)} }}", "k")


def run(body, result, *inputs, threads=1, second_order=False):
    arrays = [*map(np.ascontiguousarray, inputs), np.zeros(len(inputs[0]), result)]
    spaces = [MemorySpace.READ_ONLY] * len(inputs) + [MemorySpace.GLOBAL]
    grid, buffers = (len(inputs[0]) // threads, 1, 1), [x.view(np.uint8) for x in arrays]
    kernel_of(body, [x.dtype for x in arrays]).launch(grid, (threads, 1, 1), 0, buffers, spaces, second_order)
    return arrays[-1]


def rounded(exact, dtype, mode):
    info = xt.finfo(dtype)
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    unit = max(Fraction(2) ** exponent, Fraction(info.smallest_normal)) * Fraction(info.eps)
    value = MODES[mode](exact / unit) * unit
    sign = 1 if exact > 0 else -1
    if abs(value) > Fraction(info.max):
        return sign * (math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else info.max)
    return math.copysign(value, sign)


def finite_values(dtype, rng, count=400):
    """Of every size, but mostly close enough to cancel and to tie."""
    with np.errstate(all="ignore"):
        anything = rng.integers(0, 2**dtype.bits, count, np.uint64).astype(f"u{dtype.itemsize}").view(dtype.dtype)
        x = np.concatenate([anything, rng.normal(size=count).astype(dtype.dtype), *[edge_values(dtype)] * 3])
        return rng.choice(x[np.isfinite(x) & (x != 0)], count)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "fma"])
def test_arithmetic_rounds_the_exact_value_once(op, name, mode, rng):
    dtype, function = FORMATS[name], {"div": operator.truediv, "fma": lambda a, b, c: a * b + c}.get(op)
    inputs = [finite_values(dtype, rng) for _ in range(2 + (op == "fma"))]
    exact = [(function or getattr(operator, op))(*(Fraction(float(x)) for x in xs)) for xs in zip(*inputs)]
    wanted = [rounded(x, dtype, mode) if x else -0.0 if mode == "rm" else 0.0 for x in exact]
    operands = ", ".join(f"%x{n}" for n in range(len(inputs)))
    assert_bits(run(f"{op}.{mode}.{name} %y, {operands};", dtype.dtype, *inputs), wanted)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FORMATS)
def test_conversions_round_once(name, mode, rng):
    dtype = FORMATS[name]
    integers = rng.integers(-(2**63), 2**63, 300) >> rng.integers(0, 60, 300) | 1
    ties = np.array([2**40 + 2**bits + extra for bits in (16, 29, 32) for extra in (-1, 0, 1)])
    for source, x in {
        "s64": np.append(integers, ties),
        "u64": integers.view("u8"),
        "f64": finite_values(xt.float64, rng),
    }.items():
        wanted = [rounded(Fraction(value), dtype, mode) for value in x.tolist()]
        assert_bits(run(f"cvt.{mode}.{name}.{source} %y, %x0;", dtype.dtype, x), wanted, note=source)


NAN, INF, TINY = math.nan, math.inf, 2.0**-140


@pytest.mark.parametrize(
    ("instruction", "a", "b", "wanted"),
    [
        ("max.f32", [NAN, 1, -0.0, NAN], [2, NAN, 0, NAN], [2, 1, 0, NAN]),
        ("min.NaN.f32", [NAN, 1, -0.0, 0], [2, NAN, 0, -0.0], [NAN, NAN, -0.0, -0.0]),
        ("add.rn.ftz.f32", [TINY, -TINY, 1.5 * 2**-126], [TINY, -0.0, -(2**-126)], [0, -0.0, 0]),
        ("mul.rn.ftz.f32", [2**-126, -(2**-126), 2**-126], [1 - 2**-24, 1 - 2**-24, 1], [0, -0.0, 2**-126]),
        ("mul.rp.ftz.f32", [2**-126], [1 - 2**-24], [2**-126]),
        ("div.rn.ftz.f32", [2**-125 - 2**-149, 2**-125], [2, 2], [0, 2**-126]),
        ("div.rm.ftz.f32", [2**-125 - 2**-149], [-2], [-0.0]),
        ("add.rn.sat.f32", [NAN, 3, -1, 0.25], [0, 0, 0, 0.25], [0, 1, 0, 0.5]),
        ("copysign.f32", [-0.0, 1], [2, -3], [-2, 3]),
        ("div.approx.f32", [1, INF], [2.0**127, 2.0**127], [0, NAN]),
        ("div.full.f32", [2.0**127, TINY, 1], [2.0**127, TINY, 0], [1, 1, INF]),
    ],
)
def test_special_values(instruction, a, b, wanted):
    assert_bits(run(f"{instruction} %y, %x0, %x1;", "f4", np.float32(a), np.float32(b)), wanted)


def test_a_subnormal_float32_is_not_flushed_on_its_way_to_float16():
    x = np.float32([2**-149, -(2**-149)])
    assert_bits(run("cvt.rp.ftz.f16.f32 %y, %x0;", "f2", x), [2**-24, -0.0])
    assert_bits(run("cvt.rm.ftz.f16.f32 %y, %x0;", "f2", x), [0, -(2**-24)])
    assert_bits(run("cvt.ftz.f64.f32 %y, %x0;", "f8", x), [0, -0.0])


def test_floats_become_integers_by_saturating():
    x = np.float32([NAN, INF, -INF, 2**31, -2.5, 2.5])
    assert run("cvt.rzi.s32.f32 %y, %x0;", "i4", x).tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1, -2, 2]
    assert run("cvt.rpi.u16.f32 %y, %x0;", "u2", x).tolist() == [0, 65535, 0, 65535, 0, 3]
    assert run("cvt.rni.s64.f32 %y, %x0;", "i8", x).tolist() == [-(2**63), 2**63 - 1, -(2**63), 2**31, -2, 2]


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("mul.hi.s32 %y, %x0, %x1;", lambda a, b: a * b >> 32),
        ("mul.hi.u32 %y, %x0, %x1;", lambda a, b: a % 2**32 * (b % 2**32) >> 32),
        ("shr.s32 %y, %x0, %x1;", lambda a, b: a >> min(b % 2**32, 31)),
        ("shl.b32 %y, %x0, %x1;", lambda a, b: a << min(b % 2**32, 32)),
        ("rem.s32 %y, %x0, 7;", lambda a, b: int(math.fmod(a, 7))),
        ("abs.s32 %y, %x0;", lambda a, b: abs(a)),
        ("max.relu.s32 %y, %x0, %x1;", lambda a, b: max(a, b, 0)),
        ("bfe.s32 %y, %x0, 28, 8;", lambda a, b: a >> 28),
        ("bfi.b32 %y, %x0, %x1, 4, 8;", lambda a, b: b & ~0xFF0 | a << 4 & 0xFF0),
        ("bfe.u32 %y, %x0, 260, 264;", lambda a, b: a >> 4 & 255),
        ("bfi.b32 %y, %x0, %x1, 260, 264;", lambda a, b: b & ~0xFF0 | a << 4 & 0xFF0),
        ("bfe.u64 %y, %x0, 260, 8;", lambda a, b: 0),
        ("bfi.b64 %y, %x0, %x1, 4, 264;", lambda a, b: b & 15 | a << 4),
        ("clz.b32 %y, %x0;", lambda a, b: 32 - (a % 2**32).bit_length()),
        ("shf.l.wrap.b32 %y, %x0, %x1, 37;", lambda a, b: b << 5 | a % 2**32 >> 27),
        (
            "prmt.b32 %y, %x0, %x1, 0xb740U;",
            lambda a, b: a & 255 | (b & 255) << 8 | (b >> 24 & 255) << 16 | -(a < 0) << 24,
        ),
        ("add.cc.u32 %y, %x0, %x1; addc.u32 %y, 0, 0;", lambda a, b: a % 2**32 + b % 2**32 >> 32),
        ("sub.cc.u32 %y, %x0, %x1; subc.u32 %y, 0, 0;", lambda a, b: -(a % 2**32 < b % 2**32)),
        ("sub.cc.u32 %y, %x0, %x1; addc.u32 %y, 0, 0;", lambda a, b: a % 2**32 >= b % 2**32),
        ("add.cc.u32 %y, %x0, %x1; subc.u32 %y, 1, 0;", lambda a, b: a % 2**32 + b % 2**32 >> 32),
        (
            "setp.lt.s32 %p, %x0, 0; setp.hi.xor.u32 %p, %x0, %x1, !%p; selp.b32 %y, 1, 0, %p;",
            lambda a, b: (a % 2**32 > b % 2**32) ^ (a >= 0),
        ),
    ],
    ids=lambda x: x.split()[0] if isinstance(x, str) else "",
)
def test_integers(body, function, rng):
    edges = np.append(edge_values(xt.int32), rng.integers(-(2**31), 2**31, 9, np.int32))
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    assert run(body, "u4", a, b).tolist() == [function(x, y) % 2**32 for x, y in zip(a.tolist(), b.tolist())]


def test_a_pair_of_halves(rng):
    a, b = rng.normal(size=(2, 64)).astype(np.float16)
    assert_bits(run("mul.rn.f16x2 %y, %x0, %x1;", "u4", a.view("u4"), b.view("u4")).view("f2"), a * b)


LANES = np.arange(64, dtype=np.int32)
TO_TILE = "mov.u32 %t0, tile; mad.lo.u32 %t1, %tid.x, 4, %t0; st.shared.b32 [%t1], %x0;"
MIRRORED = "mad.lo.s32 %t1, %tid.x, -4, %t0; ld.shared.b32 %y, [%t1+252];"


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("shfl.sync.down.b32 %y, %x0, 4, 31, -1;", np.where(LANES % 32 < 28, LANES + 4, LANES)),
        ("shfl.sync.up.b32 %y, %x0, 1, 0x1800, -1;", np.where(LANES % 8, LANES - 1, LANES)),
        ("shfl.sync.bfly.b32 %y, %x0, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.idx.b32 %y, %x0, 2, 0x101f, -1;", LANES // 16 * 16 + 2),
        ("redux.sync.add.s32 %y, %x0, -1;", np.repeat([496, 1520], 32)),
        (f"{TO_TILE} bar.sync 0; {MIRRORED}", LANES[::-1]),
    ],
    ids=["down", "up", "butterfly", "index", "redux", "barrier"],
)
@pytest.mark.parametrize("second_order", [False, True])
def test_threads_that_cooperate(body, wanted, second_order):
    assert run(body, "i4", LANES, threads=64, second_order=second_order).tolist() == wanted.tolist()


def test_a_matrix_is_stored_by_rows_and_read_transposed():
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    body = """mov.u32 %t0, tile; mad.lo.u32 %t1, %tid.x, 16, %t0;
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%t1], {%x0};
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%y}, [%t1];"""
    assert_bits(run(body, "u4", matrix.ravel().view("u4"), threads=32).view("u2").reshape(8, 8), matrix.T)


def test_a_missing_barrier_shows_in_the_second_order():
    first, second = (run(TO_TILE + MIRRORED, "i4", LANES, threads=64, second_order=order) for order in (False, True))
    assert first.tolist() != second.tolist()


def test_the_launch_sizes_shared_memory_that_is_declared_without_a_size():
    (variable,) = variables_in(".extern .shared .b32 tile [];")
    assert variable.size is None


def test_an_atomic_sum_flushes_subnormals():
    body = "red.global.add.f32 [%at1], %x0; ld.global.b32 %y, [%at1];"
    assert_bits(run(body, "f4", np.float32([TINY, 3])), [0, 3])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %y, [%at0+4];", r"`ld.global.b32 %y, \[%at0\+4\]` reaches outside its buffer"),
        ("st.global.b32 [%at1+-4], %x0;", "reaches outside"),
        ("ld.shared.b32 %y, [tile+512];", "reaches outside"),
        ("ld.global.b32 %y, [%at0+1];", "not aligned"),
        ("st.global.b32 [%at0], 1;", "writes to an operand"),
        ("tex.1d.v4.f32.s32 %y, [%x0];", "does not know the instruction `tex.1d"),
        ("max.xorsign.abs.f32 %y, %x0, %x0;", "does not know the instruction `max.xorsign"),
        ("mov.u32 %y, %clock;", "does not know `%clock`"),
        ("add.u32 %y, %x0 + 1, 0;", "does not know the instruction `add.u32"),
        ("mov.u64 %y, p0;", "does not know `p0`"),
        (".local .b64 table[1] = {tile};", "cannot read the PTX `tile` as a number"),
        ("call.uni (%y), elsewhere, (%x0);", "does not know the function elsewhere"),
        ("setp.eq.u32 %p, %n, 0; @%p bar.sync 0; @!%p bar.warp.sync -1;", "waits for a thread that waits elsewhere"),
    ],
)
def test_nothing_is_guessed(body, message):
    with pytest.raises(SimulationError, match=message):
        run(body, "i4", LANES, threads=64)


def test_a_pair_that_ptxas_may_fuse_is_found():
    def pair(mode):
        return kernel_of(f"mul{mode}.f32 %t0, %x0, %x0; add{mode}.f32 %y, %t0, %x0;", [np.dtype("f4")] * 2).contractible

    assert pair(".rn") is None and pair("") == "`mul.f32 %t0, %x0, %x0` and `add.f32 %y, %t0, %x0`"
