import inspect

import pytest
from support import OPS


@pytest.fixture
def line_of():
    """The number of the line of a function that holds some text."""

    def find(function, text):
        lines, first = inspect.getsourcelines(function)
        return first + next(n for n, line in enumerate(lines) if text in line)

    return find


@pytest.fixture
def plant(monkeypatch):
    """Makes an op's lowering wrong. `spoil` takes the right result and the operands."""

    def replace(op, spoil):
        right = OPS[op].expand
        monkeypatch.setattr(OPS[op], "expand", lambda b, *xs, **params: spoil(right(b, *xs, **params), *xs))

    return replace
