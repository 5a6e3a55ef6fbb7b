import re

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.long


def output_of(example):
    return run_python(ROOT / "examples" / example).stdout


def test_digits_reaches_97_percent():
    assert float(re.search(r"images: ([\d.]+)%", output_of("digits.py"))[1]) >= 97


def test_compensation_is_exact_by_default():
    found = [float(number) for number in re.findall(r"  ([-\d.e]+)$", output_of("compensated.py"), re.MULTILINE)]
    for exact, plain, compensated, fast in (found[:4], found[4:]):
        assert compensated == exact and exact not in (plain, fast)


def test_the_ode_fit_recovers_the_rates():
    pairs = re.findall(r"true ([\d.]+) +fitted ([\d.]+)", output_of("fit_ode.py"))
    assert len(pairs) == 4
    assert [float(fitted) for _, fitted in pairs] == pytest.approx([float(true) for true, _ in pairs], rel=0.03)
