"""StableHLO's portable form, which later versions of jaxlib read too."""

from typing import Any

from xtensor._pjrt.bindings import xla
from xtensor._pjrt.mlir import new_context

_VERSION = "1.17.0"  # that of the oldest jaxlib that we support


def to_artifact(text: str) -> bytes:
    return xla.mlir.serialize_portable_artifact(text, _VERSION)


def from_artifact(artifact: bytes) -> tuple[str, set[str], set[str]]:
    """The module's text, the names of its ops, and the targets of its custom calls. Raises ValueError."""
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _stablehlo

    context, ops, targets = new_context(), set(), set()

    def note(op: Any) -> Any:
        ops.add(op.name)
        if op.name == "stablehlo.custom_call":
            targets.add(op.attributes["call_target_name"].value)
        return ir.WalkResult.ADVANCE

    with context.attach_diagnostic_handler(lambda _: True):  # or MLIR would print them
        module = _stablehlo.deserialize_portable_artifact(context, artifact)
    module.operation.walk(note)
    return str(module), ops, targets
