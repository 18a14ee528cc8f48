"""Where the fixtures of a rank test run."""


def test_wider_scopes_run_once_in_the_controller(project):
    project.run_all("""
        @pytest.fixture(scope="session")
        def cache(pytestconfig):  # the name of one of pytest's own
            note("up")
            yield {"pid": os.getpid()}
            note("down")

        @pytest.fixture(scope="module", autouse=True)
        def never_sent():
            return threading.Lock()

        @pytest.fixture
        def client(cache):
            return cache["pid"], os.getpid()

        @pytest.fixture(scope="session")
        def own(mp_rank):
            return os.getpid()

        def test_before(cache): pass

        @pytest.mark.mp
        def test_a(client, own):
            assert client[0] != client[1] == own == os.getpid()

        def test_after(cache):
            assert cache == {"pid": os.getpid()}
    """).assert_outcomes(passed=5)
    assert project.read("notes").split() == ["up", "down"]


def test_pytests_own_fixtures(project):
    project.run_all("""
        import logging

        @pytest.mark.mp
        def test_a(monkeypatch, capsys, caplog, tmp_path):
            monkeypatch.setattr(os, "getlogin", lambda: "patched")
            print(os.getlogin())
            logging.warning("noted")
            assert capsys.readouterr().out == "patched\\n" and "noted" in caplog.text
            note(tmp_path)
    """).assert_outcomes(passed=3)
    assert len(set(project.read("notes").split())) == 3  # one folder for both ranks


def test_a_fixtures_error_is_an_error_that_names_its_rank(project):
    result = project.run_all("""
        @pytest.fixture
        def early(mp_rank):
            assert mp_rank == 0, "early"

        @pytest.fixture
        def late(mp_rank):
            yield
            assert mp_rank == 0, "late"

        @pytest.mark.mp
        def test_setup(early): block()
        @pytest.mark.mp
        def test_teardown(late): pass
    """)
    result.assert_outcomes(passed=3, errors=6)
    result.stdout.fnmatch_lines(["ERROR * - rank 1: AssertionError: early", "ERROR * - rank 1: *: late"])


def test_a_teardown_error_leaves_no_peer_waiting(project):
    result = project.run("""
        @pytest.fixture
        def late(mp_rank):
            yield
            assert mp_rank == 0

        @pytest.mark.mp(timeout=None)
        def test_a(late, mp_rank):
            mp_rank or block()
    """)
    result.assert_outcomes(failed=1, errors=1)
    result.stdout.fnmatch_lines(["rank 0: stopped before the body's end, since a peer's teardown failed"])


def test_a_missing_fixture(project):
    result = project.run("@pytest.mark.mp(nprocs=1)\ndef test_a(nosuch): pass")
    result.stdout.fnmatch_lines(["ERROR * - rank 0: fixture 'nosuch' not found"])


def test_failed_and_stopped_ranks_tear_down(project):
    project.run_all("""
        @pytest.fixture
        def resource(mp_rank, tmp_path):
            yield tmp_path / "fifo"
            note(mp_rank)

        @pytest.mark.mp(kill_after=PATIENCE)
        def test_a(mp_rank, resource):
            import contextlib

            with contextlib.suppress(FileExistsError):
                os.mkfifo(resource)
            open(resource, "w" if mp_rank else "r").close()
            assert mp_rank == 0
            block()
    """).assert_outcomes(failed=3)
    assert sorted(project.read("notes").split()) == ["0"] * 3 + ["1"] * 3


def test_a_value_that_cannot_be_sent_names_its_fixture(project):
    result = project.run_all("""
        @pytest.fixture(scope="session")
        def engine():
            return threading.Lock()

        @pytest.mark.mp
        def test_a(engine): pass
    """)
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(
        ["fixture 'engine' (session scope, test_it.py:*) cannot be sent to spawn ranks*"]
    )


def test_setup_only_runs_no_body(project):
    source = """
        @pytest.fixture
        def own():
            note("set up")

        @pytest.mark.mp(nprocs=1)
        def test_a(own): note("body")
    """
    assert project.run_all(source, "--setup-only").ret == 0
    assert project.run_all(source, "--setup-plan").ret == 0
    assert project.read("notes").splitlines() == ["set up"] * 3
