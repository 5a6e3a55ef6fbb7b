import sys
from pathlib import Path

import pytest

from xtensor._transforms.varying import resizing

sys.path.insert(0, str(Path(__file__).parent))
from padded import poison


@pytest.fixture(autouse=True)
def poisoned_padding(monkeypatch):
    monkeypatch.setattr(resizing, "blank", poison)
