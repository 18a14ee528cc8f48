"""Tests for ``--setup-show``, ``--setup-only`` and ``--setup-plan`` with rank tests."""

SHOWN = """
    @pytest.fixture(scope="session")
    def server(): pass

    @pytest.fixture
    def client(server):
        note("set up")

    @pytest.mark.mp
    def test_a(client, capfd):
        assert capfd.readouterr().out == ""
        note("body")
"""


def test_setup_show_prints_where_each_fixture_runs(project, method):
    result = project.run(SHOWN, "--setup-show", f"--mp-start-methods={method}")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        [
            "SETUP    S server [[]controller]",
            "        SETUP    F client (fixtures used: server) [[]ranks 0-1]",
            "        SETUP    F capfd [[]ranks 0-1]",
            "        test_it.py::test_a*",
            "        TEARDOWN F capfd [[]ranks 0-1]",
            "        TEARDOWN F client [[]ranks 0-1]",
            "TEARDOWN S server",
        ],
        consecutive=True,
    )


def test_setup_only_runs_no_body_and_setup_plan_no_fixture(project):
    project.run_all(SHOWN, "--setup-only").stdout.fnmatch_lines(["*SETUP    F client * [[]ranks 0-1]"] * 3)
    project.run_all(SHOWN, "--setup-plan").stdout.fnmatch_lines(["*SETUP    F client * [[]each rank]"] * 3)
    assert project.read("notes").splitlines() == ["set up"] * 6


def test_setup_only_reports_a_fixture_that_hangs(project):
    source = """
        @pytest.fixture
        def stuck(): block()

        @pytest.mark.mp(timeout=0.2)
        def test_a(stuck): pass
    """
    project.run(source, "--setup-only").assert_outcomes(errors=1)
