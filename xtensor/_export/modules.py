"""The stored modules of an exported program, each as an op that has been lowered already."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import TensorType
from lowering.ir.promotion import Promotion
from lowering.pipeline import Lowering
from xtensor import _pjrt
from xtensor._core.op import Op, Typing
from xtensor._core.program import LoweredOp
from xtensor._export import format
from xtensor._pjrt.artifacts import from_artifact
from xtensor.errors import RecordError

_CALLS = re.compile(
    r"xtensor_(keep_subnormals|allocate|arg(max|min)|max|min|cumulative_sum|sort_by_key|depthwise(_kernel_gradient)?)"
    r"|xtensor_exact_(product|reduce)_plain"
    r"|lapack_[sdcz](getrf|trsm|potrf|geqrf|orgqr|ungqr|syevd|heevd|gesdd|geev)_ffi"
    r"|cusolver_(getrf|potrf|geqrf|orgqr|syevd|gesvdj?|geev)_ffi|cu_lu_pivots_to_permutation"
    r"|__cudnn\$fmha(ScaleBias)?Softmax(Backward)?|mhlo\.erf"
)
# These would wait for a host or another device.
_OPS = re.compile(r"builtin\.module|func\.\w+|chlo\.erf|stablehlo\.(?!infeed|outfeed|send|recv|all_|collective_)\w+")


def _module_text(path: Any, artifact: np.ndarray) -> str:
    text, ops, calls = from_artifact(artifact.tobytes())
    unknown = [name for name in calls if not _CALLS.fullmatch(name)]
    unknown += [op for op in ops if not _OPS.fullmatch(op)]
    if unknown:
        raise RecordError(
            f"[load_program] {path} calls {min(unknown)!r}, which is not on the list of known calls. "
            "Upgrade xtensor, or export the function again with this version."
        )
    # Each form of these kernels gives the same bits.
    fastest = next(iter(_pjrt.matmul_kernels()), "plain").removeprefix("matmul_")
    return re.sub(r"(@xtensor_exact_\w+_)plain", rf"\g<1>{fastest}", text)


class StoredOp(Op):
    multiple_results = True

    def __init__(self, name: str, lowerings: Mapping[str, Lowering], results: Sequence[TensorType]) -> None:
        super().__init__(LoweredOp(name, lowerings=lowerings))
        self._results = results

    def infer(self, promotion: Promotion, *operands: TensorType, **params: object) -> Typing:
        return Typing(self._results)


def read_lowerings(path: Any, backends: Any, artifacts: Iterator[np.ndarray], count: int) -> dict[str, Lowering]:
    """Takes one of `artifacts` for each backend. `count` is the number of the program's operands."""
    return {
        backend: format.read_lowering(fields, backend, _module_text(path, next(artifacts)), count)
        for backend, fields in backends.items()
    }


def common_results(lowerings: Mapping[str, Lowering]) -> tuple[TensorType, ...]:
    """The types of the function's results. The record of a program's checks follows them."""
    distinct = {lowering.results[:-1] if lowering.checks else lowering.results for lowering in lowerings.values()}
    if len(distinct) != 1:
        raise ValueError("its backends do not agree on the results")
    return distinct.pop()
