"""Tests for the ``log_dir`` option, which saves each rank's complete output and a manifest."""

import contextlib
import json
import os
from datetime import datetime, timedelta, timezone

import pytest
from support import block

import pytest_mpharness as mph

forked = pytest.mark.mp(start_method="fork")


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


@forked
def test_the_format(mp_context, tmp_path, request):
    line = """echo out; echo err >&2; echo '{"message": "no"}' > $MP_ERROR_FILE; exit 3"""
    group = mp_context.launch(mph.Role("../a b", ["sh", "-c", line]), log_dir=tmp_path)
    with pytest.raises(mph.ProcessExitedException, match=f"The logs are in {group.log_dir}"):
        group.join()
    assert group.log_dir == tmp_path / f"tests_api_test_log_dir_py_test_the_format-{group.id}"
    written = manifest(group.log_dir)
    [rank] = written.pop("ranks")
    times = [
        datetime.fromisoformat(each.pop(key))
        for key in ("started_at", "ended_at")
        for each in (written, rank)
    ]
    assert times == sorted(times)
    assert abs(datetime.now(timezone.utc) - times[0]) < timedelta(minutes=5)
    assert written == {
        "format_version": 1,
        "test": request.node.nodeid,
        "group": group.id,
        "state": "failed",
        "start_method": "fork",
    }
    assert rank == {
        "rank": 0,
        "role": "../a b",
        "replica": 0,
        "pid": group[0].pid,
        "host": None,
        "outcome": {"kind": "exited", "exit_code": 3, "signal_name": None, "error": "no"},
        "files": {"stdout": "rank-0-a_b/stdout.log", "stderr": "rank-0-a_b/stderr.log"},
    }
    assert [(group.log_dir / file).read_text() for file in rank["files"].values()] == ["out\n", "err\n"]
    assert sorted(os.listdir(group.log_dir)) == ["manifest.json", "rank-0-a_b"]


@forked
@pytest.mark.parametrize(
    ("end", "state", "kind"), [("cancel", "cancelled", "stopped"), ("wait", "failed", "timed_out")]
)
def test_the_manifest_is_written_last_and_the_output_is_complete(mp_context, tmp_path, end, state, kind):
    def work(rank):
        print("x" * 3 * 10**6)
        print("up")
        block()

    group = mp_context.start_processes(work, nprocs=1, join=False, log_dir=tmp_path)
    group.wait_for_output("^up$")
    assert not (group.log_dir / "manifest.json").exists()
    if end == "wait":
        group._group.time_out(1)
    getattr(group, end)()
    written = manifest(group.log_dir)
    assert (written["state"], written["ranks"][0]["outcome"]["kind"]) == (state, kind)
    assert (group.log_dir / "rank-0/stdout.log").stat().st_size == 3 * 10**6 + 4


def test_a_failed_launch_and_each_pool_run_get_their_own_folder(tmp_path):
    with contextlib.suppress(mph.ProcessStartException):
        mph.launch(mph.Role("a", ["true"], ready="never"), log_dir=tmp_path / "launch")
    [folder] = (tmp_path / "launch").iterdir()
    assert manifest(folder)["state"] == "failed"
    with mph.RankPool(1, start_method="fork", log_dir=tmp_path / "pool") as pool:
        pool.run(print, "one")
        pool.run(print, "two")
    assert sorted(file.read_text() for file in tmp_path.glob("pool/*/rank-0/stdout.log")) == [
        "",
        "",
        "0 one\n",
        "0 two\n",
    ]


def test_a_log_dir_that_cannot_be_created_fails_the_launch():
    with pytest.raises(mph.ProcessStartException, match=r"log_dir='/dev/null/x': .*Not a directory"):
        mph.start_processes(abs, log_dir="/dev/null/x")
    assert mph.start_processes(abs, start_method="fork").log_dir is None


def test_ini_key_and_flag_give_each_group_a_folder_across_runs(project):
    project.pytester.makeini("[pytest]\nmp_log_dir = logs\nmp_start_methods = fork")
    project.write("""
        @mph.shared
        @pytest.fixture(autouse=True)
        def elsewhere(monkeypatch, tmp_path): monkeypatch.chdir(tmp_path)

        @pytest.mark.mp
        @pytest.mark.parametrize("name", ["../../out", "/" + "x" * 300])
        def test_a(name, mp_rank):
            print("said", mp_rank)
            assert name[0] == "/"
    """)
    result = project.run(None, "-pxdist", "-n2")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"The logs are in {project.path}/logs/test_it_py_test_a_out-fork-*"])
    project.run(None, "--mp-log-dir=./logs")
    folders = list((project.path / "logs").iterdir())
    assert sorted(manifest(folder)["state"] for folder in folders) == ["failed"] * 2 + ["succeeded"] * 2
    passed = next(folder for folder in folders if manifest(folder)["state"] == "succeeded")
    assert (passed / "rank-1/stdout.log").read_text() == "said 1\n"
