"""`xtensor conformance`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterable
from pathlib import Path

from tqdm import tqdm

from lowering.fast_math import REPRODUCIBLE_POLICY, Policy
from xtensor._base.files import user_path
from xtensor._cli.table import table
from xtensor._compare.choice import side_for
from xtensor._conformance.cell import Cell
from xtensor._conformance.recorded import Conformance, write_conformance
from xtensor._conformance.suite import DTYPES, grid, run_grid, without_reproducible_form
from xtensor._core.operands import parse_dtype
from xtensor._core.settings import parse_setting
from xtensor._core.state import local
from xtensor._records.archive import require_writable
from xtensor._sides.side import CompiledSide, Side
from xtensor._verdict.report import example_text
from xtensor.errors import ArgumentError

_SECONDS_BETWEEN_DRAFTS = 5


def _recorded(cells: Iterable[Cell], side: Side, out: Path) -> list[Cell]:
    """Writes the record. A run that is cut off leaves the cells that it had in a partial record beside it."""
    partial = out.with_name(f"{out.stem}.partial{out.suffix}")
    done: list[Cell] = []
    written = time.monotonic()
    for cell in cells:
        done.append(cell)
        if time.monotonic() - written >= _SECONDS_BETWEEN_DRAFTS:
            write_conformance(partial, Conformance(side.origin(), done))
            written = time.monotonic()
    write_conformance(out, Conformance(side.origin(), done))
    partial.unlink(missing_ok=True)
    return done


def _chosen_policy(options: argparse.Namespace) -> Policy:
    policy = local.state.settings.policy
    if options.fast_math is not None:
        policy = parse_setting("fast_math", options.fast_math, "--fast-math")
        if options.device == "reference" and repr(policy):
            raise ArgumentError("The reference has no fast math. Leave out --fast-math, or choose a device.")
    if options.reproducible or local.state.settings.reproducible:
        return REPRODUCIBLE_POLICY
    return policy


def _print_failures(cells: list[Cell]) -> None:
    rows = []
    for cell in cells:
        if cell.error:
            first_line = cell.error.partition("\n")[0]
            rows.append((cell.name, cell.dtype, "error", first_line))
    for cell in cells:
        for op, fault in cell.faults:
            rows.append((cell.name, cell.dtype, fault.kind, f"{op}: {example_text(fault.examples[0])}"))
    if rows:
        print(f"\n{table([('op', 'dtype', 'kind', 'first difference'), *rows])}\n")
    failed = {(name, dtype) for name, dtype, *_ in rows}
    print(f"{len(failed) or 'No'} cells are outside their bounds.")


def run(options: argparse.Namespace) -> int:
    policy = _chosen_policy(options)
    side = side_for(options.device, policy)
    chosen = list(dict.fromkeys(parse_dtype(name, "--dtypes") for name in options.dtypes or DTYPES))
    cells = grid(options.only, chosen, options.largest)
    if not cells or set(options.only) - {sample.name for sample, _ in cells}:
        names = ", ".join(dict.fromkeys(repr(sample.name) for sample, _ in grid((), chosen)))
        raise ArgumentError(f"--only and --dtypes name a row that does not exist. For these dtypes there are: {names}.")
    require_writable(options.out)
    if policy.reproducible and (refused := without_reproducible_form(cells)):
        print(f"These have no reproducible form, and are left out: {', '.join(refused)}.")
        cells = [(sample, dtype) for sample, dtype in cells if sample.name not in refused]
    progress = tqdm(run_grid(cells, side, policy), side.label, len(cells), unit="cell", mininterval=1)
    results = _recorded(progress, side, user_path(options.out))
    print(f"Wrote {options.out}: {len(results)} cells, {options.out.stat().st_size / 1e3:.0f} kB, on {side.origin()}")
    for line in side.origin().caveats:
        print(line)
    _print_failures(results)
    has_fast_math = isinstance(side, CompiledSide) and policy.on(side.backend)  # which permits faults
    failed = any(cell.error or (cell.faults and not has_fast_math) for cell in results)
    return 1 if failed else 0
