import functools

import pytest
from support import CUDA_SIDES, JitOn

import xtensor as xt
from lowering.pipeline import inspecting
from xtensor import _pjrt


@pytest.fixture(autouse=True)
def reproducible():
    with xt.config.override(reproducible=True):
        yield


SLOW_TO_COMPILE = pytest.param("stablehlo", marks=pytest.mark.long)


@pytest.fixture(params=[*_pjrt.matmul_kernels(), "plain", SLOW_TO_COMPILE, "reference", *CUDA_SIDES])
def jit(request):
    """Each implementation of the sums: the CPU's kernels, the StableHLO on the CPU and on CUDA, and the reference."""
    form = request.param
    if form.startswith("cuda") or form == "reference":
        yield functools.partial(JitOn, form)
        return
    with inspecting(matmul_kernel=form if form.startswith("matmul") else None, native_kernels=form != "stablehlo"):
        yield functools.partial(JitOn, "cpu")
