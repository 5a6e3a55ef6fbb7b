import numpy as np
import pytest
from support import OPS

import xtensor as xt
from lowering import dtypes
from lowering.fast_math import STRICT_POLICY
from xtensor._compare.choice import side_for
from xtensor._conformance.chains import CHAINS
from xtensor._conformance.suite import grid, run_grid
from xtensor._reference.interpreter import REFERENCES
from xtensor._reference.samples import SAMPLES

pytestmark = pytest.mark.long


def test_every_op_has_a_reference():
    assert len(OPS) > 80
    assert set(OPS) - set(REFERENCES) == {"call", "checkpoint", "custom", "scan", "switch", "while"}  # which it walks


# `xtensor conformance` runs the other widths and the lengths.
@pytest.mark.parametrize("dtype", [dtypes.bool_, dtypes.uint8, dtypes.int32, dtypes.float32, dtypes.complex64], ids=str)
def test_every_sample_agrees_with_the_reference(dtype):
    cells = list(
        run_grid(
            grid([sample.name for sample in (*SAMPLES, *CHAINS)], [dtype]), side_for(xt.config.device), STRICT_POLICY
        )
    )
    assert {cell.name for cell in cells} >= {sample.name for sample in SAMPLES if sample.takes(dtype)}
    assert all(np.size(x) for cell in cells for x in cell.outputs)
    assert {cell.name: cell.error or cell.faults for cell in cells if cell.faults or cell.error} == {}
