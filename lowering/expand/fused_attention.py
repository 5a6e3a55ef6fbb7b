"""cuDNN's fused attention, as the custom calls that XLA's CUDA backend knows.

Tensors are `(batch, heads, length, width)`. The kernels take and give them with heads and length swapped in memory,
which is how a projection leaves them, so no transpose is left to run.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import tensor_type
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.spelling import row_major
from lowering.target import Unsupported

# The summed axis and the batch axes of an operand of one of the kernel's matrix products.
_Axes = tuple[int, tuple[int, int]]
_LENGTH = (1, (0, 2))
_WIDTH = (3, (0, 2))
_QUERIES = (2, (0, 1))  # of the scores
_KEYS = (3, (0, 1))  # of the scores
_FORWARD_PRODUCTS = {"bmm1": (_WIDTH, _WIDTH), "bmm2": (_KEYS, _LENGTH)}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (_QUERIES, _LENGTH),
    "bmm1_grad_gemm2": (_KEYS, _LENGTH),
    "bmm2_grad_gemm1": (_QUERIES, _LENGTH),
    "bmm2_grad_gemm2": (_WIDTH, _WIDTH),
}


def refused(cause: str) -> str:
    return f'[attention] cuDNN\'s kernel {cause}. Leave out implementation="cudnn" to use the portable form.'


@traced_op()
def cudnn_attention_op(b: Builder, q: Term, k: Term, v: Term, *bias: Term, scale: float, causal: bool) -> list[Term]:
    """The output, and the log of each softmax's sum."""
    config = _config(q, k, scale, causal, _FORWARD_PRODUCTS)
    target = "__cudnn$fmhaScaleBiasSoftmax" if bias else "__cudnn$fmhaSoftmax"
    return _call(b, target, [*_swapped(q, k, v), *bias], config, swapped=1)


@traced_op()
def cudnn_attention_gradient_op(b: Builder, *operands: Term, scale: float, causal: bool, **_: object) -> list[Term]:
    """The gradients of q, k and v, and that of the bias if the node has a result for it."""
    out, log_sums, cotangent, q, k, v, *bias = operands
    config = _config(q, k, scale, causal, _BACKWARD_PRODUCTS)
    # XLA would set this on only the first of several equal calls, and then crash looking for the others' kernel.
    config["force_deterministic"] = b.target.repeatable
    target = "__cudnn$fmhaScaleBiasSoftmaxBackward" if bias else "__cudnn$fmhaSoftmaxBackward"
    q, k, v, cotangent, out = _swapped(q, k, v, cotangent, out)
    return _call(b, target, [q, k, v, log_sums, cotangent, *bias, out], config, swapped=3)


def _swapped(*tensors: Term) -> list[Term]:
    return [x.transpose((0, 2, 1, 3)) for x in tensors]


def _config(q: Term, k: Term, scale: float, causal: bool, products: dict[str, tuple[_Axes, _Axes]]) -> dict[str, Any]:
    """XLA's CudnnfMHABackendConfig, in protobuf's JSON form."""
    return {
        "algorithm": {
            "algo_id": "0",
            "math_type": "TENSOR_OP_MATH",
            "tuning_knobs": {"17": "1", "24": "0"},
            "is_cudnn_frontend": True,
            "workspace_size": "0",
        },
        "fmha_scale": scale,
        "intermediate_tensor_shape": {
            "element_type": q.dtype.mlir.upper(),
            "dimensions": [str(n) for n in (*q.shape[:3], k.shape[2])],
            "layout": {"minor_to_major": ["3", "2", "1", "0"]},
            "is_dynamic_dimension": [False] * 4,
        },
        "is_flash_attention": True,
        "mask_type": "CAUSAL" if causal else "NO_MASK",
        "dropout_rate": 0.0,
        "seed": 42,
        "max_seg_per_batch": 1,
    } | {
        f"{name}_dot_dimension_numbers": {
            "lhs_contracting_dimensions": [str(left[0])],
            "rhs_contracting_dimensions": [str(right[0])],
            "lhs_batch_dimensions": list(map(str, left[1])),
            "rhs_batch_dimensions": list(map(str, right[1])),
        }
        for name, (left, right) in products.items()
    }


def _call(b: Builder, target: str, operands: Sequence[Term], config: dict[str, Any], swapped: int) -> list[Term]:
    """The first `swapped` results are not row-major."""
    if b.backend != "cuda":
        raise Unsupported(refused(f"needs a CUDA device, but this program is for the {b.backend.upper()}"))
    types = [*b.results, tensor_type((0,), dtypes.uint8.strong)]  # XLA sizes this workspace
    layouts = tuple((3, 1, 2, 0) if n < swapped else row_major(t.ndim) for n, t in enumerate(types))
    params = {"target": target, "config": json.dumps({"cudnn_fmha_backend_config": config}), "result_layouts": layouts}
    return b.emit_many(hlo.custom_call, operands, types, **params)[:-1]
