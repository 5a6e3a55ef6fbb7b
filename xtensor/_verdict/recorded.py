"""A run of a function, written to a record and read back."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from xtensor._checks.sites import Site
from xtensor._records.archive import StoredArrays, write_record
from xtensor._sides.side import Provenance
from xtensor._verdict.demands import Demands, to_demands
from xtensor._verdict.judge import Fault
from xtensor._verdict.run import Finding, Run, Survey, Turns

KIND = "function"


@dataclasses.dataclass
class RecordedRun(Run):
    stored: Survey

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        return self.stored


def write_run(path: Any, run: Run, demands: Demands) -> None:
    survey = run.survey(None)
    places = {turns: n for n, turns in enumerate(dict.fromkeys(turns for _, turns in survey.steps))}
    rows = [(site, places[turns], *found) for (site, turns), found in survey.steps.items()]
    fields = {
        "origin": vars(run.origin),
        "name": run.name,
        "fingerprint": run.fingerprint,
        "outputs": list(run.outputs),
        "sites": [vars(site) | {"reaches": f"{bits:x}"} for site, bits in zip(survey.sites, survey.reaches)],
        "rounded": f"{survey.rounded:x}",
        "places": list(places),
        "findings": [finding._asdict() | {"fault": dataclasses.asdict(finding.fault)} for finding in survey.findings],
        "gave_up": survey.unchecked is not None,
        "unchecked": survey.unchecked,
        "reordered": survey.reordered,
        "demands": demands._asdict(),
    }
    steps = np.array(rows, np.uint32).reshape(-1, 4).T  # by column, which compresses better
    write_record(path, KIND, fields, [steps, *run.outputs.values(), *run.inputs])


def _read_site(fields: Any) -> Site:
    module = fields.get("module", "")  # released records have none
    return Site(fields["op"], fields["filename"], fields["lineno"], fields["text"], fields["backward"], module)


def read_run(fields: Any, stored: StoredArrays) -> RecordedRun:
    arrays = stored.unpack()
    sites = [_read_site(site) for site in fields["sites"]]
    known = range(len(sites))  # indexing it refuses a site that the record lacks

    def turns_of(pairs: Any) -> Turns:
        return tuple((known[site], int(number)) for site, number in pairs)

    places = [turns_of(pairs) for pairs in fields["places"]]
    steps = {(known[site], places[place]): (bits, outcome) for site, place, bits, outcome in arrays[0].T.tolist()}
    findings = [
        Finding((known[f["step"][0]], turns_of(f["step"][1])), Fault.from_json(f["fault"]), bool(f["fused"]))
        for f in fields["findings"]
    ]
    if any(not finding.fused and finding.step not in steps for finding in findings):
        raise ValueError("a finding names no step")
    reaches = [int(site["reaches"], 16) for site in fields["sites"]]
    survey = Survey(sites, reaches, int(fields["rounded"], 16), steps, findings)
    if fields["gave_up"]:
        site, turns = fields.get("unchecked") or (-1, ())
        survey.unchecked = known[site], turns_of(turns)
    survey.reordered = bool(fields.get("reordered"))
    demands = to_demands("record", **fields.get("demands", {}))
    count = len(fields["outputs"])
    outputs = dict(zip(fields["outputs"], arrays[1 : count + 1], strict=True))
    origin, inputs = Provenance.from_json(fields["origin"]), arrays[count + 1 :]
    return RecordedRun(origin, str(fields["name"]), fields["fingerprint"], inputs, outputs, demands, survey)
