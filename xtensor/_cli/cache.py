"""`xtensor cache`."""

from __future__ import annotations

import argparse

from xtensor import _pjrt
from xtensor._core.config import config


def summary() -> str:
    if config.cache_dir is None:
        return "off, since XT_CACHE_DIR is empty"
    count, size = _pjrt.cache_usage(config.cache_dir)
    return f"{count} programs, {size / 1e6:.1f} MB, in {config.cache_dir}"


def run(options: argparse.Namespace) -> int:
    before = summary()
    if options.action == "clear" and config.cache_dir is not None:
        _pjrt.clear_cache(config.cache_dir)
        print(f"Removed {before}")
    else:
        print(f"Cache: {before}")
    return 0
