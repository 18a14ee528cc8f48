"""Tests that a wrong launcher or host is named, with the launcher's output, and leaves nothing behind."""

import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

import pytest_mpharness as mph
from pytest_mpharness._controller.launchers import placement
from pytest_mpharness._model.options import parse_setting
from pytest_mpharness._protocol.launcher_messages import AgentInfo


def shell(script):
    return ["sh", "-c", f"echo its own words; {script}", "sh"]


def failure_of(launcher, **options):
    """Launch a function that would succeed, and return the message with which the launch fails."""
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(mph.ProcessStartException) as raised:
        mph.start_processes(abs, launcher=launcher, **{"nprocs": 2, "timeout": 60, **options})
    left = set(psutil.Process().children(recursive=True)) - before
    assert [process for process in left if "resource_tracker" not in str(process.cmdline())] == []
    return str(raised.value)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("exit 7", "exited with code 7 when none of 2 processes had reached the controller"),
        ("true", "exited with code 0 when none of 2"),
        ('PMI_RANK=0 PMI_SIZE=1 "$@"', "too few processes: 1, where nprocs is 2"),
        ('PMI_RANK=0 PMI_SIZE=3 "$@"', "too many processes: 3, where nprocs is 2"),
        ('"$@" & "$@" & wait; "$@"', "too many processes: 3, where nprocs is 2"),
        ('export PMI_RANK=0; "$@" & "$@" & wait', "the numbers 0, 0, and not 0 to 1"),
        ('"$@" & "$@" & wait; exit 5', "exited with code 5 after all ranks had succeeded"),
        ('env -i "$@"', "the variable MP_LAUNCH_SECRET is not set"),
        ('MP_LAUNCH_SECRET=x OMPI_MP_LAUNCH_SECRET=x "$@"', "has another secret"),
        ('"$@" & "$1" /gone/agent_script.py; wait', "could not start one of its processes"),
        ("env | grep LAUNCH_SECRET", "\nMP_LAUNCH_SECRET=<secret>"),
    ],
)
def test_a_wrong_launcher_is_named_with_its_output(script, expected):
    message = failure_of(shell(script))
    assert expected in message
    assert "Its output ends:\nits own words" in message


def test_a_launcher_that_is_missing():
    assert "the launcher 'no-such-engine' cannot be run: No such file" in failure_of(["no-such-engine"])


def test_a_relative_path_starts_at_the_projects_folder(pytestconfig, tmp_path):
    assert f"'{pytestconfig.rootpath}/no/engine' cannot be run" in failure_of(["./no/engine"], cwd=tmp_path)


def test_a_launcher_that_starts_nothing_ends_at_the_timeout():
    message = failure_of(shell("trap 'echo $((6 * 7)) complaints' TERM; sleep 600"), timeout=0.5)
    assert "42 complaints" not in message
    assert "has started none of 2 processes within the timeout of 0.5 s" in message
    assert "scheduler's queue" in message


def test_the_wait_in_a_queue_is_not_part_of_the_timeout(project):
    result = project.run("""
        @pytest.mark.mp(timeout=5)
        def test_it(mp_context):
            launcher = ["sh", "-c", 'sleep 5.1; exec "$@"', "sh"]
            group = mp_context.start_processes(abs, nprocs=1, launcher=launcher, timeout=60, join=False)
            group.cancel()
    """)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["- sh has taken more than 2 s to start * as it does in a scheduler's queue*"]
    )


def test_a_host_with_another_version_of_the_package(tmp_path):
    package = Path(mph.__file__).parent
    shutil.copytree(package, tmp_path / package.name)
    with open(tmp_path / package.name / "plugin.py", "a") as file:
        file.write("# This is a later version.\n")
    script = f'"$1" "$2" "{tmp_path}${{3#{package.parent}}}" "$4" "$5"'
    assert "has another version of pytest-mpharness" in failure_of(shell(script), nprocs=1)


def agent(host="a", address="10.0.0.1", pid=2, python="cpython 3.12", relay="10.0.0.1", **environ):
    return AgentInfo(host, address, relay, pid, python, 0, "/tmp", environ)


def test_a_host_with_another_python():
    with pytest.raises(ValueError, match=r"the host a has another Python: cpython 3\.12, where .* 3\.13"):
        placement.check_software(agent(), "cpython 3.13", 0)


def test_ranks_follow_the_numbers_of_the_innermost_engine():
    agents = [agent(PMI_RANK=number, SLURM_PROCID="0") for number in ("2", "0", "1")]
    assert placement.in_rank_order(agents) == [1, 2, 0]


def test_without_numbers_a_host_gets_consecutive_ranks():
    assert placement.in_rank_order([agent("b"), agent("a"), agent("b", pid=3), agent("a", pid=3)]) == [
        1,
        3,
        0,
        2,
    ]


def test_a_rank_beside_pytest_gets_an_address_that_other_hosts_can_reach():
    agents = [agent(address="127.0.0.1", relay="127.0.1.1"), agent("b", "10.0.0.2")]
    assert [each.address for each in placement.with_public_addresses(agents)] == ["10.0.0.1", "10.0.0.2"]
    assert placement.with_public_addresses(agents[:1]) == agents[:1]


def test_hosts_with_one_name_are_told_apart():
    agents = [agent("a"), agent("a", "10.0.0.2"), agent("a"), agent("b", "10.0.0.3")]
    assert placement.places(agents) == [
        ("a at 10.0.0.1", 0, 2, 0, 3),
        ("a at 10.0.0.2", 0, 1, 1, 3),
        ("a at 10.0.0.1", 1, 2, 0, 3),
        ("b", 0, 1, 2, 3),
    ]


@pytest.mark.parametrize(
    ("raw", "command"),
    [
        ("mpiexec", ("mpiexec", "-n", "${nprocs}")),
        ('"mpiexec"', ("mpiexec", "-n", "${nprocs}")),
        ("None", None),
        ("run -n ${nprocs}\n--name 'a b'", ("run", "-n", "${nprocs}", "--name", "a b")),
        ('"run -n 2"', ("run", "-n", "2")),
        ('["run", "a b"]', ("run", "a b")),
        (["run", "$HOME; a"], ("run", "$HOME; a")),
        ("./run.sh", ("./run.sh",)),
    ],
)
def test_the_forms_of_the_setting(raw, command):
    assert parse_setting("launcher", raw, "here") == command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"launcher": "mpirun"}, r'no such launcher.*a list such as \["mpirun"'),
        ({"launcher": []}, "that is not a launcher"),
        ({"launcher": ["mpiexec", "-n", 2]}, "each argument must be text. Use '2'"),
        ({"launcher": "srun", "explore": "orders"}, "explore cannot be combined with launcher"),
        ({"launcher": "srun", "cpus": "auto"}, "cpus cannot be combined with launcher"),
        ({"launcher": "srun", "gpus": 1}, "gpus cannot be combined with launcher"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mph.start_processes(abs, **options)


def test_roles_and_executors_have_only_local_ranks(project):
    result = project.run(
        """
        def test_it(mp_context):
            role = mph.Role("one", abs)
            mp_context.launch(role).join()
            with pytest.raises(ValueError, match="Use a rank test or start_processes"):
                mp_context.launch(role, launcher="srun")
            with pytest.raises(ValueError, match="Use a rank test or start_processes"):
                mp_context.executor(launcher="srun")
            with pytest.raises(mph.ProcessStartException, match="--mp-listen=192.0.2.1: .* cannot listen"):
                mp_context.start_processes(abs)

        def test_unmarked(): pass
        """,
        *("--mp-launcher=false --flag", "--mp-listen=192.0.2.1", "--mp-isolate", "--mp-start-methods=fork"),
    )
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["mpharness: *, launcher=false, listen=192.0.2.1, isolate"])


def test_an_engine_beside_python_is_found_without_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    launcher = [Path(sys.executable).name, "-c", "import sys; print('found in', sys.prefix)"]
    if shutil.which(launcher[0]):
        pytest.skip("the system has a program of that name")
    assert f"found in {sys.prefix}" in failure_of(launcher)
