"""A run of a function, written to a record and read back."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from xtensor._checks.sites import Site
from xtensor._records.archive import JsonObject, RecordPath, StoredArrays, write_record
from xtensor._sides.provenance import Provenance
from xtensor._verdict.demands import Demands, to_demands
from xtensor._verdict.elements import Digests
from xtensor._verdict.faults import Fault
from xtensor._verdict.run import Finding, Run, StepId, Survey, TurnIds

KIND = "function"


@dataclasses.dataclass
class RecordedRun(Run):
    stored: Survey

    def survey(self, peer: Run | None, only_non_finite: bool = False) -> Survey:
        return self.stored


def write_run(path: RecordPath, run: Run, demands: Demands) -> None:
    """Surveys `run` and stores it. The record's arrays are the table of steps, the outputs and the inputs."""
    survey = run.survey(None)
    # Many steps run in the same turns, so each tuple of turns is stored once, as a "place".
    places: dict[TurnIds, int] = {}
    rows = []
    for step, checksums in survey.steps.items():
        place = places.setdefault(step.turns, len(places))
        rows.append((step.site, place, checksums.bits, checksums.outcomes))
    table = np.array(rows, np.uint32).reshape(-1, 4).T  # by column, which compresses better
    fields = {
        "origin": vars(run.origin),
        "name": run.name,
        "fingerprint": run.fingerprint,
        "outputs": list(run.outputs),
        "sites": [vars(site) | {"reaches": f"{mask:x}"} for site, mask in zip(survey.sites, survey.reaches)],
        "rounded": f"{survey.rounded:x}",
        "places": list(places),
        "findings": [finding._asdict() | {"fault": dataclasses.asdict(finding.fault)} for finding in survey.findings],
        "gave_up": survey.unchecked is not None,
        "unchecked": survey.unchecked,
        "reordered": survey.reordered,
        "demands": demands._asdict(),
    }
    write_record(path, KIND, fields, [table, *run.outputs.values(), *run.inputs])


def read_run(fields: JsonObject, stored: StoredArrays) -> RecordedRun:
    arrays = stored.unpack()
    survey = _read_survey(fields, arrays[0])
    first_input = 1 + len(fields["outputs"])
    return RecordedRun(
        demands=to_demands("record", **fields.get("demands", {})),
        outputs=dict(zip(fields["outputs"], arrays[1:first_input], strict=True)),
        inputs=arrays[first_input:],
        origin=Provenance.from_json(fields["origin"]),
        name=str(fields["name"]),
        fingerprint=fields["fingerprint"],
        stored=survey,
    )


def _read_site(fields: JsonObject) -> Site:
    module = fields.get("module", "")  # the records of earlier releases have none
    return Site(fields["op"], fields["filename"], fields["lineno"], fields["text"], fields["backward"], module)


def _read_survey(fields: JsonObject, table: np.ndarray) -> Survey:
    sites = [_read_site(site) for site in fields["sites"]]

    def checked(site: int) -> int:
        """Raises `IndexError` for a site that the record lacks. A negative number counts from the end."""
        return range(len(sites))[site]

    def read_turns(pairs: Sequence[Sequence[int]]) -> TurnIds:
        return tuple((checked(site), int(number)) for site, number in pairs)

    places = [read_turns(pairs) for pairs in fields["places"]]
    steps = {}
    for site, place, bits, outcomes in table.T.tolist():
        steps[StepId(checked(site), places[place])] = Digests(bits, outcomes)

    findings = []
    for finding in fields["findings"]:
        step = StepId(checked(finding["step"][0]), read_turns(finding["step"][1]))
        findings.append(Finding(step, Fault.from_json(finding["fault"]), bool(finding["fused"])))
    if any(not finding.fused and finding.step not in steps for finding in findings):
        raise ValueError("a finding names no step")

    reaches = [int(site["reaches"], 16) for site in fields["sites"]]
    survey = Survey(sites, reaches, int(fields["rounded"], 16), steps, findings)
    if fields["gave_up"]:
        site, turns = fields.get("unchecked") or (-1, ())  # a record that does not say where stands for its last op
        survey.unchecked = StepId(checked(site), read_turns(turns))
    survey.reordered = bool(fields.get("reordered"))
    return survey
