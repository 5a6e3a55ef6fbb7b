"""Reproducible mode refuses an environment in which its products would not be exact."""

import numpy as np
import pytest

import xtensor as xt
from xtensor import _pjrt

X = np.ones((4, 4), np.float32)
VARIABLE = "CUBLAS_EMULATE_DOUBLE_PRECISION"


def exported_for_cuda(function, reproducible, folder):
    """The options pass through a file, as those of a program that is served elsewhere do."""
    with xt.config.override(reproducible=reproducible):
        xt.export(function, X, path=folder / "program.xtr", devices=["cuda"])
    return xt.load_program(folder / "program.xtr")._program.lowerings["cuda"]


@pytest.mark.parametrize(
    "function", [lambda x: x @ x, lambda x: xt.nn.conv(x.reshape(1, 4, 4, 1), x.reshape(2, 2, 1, 4))]
)
def test_a_cuda_product_is_refused_if_float64_may_be_emulated(function, monkeypatch, tmp_path):
    lowering = exported_for_cuda(function, True, tmp_path)
    monkeypatch.setenv(VARIABLE, "1")
    # The refusal comes before the device or the disk cache is looked at, so any device shows it.
    with pytest.raises(xt.DeviceError, match=f"{VARIABLE} is set.*Unset"):
        _pjrt.compile_program(lowering.text, lowering.options, xt.devices("cpu")[0], [], cache_dir=tmp_path)
    monkeypatch.setenv(VARIABLE, "0")
    _pjrt.options.require_suitable_environment(lowering.options)


def test_other_programs_may_run_with_emulation(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "1")
    _pjrt.options.require_suitable_environment(exported_for_cuda(xt.tanh, True, tmp_path).options)
    in_float64 = exported_for_cuda(lambda x: xt.float64(x) @ xt.float64(x), False, tmp_path)
    _pjrt.options.require_suitable_environment(in_float64.options)
    assert xt.jit(lambda x: x @ x, reproducible=True, device="cpu")(X).tolist() == (X @ X).tolist()
