"""Tests that ``--help``, ``--markers`` and ``--fixtures`` describe everything that the plugin adds."""

import re

from interface import FIXTURES, FLAGS, INI_KEYS, MARKER_OPTIONS


def test_help_explains_each_flag_and_ini_key(project):
    text = " ".join(project.pytester.runpytest_subprocess("--help").outlines)
    for start in [*(f"{flag}(=[A-Z]+)?" for flag in FLAGS), *(rf"{key} \(string\):" for key in INI_KEYS)]:
        assert re.search(rf"{start} +[a-z]+ [a-zN]+", text), start


def test_the_markers_listing_names_each_option(project):
    [line] = [x for x in project.pytester.runpytest_subprocess("--markers").outlines if ".mark.mp(" in x]
    assert set(MARKER_OPTIONS) <= set(re.findall(r"\w+", line))


def test_the_fixtures_listing_explains_each_fixture(project):
    result = project.pytester.runpytest_subprocess("--fixtures")
    for name in FIXTURES:
        result.stdout.re_match_lines([rf"{name} .*plugin\.py", r"    [A-Z].{40}"], consecutive=True)
