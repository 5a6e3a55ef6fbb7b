"""The HLO ops that XLA fuses into tensor-core kernels, which the simulator computes in NumPy."""

import numpy as np
import pytest
from support import JitOn, assert_trees_close

import xtensor as xt
from lowering.stablehlo import ops, type_rules
from xtensor._pjrt.hlo_text import HloModule
from xtensor._reference.hlo_ops import ELEMENTWISE
from xtensor._simulator.hlo_model import HloModel
from xtensor.errors import SimulationError

ONLY_MARKS = {"isolate", "sharding_constraint", "propagation_barrier"}


def test_the_table_has_every_elementwise_op_that_the_lowering_emits():
    rules = type_rules.same_type, type_rules.takes_component, type_rules.makes_complex, type_rules.compares
    emitted = {op.name for op in vars(ops).values() if isinstance(op, ops.HloOp) and op.types in rules}
    assert len(emitted) > 35
    assert emitted - ONLY_MARKS <= ELEMENTWISE.keys()


def modelled(line, *operands):
    module = HloModule(f"ENTRY %main () -> () {{\n  ROOT %result = {line}\n}}")
    return HloModel(module, "sm_90", (), set()).apply(module["main"].root, operands, ())


@pytest.mark.parametrize(
    ("line", "operands", "wanted"),
    [
        ("f32[1]{0} exponential-minus-one(%a)", [np.float32([1e-20])], [1e-20]),
        ("f32[1]{0} log-plus-one(%a)", [np.float32([1e-20])], [1e-20]),
        ("f32[1]{0} negate(%a), control-predecessors={%b}", [np.float32([2])], [-2]),
        ("f32[2]{0} round-nearest-even(%a)", [np.float32([2.5, 3.5])], [2, 4]),
        ("f32[2]{0} maximum(%a, %b)", [np.float32([-0.0, 0]), np.float32([0, -0.0])], [0, 0]),
        ("f32[2]{0} sign(%a)", [np.float32([-0.0, -3])], [-0.0, -1]),
        ("s32[2]{0} divide(%a, %b)", [np.int32([-7, 7]), np.int32([2, 2])], [-3, 3]),
        ("s32[2]{0} shift-right-logical(%a, %b)", [np.int32([-1, -1]), np.int32([28, 32])], [15, 0]),
        ("u8[2]{0} shift-right-arithmetic(%a, %b)", [np.uint8([128, 128]), np.uint8([1, 9])], [192, 255]),
        ("s32[1]{0} bitcast-convert(%a)", [np.float32([1])], [0x3F800000]),
        ("s32[2,3]{1,0} iota(), iota_dimension=1", [], [[0, 1, 2]] * 2),
        ("s32[3]{0} reverse(%a), dimensions={0}", [np.int32([1, 2, 3])], [3, 2, 1]),
    ],
    ids=lambda x: x.split()[1].partition("(")[0] if isinstance(x, str) else "",
)
def test_an_op_by_its_name_in_hlo(line, operands, wanted):
    found = modelled(line, *operands)
    assert found.tobytes() == np.array(wanted, found.dtype).tobytes()


def test_an_unknown_op_is_blamed_on_the_callers_line():
    with pytest.raises(SimulationError, match="does not know the HLO op teleport") as raised:
        modelled("f32[] teleport()")
    assert raised.value.filename == __file__


@pytest.mark.cuda_compile
def test_functions_that_are_fused_into_a_product(rng):
    def program(w, x, labels):
        gradient = xt.grad(lambda w: xt.nn.cross_entropy(x @ w, labels))(w)
        functions = xt.expm1, xt.sin, xt.cos, xt.tan, xt.tanh, xt.special.erf, xt.round, xt.sign
        positive = abs(x) + 1
        factors = [*(f(x / 4) for f in functions), xt.log1p(positive), positive**x, xt.atan2(x, positive)]
        return gradient, [factor @ w for factor in factors]

    arguments = rng.normal(size=(64, 10)).astype("f") / 8, rng.normal(size=(8, 64)).astype("f"), np.arange(8)
    fast = JitOn("cuda-sim", program, True)
    assert_trees_close(fast(*arguments), xt.jit(program, device="cpu")(*arguments), 4e-3)
    assert "tensor-core kernels" in fast.side.origin().modelled
