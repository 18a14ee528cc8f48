"""Tests that a search finds each bug of the corpus and passes its twin. ``tox -e explore`` runs them."""

import importlib
import re
from pathlib import Path

import pytest
from project import manual

pytestmark = pytest.mark.thorough
HERE = Path(__file__).parent


def expected_reports(name):
    """Return the pattern that the report of each of a corpus's tests must contain."""
    return {
        function_name: mark.args[0]
        for function_name, function in vars(importlib.import_module(name)).items()
        if function_name.startswith("test_")
        for mark in function.pytestmark
        if mark.name == "finds"
    }


def run_corpus(project, name, *args):
    source = (HERE / f"{name}.py").read_text()
    (project.path / "test_it.py").write_text(source)
    return project.run(None, "-o", "markers=finds", "--tb=native", "-W", "error", *args)


@pytest.fixture(params=["corpus", "libraries"])
def name(request):
    if request.param == "libraries":
        pytest.importorskip("tinydb", reason="needs the pinned libraries: tox -e explore")
    return request.param


def test_each_bug_is_found_and_replayed(project, name):
    result = run_corpus(project, name, "-k", "bug")
    parts = re.split(r"^_+ (?:\w+ )*(test_\w+)\[.* _+$", result.stdout.str(), flags=re.MULTILINE)
    reports = dict(zip(parts[1::2], parts[2::2], strict=True))
    patterns = expected_reports(name)
    assert set(reports) == set(patterns)
    for test, pattern in patterns.items():
        assert re.search(pattern, reports[test]), reports[test]
        assert "replayed 3 of 3" in reports[test], reports[test]


def test_each_twin_passes(project, name):
    result = run_corpus(project, name, "-k", "fixed", "--mp-explore-runs=30")
    result.assert_outcomes(passed=len(expected_reports(name)))


@pytest.mark.parametrize("page", manual.pages(extra="filelock"))
def test_manual_page_examples(page, project):
    pytest.importorskip("tinydb", reason="needs the pinned libraries: tox -e explore")
    manual.check(page, project)
