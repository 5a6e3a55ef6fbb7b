"""`make gpu-check`, which CI also rehearses whole, and the Makefile's choice of CUDA."""

import json
import os
import subprocess

import pytest
from support import ROOT

from ci.gpu_check import DEFAULT, Step, run_steps, steps


def test_the_default_steps_end_within_8_minutes():
    assert sum(steps("cuda", False, "1/1")[name].seconds for name in DEFAULT) <= 480


def test_a_step_that_fails_or_hangs_does_not_stop_the_next(tmp_path):
    chosen = [
        Step(60, {"fails": "echo why; exit 3"}),
        Step(1, {"hangs": "echo so far; sleep 600 & wait"}),
        Step(60, {"last": 'cp "$OUT/summary.json" "$OUT/meanwhile.json"'}),
    ]
    assert not run_steps(chosen, tmp_path, {}, {**os.environ, "OUT": str(tmp_path)})

    def statuses(name):
        return [job["status"] for job in json.loads((tmp_path / name).read_text())["jobs"].values()]

    assert statuses("summary.json") == ["failed", "timed out", "passed"]
    assert statuses("meanwhile.json") == ["failed", "timed out", "cut off"]
    assert (tmp_path / "hangs.log").read_text() == "so far\n"


def test_the_docs_name_each_card_that_has_a_record_and_no_other():
    section = (ROOT / "docs" / "devices.md").read_text().partition("## What has run on a GPU")[2].partition("\n## ")[0]
    cards = [json.loads(path.read_text())["hardware"] for path in ROOT.glob("ci/records/*/summary.json")]
    assert all(card in section for card in cards)
    assert ("No record of a GPU is committed" in section) == (not cards)


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ("610.12, 9.0", ",cuda13"),
        ("570.1, 9.0", ",cuda12"),
        ("580.6, 9.0\n580.6, 7.0", ",cuda12"),
        ("470.2, 8.0", ""),
        ("No devices were found", ""),
    ],
)
def test_make_installs_the_cuda_that_the_driver_and_cards_can_run(cards, extra, tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    plan = subprocess.check_output(
        ["make", "-n", "demo", f"VENV={tmp_path}/venv"], cwd=ROOT, env=environment, text=True
    )
    assert f'".[demo{extra}]"' in plan
