"""`xtensor diff`."""

from __future__ import annotations

import argparse
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from xtensor._base.files import replacing, user_path
from xtensor._cli.entries import Diff, Status, diff_paths
from xtensor._cli.page import page
from xtensor._cli.table import table
from xtensor._records.archive import SUFFIX
from xtensor._verdict.demands import to_demands

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _junit(diff: Diff) -> str:
    counts = {"tests": str(len(diff.entries)), "failures": str(len(diff.differences)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    title = " and ".join(side.label for side in diff.sides)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=title)
    properties = ElementTree.SubElement(suite, "properties")
    for name, side in zip("AB", diff.sides):
        ElementTree.SubElement(properties, "property", name=name, value=str(side))
    for entry in diff.entries:
        case = ElementTree.SubElement(suite, "testcase", classname=entry.row, name=entry.column)
        if entry.status is Status.DIFFERS:
            failure = ElementTree.SubElement(case, "failure", type=entry.kind, message=entry.summary)
            failure.text = entry.detail
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def _print_differences(diff: Diff) -> None:
    header = ("op", "dtype") if diff.is_grid else ("function", "")
    rows = [(*header, "kind", "elements", "first difference")]
    for entry in diff.differences:
        column = entry.column if diff.is_grid else ""
        rows.append((entry.row, column, entry.kind, entry.elements, entry.summary))
    print(table(rows), end="\n\n")
    if not diff.is_grid:
        for entry in diff.differences:
            print(entry.detail, end="\n\n")


def _write_report(path: Path, text: str) -> None:
    if path.suffix == SUFFIX or zipfile.is_zipfile(user_path(path)):
        raise FileExistsError(f"{path} is one of the records, or named like one. Write the report to another file.")
    with replacing(path) as draft:
        draft.write_text(_NOT_IN_XML.sub("\ufffd", text), encoding="utf-8")


def run(options: argparse.Namespace) -> int:
    demands = to_demands("--kinds", exact=options.exact, kinds=options.kinds)
    diff = diff_paths(options.a, options.b, options.common, demands)
    print(f"A: {diff.sides[0]}\nB: {diff.sides[1]}\n")
    if diff.differences:
        _print_differences(diff)
        print(f"The records differ: {diff.tally}.")
        counts = ", ".join(f"{count} {kind}" for kind, count in diff.by_kind.items())
        print(f"By kind: {counts}.")
    else:
        print(f"The records agree: {diff.tally}.")
    for side in diff.sides:
        for line in side.caveats:
            print(line)
    if options.junit is not None:
        _write_report(options.junit, _junit(diff))
    if options.html is not None:
        _write_report(options.html, page(diff))
    return 1 if diff.differences else 0
