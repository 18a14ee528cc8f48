"""Tests that the manual's examples run, that it covers every public name, and that the README links to it."""

import re

import manual
import pytest
from interface import FIXTURES, FLAGS, INI_KEYS, MARKER_OPTIONS

import pytest_mpharness as mph
from pytest_mpharness import hookspecs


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
