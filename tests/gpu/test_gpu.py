"""What only a GPU can show."""

import signal
import subprocess

import numpy as np
import pytest
from support import assert_bits, run_python, same_bits

import xtensor as xt

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).uniform(0.5, 2, (256, 256)).astype(np.float32)
PROBES = {
    "reciprocal": (lambda x: x / x.T, X),
    "tf32": (lambda x: x @ xt.eye(256), X),
    "flush_subnormals": (lambda x: x + x.T, X * np.float32(2.0**-140)),
    "excess_precision": (lambda x: (x + x.T).astype(xt.float32), X.astype(xt.bfloat16)),
}


@pytest.mark.parametrize("permission", [None, "contract", *PROBES])
def test_a_permission_alone_parts_the_gpu_from_the_cpu(permission):
    policy = xt.FastMath(**{permission: True} if permission else {})
    run = lambda **options: xt.jit(lambda xs: {name: PROBES[name][0](x) for name, x in xs.items()}, **options)
    given = {name: x for name, (_, x) in PROBES.items()}
    found, wanted = run(fast_math=policy, device="cuda")(given), run(device="cpu")(given)
    changed = {name for name in PROBES if not same_bits(np.asarray(found[name]), np.asarray(wanted[name])).all()}
    assert changed == {permission} & set(PROBES)


def test_compare_shows_the_line_where_the_devices_part():
    def f(x):
        y = xt.tanh(x) + x
        return y @ x

    assert xt.compare(f, X).ok
    first = xt.compare(f, X, on=("cpu", xt.Target("cuda", fast_math="tf32"))).first
    assert (first.op, first.lineno) == ("dot", f.__code__.co_firstlineno + 2)


def test_a_gradient_repeats_in_another_process():
    script = """
        import hashlib, numpy as np, xtensor as xt
        rng = np.random.default_rng(0)
        params = [rng.normal(size=shape).astype("f") for shape in [(50, 16), (3, 16, 32), (32, 50)]]
        ids = rng.integers(0, 50, (16, 128))
        loss = lambda p: xt.nn.cross_entropy(xt.nn.conv(p[0][ids], p[1]) @ p[2], ids)
        print(hashlib.sha256(b"".join(np.asarray(g).tobytes() for g in xt.jit(xt.grad(loss))(params))).hexdigest())
    """
    assert len({run_python(script, XT_DEVICE="cuda", XT_CACHE_DIR="").stdout for _ in range(2)}) == 1


@pytest.mark.torch
def test_memory_is_shared_with_pytorch():
    import torch

    source = torch.arange(16.0, device="cuda").reshape(4, 4)
    x = xt.from_dlpack(source)
    assert x.device.kind == "cuda" and torch.from_dlpack(x).data_ptr() == source.data_ptr()
    assert_bits(xt.from_dlpack(source.T) + 1, source.T.cpu().numpy() + 1)
    assert torch.equal(torch.from_dlpack(xt.jit(xt.negative, donate_argnums=0)(x)), -source)
    assert source[3, 3] == 15


def test_ctrl_c_stops_a_loop_of_slow_steps():
    script = """
        import signal, threading, xtensor as xt
        step, x = xt.jit(lambda x: xt.tanh(x @ x), donate_argnums=0), xt.ones((4096, 4096))
        x = step(x).block_until_ready()
        threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            x = step(x)
    """
    result = run_python(script, check=False, timeout=100, XT_DEVICE="cuda")
    assert result.returncode == -signal.SIGINT and result.stderr.splitlines()[-1] == "KeyboardInterrupt"


@pytest.mark.torch
def test_a_view_that_is_not_aligned_is_copied():
    import torch

    source = torch.arange(17.0, device="cuda")
    assert_bits(xt.from_dlpack(source[1:]) + 1, np.arange(2, 18, dtype=np.float32))
    with pytest.raises(xt.errors.InterchangeError, match="aligned"):
        xt.from_dlpack(source[1:], copy=False)


@pytest.mark.parametrize("dtype", [xt.bfloat16, xt.float16], ids=str)
@pytest.mark.parametrize("sizes", [(1, 8192, 64), (16, 65536, 16), (64, 32768, 64), (768, 8192, 768)], ids=str)
def test_a_split_sum_of_16_bit_products_is_rounded_once(rng, dtype, sizes):
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in (sizes[:2], sizes[1:]))
    assert_bits(xt.asarray(a, dtype=dtype) @ xt.asarray(b, dtype=dtype), (a @ b).astype(dtype.dtype))


def test_most_of_the_memory_may_be_used():
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    total = int(subprocess.check_output(query).split()[0]) << 20
    assert xt.memory_stats()["bytes_limit"] > 0.9 * total
