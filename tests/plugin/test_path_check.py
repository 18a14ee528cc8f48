"""Tests for the warning about a fixture that gives each rank a different path."""


def test_paths_that_differ_between_ranks_by_default_give_a_warning(project):
    result = project.run_all("""
        import tempfile

        class FileLock:
            def __init__(self, path):
                self._context = threading.local()
                self._context.path = str(path / "not yet" / "file")

        @pytest.fixture
        def folder(tmp_path): return tempfile.mkdtemp(dir=tmp_path)
        @pytest.fixture
        def passed_on(folder): return os.path.join(folder, "file")
        @pytest.fixture
        def lock(tmp_path): return FileLock(tmp_path / str(os.getpid()))

        @pytest.mark.mp
        def test_a(passed_on, lock): pass

        @mph.per_rank
        @pytest.fixture
        def meant(tmp_path): return tempfile.mkdtemp(dir=tmp_path)
        @pytest.fixture
        def by_rank(tmp_path, mp_rank): return tmp_path / str(mp_rank)
        @pytest.fixture
        def same(tmp_path): return tmp_path / "lock"
        @pytest.fixture
        def route(): return f"/users/{os.getpid()}"

        @pytest.mark.mp
        def test_quiet(meant, by_rank, same, route): pass
    """)
    result.assert_outcomes(passed=6, warnings=6)
    advice = "different paths: /* in rank 0, /* in rank 1. Put @*.shared * @*.per_rank*"
    result.stdout.fnmatch_lines([f"*fixture 'folder' *{advice}", f"*fixture 'lock' *{advice}"] * 3)


def test_the_search_for_paths_touches_no_mock_and_no_lazy_object(project):
    project.run("""
        from unittest import mock

        class Lazy:
            @property
            def __dict__(self): raise RuntimeError("woken")

        @pytest.fixture
        def exists():
            with mock.patch("os.path.exists") as exists, mock.patch("os.stat") as stat:
                yield exists, stat

        @pytest.fixture
        def values(exists): return "/etc/app.conf", Lazy(), mock.MagicMock()

        @pytest.mark.mp
        def test_a(exists, values):
            assert [each.mock_calls for each in (*exists, values[2])] == [[]] * 3
    """).assert_outcomes(passed=1)
