"""Runs the peers in alternating processes, checks that their results agree, and prints their times over JAX's."""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from benchmarks import peers, report, worker
from benchmarks.workloads import WORKLOADS

FIRST_RESULT = {
    "xtensor": "import xtensor as xt; print(float((xt.ones(3) + 1)[0]))",
    "jax": "import jax.numpy as jnp; print(float((jnp.ones(3) + 1)[0]))",
    "torch": "import torch; print(float((torch.ones(3, device='{device}') + 1)[0]))",
}
# torch.compile takes minutes over the whole list, and the precision of products matters only where there are some.
LIMITED_TO = {
    "torch-compile": ("mlp", "transformer", "cnn", "embedding", "gpt2"),
    "jax-highest": ("mlp", "transformer", "lstm", "cnn"),
}

Measured = dict[str, dict[str, Any]]  # by peer: its values, its seconds in each turn, and its peak_bytes


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def time_import(peer: str, device: str) -> dict[str, Any] | None:
    if peer not in FIRST_RESULT:
        return None
    command, started = [sys.executable, "-c", FIRST_RESULT[peer].format(device=device)], time.perf_counter()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return {"seconds": [time.perf_counter() - started], "values": [float(printed)], "peak_bytes": None}


def is_timed_once(name: str) -> bool:
    return name == "import" or WORKLOADS[name].once


def measure(name: str, device: str, processes: dict[str, ProcessPoolExecutor], turns: int) -> Measured:
    def time_once(peer: str) -> dict[str, Any] | None:
        if name == "import":
            return time_import(peer, device)
        with new_process() as process:
            return process.submit(worker.prepare, peer, device, name).result()

    chosen = [peer for peer in processes if name in LIMITED_TO.get(peer, [name])]
    if is_timed_once(name):
        prepared = list(map(time_once, chosen))
    else:  # nothing is timed yet, so the peers compile side by side
        futures = [processes[peer].submit(worker.prepare, peer, device, name) for peer in chosen]
        prepared = [future.result() for future in futures]
    found = {peer: result for peer, result in zip(chosen, prepared) if result}
    check_agreement(name, found)
    for _ in range(0 if is_timed_once(name) else turns):
        for peer in random.sample(list(found), len(found)):
            found[peer]["seconds"].append(processes[peer].submit(worker.take_turn, name).result())
    return found


def check_agreement(name: str, found: Measured) -> None:
    expected = np.array(found["jax"]["values"])
    tolerance = (WORKLOADS[name].tolerance if name in WORKLOADS else 0) * np.abs(expected).max()
    for peer, result in found.items():
        if not np.abs(result["values"] - expected).max() <= tolerance:
            sys.exit(f"{peer} and jax disagree on {name}: {result['values']} and {expected.tolist()}")


def run(names: list[str], chosen: list[str], device: str, rounds: int, turns: int) -> Iterator[dict[str, Measured]]:
    """Gives all results so far after each workload."""
    results: dict[str, Measured] = {}
    with tqdm(total=rounds * len(names)) as progress:
        for number in range(rounds):
            with contextlib.ExitStack() as stack:
                processes = {peer: stack.enter_context(new_process()) for peer in chosen}
                for name in names:
                    progress.set_description(name)
                    if number == 0 and is_timed_once(name):  # the first process, before the second that is timed
                        measure(name, device, processes, turns)
                    found = measure(name, device, processes, turns)
                    for peer, earlier in results.get(name, {}).items():
                        found[peer]["seconds"][:0] = earlier["seconds"]
                    results[name] = found
                    progress.update()
                    yield results


def main() -> None:
    everything = ["import", *WORKLOADS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--peers", nargs="+", choices=peers.NAMES, help="JAX always runs")
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=5, help="how often the processes are started anew")
    parser.add_argument("--turns", type=int, default=12, help="of each peer at each workload, in a round")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--chart", type=Path, default=Path("build/benchmark.svg"))
    options = parser.parse_args()
    device = options.device
    chosen = list(dict.fromkeys([*(options.peers or peers.USUAL[device]), "jax"]))
    names = [name for name in options.only if name == "import" or device in WORKLOADS[name].devices]
    if not names:
        parser.error(f"none of these workloads runs on {device}")
    for path in (options.out, options.chart):
        path.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XT_CACHE_DIR=cache, XT_DEVICE=device, JAX_PLATFORMS=device)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers share the GPU's memory
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        for results in run(names, chosen, device, options.rounds, options.turns):
            summary = report.summarize(device, results)
            options.out.write_text(json.dumps(summary, indent=1) + "\n")  # a run that is stopped keeps its figures
    print(report.table(summary))
    report.draw(summary, options.chart)


if __name__ == "__main__":
    main()
