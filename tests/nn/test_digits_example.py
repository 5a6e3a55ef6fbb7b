import re

import pytest
from support import ROOT, run_python

import xtensor as xt


@pytest.mark.long
def test_the_digits_example_learns():
    device = xt.asarray(0).device.kind
    output = run_python(ROOT / "examples" / "digits_cnn.py", "--epochs", 3, XT_DEVICE=device).stdout
    assert re.search(rf"images/s on {device}", output)
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 93
