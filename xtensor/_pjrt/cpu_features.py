"""Keeps LLVM away from x86's conversion to bfloat16, which always flushes subnormals.

The compile option for that has no effect. The CPU client takes the limit from XLA's global flags when it starts,
and XLA reads those only once, unless the first reading asks for more. So the limit holds from that reading until our
client has started, and a JAX that starts later does not see it.
"""

import functools
import os
import platform

from xtensor._pjrt.bindings import xla

HIGHEST_ISA = "AVX512_VNNI" if platform.machine() == "x86_64" else None


def _read_flags(ours: str) -> None:
    theirs = os.environ.get("XLA_FLAGS")
    names_a_file = theirs is not None and theirs.strip()[:1] not in ("", "-")
    if HIGHEST_ISA is None or names_a_file:
        return
    os.environ["XLA_FLAGS"] = f"{ours} {theirs or ''}"
    try:
        _ = xla.CompileOptions().executable_build_options.debug_options
    finally:
        if theirs is None:
            del os.environ["XLA_FLAGS"]
        else:
            os.environ["XLA_FLAGS"] = theirs


@functools.cache
def limit() -> None:
    """Must be called before anything reads XLA's flags."""
    _read_flags(f"--xla_flags_reset=true --xla_cpu_max_isa={HIGHEST_ISA}")


def lift_limit() -> None:
    _read_flags("--xla_flags_reset=false --xla_cpu_max_isa=")
