"""Tests for ``--mp-timeline``."""

import json
import re

import pytest

from pytest_mpharness._model.timeline import timed_lines


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


@pytest.mark.parametrize("options", [[], ["-p", "xdist.plugin", "-n2"]], ids=["plain", "xdist"])
def test_the_page_has_the_failed_groups(project, options):
    source = """
        def test_expected(mp_context):
            with pytest.raises(mph.ProcessException):
                mp_context.start_processes(lambda rank: os.abort(), nprocs=1)

        @pytest.mark.mp
        def test_passes(): pass

        @pytest.mark.mp
        def test_fails(mp_world):
            print("</script><!-- before")
            mp_world.barrier("<b>meet</b>")
            os.write(2, b"after \\xff\\n")
            assert mp_world.rank == 0
            block()
    """
    result = project.run(source, "--mp-timeline=out/page.html", *options)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*timeline of 2 failed groups: *page.html*"])
    page = project.read("out/page.html")
    assert page.count("</script>") == 2
    assert not re.search(r"<b>|<!--|\b(src|href)=|https?:", page)

    failed, expected = data_of(page)["groups"]
    assert (failed["testFailed"], expected["testFailed"]) == (True, False)
    assert expected["ranks"][0]["ending"] == "was killed by SIGABRT"
    assert failed["firstFailure"]["rank"] == 1
    assert [rank["state"] for rank in failed["ranks"]] == ["stopped", "failed"]
    rank = failed["ranks"][1]
    assert [stage for _, _, stage in rank["stages"]] == ["load", "setup", "body", "teardown", "exit"]
    [(entered, left, call)] = rank["collectives"]
    [(before_at, before)] = rank["stdout"]
    [(after_at, after)] = rank["stderr"]
    assert (before, after) == ("</script><!-- before", "after \N{REPLACEMENT CHARACTER}")
    assert call.startswith("barrier('<b>meet</b>') at test_it.py:")
    assert before_at <= left <= after_at
    assert entered <= left


def test_a_run_without_failures_replaces_an_older_page(project):
    project.write("older", "page.html")
    project.run("def test_a(): pass", "--mp-timeline=page.html").assert_outcomes(passed=1)
    assert data_of(project.read("page.html"))["groups"] == []


def test_a_test_file_is_not_overwritten(project):
    result = project.run("def test_a(): pass", "--mp-timeline", "test_it.py")
    result.stderr.fnmatch_lines(["*--mp-timeline=test_it.py: give the path of the page to write*"])
    assert "def test_a" in project.read("test_it.py")


def test_a_line_has_the_time_at_which_it_began():
    lines = timed_lines(b"one\ntwo\r\nthree", 10, [(1.0, 14), (2.0, 15), (3.0, 19)], 9.0)
    assert lines == [(1.0, "one"), (2.0, "two"), (9.0, "three")]
