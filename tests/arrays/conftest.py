import inspect
import warnings

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt
from lowering.pipeline import inspecting


@pytest.fixture
def like_numpy():
    """Runs each `case(xp, *arrays)` on xtensor and on NumPy, and compares bits, or values within `rtol`.

    The cases share one program unless `eager`. NumPy's default dtypes are 64 bits wide, so here ours are too.
    """

    def check(cases, *arrays, rtol=None, eager=False):
        def run(*tensors):
            return [case(xt, *tensors) for case in cases]

        with xt.config.override(default_dtype_bits=64):
            results = run(*map(xt.asarray, arrays)) if eager else xt.jit(run)(*arrays)
        for case, result in zip(cases, results):
            with warnings.catch_warnings(action="ignore"):
                expected = case(np, *arrays)
            note = inspect.getsource(case)
            for got, wanted in zip(xt.tree.leaves(result), xt.tree.leaves(expected), strict=True):
                if rtol is None:
                    assert_bits(got, np.asarray(wanted), note=note)
                else:
                    np.testing.assert_allclose(np.asarray(got), wanted, rtol, err_msg=note, strict=True)

    return check


@pytest.fixture(params=["native", "plain"])
def kernels(request):
    """Functions that are newly jitted use the CPU's kernels, or the StableHLO that every other device gets."""
    with inspecting(native_kernels=request.param == "native"):
        yield request.param
