import numpy as np
import pytest

import xtensor as xt
from lowering import dtypes
from lowering.fast_math import STRICT_POLICY
from xtensor._compare.conformance.suite import grid, run_grid
from xtensor._compare.reference.interpreter import has_reference
from xtensor._compare.samples import all_samples
from xtensor._compare.sides import side_for
from xtensor._core.op import OPS


def test_every_op_has_a_reference():
    all_samples()  # imports every family of ops
    assert len(OPS) > 80
    assert [op for op in OPS if not has_reference(op)] == []


# `xtensor conformance` runs the other widths.
@pytest.mark.parametrize("dtype", [dtypes.bool_, dtypes.uint8, dtypes.int32, dtypes.float32, dtypes.complex64], ids=str)
def test_every_sample_agrees_with_the_reference(dtype):
    cells = list(run_grid(grid((), [dtype]), side_for(xt.config.device), STRICT_POLICY))
    assert {cell.name for cell in cells} >= {sample.name for sample in all_samples() if sample.takes(dtype)}
    assert all(np.size(x) for cell in cells for x in cell.outputs)
    assert {cell.name: cell.error or (cell.op, cell.fault) for cell in cells if cell.fault or cell.error} == {}
