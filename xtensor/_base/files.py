"""The writer of users' files, which replaces one all at once or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def user_path(path: Any) -> Path:
    return Path(os.fsdecode(path)).expanduser()


def require_replaceable(path: Path) -> None:
    """A rename would replace a file whatever its own permissions say."""
    if path.exists() and not path.is_file():
        raise OSError("it is not a regular file")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise OSError("it is read-only")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which becomes `path` if the block succeeds."""
    path = Path(os.path.realpath(user_path(path)))
    require_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:48]}.partial-"
    _remove_abandoned(path.parent, prefix)
    # The draft has a folder to itself, because safetensors puts a temporary file of its own beside it.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder, _opened(folder) as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        draft = Path(folder, "draft")
        draft.touch()
        mode = (path if path.exists() else draft).stat().st_mode
        yield draft
        draft.chmod(mode)
        with _opened(draft) as written:
            os.fsync(written)
        draft.replace(path)
    with _opened(path.parent) as parent:
        os.fsync(parent)


@contextlib.contextmanager
def _opened(path: Path | str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A writer locks its folder before it makes its draft, so an unlocked draft is that of a killed process."""
    for draft in list(parent.glob(f"{glob.escape(prefix)}*/draft")):
        with contextlib.suppress(OSError), _opened(draft.parent) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(draft.parent)
