"""Runs the examples in the docs, and checks the links and the API reference. See docs/internals/writing-docs.md."""

import doctest
import importlib
import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT

import xtensor as xt

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
GUIDES = [README, *sorted(DOCS.glob("guides/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
BLOCK = re.compile(
    r"^(<!-- The decimals depend on the machine. -->\n)?```(python|diff|console)\n(.*?)^```", re.MULTILINE | re.DOTALL
)
# A page whose examples hold such text needs what the mark stands for.
MARKS = {"cuda-sim": "cuda_compile", "from flax": "jax_libraries", "import torch": "torch"}


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def with_examples(pages):
    for page in pages:
        if code := "".join(body for _, _, body in BLOCK.findall(page.read_text())):
            marks = [getattr(pytest.mark, mark) for text, mark in MARKS.items() if text in code]
            yield pytest.param(page, id=name_of(page), marks=marks)


@pytest.mark.long
@pytest.mark.parametrize("page", list(with_examples(page for page in PAGES if page not in GUIDES)))
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    assert "xt" in runpy.run_path(str(script))


def write_file(folder, block):
    name, continued = re.match(r"# (\w+\.py)(, continued)?\n", block).groups()
    before = (folder / name).read_text() + "\n\n" if continued else ""
    (folder / name).write_text(before + block)


def change_file(folder, block):
    heading, *lines = block.splitlines(keepends=True)
    file = folder / heading.strip("# \n")
    old = "".join(line[1:] for line in lines if line[0] != "+")
    new = "".join(line[1:] for line in lines if line[0] != "-")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def output_of(command, folder):
    """Runs a command with this Python and this checkout, on the CPU and with none of the suite's settings."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XT_", "PYTEST_"))}
    environment |= {"XT_DEVICE": "cpu", "XT_CACHE_DIR": os.environ["XT_CACHE_DIR"], "PYTHONPATH": str(ROOT)}
    environment |= {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_xtensor"}
    words = shlex.split(command)
    while "=" in words[0]:
        name, value = words.pop(0).split("=")
        environment[name] = value
    arguments = words[1:] if words[0] == "python" else ["-m", *words]
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    # Libraries may log to stderr, so it counts only as the message of a failure.
    output = done.stdout + done.stderr if done.returncode and words[0] != "pytest" else done.stdout
    return output.replace(f"{folder}/", "")


def shows(shown, output, any_decimals=False):
    """Whether `shown` is `output`, but for the lines that `...` stands for and the time that pytest took."""
    varying = r"(?<=\d\.)\d+" if any_decimals else r"(?<= in )\d+\.\d+s.*"
    shown, output = re.sub(varying, "", shown), re.sub(varying, "", output)
    lines = [r"(.*\n)*" if line == "..." else re.escape(line) + "\n" for line in shown.splitlines()]
    return re.fullmatch("".join(lines), output) is not None


def test_a_wrong_output_is_noticed():
    assert shows("...\nloss 0.25\n", "a\nb\nloss 0.25\n")
    assert not shows("loss 0.25\n", "loss 0.26\n") and not shows("loss 0.25\n", "loss 0.25\nmore\n")
    assert shows("loss 0.25\n", "loss 0.26\n", any_decimals=True)
    assert not shows("loss 0.25\n", "loss 1.25\n", any_decimals=True)


@pytest.mark.long
@pytest.mark.parametrize("guide", list(with_examples(GUIDES)))
def test_a_guide_shows_its_real_output(guide, tmp_path):
    for any_decimals, language, block in BLOCK.findall(guide.read_text()):
        if language == "python":
            write_file(tmp_path, block)
        elif language == "diff":
            change_file(tmp_path, block)
        else:
            for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = step.partition("\n")
                output = output_of(command, tmp_path)
                assert shows(shown, output, bool(any_decimals)), f"$ {command}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    only_for_the_site = {"index.md", "changelog.md"}
    pages = {name_of(page) for page in [*DOCS.glob("*.md"), *GUIDES[1:]]} - only_for_the_site
    assert [page for page in sorted(pages) if f"(docs/{page}" not in README.read_text()] == []


def described(value):
    return bool((value.__doc__ or "").strip())


MODULES = ["xtensor", *(f"xtensor.{name}" for name in ("errors", "tree", *xt._SUBMODULES))]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.torch) if name == "xtensor.torch" else name for name in MODULES]
)
def test_every_public_name_is_in_the_reference_and_has_a_docstring(name):
    """This reads the reference's sources. `make docs` checks the same names in the site that it builds."""
    module = importlib.import_module(name)
    reference = "".join(page.read_text() for page in DOCS.glob("api/*.rst"))
    assert f".. automodule:: {name}\n" in reference
    values = " ".join(re.findall(r"^\.\. data::(.*?)\n\n", reference, re.MULTILINE | re.DOTALL)).split()
    for member in module.__all__:
        value = getattr(module, member)
        if inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value):
            assert described(value), f"{name}.{member} has no docstring"
        else:
            assert module is xt and member in values, f"add {name}.{member} to docs/api/values.rst"


def test_every_member_of_a_tensor_has_a_docstring():
    members = [name for name in dir(xt.Tensor) if not name.startswith("_")]
    assert [name for name in members if not described(getattr(xt.Tensor, name))] == []


PUBLIC = {name: getattr(xt, name) for name in xt.__all__} | {"tree.map": xt.tree.map}
has_example = lambda x: inspect.isfunction(x) and ">>>" in (x.__doc__ or "")
is_transform = lambda x: (
    callable(x) and "._transforms." in getattr(x, "__module__", "") and x is not xt.ShapeDtypeStruct
)


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if is_transform(x) or has_example(x)])
def test_the_example_in_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, {"xt": xt, "np": np}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
