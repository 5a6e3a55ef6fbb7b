"""Compiles for sm_90 without a GPU, and reads the kernels."""

import functools
import os
import re

import numpy as np
import pytest
from support import OPS

import xtensor as xt
from lowering.fast_math import PERMISSIONS
from xtensor import _pjrt
from xtensor._reference.samples import SAMPLES

pytestmark = pytest.mark.cuda_compile

# One of each family, and each float, since those lower differently.
DTYPES = [xt.bool, xt.uint8, xt.int32, xt.bfloat16, xt.float16, xt.float32, xt.float64, xt.complex64]
APPROXIMATE = re.compile(r"\b(?:div\.(?:full|approx)|sqrt\.approx|rcp\.approx)[.\w]*\.f32")
# Without `.rn`, ptxas is free to contract a product and a sum.
CONTRACTIBLE = re.compile(r"\bfma\.rn[.\w]*\.f(?:32|64)|\b(?:mul|add|sub)(?:\.ftz)?\.f(?:32|64)")


def compiled(function, *args, fast_math=False):
    return xt.jit(function, fast_math=fast_math).lower(*args, device="cuda").compile(target="sm_90")


def like(dtype, *shape):
    return xt.ShapeDtypeStruct(shape or (1024,), dtype)


def sampled_ops(dtype, fast_math=False, samples=None):
    samples = samples or [sample for sample in SAMPLES if sample.takes(dtype)]
    arguments = [sample.arguments(dtype, np.random.default_rng(0)) for sample in samples]
    together = xt.jit(lambda given: [s.function(*xs) for s, xs in zip(samples, given)], fast_math=fast_math)
    return together.lower(arguments, device="cuda")


def host_and_placement_ops(dtype):
    """These have no sample, since a conformance record could not hold them."""
    captured = xt.ones(4, dtype)

    @xt.custom_vjp
    def masked(w):
        return w

    masked.defvjp(lambda w: (w, None), lambda _, cotangent: (xt.where(captured == 0, 0, cotangent),))

    def f(x, w):
        loss = xt.checkpoint(lambda w, x: xt.sum(xt.where(x == 0, masked(w), w * w)))
        return xt.pure_callback(np.flip, x, x).to_device("cpu"), xt.grad(loss)(w, x)

    return xt.jit(f).lower(like(dtype, 4), like("float32", 4), device="cuda")


def sharding_op(dtype):
    gpus = xt.Mesh({"data": 2}, abstract=True)
    return xt.jit(lambda x: xt.shard(x, gpus)).lower(xt.shard(like(dtype), gpus, "data"), device="cuda")


def composite_op(dtype):
    return xt.jit(lambda x, w: x @ xt.nn.quantize(w, 4)).lower(like(dtype, 2, 64), like(dtype, 64, 64), device="cuda")


def cudnn_ops(dtype):
    loss = lambda x: xt.sum(xt.nn.attention(x, x, x, causal=True, implementation="cudnn"))
    return xt.jit(xt.grad(loss)).lower(like(dtype, 1, 2, 64, 64), device="cuda")


PROGRAMS = [(make, dtype) for make in (sampled_ops, host_and_placement_ops, sharding_op) for dtype in DTYPES]
PROGRAMS += [(composite_op, xt.bfloat16), (composite_op, xt.float32)]
CUDNN_PROGRAMS = [(cudnn_ops, xt.bfloat16), (cudnn_ops, xt.float16)]


@pytest.mark.parametrize(("make", "dtype"), PROGRAMS, ids=lambda x: getattr(x, "__name__", str(x)))
def test_every_op_compiles(make, dtype):
    assert make(dtype).compile(target="sm_90").memory().output_bytes > 0


@functools.cache
def lowered_alone(sample, dtype, fast_math):
    lowering = sampled_ops(dtype, fast_math, [sample])._lowering
    return lowering.text, lowering.options


# Permissions concern floats, and these two are lowered the least alike. EVERY_DTYPE=1 tries them all.
PERMITTED = [(dtype, True) for dtype in DTYPES if dtype.kind in "fc"] + [
    (dtype, name)
    for dtype in (DTYPES if os.environ.get("EVERY_DTYPE") else [xt.bfloat16, xt.float32])
    for name in PERMISSIONS
]


@pytest.mark.parametrize(("dtype", "fast_math"), PERMITTED, ids=str)
def test_every_op_compiles_under_each_permission(dtype, fast_math):
    """An op that a permission leaves as it was has been compiled above."""
    samples = [sample for sample in SAMPLES if sample.takes(dtype)]
    changed = [s for s in samples if lowered_alone(s, dtype, fast_math) != lowered_alone(s, dtype, False)]
    assert sampled_ops(dtype, fast_math, changed or samples[:1]).compile(target="sm_90").memory().output_bytes > 0


@pytest.mark.skipif(_pjrt.JAXLIB_VERSION != "0.10.2", reason="later plugins need cuDNN itself to compile its calls")
@pytest.mark.parametrize(("make", "dtype"), CUDNN_PROGRAMS)
def test_cudnn_attention_compiles(make, dtype):
    assert make(dtype).compile(target="sm_90").hlo().count('custom_call_target="__cudnn$fmha') == 2


def test_no_op_is_left_out():
    covered = {
        node.instruction.op.name for make, dtype in PROGRAMS + CUDNN_PROGRAMS for node in make(dtype).graph.walk()
    }
    assert covered == set(OPS)


@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float16, xt.float32, xt.float64], ids=str)
def test_by_default_nothing_is_approximate_contracted_or_flushed(dtype):
    def f(a, b, c):
        return a / b, a / 3, 1 / a, -1 / b, 2 / c, xt.sqrt(a), c / xt.sqrt(b), a * b + c, a * a - b * b

    ptx = compiled(f, *[like(dtype)] * 3).ptx()
    assert "div.rn.f64" in ptx and "sqrt.rn.f64" in ptx
    assert not APPROXIMATE.findall(ptx) and not CONTRACTIBLE.findall(ptx) and ".ftz" not in ptx
    assert not re.findall(r"\bfma\.rn\.b?f16", ptx) or dtype is xt.bfloat16


@pytest.mark.parametrize("policy", [xt.FastMath(reciprocal=True), True, {"cuda": True}], ids=repr)
def test_with_permission_division_and_square_root_are_approximate(policy):
    ptx = compiled(lambda a, b: (a / b, xt.sqrt(a)), like("float32"), like("float32"), fast_math=policy).ptx()
    assert {found.split(".")[0] for found in APPROXIMATE.findall(ptx)} >= {"div", "sqrt"}
    assert ".f64" not in ptx


@pytest.mark.parametrize("policy", [xt.FastMath(contract=True, reassoc=True, tf32=True, approx=True), {"cpu": True}])
def test_other_permissions_leave_division_exact(policy):
    assert not APPROXIMATE.findall(compiled(xt.divide, like("float32"), like("float32"), fast_math=policy).ptx())


def test_flush_subnormals_flushes():
    policy = xt.FastMath(flush_subnormals=True)
    assert ".ftz" in compiled(xt.add, like("float32"), like("float32"), fast_math=policy).ptx()


def uses_tf32(program):
    """Shown by the PTX of a tensor-core kernel. Other kernels are picked on the GPU, by the precision asked for."""
    if "mma" in program.ptx():
        return "tf32" in program.ptx()
    calls = [line for line in program.hlo().splitlines() if re.search(r" dot\(|__cublas|__cudnn\$conv", line)]
    assert calls
    return any("highest" not in line.lower() for line in calls)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(xt.matmul, [(256, 256)] * 2), (lambda x, w: xt.nn.conv(x, w), [(8, 16, 16, 32), (3, 3, 32, 32)])],
)
def test_tf32_needs_its_permission(function, shapes):
    operands = [like("float32", *shape) for shape in shapes]
    assert not uses_tf32(compiled(function, *operands))
    assert not uses_tf32(compiled(function, *operands, fast_math=xt.FastMath(contract=True, reciprocal=True)))
    assert uses_tf32(compiled(function, *operands, fast_math=xt.FastMath(tf32=True)))


@pytest.mark.parametrize("dtype", [xt.float32, xt.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(xt.matmul, [(64, 32), (32, 32)]), (lambda x, w: xt.nn.conv(x, w), [(8, 16, 16, 32), (3, 3, 32, 32)])],
)
def test_the_libraries_do_nothing_but_the_product(function, shapes, dtype):
    operands = [like(dtype, *shape) for shape in (*shapes, (32,))]
    hlo = compiled(lambda x, w, bias: xt.maximum(function(x, w) * 0.3 + bias, 0), *operands).hlo()
    assert set(re.findall(r'"(?:epilogue|activation_mode)":"(\w+)"', hlo)) in ({"DEFAULT"}, {"kNone"})
    assert set(re.findall(r'"(?:alpha_real|conv_result_scale)":([\d.]+)', hlo)) == {"1"}


@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float16], ids=str)
def test_cublas_has_no_16_bit_result_to_keep_a_partial_sum_in(dtype):
    def results(policy):
        hlo = compiled(xt.matmul, like(dtype, 16, 65536), like(dtype, 65536, 16), fast_math=policy).hlo()
        return re.findall(r"= \((\w+)\[.*__cublas", hlo)

    assert results(False) == ["f32"] and results("tf32") == [dtype.mlir]


def test_float_atomics_need_the_nondeterministic_permission():
    def atomics(policy):
        operands = like("float32", 4), like("int32", 20_000), like("float32", 20_000)
        ptx = compiled(lambda x, i, y: x.at[i].add(y), *operands, fast_math=policy).ptx()
        return re.findall(r"\batom\.|\bred\.[.\w]*add[.\w]*f32", ptx)

    assert atomics(xt.FastMath(nondeterministic=True)) and not atomics(False)


def test_a_training_step_with_control_flow_compiles_and_cannot_run():
    def loss(w, xs):
        step = xt.checkpoint(lambda h, x: (xt.tanh(h @ w + x), None))
        return xt.sum(xt.scan(step, xs[0], xs)[0])

    program = compiled(xt.grad(loss), like("float32", 32, 32), like("float32", 10, 4, 32))
    assert "while" in program.hlo()
    with pytest.raises(xt.DeviceError, match="not run"):
        program(np.ones(1))


def test_a_donated_weight_is_updated_without_a_copy():
    def step(weights, x):
        gradient = xt.grad(lambda ws: xt.sum(functools.reduce(lambda h, w: h + (h @ w) ** 2, ws, x)))(weights)
        return [w - 0.1 * g for w, g in zip(weights, gradient)]

    weights, x = [like("float32", 128, 128)] * 3, like("float32", 64, 128)
    assert " copy(" not in xt.jit(step, donate_argnums=0).lower(weights, x, device="cuda").compile(target="sm_90").hlo()
