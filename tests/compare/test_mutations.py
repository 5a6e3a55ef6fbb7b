"""Conformance must catch a device that is wrong in one op, and only for large operands."""

import collections
import functools

import numpy as np
import pytest

from lowering import dtypes
from lowering.fast_math import STRICT_POLICY
from xtensor._base.arrays import is_inexact
from xtensor._conformance.cell import Job
from xtensor._conformance.suite import grid
from xtensor._reference.casts import complex_from
from xtensor._reference.interpreter import Interpreter, evaluate
from xtensor._verdict.elements import flushed

FACTORIZATIONS = {"cholesky", "det", "eig", "eigh", "lu", "qr", "slogdet", "solve", "svd", "triangular_solve"}


def by_parts(function):
    def apply(x):
        if not is_inexact(x):
            return x
        with np.errstate(all="ignore"):
            return complex_from(function(x.real), function(x.imag)) if x.dtype.kind == "c" else function(x)

    return apply


MUTATIONS = {
    "nan": by_parts(lambda x: np.where(np.isnan(x), np.ones((), x.dtype), x)),
    "subnormal": flushed,
    "signed_zero": by_parts(lambda x: np.where(x == 0, np.zeros((), x.dtype), x)),
}
FLAT_AT_ZERO = {"acos", "acosh", "cos", "cosh", "erfc", "exp", "gaussian", "logistic", "sech_squared", "gate_slope"}
FLAT_AT_ZERO |= {"softmax", "log_softmax", "cross_entropy", "isfinite", "isinf", "isnan"}
# Where an op's meaning or its bound leaves no room for the fault to show.
UNSEEN = {
    "nan": {"isinf", "signbit", "bitcast"},  # a NaN's bits are not promised
    "subnormal": FLAT_AT_ZERO | {"round", "trunc", "signbit"} | FACTORIZATIONS,  # whose bounds go by the matrix's norm
    "signed_zero": {
        *FLAT_AT_ZERO | FACTORIZATIONS,
        *("abs", "hypot", "lgamma", "log", "log10", "log2", "logaddexp", "relu", "sign"),  # even at zero
        *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),  # to these the zeros are equal
        *("argmax", "argmin", "argsort", "searchsorted"),
        *("sum", "mean", "mean_square", "standardize", "dot", "fft"),  # sums start from 0
        *("conv", "conv_input_gradient", "conv_kernel_gradient"),
    },
}
# The bound of a complex result that may round goes by its magnitude.
UNSIGNED_IF_COMPLEX = {"divide", "direction", "pow", "prod", "cumulative_prod", "cumulative_sum"}
UNSIGNED_IF_COMPLEX |= {"expm1", "sin", "sinh", "tan", "tanh"}


class Mutant(Interpreter):
    def __init__(self, op, dtype, mutate):
        self.op, self.dtype, self.mutate = op, dtype, mutate

    def hits(self, node):
        least = 4096 if self.op in FACTORIZATIONS else 100_000
        large = any(var.type.size >= least for var in (*node.inputs, *node.outputs))
        return node.instruction.op.name == self.op and large

    def apply(self, node, operands, nesting):
        if not self.hits(node):
            return evaluate(node, operands)
        return list(map(self.mutate, evaluate(node, list(map(self.mutate, operands)))))


def takes(node, dtype):
    """Loops and branches only run other ops."""
    return not node.instruction.subgraphs and any(x.type.dtype is dtype and x.type.shape for x in node.inputs)


@functools.cache
def jobs_by_op(dtype):
    found = collections.defaultdict(list)
    for sample, _ in grid((), [dtype]):
        job = Job(sample, dtype, STRICT_POLICY, repeats=True)
        for op in {n.instruction.op.name for n in job.program.nodes if takes(n, dtype)}:
            found[op].append(job)
    return found


def is_caught(job, mutant, kind):
    job.start()
    wanted = {"nan": np.isnan, "subnormal": lambda x: flushed(x) != x, "signed_zero": lambda x: x == 0}[kind]
    for arguments in job.rounds() if any(map(mutant.hits, job.program.nodes)) else ():
        if any(wanted(x).any() for x in arguments):
            job.take("mutant", arguments, mutant.run(job.program, job.operands(arguments)), judged=True)
            if job.cell().faults:
                return True
    return False


@pytest.mark.long
@pytest.mark.parametrize("kind", MUTATIONS)
@pytest.mark.parametrize("dtype", [*dtypes.FLOATS, *dtypes.COMPLEXES], ids=str)
def test_a_device_that_is_wrong_only_when_large_is_caught(dtype, kind):
    missed, unseen = (
        set(),
        UNSEEN[kind] | (UNSIGNED_IF_COMPLEX if (dtype.kind, kind) == ("c", "signed_zero") else set()),
    )
    assert len(jobs_by_op(dtype)) > 50
    for op, jobs in jobs_by_op(dtype).items():
        mutant = Mutant(op, dtype, MUTATIONS[kind])
        if op not in unseen and not any(is_caught(job, mutant, kind) for job in jobs):
            missed.add(op)
    assert not missed, " ".join(sorted(missed))
