"""`promotion_tables` holds the expected result of each pair: `*` marks a weak type, and `-` a refused pair. The
standard and strict tables are JAX's rules; the others are TensorFlow's ALL and SAFE modes."""

import csv
import enum
import warnings
from pathlib import Path

import numpy as np
import pytest
from support import assert_bits

import xtensor as xt

SETTINGS = {
    "standard": {},
    "standard at 64 bits": {"default_dtype_bits": 64},
    "standard_x32": {"x64": False},
    "strict": {"promotion": "strict"},
    "strict at 64 bits": {"promotion": "strict", "default_dtype_bits": 64},
    "safe": {"promotion": "safe"},
    "tensorflow": {"promotion": "tensorflow"},
    "tensorflow at 64 bits": {"promotion": "tensorflow", "default_dtype_bits": 64},
}
PYTHON = {"int*": 1, "float*": 1.0, "complex*": 1 + 0j}


def table(title):
    with open(Path(__file__).with_name("promotion_tables") / f"{title.split()[0]}.csv") as file:
        header, *rows = csv.reader(file)
    return {(row[0], right): cell for row in rows for right, cell in zip(header[1:], row[1:])}


def one(name):
    with xt.config.override(x64=True):
        if name in PYTHON:
            return PYTHON[name]
        return xt.astype(np.ones((), name.rstrip("*")) + np.zeros(1, bool), name.rstrip("*"), weak_type="*" in name)


def expected_type(cell, left, right):
    if cell not in PYTHON:
        return xt.dtype_of(cell.rstrip("*")), "*" in cell
    if "*" not in left + right and xt.config.x64:  # uint64 with a signed integer
        return xt.float64, True
    return {"int*": xt.int_, "float*": xt.float_, "complex*": xt.complex_}[cell], True


@pytest.mark.quick_for(mode="jit")
@pytest.mark.filterwarnings("ignore::xtensor.errors.PrecisionWarning")
@pytest.mark.parametrize("title", SETTINGS)
@pytest.mark.parametrize("weak_as", ["python", "tensor"])
def test_every_cell_on_a_real_op(title, weak_as, mode):
    cells = table(title)
    allowed = [pair for pair, cell in cells.items() if cell != "-"]
    with xt.config.override(**SETTINGS[title]):
        operands = {name: one(name) for name, _ in cells}
        if weak_as == "tensor":
            operands = {name: xt.full(1, x) if name in PYTHON else x for name, x in operands.items()}
        results = mode(lambda xs: [xt.multiply(xs[left], xs[right]) for left, right in allowed])(operands)
        for pair, result in zip(allowed, results):
            assert (result.dtype, result.weak_type) == expected_type(cells[pair], *pair), pair
            assert result.item() == 1
            found = xt.result_type(*[operands[name] for name in pair], return_weak_type_flag=True)
            assert found == (result.dtype, result.weak_type), pair
        for left, right in cells.keys() - allowed:
            with pytest.raises(xt.TypePromotionError):
                mode(lambda x, y: xt.multiply(x, y))(operands[left], operands[right])


@pytest.mark.parametrize("promotion", ["strict", "safe", "tensorflow"])
def test_without_x64_operands_narrow_before_the_lookup_and_results_after(promotion):
    narrow = lambda name: (
        name.replace("complex128", "complex!").replace("x64", "x!").replace("64", "32").replace("!", "64")
    )
    cells = table(promotion)
    with xt.config.override(promotion=promotion, x64=False):
        for left, right in [pair for pair in cells if "*" not in "".join(pair)]:
            cell = cells[narrow(left), narrow(right)]
            if cell == "-":
                with pytest.raises(xt.TypePromotionError):
                    xt.eval_shape(xt.add, one(left), one(right))
            else:
                assert xt.eval_shape(xt.add, one(left), one(right)).dtype == narrow(cell.rstrip("*"))


BINARY = [xt.add, xt.less, xt.matmul, xt.pow, xt.remainder, xt.minimum, xt.maximum, xt.squared_difference]
BINARY += [lambda x, y: xt.atan2(x, y), lambda x, y: xt.where(True, x, y), lambda x, y: xt.concat([x, y])]


@pytest.mark.parametrize("op", BINARY)
def test_every_op_with_several_operands_promotes(op):
    x, y = xt.ones(2, xt.int32), xt.ones(2, xt.float16)
    assert xt.eval_shape(op, x, y).dtype == (xt.bool if op is xt.less else xt.float16)
    with xt.config.override(promotion="strict"), pytest.raises(xt.TypePromotionError) as caught:
        op(x, y)
    assert isinstance(caught.value, TypeError) and isinstance(caught.value, ValueError)
    assert all(word in str(caught.value) for word in ("int32", "float16", "strict", "astype", __file__))


def test_the_graph_has_no_converts_and_the_stablehlo_has():
    lowered = xt.jit(lambda x, y: x * y).lower(xt.ones(2, xt.bfloat16), xt.ones(2))
    assert [node.instruction.op.name for node in lowered.graph.nodes] == ["multiply"]
    assert "bfloat16[2]" in str(lowered.graph)
    assert "stablehlo.convert" in lowered.as_text()


def test_a_python_scalar_is_rounded_once(mode):
    y = np.array([1.0, 1 / 3])
    assert_bits(mode(lambda y, dt: y + (dt / 6) * y)(xt.asarray(y), 0.1), y + (0.1 / 6) * y)
    assert_bits(mode(lambda y: xt.sqrt(2.0) * y)(xt.asarray(y)), np.sqrt(2.0) * y)
    assert_bits(mode(lambda x, s: x * s)(xt.ones(1, xt.float16), 1 + 2**-11 + 2**-40), [1 + 2**-10])


def test_scalars_that_do_not_fit_raise(mode):
    with pytest.raises(OverflowError, match="finfo"):
        mode(lambda x, s: x * s)(xt.ones(1, xt.float16), 131072.0)
    with pytest.raises(OverflowError, match="0 to 255"):
        mode(lambda x, s: x + s)(xt.ones(1, xt.uint8), -1)
    with pytest.raises(OverflowError):
        mode(lambda n: xt.asarray(n))(2**31)
    with pytest.raises(OverflowError):
        xt.jit(lambda n: n)(2**31)
    assert mode(lambda x: xt.clip(x, -5, 1000))(xt.ones(1, xt.uint8)).tolist() == [1]


def test_what_is_weak():
    class Level(enum.IntEnum):
        HIGH = 3

    weak = [xt.asarray(1.0), xt.asarray(Level.HIGH), xt.astype(xt.ones(1), xt.float16, weak_type=True)]
    strong = [xt.asarray([1.0]), xt.asarray(True), xt.asarray(np.float32(1)), xt.asarray(1, dtype=int), xt.int32(1)]
    assert [x.weak_type for x in weak + strong] == [True] * 3 + [False] * 5
    assert (weak[2] + weak[2]).dtype == xt.float16
    assert (xt.ones(1, xt.int8) / xt.ones(1, xt.int64)).dtype == xt.float32


def test_two_traps_warn_once_for_each_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            xt.asarray(0.1) * xt.ones(1, xt.float64)
            xt.ones(1) / np.sqrt(64)
            xt.ones(1, xt.float64) * 0.1 / np.sqrt(64)
    assert [(w.category, w.filename) for w in caught] == [(xt.PrecisionWarning, __file__)] * 2


@pytest.mark.parametrize("promotion", ["strict", "safe", "tensorflow"])
def test_library_functions_and_derivatives_work_in_every_mode(promotion):
    f = xt.value_and_grad(lambda x: xt.var(x) + xt.max(x) * xt.mean(xt.maximum(x, 2) ** 2) + xt.nanmean(x[::2]))
    x = xt.asarray([1, 2, 4], xt.float16)
    expected = xt.jit(f)(x)
    with xt.config.override(promotion=promotion):
        for found, wanted in zip(xt.jit(f)(x), expected):
            assert_bits(found, wanted)


def test_the_tensorflow_modes_scalars_and_result_type():
    with xt.config.override(promotion="tensorflow", default_dtype_bits=64):
        assert [xt.asarray(x).dtype for x in (1, 1.0, 1j)] == [xt.int32, xt.float32, xt.complex128]
        assert xt.result_type(return_weak_type_flag=True) == (xt.float32, True)
        assert xt.result_type([xt.int8, None, [xt.uint8]]) == xt.int16
        with pytest.raises(OverflowError):
            xt.ones(1, xt.int64) + 2**31


def test_dtype_questions():
    assert xt.result_type(None) == xt.float32 and xt.promote_types("int8", np.uint8) == np.dtype("int16")
    assert xt.issubdtype(xt.bfloat16, xt.floating) and not xt.issubdtype(xt.int8, xt.inexact)
    assert np.dtype(xt.float32) == np.float32 and xt.dtype_of(float) == xt.float32
    with pytest.raises(ValueError):
        xt.dtype_of(None)
    with pytest.raises(TypeError):
        xt.dtype_of("float7")
    with xt.config.override(x64=False), pytest.warns(xt.PrecisionWarning, match="x64 is off"):
        assert xt.zeros(1, xt.float64).dtype == xt.canonicalize_dtype(np.float64) == xt.float32
