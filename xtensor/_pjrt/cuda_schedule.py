"""What XLA's runtime would do to run a CUDA program, read from the compiler's dump.

The dump is no stable interface, so nothing else reads it, and it is tested on each jaxlib.
"""

from __future__ import annotations

import functools
import json
import os
import re
import tempfile
import urllib.parse
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xtensor._base.version import __version__
from xtensor._pjrt import disk_cache, gpu_targets, hlo_text
from xtensor._pjrt.bindings import JAXLIB_VERSION
from xtensor._pjrt.cuda_install import TOOLKIT_FILES, find_install
from xtensor._pjrt.offline import compile_offline, require_compiler

_FILES = {
    "hlo": "*gpu_after_optimizations.txt",
    "buffers": "*buffer-assignment.txt",
    "thunks": "*.thunk_sequence.txt",
    "owners": "*.thunk_metadata.txt",
}
_THUNK = re.compile(r"\b(\d+): k(\w+) +\[[^\]]*\] ?(.*?)(?= +\d+: k|$)", re.MULTILINE)
_OWNER = re.compile(r'profile_annotation: "([^"]+)"\s+thunk_id: (\d+)')
_LAUNCH = re.compile(
    r"(?:kernel=)?([\w$]+).*?(?:grid|blocks): .(\d+, \d+, \d+).*?threads(?:/block)?: .(\d+, \d+, \d+)"
    r".*?(?:shared_memory: |shmem_bytes=)(\d+)"
)
_ALLOCATION = re.compile(r"^allocation (\d+): size (\d+).*\n((?: value: .*\n)*)", re.MULTILINE)
_VALUE = re.compile(r"<\d+ ([\w.-]+)(?:\{([\d,]*)\})?(?: \(phi\))? @\d+> \(size=(\d+),offset=(\d+)\)")
_WRAPPERS = {"Sequential", "AsyncStart", "AsyncDone", "DynamicSliceFusion", "DynamicSlice", "WaitForStreams"}


class Launch(NamedTuple):
    kernel: str
    grid: Any  # three integers
    block: Any
    shared_bytes: int


class Thunk(NamedTuple):
    """One step of the runtime: a kernel's launch, a copy, a library's call, a loop or a branch."""

    kind: str
    launch: Launch | None


class Slice(NamedTuple):
    allocation: int
    offset: int
    size: int


class LaunchSchedule:
    def __init__(self, dump: Mapping[str, Any]) -> None:
        self.module = hlo_text.HloModule(dump["hlo"])
        self.temp_bytes: int = dump["temp_bytes"]
        self.ptx: dict[str, str] = {
            name: text for text in dump["ptx"] for name in re.findall(r"\.entry ([\w$]+)", text)
        }
        self.allocation_sizes: dict[int, int] = {}
        # By an instruction's name and a path into its result.
        self.slices: dict[tuple[str, tuple[int, ...]], Slice] = {}
        for number, size, values in _ALLOCATION.findall(dump["buffers"]):
            self.allocation_sizes[int(number)] = int(size)
            for name, path, length, offset in _VALUE.findall(values):
                self.slices[name, tuple(hlo_text.integers(path))] = Slice(int(number), int(offset), int(length))
        owners = {int(number): name for name, number in _OWNER.findall(dump["owners"])}
        self.thunks: dict[str, list[Thunk]] = {}  # by the name of their instruction, without those that only wrap
        owner = ""
        for number, kind, description in _THUNK.findall(dump["thunks"]):
            owner = owners.get(int(number), owner)  # from 0.12, the thunk inside a sliced fusion has none of its own
            if kind not in _WRAPPERS:
                self.thunks.setdefault(owner, []).append(Thunk(kind, _launch(description)))


def _launch(description: str) -> Launch | None:
    found = _LAUNCH.match(description)
    return found and Launch(found[1], *(tuple(hlo_text.integers(found[n])) for n in (2, 3)), int(found[4]))  # type: ignore


def schedule_of(text: str, options: Mapping[str, object], target: str, cache_dir: Path | None = None) -> LaunchSchedule:
    """Compiles the StableHLO `text` for the architecture `target`, without a GPU."""
    require_compiler(target)
    card, flags = gpu_targets.target_config(target, 0), os.environ.get("XLA_FLAGS", "")
    key = disk_cache.key_of("dump", __version__, _compilers(), card, flags, repr(sorted(options.items())), text)
    if cache_dir is not None and (stored := disk_cache.read(cache_dir, key)) is not None:
        return LaunchSchedule(json.loads(zlib.decompress(stored)))
    dump = _dump(text, options, target)
    if cache_dir is not None:
        disk_cache.write(cache_dir, key, zlib.compress(json.dumps(dump).encode(), 1))
    return LaunchSchedule(dump)


@functools.cache
def _compilers() -> str:
    """Tells one plugin and toolkit from another. A system's toolkit has no package's version, so sizes stand in."""
    install = find_install()
    toolkit = install.toolkit()
    files = [toolkit / name for name in TOOLKIT_FILES] if toolkit else []
    sizes = [file.stat().st_size for file in files if file.exists()]
    return repr([JAXLIB_VERSION, install.major, install.version, sizes])


def _dump(text: str, options: Mapping[str, object], target: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="xtensor-dump-") as folder:
        dumping = {"xla_dump_to": folder, "xla_dump_emitter_re": "ptx", "xla_dump_large_constants": True}
        temp_bytes = compile_offline(text, {**options, **dumping}, target).memory().temp_bytes
        files = {part: "".join(map(Path.read_text, Path(folder).glob(name))) for part, name in _FILES.items()}
        return {
            **files,
            "temp_bytes": temp_bytes,
            "ptx": [path.read_text() for path in sorted(Path(folder).rglob("*.ptx"))] + _users_ptx(text),
        }


def _users_ptx(text: str) -> list[str]:
    """XLA hands these kernels to the driver as they are, and does not dump them."""
    escaped = re.findall(r'kernel_data = "([^"]*)"', text)
    return [urllib.parse.unquote(each.replace("\\", "%")) for each in escaped]
