"""The table and the chart of a benchmark run."""

from __future__ import annotations

import functools
import os
import platform
import statistics
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload

_IMPORT = Workload("Import to first result", lambda _: None, 0.8)
_COLOURS = {"xtensor": "#1f6feb", "xtensor-fast": "#8bb9fe", "torch": "#ee8a4c", "torch-compile": "#b45514"}


@functools.cache
def hardware(device: str) -> str:
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.run(query, check=True, capture_output=True, text=True).stdout.splitlines()[0]
    described = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    names = [line.partition(": ")[2] for line in described if line.startswith("model name")]
    return f"{(names or [platform.machine()])[0]}, {os.cpu_count()} cores"


def _ratio(ours: dict, theirs: dict) -> list[float]:
    """The median and the quartiles, over pairs of times from the same turn."""
    return np.percentile(np.divide(ours["seconds"], theirs["seconds"]), [50, 25, 75]).round(3).tolist()


def summarize(device: str, results: dict[str, dict[str, dict]]) -> dict[str, Any]:
    rows = []
    for name, by_peer in results.items():
        workload = WORKLOADS.get(name, _IMPORT)
        peers = {
            peer: {
                "seconds": statistics.median(found["seconds"]),
                "ratio": _ratio(found, by_peer["jax"]),
                "peak_bytes": found["peak_bytes"],
            }
            for peer, found in by_peer.items()
        }
        if "jax-highest" in by_peer and "xtensor" in by_peer:
            peers["xtensor"]["ratio_at_equal_precision"] = _ratio(by_peer["xtensor"], by_peer["jax-highest"])
        target = workload.target if device == "cpu" else None
        rows.append({"work": workload.title, "target": target, "tokens": workload.tokens, "peers": peers})
    libraries = {peer.partition("-")[0] for row in rows for peer in row["peers"]} & {"torch"} | {"jaxlib"}
    versions = {name: metadata.version(name) for name in sorted(libraries)} | {"python": platform.python_version()}
    return {"version": 1, "hardware": hardware(device), "versions": versions, "rows": rows}


def _duration(seconds: float) -> str:
    scale, unit = next(pair for pair in ((1, "s"), (1e-3, "ms"), (0, "µs")) if seconds >= pair[0])
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def _others(summary: dict[str, Any]) -> list[str]:
    return [peer for peer in _COLOURS if any(peer in row["peers"] for row in summary["rows"])]


def _caption(summary: dict[str, Any]) -> str:
    return f"{summary['hardware']}; " + ", ".join(f"{name} {version}" for name, version in summary["versions"].items())


def _cells(row: dict[str, Any], others: list[str]) -> dict[str, str]:
    peers = row["peers"]
    ours = peers.get("xtensor", {})

    def spread(ratio: list[float] | None) -> str:
        return "{:.2f} ({:.2f}-{:.2f})".format(*ratio) if ratio else ""

    def throughput(peer: str) -> str:
        return f", {row['tokens'] / peers[peer]['seconds']:,.0f} tokens/s" if row["tokens"] else ""

    return {
        "Work": row["work"],
        "JAX": _duration(peers["jax"]["seconds"]) + throughput("jax"),
        **{peer: spread(peers[peer]["ratio"]) + throughput(peer) if peer in peers else "" for peer in others},
        "xtensor over JAX without TF32": spread(ours.get("ratio_at_equal_precision")),
        "Target": f"{row['target']}{', missed' * (ours['ratio'][0] > row['target'])}" if ours and row["target"] else "",
        "Memory": f"{ours['peak_bytes'] / peers['jax']['peak_bytes']:.2f}" if ours.get("peak_bytes") else "",
    }


def table(summary: dict[str, Any]) -> str:
    """Markdown, without the columns that would be empty."""
    rows = [_cells(row, _others(summary)) for row in summary["rows"]]
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] * len(columns), *[[row[name] for name in columns] for row in rows]]
    return "\n".join([_caption(summary), "", *[f"| {' | '.join(line)} |" for line in lines]])


def draw(summary: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows, others = summary["rows"], _others(summary)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "xtensor", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.13 * len(rows) * max(len(others), 2)), layout="constrained")
    height, limit = 0.8 / max(len(others), 1), 2.0
    for offset, peer in enumerate(others):
        found = [
            (n + offset * height, row["peers"][peer]["ratio"][0]) for n, row in enumerate(rows) if peer in row["peers"]
        ]
        bars = axes.barh(
            [y for y, _ in found], [min(x, limit) for _, x in found], height, label=peer, color=_COLOURS[peer]
        )
        axes.bar_label(bars, [f"{x:.2f}" for _, x in found], padding=2, fontsize=7)
    axes.axvline(1, color="#555", linewidth=1, label="JAX")
    axes.set_yticks([n + 0.4 - height / 2 for n in range(len(rows))], [row["work"] for row in rows])
    axes.set(xlim=(0, limit * 1.08), ylim=(len(rows) - 0.1, -0.4), xlabel="Time over JAX's (shorter is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    figure.supxlabel(_caption(summary), fontsize=8)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
