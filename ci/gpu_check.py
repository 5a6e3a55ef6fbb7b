"""Gathers evidence from a GPU, the most valuable first. It installs nothing and needs no network.

A rented machine can be cut off at any time, so each step writes its log and its results as it goes.
"""

from __future__ import annotations

import argparse
import contextlib
import datetime
import json
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[1]
DEFAULT = ("build", "doctor", "demo", "conformance", "tests", "bench", "examples")

# A record is written when its grid ends, so several small grids leave more than one large one if they are cut off.
GRIDS = {
    "float32": "--dtypes float32",
    "bfloat16": "--dtypes bfloat16",
    "integers": "--dtypes bool,uint8,int32 --largest 10000",
    "floats": "--dtypes float16,float64 --largest 10000",
    "complex": "--dtypes complex64,complex128 --largest 10000",
}


class Step(NamedTuple):
    seconds: float
    jobs: dict[str, str]  # shell commands by name, which run side by side


def steps(device: str, small: bool, part: str) -> dict[str, Step]:
    """In the commands, `python` is this interpreter, `$OUT` the output folder and `$SCRATCH` an empty one."""

    def sized(full: str, rehearsal: str) -> str:
        return rehearsal if small else full

    def grid(options: str, record: str) -> str:
        return f"python -m xtensor conformance {options} {sized('', '--only add --only sum')} --out {record}"

    def grid_against_cpu(name: str) -> str:
        cpu, record = f'"$SCRATCH/{name}.xtr"', f'"$OUT/conformance-{name}.xtr"'
        both = f"{grid(GRIDS[name], cpu)} --device cpu 2>/dev/null & {grid(GRIDS[name], record)}; wait"
        return f"{both}; python -m xtensor diff {cpu} {record}"

    pytest = f"python -m pytest -q -p no:cacheprovider -n {sized('auto', '0')} --maxprocesses 16 --dist worksteal"
    pytest += " --name-failures"
    gpt2 = '--model "${GPT2:-random}"'
    work = sized("mlp transformer lstm cnn embedding op call gpt2", "op")
    peers = sized("xtensor xtensor-fast jax-highest torch", "xtensor")
    other = "reference" if device == "cpu" else device
    known = {
        "build": Step(40, {"build": "python setup.py --quiet build_ext --inplace"}),
        "doctor": Step(20, {"doctor": f"python -m xtensor doctor --require {device}"}),
        "demo": Step(20, {"demo": "python examples/digits.py"}),
        "conformance": Step(
            120,
            {
                **{f"grid-{name}": grid_against_cpu(name) for name in GRIDS},
                "grid-reproducible": grid("--reproducible --dtypes float32 --largest 300", '"$OUT/reproducible.xtr"'),
                **{
                    f"{model}-step": f'python -m examples.compare_steps {model} {other} --json "$OUT/{model}-step.json"'
                    for model in sized("digits gpt2", "digits").split()
                },
            },
        ),
        "tests": Step(
            60,
            {
                "tests": f"{pytest} tests/gpu tests/numerics/test_cases.py {sized('', '-k nan')}",
                "digest": "python tests/reproducible/training.py",
            },
        ),
        "bench": Step(
            170,
            {
                "bench": f"python -m benchmarks --device {device} --only {work} --peers {peers} --rounds 1 "
                '--out "$OUT/benchmark.json" --chart "$SCRATCH/benchmark.svg" $BENCH_ARGS'
            },
        ),
        "reproducible": Step(
            300, {"reproducible": f"python -m benchmarks.reproducible {sized('mlp transformer lstm cnn', 'mlp')}"}
        ),
        "examples": Step(
            50,
            {
                "cnn": f"python examples/digits_cnn.py {sized('', '--epochs 1')}",
                "gpt2-check": f"python -m examples.gpt2 check {gpt2}",
                "gpt2-generate": f"python -m examples.gpt2 generate {gpt2}",
                "gpt2-finetune": f"python -m examples.gpt2 finetune README.md {gpt2} --bfloat16 "
                f'--steps {sized("30", "1")} --out "$SCRATCH/tuned"',
            },
        ),
        "suite": Step(
            540,
            {
                f"suite-{part.replace('/', '-of-')}": f'{pytest} -m "not cuda_compile" --timeout 200 --part {part} '
                f"{sized('', 'tests/core/test_float0.py')} $PYTEST_ARGS"
            },
        ),
    }
    untimed = ("doctor", "demo", "conformance", "tests", "examples")
    at_once = {name: command for step in untimed for name, command in known[step].jobs.items()}
    # CI holds the records against the CPU later, so here the cores go to the GPU's compiler.
    at_once |= {f"grid-{name}": grid(options, f'"$OUT/conformance-{name}.xtr"') for name, options in GRIDS.items()}
    return known | {"quick": Step(180, at_once)}


def run_job(command: str, seconds: float, log: Path, environment: dict[str, str]) -> dict[str, Any]:
    began = time.monotonic()
    script = f'python() {{ {shlex.quote(sys.executable)} "$@"; }}; {command}'
    with log.open("w") as file:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, "env": environment}
        process = subprocess.Popen(["bash", "-c", script], cwd=ROOT, start_new_session=True, **options)
    try:
        status = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
    with contextlib.suppress(ProcessLookupError):  # a process that is left would hold the GPU's memory
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    last = [line for line in log.read_text(errors="replace").splitlines() if line.strip()][-1:]
    shown = re.sub(r"(?<![\w/])/[\w./-]+", "...", "".join(last))  # a summary is committed, and a path is private
    return {"status": status, "seconds": round(time.monotonic() - began, 1), "last_line": shown}


def run_steps(chosen: list[Step], out: Path, about: dict[str, Any], environment: dict[str, str]) -> bool:
    """Adds each job to summary.json, which may hold those of earlier runs. True if all of them passed."""
    out.mkdir(parents=True, exist_ok=True)
    summary = out / "summary.json"
    jobs = json.loads(summary.read_text())["jobs"] if summary.exists() else {}

    def note(name: str, result: dict[str, Any]) -> None:
        jobs[name] = result | {"date": str(datetime.date.today())}
        summary.with_suffix(".tmp").write_text(json.dumps({"version": 1, **about, "jobs": jobs}, indent=1) + "\n")
        summary.with_suffix(".tmp").replace(summary)

    for step in chosen:
        with ThreadPoolExecutor(len(step.jobs)) as pool:
            running = {}
            for name, command in step.jobs.items():
                note(name, {"status": "cut off"})
                running[pool.submit(run_job, command, step.seconds, out / f"{name}.log", environment)] = name
            for future in as_completed(running):
                note(name := running[future], result := future.result())
                print(f"{name}: {result['status']} in {result['seconds']} s. {result['last_line']}", flush=True)
    return all(jobs[name]["status"] == "passed" for step in chosen for name in step.jobs)


def card_and_driver() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).splitlines()[0].split(", ")
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"nvidia-smi found no GPU ({error}). Without one, rehearse with --device cpu --small.")


def part_of_suite(text: str) -> str:
    if not (found := re.fullmatch(r"(\d+)/(\d+)", text)) or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError("give the part and the number of parts, as in 2/3")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", nargs="*", default=DEFAULT, help=f"some of {', '.join(DEFAULT)}; quick; reproducible; or suite"
    )
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT"), help="default: $OUT, or ci/records/CARD")
    parser.add_argument("--part", type=part_of_suite, default="1/1", help="of the suite, as in 2/3")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses this script")
    parser.add_argument("--small", action="store_true", help="do little of each step")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each time limit")
    options = parser.parse_args()
    known = steps(options.device, options.small, options.part)
    if unknown := set(options.steps) - set(known):
        parser.error(f"there is no step {', '.join(unknown)}; the steps are {', '.join(known)}")
    hardware, driver = card_and_driver() if options.device == "cuda" else ("CPU rehearsal", None)
    folder = ROOT / ("ci/records" if driver else "build") / re.sub(r"\W+", "-", hardware).lower()
    out = (options.out or folder).resolve()
    versions = {"jaxlib": metadata.version("jaxlib"), "python": platform.python_version(), "driver": driver}
    with tempfile.TemporaryDirectory() as scratch:
        environment = {"XT_CACHE_DIR": str(ROOT / ".cache" / "executables"), **os.environ}
        environment |= {"OUT": str(out), "SCRATCH": scratch, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        environment |= {"XT_DEVICE": options.device, "REQUIRE_MARKS": "gpu" if driver else ""}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share the GPU
        chosen = [Step(known[name].seconds * options.patience, known[name].jobs) for name in options.steps]
        passed = run_steps(chosen, out, {"hardware": hardware, "versions": versions}, environment)
    print(f"{'Passed' if passed else 'Failed'} on {hardware}. The logs and results are in {out}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
