"""Tests that the manual's examples run, that it covers every public name, and that the README links to it."""

import re
from pathlib import Path

import manual
import pytest
from interface import FIXTURES, FLAGS, INI_KEYS, MARKER_OPTIONS

import pytest_mpharness as mph
from pytest_mpharness import hookspecs

PACKAGE = Path(mph.__file__).parent


@pytest.mark.parametrize("page", manual.pages())
def test_manual_page_examples(page, project):
    manual.check(page, project)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/options.md", [*MARKER_OPTIONS, *FLAGS, *INI_KEYS]),
        (
            "reference/index.md",
            [*mph.__all__, *FIXTURES, *(x for x in vars(hookspecs) if x.startswith("pytest_"))],
        ),
        ("reference/launching.md", [name for name in dir(mph.ProcessGroup) if not name.startswith("_")]),
    ],
    ids=["options", "package", "group"],
)
def test_the_reference_has_every_name(page, names):
    text = (manual.CHECKOUT / "docs" / page).read_text("utf-8")
    assert set(names) - set(re.findall(r"`([\w-]+)", text)) == set()


def test_the_readme_links_to_every_page():
    links = re.findall(r"\]\((docs/[^)#]+)", (manual.CHECKOUT / "README.md").read_text("utf-8"))
    assert {manual.CHECKOUT / link for link in links} == set((manual.CHECKOUT / "docs").rglob("*.md"))


def modules_with_process_state():
    """Return the modules that assign to a global variable or register a fork hook."""
    sign = re.compile(r"^ +global \w|at_fork\(", re.MULTILINE)
    return {
        file.relative_to(PACKAGE).as_posix()
        for file in PACKAGE.rglob("*.py")
        if sign.search(file.read_text())
    }


def test_the_page_on_process_state_names_each_module_that_has_some():
    text = (manual.CHECKOUT / "docs/development/process-state.md").read_text("utf-8")
    modules = modules_with_process_state()
    assert len(modules) > 10
    assert modules - set(re.findall(r"`([\w/.]+)`", text)) == set()


@pytest.mark.parametrize("page", ["architecture", "contributing", "design-notes", "process-state"])
def test_the_paths_exist_in(page):
    text = (manual.CHECKOUT / f"docs/development/{page}.md").read_text("utf-8")
    paths = set(re.findall(r"`((?:_|tests/|docs/)[\w/-]*(?:/|\.py|\.md))`", text))
    assert len(paths) > 10
    assert {x for x in paths if not (PACKAGE / x).exists() and not (manual.CHECKOUT / x).exists()} == set()
