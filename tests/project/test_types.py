"""What a type checker and an editor see of the public names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

PROGRAM = Path(__file__).with_name("typed_program.py")


@pytest.mark.long
@pytest.mark.types
@pytest.mark.parametrize("checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=lambda x: x[0])
def test_a_checker_finds_the_planted_mistakes_and_no_others(checker):
    found = subprocess.run(
        [sys.executable, "-m", *checker, PROGRAM],
        cwd=ROOT,
        capture_output=True,
        text=True,
        env=os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"},
    )
    errors = set(map(int, re.findall(r"typed_program\.py:(\d+)(?::\d+ -|:) error", found.stdout)))
    planted = {n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if line.endswith("# wrong")}
    assert errors == planted, found.stdout + found.stderr
