"""Each rule against eager PyTorch, and that no rule or op of core ATen is left out. The cases are in `rules/`."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from pytorch.rules import algebra, arranging, built, elementwise, layers, lengths, programs, sampling
from pytorch.rules.judging import mistakes
from torch._C import DispatchKey

from lowering.pipeline import inspecting
from xtensor.torch._decompositions import decompositions
from xtensor.torch._rules import find
from xtensor.torch._rules.table import RULES

pytestmark = pytest.mark.torch

TABLES = elementwise.TABLES | arranging.TABLES | layers.TABLES | algebra.TABLES | programs.TABLES
CHECKS = {name: functools.partial(mistakes, table) for name, table in TABLES.items()}
CHECKS |= {"sampling": sampling.mistakes, "lengths": lengths.mistakes, "built": built.mistakes}
# The rules in these modules have tests of their own.
TESTED_ELSEWHERE = ("xtensor.torch._rules.experts",)


@pytest.fixture(autouse=True)
def quick_compiles():
    with inspecting(optimized=False):
        yield


@contextlib.contextmanager
def noting_rules():
    """Gives a set, which gains the names of the rules that were applied when the block ends.

    A wrapper of our own would be a user's code to `jit`, which would then watch the whole of each graph.
    """
    applied = set()
    spies = {name: rule._replace(apply=mock.Mock(wraps=rule.apply)) for name, rule in RULES.items()}
    with mock.patch.dict(RULES, spies):
        yield applied
    applied.update(name for name, rule in spies.items() if rule.apply.called)


@functools.cache
def checked(family):
    """The mistakes in a family of cases, and the rules that it reached."""
    torch.compiler.reset()
    with noting_rules() as applied:
        return CHECKS[family](), applied


@pytest.mark.parametrize("family", CHECKS)
def test_results_and_gradients_are_eager_pytorchs(family):
    found, _ = checked(family)
    assert not found, "\n".join(found)


def test_a_case_reaches_every_rule():
    reached = set().union(*[checked(family)[1] for family in CHECKS])
    listed = {name for name, rule in RULES.items() if rule.apply.__module__ not in TESTED_ELSEWHERE}
    assert sorted(listed - reached) == []


@pytest.mark.parametrize("family", ["shapes", "strides", "indexing", "pooling", "norms", "bags"])
def test_rules_take_symbolic_shapes(family):
    found = mistakes(TABLES[family], dynamic=True)
    assert not found, "\n".join(found)


@pytest.mark.parametrize("family", ["reductions", "products", "pooling", "bags"])
def test_rules_run_in_reproducible_mode(family):
    found = mistakes(TABLES[family], reproducible=True)
    assert not found, "\n".join(found)


def core_ops():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def is_covered(op):
    if find(op) is not None:
        return True
    if op._schema.is_mutable:  # PyTorch traces the form that writes to nothing
        name = f"aten.{op._opname.removesuffix('_')}"
        return name in RULES or f"{name}_functional" in RULES
    return op in decompositions() or op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)


def test_every_op_of_core_aten_has_a_rule_or_a_decomposition():
    ops = list(core_ops())
    assert len(ops) > 150
    assert [op for op in ops if not is_covered(op)] == []
    assert not is_covered(torch.ops.aten.special_airy_ai.default)
