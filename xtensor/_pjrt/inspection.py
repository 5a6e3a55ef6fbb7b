"""What a compiled program can tell about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Memory:
    """The device memory that one run needs. `alias_bytes` of the outputs reuse donated arguments."""

    argument_bytes: int
    output_bytes: int
    alias_bytes: int
    temp_bytes: int
    peak_bytes: int


class Inspectable:
    __slots__ = ("_compiled", "_options", "_recompile")

    def __init__(
        self, compiled: Any, options: Mapping[str, object], recompile: Callable[[Mapping[str, object]], object]
    ) -> None:
        self._compiled = compiled
        self._options = dict(options)
        self._recompile = recompile

    def hlo(self) -> str:
        """The program after XLA's optimizations."""
        return self._compiled.hlo_modules()[0].to_string()

    def memory(self) -> Memory:
        stats = self._compiled.get_compiled_memory_stats()
        arguments, outputs = stats.argument_size_in_bytes, stats.output_size_in_bytes
        aliased, temporaries = stats.alias_size_in_bytes, stats.temp_size_in_bytes
        # XLA's own peak leaves out the CPU's temporaries.
        return Memory(arguments, outputs, aliased, temporaries, arguments + outputs - aliased + temporaries)

    def ptx(self) -> str:
        """Compiles again with dumping on, since an executable keeps only machine code."""
        import tempfile

        with tempfile.TemporaryDirectory(prefix="xtensor-ptx-") as folder:
            self._recompile({**self._options, "xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
            return "\n".join(path.read_text() for path in sorted(Path(folder).rglob("*.ptx")))
