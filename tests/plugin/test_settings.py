"""Tests for reading settings from the command line and the ini file."""

import pytest

from pytest_mpharness._plugin.settings import SETTINGS

pytest_9 = pytest.mark.skipif(pytest.version_tuple < (9,), reason="[tool.pytest] came with pytest 9")


def settings(pytester, *args):
    return pytester.parseconfigure("-p", "no:asyncio", *args).stash[SETTINGS]


@pytest.mark.parametrize(
    ("text", "methods"),
    [
        ("all", ("fork", "spawn", "forkserver")),
        ("Spawn FORK", ("spawn", "fork")),
        ("fork, spawn,fork,", ("fork", "spawn")),
        ("spawn,ALL", ("spawn", "fork", "forkserver")),
    ],
)
def test_the_start_method_list_accepts_any_case_separator_and_duplicates(pytester, text, methods):
    assert settings(pytester, f"--mp-start-methods={text}").methods == methods


FORM = "mp_start_methods = {}\nmp_nprocs = {}\nmp_timeout = {}\nmp_kill_after = {}\nmp_preload = {}"
INI = FORM.format("\n  fork\n  spawn", 3, 0, ".5", "No")
TYPED = FORM.format(["fork", "spawn"], 3, 0, 0.5, "false")
TEXT = FORM.format("'fork,spawn'", "'3'", "'0'", "'.5'", "'no'")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytest.ini", f"[pytest]\n{INI}"),
        ("tox.ini", f"[pytest]\n{INI}"),
        ("pytest.ini", f"[pytest]\n{TYPED}"),
        ("pytest.ini", f"[pytest]\n{TEXT}"),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TYPED}"),
        ("pyproject.toml", f"[tool.pytest.ini_options]\n{TEXT}"),
        pytest.param("pyproject.toml", f"[tool.pytest]\n{TYPED}", marks=pytest_9),
        pytest.param("pyproject.toml", f"[tool.pytest]\n{TEXT}", marks=pytest_9),
    ],
    ids=["ini", "tox", "ini-list", "ini-quoted", "toml", "toml-text", "native", "native-text"],
)
def test_every_file_format(pytester, name, content):
    (pytester.path / name).write_text(content)
    found = settings(pytester, "--mp-grace-period=1.5")
    options = found.defaults
    assert found.methods == ("fork", "spawn")
    assert (options.nprocs, options.timeout, options.kill_after, options.preload) == (3, None, 0.5, False)
    assert options.grace_period == 1.5


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (
            ["--mp-start-methods=fork,spwan"],
            "--mp-start-methods=fork,spwan: .* 'spwan'. Did you mean 'spawn'",
        ),
        (["--mp-start-methods=,"], "name a start method"),
        (["--mp-nprocs=0"], "--mp-nprocs=0: .* from 1 to 1024"),
        (["--mp-nprocs=two"], "--mp-nprocs=two: .* whole number"),
        (["--mp-timeout=-1"], "--mp-timeout=-1: .* not negative"),
        (["-o", "mp_preload=maybe"], "mp_preload = 'maybe': give true or false"),
        (["-o", "mp_log_dir=logs  # kept"], "put the comment on a line of its own"),
        (["-o", "mp_timeout=5s", "--mp-timeout=5"], "mp_timeout = '5s': give a number of seconds"),
    ],
)
def test_a_wrong_setting_is_a_usage_error(pytester, args, says):
    with pytest.raises(pytest.UsageError, match=says):
        settings(pytester, *args)


def test_an_empty_ini_value_is_the_default(pytester):
    pytester.makeini("[pytest]\nmp_nprocs = 5")
    assert settings(pytester, "-o", "mp_nprocs=").defaults.nprocs == 2


def test_the_session_header_shows_the_settings(project):
    header = "mpharness: start_methods=%s, nprocs=2, timeout=%s"
    assert header % ("forkserver", "300s") in project.run("").outlines
    assert (
        header % ("fork,spawn", "none")
        in project.run("", "--mp-start-methods=fork,spawn", "--mp-timeout=0").outlines
    )
