"""`xtensor diff`."""

from __future__ import annotations

import argparse
import re
import zipfile
from xml.etree import ElementTree

from xtensor._base.files import replacing, user_path
from xtensor._cli.outcomes import Diff, Status, diff_paths
from xtensor._cli.page import page
from xtensor._cli.table import table
from xtensor._records.archive import SUFFIX
from xtensor._verdict.demands import to_demands

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _junit(diff: Diff) -> str:
    counts = {"tests": str(len(diff.outcomes)), "failures": str(len(diff.differences)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=" and ".join(side.label for side in diff.sides))
    properties = ElementTree.SubElement(suite, "properties")
    for name, side in zip("AB", diff.sides):
        ElementTree.SubElement(properties, "property", name=name, value=str(side))
    for outcome in diff.outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname=outcome.row, name=outcome.column)
        if outcome.status is Status.DIFFERS:
            ElementTree.SubElement(case, "failure", type=outcome.kind, message=outcome.summary).text = outcome.detail
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, encoding="unicode") + "\n"


def run(options: argparse.Namespace) -> int:
    demands = to_demands("--kinds", exact=options.exact, kinds=options.kinds)
    diff = diff_paths(options.a, options.b, options.common, demands)
    print(f"A: {diff.sides[0]}\nB: {diff.sides[1]}\n")
    if differences := diff.differences:
        header = ("op", "dtype") if diff.is_grid else ("function", "")
        rows = [(o.row, o.column * diff.is_grid, o.kind, o.elements, o.summary) for o in differences]
        print(table([(*header, "kind", "elements", "first difference"), *rows]), end="\n\n")
        for outcome in () if diff.is_grid else differences:
            print(outcome.detail, end="\n\n")
    print(f"The records {'differ' if differences else 'agree'}: {diff.tally}.")
    if differences:
        print("By kind: " + ", ".join(f"{count} {kind}" for kind, count in diff.by_kind.items()) + ".")
    for line in (*diff.sides[0].caveats, *diff.sides[1].caveats):
        print(line)
    for path, render in ((options.junit, _junit), (options.html, page)):
        if path is not None:
            if path.suffix == SUFFIX or zipfile.is_zipfile(user_path(path)):
                raise FileExistsError(
                    f"{path} is one of the records, or named like one. Write the report to another file."
                )
            with replacing(path) as draft:
                draft.write_text(_NOT_IN_XML.sub("\ufffd", render(diff)), encoding="utf-8")
    return 1 if differences else 0
