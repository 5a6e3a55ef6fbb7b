"""A small call of every op. `xtensor conformance` runs these, and so do the tests of derivatives, of batching, of
the reference and of compiling for CUDA."""

from xtensor._reference.samples import arrays, control, elementary, exact, linalg, neural, random, structural

_FAMILIES = (arrays, control, elementary, exact, linalg, neural, random, structural)
SAMPLES = tuple(sample for family in _FAMILIES for sample in family.SAMPLES)
