"""Parses the command line. The exit status is 1 for a difference or a failed check, and 2 for an error."""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from lowering.ir.promotion import MODES
from xtensor._base.version import __version__
from xtensor.errors import XtensorError


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="xtensor", description="Checks an installation, and compares devices.")
    parser.add_argument("--version", action="version", version=f"xtensor {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    doctor = command("doctor", "show versions and devices, and why CUDA is unavailable if it is")
    doctor.add_argument("--require", choices=("cpu", "cuda"), help="exit with 1 unless this kind of device works")

    conformance = command(
        "conformance", "run every op over edge values on one device, and write a record; exit with 1 for a fault"
    )
    conformance.add_argument("--device", help="cpu, cuda, cuda:N, cuda-sim or reference (default: the default device)")
    conformance.add_argument("--fast-math", metavar="LIST", help="permissions, by commas, or true")
    conformance.add_argument("--reproducible", action="store_true", help="demand the one right answer of that mode")
    conformance.add_argument("--out", metavar="FILE", type=Path, required=True, help="where the record goes")
    conformance.add_argument("--only", metavar="NAME", action="append", default=[], help="run this row; repeatable")
    conformance.add_argument("--dtypes", metavar="LIST", type=_names, help="the dtypes to run, by commas")
    conformance.add_argument(
        "--largest", metavar="N", type=int, default=sys.maxsize, help="most elements of an operand"
    )

    diff = command("diff", "compare two records, or two folders of them; exit with 1 if they differ")
    diff.add_argument("a", metavar="A", type=Path)
    diff.add_argument("b", metavar="B", type=Path)
    diff.add_argument("--junit", metavar="FILE", type=Path, help="write a JUnit XML report")
    diff.add_argument("--html", metavar="FILE", type=Path, help="write one self-contained page")
    diff.add_argument("--common", action="store_true", help="leave out the work that only one side did")
    diff.add_argument("--exact", action="store_true", help="demand equal bits")
    diff.add_argument("--kinds", metavar="LIST", type=_names, help="the kinds of difference that count, as in nan,inf")

    promotion = command("promotion", "print the result dtype of every pair of dtypes")
    promotion.add_argument("mode", nargs="?", choices=MODES, help="default: the current mode")
    promotion.add_argument("--csv", action="store_true", help="print CSV, with full dtype names")

    cache = command("cache", "show or clear the cache of compiled programs")
    cache.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return importlib.import_module(f"xtensor._cli.{options.command}").run(options)
    except (XtensorError, OSError) as error:
        message = error.args[0] if isinstance(error, XtensorError) else error
        print(f"xtensor {options.command}: {message}", file=sys.stderr)
        return 2
    except Exception:  # Python's own status would be 1, which says that two records differ
        traceback.print_exc()
        return 2
    except KeyboardInterrupt:
        return 130
