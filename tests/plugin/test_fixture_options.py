"""Tests for choosing where a fixture runs: with a decorator, on the marker, or in the ini file."""

import pytest

import pytest_mpharness as mph


def test_a_shared_fixture_gives_all_ranks_one_queue_and_one_lock(project):
    project.run_all("""
        @pytest.fixture
        def needed_by_both():
            return os.getpid()

        @pytest.fixture
        def needed_by_the_controller():
            assert in_controller()

        @mph.shared
        @pytest.fixture
        def meeting(mp_context, needed_by_both, needed_by_the_controller):
            assert needed_by_both == os.getpid()
            queue = mp_context.SimpleQueue()
            yield queue, mp_context.Barrier(2)
            note(sorted([queue.get(), queue.get()]))

        @pytest.mark.mp
        def test_a(mp_rank, meeting, needed_by_both):
            assert needed_by_both == os.getpid()
            queue, barrier = meeting
            barrier.wait()
            queue.put(mp_rank)
    """).assert_outcomes(passed=3)
    assert project.read("notes").splitlines() == ["[0, 1]"] * 3


def test_a_launch_in_a_shared_fixture_does_not_inherit_the_tests_expectation(project):
    project.run("""
        @mph.shared
        @pytest.fixture
        def squares(mp_context):
            return mp_context.start_processes(lambda rank: rank**2).results

        @pytest.mark.mp(expect=mph.Exits(1), driver=False)
        def test_a(squares):
            sys.exit(sum(squares))
    """).assert_outcomes(passed=1)


def test_fixtures_that_depend_on_a_per_rank_fixture_run_per_rank(project):
    project.run_all("""
        @mph.per_rank
        @pytest.fixture(scope="session")
        def engine():
            yield os.getpid(), threading.Lock()
            note("controller" if in_controller() else "rank")

        @pytest.fixture(scope="module")
        def connection(engine):
            return engine

        def test_plain(connection): pass

        @pytest.mark.mp
        def test_a(connection):
            assert connection[0] == os.getpid()
    """).assert_outcomes(passed=4)
    assert project.read("notes").split() == ["rank"] * 6 + ["controller"]


PLACEMENTS = """
    @pytest.fixture
    def narrow(): return in_controller()
    @pytest.fixture(scope="session")
    def wide(): return in_controller()
    @mph.per_rank
    @pytest.fixture
    def decorated(): return in_controller()

    @pytest.mark.mp(nprocs=1, {})
    def test_a(narrow, wide, decorated):
        note((narrow, wide, decorated))
"""


@pytest.mark.parametrize(
    ("marker", "ini", "in_controller"),
    [
        ("", "", (False, True, False)),
        ("shared=['narrow'], per_rank=['wide']", "", (True, False, False)),
        ("shared='narrow, decorated'", "", (True, True, True)),
        ("", "mp_shared_fixtures = narrow decorated\nmp_per_rank_fixtures =\n  wide", (True, False, False)),
        ("per_rank=['narrow']", "mp_shared_fixtures = narrow", (False, True, False)),
        ("shared=[]", "mp_shared_fixtures = narrow\nmp_per_rank_fixtures = wide", (False, False, False)),
    ],
)
def test_placement_precedence_is_marker_then_decorator_then_ini_file(project, marker, ini, in_controller):
    project.write(f"[pytest]\n{ini}", "pytest.ini")
    project.run_all(PLACEMENTS.format(marker)).assert_outcomes(passed=3)
    assert project.read("notes").splitlines() == [str(in_controller)] * 3


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("shared=['narow']", "*shared lists 'narow', which is not a fixture. Did you mean 'narrow'?"),
        ("shared=[narrow]", "*shared=*: give a list of fixture names, as text."),
        ("shared=['wide'], per_rank=['wide']", "*fixture 'wide' is listed as shared and as per rank*"),
        ("perrank=['wide']", "*unknown option perrank=*Did you mean 'per_rank'?"),
    ],
)
def test_a_wrong_list_on_the_marker(project, marker, message):
    result = project.run(PLACEMENTS.format(marker))
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines([message])


def test_a_wrong_list_in_the_ini_file(project):
    result = project.run(PLACEMENTS.format(""), "-o", "mp_shared_fixtures=narow of_another_folder")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*mp_shared_fixtures lists 'narow', * Did you mean 'narrow'?"])
    result = project.run(None, "-o", "mp_shared_fixtures=wide", "-o", "mp_per_rank_fixtures=wide")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*fixture 'wide' is listed as shared and as per rank*"])


def test_misused_decorators_are_rejected():
    with pytest.raises(TypeError, match="both @shared and @per_rank"):
        mph.shared(mph.per_rank(pytest.fixture(lambda: None)))
    with pytest.raises(TypeError, match="takes no arguments"):
        mph.shared("lock")


def test_a_shared_fixture_cannot_need_a_per_rank_one(project):
    result = project.run("""
        @mph.per_rank
        @pytest.fixture
        def device(): pass
        @pytest.fixture
        def model(device): pass
        @mph.shared
        @pytest.fixture
        def weights(model): pass
        @mph.shared
        @pytest.fixture
        def shard(mp_rank): pass

        @pytest.mark.mp
        def test_a(weights): pass
        @pytest.mark.mp
        def test_b(shard): pass
    """)
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(
        ["fixture 'weights' * is shared, * needs 'device', *", "*'shard' * needs 'mp_rank'*"]
    )


def test_a_marker_added_by_a_shared_fixture_applies_in_the_ranks(project):
    project.run_all("""
        @mph.shared
        @pytest.fixture
        def known(request): request.applymarker(pytest.mark.xfail(raises=KeyError))

        @pytest.mark.mp
        def test_a(known): {}[1]
    """).assert_outcomes(xfailed=3)
