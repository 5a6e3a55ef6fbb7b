"""Parses StableHLO text, for the few jaxlib calls that refuse text. The bindings are slow to import."""

from typing import Any

from xtensor._pjrt.failures import explain_compile_failure


def new_context() -> Any:
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _sdy, _stablehlo

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for dialect in (_stablehlo, _chlo, _sdy):
        dialect.register_dialect(context)
    return context


def parse_module(text: str) -> Any:
    from jaxlib.mlir import ir

    try:
        return ir.Module.parse(text, new_context())
    except ir.MLIRError as error:
        raise explain_compile_failure(error) from None
