"""A small call of every op. `xtensor conformance` runs these, and so do the tests of derivatives, of batching, of
the reference and of compiling for CUDA. Each module here lists its family in `SAMPLES`."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from xtensor._compare.samples.sample import Sample


@functools.cache
def all_samples() -> tuple[Sample, ...]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return tuple(sample for module in modules for sample in getattr(module, "SAMPLES", ()))
