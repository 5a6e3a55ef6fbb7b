from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from xtensor import _pjrt
from xtensor.errors import CompileError, DeviceError, OutOfMemoryError

VECTOR = [((4,), np.dtype(np.float32))]
X = np.arange(4, dtype=np.float32)
CALLBACK = """func.func @main(%a: tensor<4xf32>) -> tensor<4xf32> {
  %r = stablehlo.custom_call @xla_ffi_python_cpu_callback(%a)
    {api_version = 4 : i32, has_side_effect = true, backend_config = {index = 0 : ui64}}
    : (tensor<4xf32>) -> tensor<4xf32>
  return %r : tensor<4xf32>
}"""


def test_run_and_inspect(cpu, run, binary):
    add = _pjrt.compile_program(binary("add"), {}, cpu, VECTOR)
    np.testing.assert_array_equal(run(add, X, X)[0], 2 * X)
    assert " add(" in add.hlo()
    assert (add.memory().argument_bytes, add.memory().output_bytes) == (32, 16)
    with pytest.raises(DeviceError, match="Only CUDA"):
        add.ptx()


def test_no_arguments(cpu, run):
    text = """func.func @main() -> tensor<4xf32> {
      %r = stablehlo.iota dim = 0 : tensor<4xf32>
      return %r : tensor<4xf32>
    }"""
    np.testing.assert_array_equal(run(_pjrt.compile_program(text, {}, cpu, VECTOR))[0], X)


def test_an_unknown_flag_is_never_dropped(cpu, binary):
    for _ in range(2):
        with pytest.raises(CompileError, match="xla_flag_of_another_version"):
            _pjrt.compile_program(binary("add"), {"xla_flag_of_another_version": True}, cpu, VECTOR)


@pytest.mark.parametrize("callbacks", [(), (print,)])
def test_a_bad_program_gives_a_short_error(cpu, binary, callbacks):
    with pytest.raises(CompileError, match="no_such_op") as failure:
        _pjrt.compile_program(binary("no_such_op"), {}, cpu, VECTOR, callbacks=callbacks)
    assert len(str(failure.value)) < 600


def test_a_bad_flag_value_is_an_error(cpu, binary):
    with pytest.raises(CompileError, match="xla_cpu_ftz"):
        _pjrt.compile_program(binary("add"), {"xla_cpu_ftz": "perhaps"}, cpu, VECTOR)


@pytest.mark.parametrize("op", ["maximum", "minimum"])
@pytest.mark.parametrize("size", [7, 4096, 100_000])
def test_reductions_keep_nan(cpu, run, op, size):
    text = f"""func.func @main(%a: tensor<{size}xf32>) -> tensor<f32> {{
      %start = stablehlo.constant dense<{"0xFF800000" if op == "maximum" else "0x7F800000"}> : tensor<f32>
      %r = stablehlo.reduce(%a init: %start) applies stablehlo.{op} across dimensions = [0]
        : (tensor<{size}xf32>, tensor<f32>) -> tensor<f32>
      return %r : tensor<f32>
    }}"""
    options = {"keep_nan_in_reductions": True, "xla_cpu_enable_fast_min_max": False}
    reduce = _pjrt.compile_program(text, options, cpu, [((), np.float32)])
    for position in (0, size // 2, size - 1):
        values = np.ones(size, np.float32)
        values[position] = np.nan
        assert np.isnan(run(reduce, values)[0])


def test_callbacks_run_and_stay_off_the_disk(cpu, run, tmp_path):
    triple = _pjrt.compile_program(CALLBACK, {}, cpu, VECTOR, callbacks=[lambda x: (3 * x,)], cache_dir=tmp_path)
    np.testing.assert_array_equal(run(triple, X)[0], 3 * X)
    assert _pjrt.cache_usage(tmp_path) == (0, 0)


def test_a_failed_callback_is_explained(cpu, run):
    failing = _pjrt.compile_program(CALLBACK, {}, cpu, VECTOR, callbacks=[lambda x: 1 / 0])
    with pytest.raises(_pjrt.XlaError) as failure:
        run(failing, X)
    assert str(_pjrt.explain(failure.value)) == "A host callback failed: ZeroDivisionError: division by zero"


def test_out_of_memory_says_how_much(cpu, run):
    huge = f"tensor<{1 << 48}xf32>"
    text = f"""func.func @main(%a: tensor<f32>) -> {huge} {{
      %r = stablehlo.broadcast_in_dim %a, dims = [] : (tensor<f32>) -> {huge}
      return %r : {huge}
    }}"""
    with pytest.raises(_pjrt.XlaError) as failure:
        run(_pjrt.compile_program(text, {}, cpu, [((1 << 48,), np.float32)]), np.float32(1))
    error = _pjrt.explain(failure.value)
    assert isinstance(error, OutOfMemoryError) and "1.00 PiB" in str(error)


def test_out_of_memory_in_the_words_of_the_gpu_allocator():
    error = _pjrt.explain(RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 93.13GiB."))
    assert isinstance(error, OutOfMemoryError) and "93.13 GiB" in str(error)


def test_threads_share_a_cache(cpu, run, binary, tmp_path):
    def work(value):
        add = _pjrt.compile_program(binary("add"), {}, cpu, VECTOR, cache_dir=tmp_path)
        return run(add, X, np.full(4, value, np.float32))[0][0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(16))) == list(range(16))
    assert len(list(tmp_path.iterdir())) == 1
