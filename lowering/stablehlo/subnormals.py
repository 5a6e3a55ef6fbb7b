"""Starts a CPU program with the call that turns on gradual underflow.

XLA's runtime orders operations by the buffers they share, and barriers are dropped before scheduling, so only
a copy could tie an argument to the call. No copy is needed, though. XLA's CPU schedulers start with the earliest
instruction that has neither operands nor users, and the launching thread runs that instruction before any other.
Whatever runs beside it runs on the pool, whose threads never flush subnormals.
"""

from collections.abc import Sequence

_CALL = (
    "stablehlo.custom_call @xtensor_keep_subnormals() "
    "{api_version = 4 : i32, backend_config = {}, has_side_effect = true}"
)


def handler_on_one_device() -> list[str]:
    """The first lines of main."""
    # A token is the cheapest result: it needs no memory.
    return [f"%sub_on = {_CALL} : () -> !stablehlo.token"]


def handler_on_every_device(mesh: str, axes: Sequence[str]) -> list[str]:
    """The first lines of a main that is partitioned over the `sdy.mesh` named `mesh`, with these `axes`."""
    # The partitioner accepts a side effect only in a manual region, and only if it has an array result.
    manual_axes = ", ".join(f'"{axis}"' for axis in axes)
    return [
        f"%sub_on = sdy.manual_computation() in_shardings=[] out_shardings=[<@{mesh}, []>] "
        f"manual_axes={{{manual_axes}}} () {{",
        f"  %sub_here = {_CALL} : () -> tensor<i8>",
        "  sdy.return %sub_here : tensor<i8>",
        "} : () -> tensor<i8>",
    ]
