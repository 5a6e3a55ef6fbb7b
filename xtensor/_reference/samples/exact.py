"""Samples of the exact elementwise ops."""

from __future__ import annotations

import xtensor as xt
from xtensor._ops.arithmetic import complex_op
from xtensor._ops.dtype_functions import bitcast_op
from xtensor._reference.samples.sample import elementwise

SAMPLES = [
    *[elementwise(f, 2) for f in (xt.add, xt.multiply, xt.equal, xt.not_equal)],
    elementwise(xt.subtract, 2, "iufc"),
    elementwise(xt.divide, 2, domain=(0.5, 2.0)),
    *[elementwise(f, 2, "iuf", domain=(0.5, 3.0)) for f in (xt.floor_divide, xt.remainder)],
    *[
        elementwise(f, 2, "biuf")
        for f in (xt.maximum, xt.minimum, xt.less, xt.less_equal, xt.greater, xt.greater_equal)
    ],
    *[elementwise(f, 2, "f") for f in (xt.copysign, xt.nextafter)],
    *[elementwise(f, 2, "biu") for f in (xt.bitwise_and, xt.bitwise_or, xt.bitwise_xor)],
    *[elementwise(f, 2, "iu") for f in (xt.bitwise_left_shift, xt.bitwise_right_shift)],
    elementwise(xt.bitwise_invert, 1, "biu"),
    elementwise(xt.negative, 1, "iufc"),
    *[elementwise(f, 1, "f") for f in (xt.floor, xt.ceil, xt.trunc, xt.signbit)],
    *[elementwise(f, 1, "fc") for f in (xt.round, xt.isnan, xt.isinf, xt.isfinite, xt.nan_to_num)],
    *[elementwise(f, 1, "c") for f in (xt.real, xt.imag, xt.conj)],
    elementwise(xt.clip, 3, "iuf"),
    elementwise(lambda x, y: complex_op(x, y), 2, "f", name="complex", half_precision=False),
    elementwise(lambda x, y: xt.where(x != y, x, y), 2, name="where"),
    elementwise(lambda x: x.copy(), 1, name="copy"),
    elementwise(lambda x: xt.astype(x, xt.int32), 1, "biuf", name="astype int32"),
    elementwise(lambda x: xt.astype(x, xt.uint8), 1, "biuf", name="astype uint8"),
    elementwise(lambda x: xt.astype(x, xt.complex128), 1, name="astype complex128"),
    elementwise(lambda x: xt.stop_gradient(xt.astype(x, xt.float16)) > 1, 1, "biuf", name="astype float16"),
    elementwise(
        lambda x: bitcast_op(xt.where(xt.isnan(x), 0, x), dtype=xt.dtype_of(f"int{x.dtype.bits}")),
        1,
        "f",
        name="bitcast",
    ),
]
