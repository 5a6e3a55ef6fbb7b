"""Sphinx's settings for the site. `make docs` builds it, and internals/writing-docs.md says how to add a page."""

import importlib
import re
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.ext.autodoc.mock import mock
from sphinx.util import logging

import xtensor as xt

ROOT = Path(__file__).parents[1]

project = html_title = "xtensor"
release = xt.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]

myst_heading_anchors = 4  # the anchors that GitHub gives to headings
default_role = "code"  # docstrings mark code with single backticks, as Markdown does
smartquotes = False  # it would turn the two hyphens of an option into a dash

autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_typehints = "none"  # most arguments are annotated as Any
autodoc_preserve_defaults = True
autodoc_mock_imports = ["torch"]
toc_object_entries_show_parents = "hide"

html_theme = "furo"  # it uses the reader's own fonts, and makes no outside requests
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False


def read_root_pages(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the README the home page and the changelog a page, and points their links at the site."""
    if page == "index":
        source[0] = _moved_into_docs("README.md") + source[0][source[0].index("\n```{toctree}") :]
    elif page == "changelog":
        source[0] = _moved_into_docs("CHANGELOG.md")
    else:
        source[0] = source[0].replace("../README.md", "index.md")


def _moved_into_docs(name: str) -> str:
    text = (ROOT / name).read_text()
    for target, new_target in {"docs/": "", "CHANGELOG.md": "changelog.md", "LICENSE": "../LICENSE"}.items():
        text = text.replace(f"]({target}", f"]({new_target}")
    return text


def end_code_spans(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """reStructuredText needs an escaped space between a code span and a letter, as in a plural."""
    spans = re.compile(r"(`[^`]+`)(\w?)")
    text = spans.sub(lambda span: rf"{span[1]}\ {span[2]}" if span[2] else span[1], "\n".join(lines))
    lines[:] = text.split("\n")


def check_the_reference(app: Sphinx, environment: BuildEnvironment) -> None:
    """Fails the build if a public name has no entry."""
    entries = environment.domains["py"].objects
    for name in ("xtensor", "xtensor.errors", "xtensor.tree", *(f"xtensor.{name}" for name in xt._SUBMODULES)):
        with mock(autodoc_mock_imports):
            members = importlib.import_module(name).__all__
        for member in [name, *(f"{name}.{member}" for member in members)]:
            if member not in entries:
                logging.getLogger(__name__).warning("%s is missing from the API reference", member)


def setup(app: Sphinx) -> None:
    app.connect("source-read", read_root_pages)
    app.connect("autodoc-process-docstring", end_code_spans)
    app.connect("env-check-consistency", check_the_reference)
