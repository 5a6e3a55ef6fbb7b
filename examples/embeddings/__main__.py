"""Finds the lines of a text that are closest in meaning to a query, with several threads and one exported encoder."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import xtensor as xt

from ..language.commands import at_least
from ..language.finetune import read_text
from .model import load_encoder, load_tokenizer
from .serving import Service, export

LINES = [
    "The cat slept on the windowsill all afternoon.",
    "Interest rates rose for the third month in a row.",
    "Whisk the eggs, then fold in the flour.",
    "The train to the coast leaves at nine.",
    "A kitten is napping in the sun.",
    "The central bank wants to slow inflation, and says that it will act again if prices keep climbing next spring.",
    "Bake until golden.",
    "Our flight was delayed by fog.",
]
LINES_IN_A_REQUEST = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m examples.embeddings",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("query", nargs="?", default="Why is borrowing money getting more expensive?")
    parser.add_argument("--text", type=Path, help="a plain text file to search, in place of a few sentences")
    parser.add_argument("--encoding", help="of the text, if it is not Unicode")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="on Hugging Face, a folder, or random"
    )
    parser.add_argument(
        "--file", type=Path, help="the export, which is written if it is missing; named for the model by default"
    )
    parser.add_argument("--threads", type=at_least(1), default=4, help="that send requests")
    return parser.parse_args()


def search(args: argparse.Namespace) -> None:
    lines = (
        LINES
        if args.text is None
        else [line for line in read_text(args.text, args.encoding).splitlines() if line.strip()]
    )
    if not lines:
        raise ValueError(f"{args.text} has no lines to search.")
    file = args.file or Path(f"{Path(args.model).resolve().name}.xtr")
    if not file.exists():
        export(load_encoder(args.model), file)
        print(f"wrote {file}, {file.stat().st_size / 1e6:.1f} MB")
    service = Service(file, load_tokenizer(args.model))
    requests = [lines[start : start + LINES_IN_A_REQUEST] for start in range(0, len(lines), LINES_IN_A_REQUEST)]
    began = time.perf_counter()
    with ThreadPoolExecutor(args.threads) as threads:
        vectors = np.concatenate(list(threads.map(service.embed, requests)))
    print(
        f"{len(requests)} requests on {args.threads} threads took {time.perf_counter() - began:.1f} s, with compiling"
    )
    similarities = vectors @ service.embed([args.query])[0]
    for position in np.argsort(-similarities)[:3]:
        print(f"{similarities[position]:.3f}  {lines[position]}")


if __name__ == "__main__":
    try:
        search(parse_arguments())
    except (OSError, ValueError, xt.XtensorError) as error:
        raise SystemExit(f"error: {error}") from None
