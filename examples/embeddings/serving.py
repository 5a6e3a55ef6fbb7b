"""Exports the encoder once, and answers requests from that file alone."""

from collections import defaultdict
from pathlib import Path

import numpy as np

import xtensor as xt

from ..language.tokenizer import Tokenizer
from .model import Encoder

VARYING = {"ids": ("batch", "length")}
BUCKETS = {"batch": (1, 2, 4, 8), "length": (16, 64, 256)}


def export(encoder: Encoder, path: Path) -> None:
    def encode(ids: xt.Tensor) -> xt.Tensor:
        return encoder(ids)

    xt.export(encode, xt.ShapeDtypeStruct((1, 16), xt.int32), path=path, varying=VARYING, buckets=BUCKETS)


class Service:
    """Any number of threads may call `embed` at once."""

    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self.program = xt.load_program(path)
        self.tokenizer = tokenizer
        self.most_rows = self.program.buckets["batch"][-1]
        self.most_tokens = self.program.buckets["length"][-1]

    def tokenize(self, text: str) -> list[int]:
        """A text that is too long keeps its start, and the token that marks its end."""
        ids = self.tokenizer.encode(text) or [0]
        return ids if len(ids) <= self.most_tokens else [*ids[: self.most_tokens - 1], ids[-1]]

    def embed(self, texts: list[str]) -> np.ndarray:
        """A unit vector for each text. Texts with the same number of tokens go through the model together."""
        rows = list(map(self.tokenize, texts))
        by_length = defaultdict(list)
        for position, ids in enumerate(rows):
            by_length[len(ids)].append(position)
        vectors = np.empty((len(texts), self.program.signature.results.shape[1]), np.float32)
        for positions in by_length.values():
            for start in range(0, len(positions), self.most_rows):
                batch = positions[start : start + self.most_rows]
                vectors[batch] = self.program(np.array([rows[position] for position in batch], np.int32))
        return vectors
