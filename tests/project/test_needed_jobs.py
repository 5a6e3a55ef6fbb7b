"""Which jobs CI runs for a change."""

import os
import re
import subprocess

import pytest
from support import ROOT

SCRIPT = ROOT / "ci" / "needed_jobs.sh"
EVERY_JOB = set(re.findall(r"^job_(\w+)\(\)", (ROOT / "ci" / "run.sh").read_text(), re.MULTILINE))
ALWAYS = {"lint", "oldest", "docs", "demo", "conformance"}


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def write(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("changed")


def commit(folder, name):
    write(folder, name)
    git(folder, "add", name)
    git(folder, "commit", "-m", name)


def needed(folder, *arguments, base=""):
    listed = subprocess.check_output([SCRIPT, *arguments], cwd=folder, env=os.environ | {"CI_BASE": base}, text=True)
    return set(listed.split())


@pytest.fixture
def project(tmp_path):
    git(tmp_path, "init", "project")
    commit(tmp_path / "project", "README.md")
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("name", "repeated"),
    [
        ("xtensor/nn/_layers.py", set()),
        ("lowering/passes/new.py", {"newest"}),
        ("xtensor/_pjrt/clients.py", {"newest", "others", "install"}),
        ("ci/gpu_check/steps.py", {"rehearsal"}),
        ("pyproject.toml", EVERY_JOB),
    ],
)
def test_a_job_runs_when_its_files_change(project, name, repeated):
    commit(project, name)
    assert needed(project) == ALWAYS | repeated


def test_every_commit_since_the_base_counts_and_so_does_a_new_file(project, tmp_path):
    git(tmp_path, "clone", "project", "clone")
    clone = tmp_path / "clone"
    commit(clone, "lowering/new.py")
    commit(clone, "docs/new.md")
    assert needed(clone) == needed(clone, base="HEAD~2") == ALWAYS | {"newest"}
    assert needed(clone, base="HEAD~1") == ALWAYS
    write(clone, "examples/new.py")
    assert needed(clone, base="HEAD~1") == ALWAYS | {"rehearsal"}


def test_everything_runs_if_it_is_asked_for_or_the_base_is_unknown(project):
    assert needed(project) == EVERY_JOB
    commit(project, "docs/new.md")
    assert needed(project, "--all") == needed(project, base="0" * 40) == EVERY_JOB


def test_each_listed_path_exists():
    lists = re.findall(r'^[A-Z_]+="(.*)"$|^if_changed \w+ (.*)$', SCRIPT.read_text(), re.MULTILINE)
    paths = [word for pair in lists for word in "".join(pair).split() if not word.startswith("$")]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
