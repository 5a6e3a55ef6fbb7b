"""Samples of the random number generator."""

from __future__ import annotations

import xtensor as xt
from xtensor._reference.samples.sample import Sample

SAMPLES = [Sample("threefry", lambda words: xt.random.split(xt.astype(words, xt.uint32), 3), ((2,),), "u")]
