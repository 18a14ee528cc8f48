"""Tests for the validation and inheritance of options, and for the arguments of expectations."""

import enum
import math
import signal

import pytest

import pytest_mpharness as mph
from pytest_mpharness._model.options import Options
from pytest_mpharness._util.text import name_ranks


@pytest.mark.parametrize(
    ("given", "error", "says"),
    [
        ({"nproc": 2}, TypeError, "unknown option nproc=2. Did you mean 'nprocs'"),
        ({"colour": 2}, TypeError, "Choose from nprocs, start_method"),
        ({"nprocs": 0}, ValueError, "nprocs=0: .* from 1 to 1024"),
        ({"nprocs": 1025}, ValueError, "from 1 to 1024"),
        ({"nprocs": True}, TypeError, "whole number"),
        ({"nprocs": "2"}, TypeError, "nprocs='2'"),
        ({"start_method": "spwan"}, ValueError, "'spwan'. Did you mean 'spawn'"),
        ({"start_method": ["fork"]}, TypeError, "one of fork, spawn, forkserver"),
        ({"timeout": -1}, ValueError, "not negative"),
        ({"timeout": math.nan}, ValueError, "not negative"),
        ({"timeout": 0}, ValueError, "timeout=None"),
        ({"grace_period": "1s"}, TypeError, "number of seconds"),
        ({"stop_signal": "SIGTREM"}, ValueError, "Did you mean 'SIGTERM'"),
        ({"stop_signal": 0}, ValueError, "no signal has the number 0"),
        ({"expect": mph.Stopped}, TypeError, r"Stopped\(\)"),
        ({"expect": {"0": mph.Exits(1)}}, TypeError, "dict of them by rank"),
        ({"env": {"PORT": 80}}, TypeError, "Use '80'"),
        ({"env": {"A=B": "c"}}, ValueError, "name of a variable"),
        ({"cwd": 3}, TypeError, "path of a folder"),
        ({"explore": "order"}, ValueError, "Did you mean 'orders'"),
        ({"explore": True}, TypeError, "one of orders, kills, errors, pauses"),
        ({"explore_runs": 0}, ValueError, "from 1 up"),
        ({"explore_paths": [3]}, TypeError, "list of such paths"),
        ({"preload": "no"}, TypeError, "true or false"),
    ],
)
def test_a_wrong_option_is_named(given, error, says):
    with pytest.raises(error, match=f"^here: .*{says}"):
        Options().overridden(given, "here")


def test_none_inherits_only_for_nprocs_and_start_method():
    base = Options(nprocs=5, start_method="fork", timeout=7)
    closer = base.overridden({"nprocs": None, "start_method": None, "timeout": None}, "here")
    assert (closer.nprocs, closer.start_method, closer.timeout) == (5, "fork", None)


@pytest.mark.parametrize("rank", [-1, 2])
def test_an_expectation_for_a_missing_rank_is_rejected(rank):
    with pytest.raises(ValueError, match=f"expect names rank {rank}.* 0 to 1"):
        Options(expect={rank: mph.Exits(1)}).expectations("here")


@pytest.mark.parametrize(
    ("option", "variable", "parallel"),
    [(None, "", True), (None, "1", True), (None, "0", False), (True, "0", True), (False, "1", False)],
)
def test_parallel_start_option_overrides_the_environment_variable(monkeypatch, option, variable, parallel):
    monkeypatch.setenv(mph.ENV_VAR_PARALLEL_START, variable)
    assert Options(parallel_start=option).starts_in_parallel() is parallel


def test_env_takes_the_text_of_enum_members():
    Names = enum.Enum("Names", {"MODE": "APP_MODE", "FAST": "fast"}, type=str)
    env = Options().overridden({"env": {Names.MODE: Names.FAST}}, "test").env
    assert repr(env) == "{'APP_MODE': 'fast'}"


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv(mph.ENV_VAR_PARALLEL_START, "maybe")
    with pytest.raises(ValueError, match="MP_PARALLEL_START='maybe'"):
        Options().starts_in_parallel()


@pytest.mark.parametrize("name", ["SIGIOT", "abrt", " SigAbrt ", 6, "6", signal.SIGABRT])
def test_a_signal_has_many_names(name):
    assert mph.Killed(name) == mph.Killed("SIGABRT")


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: mph.Exits(-9), "use Killed"),
        (lambda: mph.Exits("1"), "whole number"),
        (lambda: mph.Exits(1, stderr="("), "not a regular expression"),
        (lambda: mph.Killed("SIGABORT"), "Did you mean 'SIGABRT'"),
        (lambda: mph.Raises(ValueError()), "exception class"),
        (lambda: mph.Raises(SystemExit), r"Use Exits\(code\)"),
        (lambda: mph.Raises(ValueError, match=b"x"), "as text"),
    ],
)
def test_a_wrong_expectation_is_named(make, says):
    with pytest.raises((TypeError, ValueError), match=says):
        make()


@pytest.mark.parametrize(
    ("ranks", "text"), [([1], "rank 1"), ([2, 0], "ranks 0, 2"), ([0, 1, 2, 3, 7], "ranks 0-3, 7")]
)
def test_consecutive_ranks_are_shown_as_ranges(ranks, text):
    assert name_ranks(ranks) == text


def test_world_size_gets_a_hint_to_use_nprocs():
    with pytest.raises(TypeError, match="Did you mean 'nprocs'"):
        Options().overridden({"world_size": 3}, "here")


def test_every_signal_name_shown_in_reports_is_accepted():
    for number in signal.valid_signals():
        assert mph.Killed(mph.Killed(number).signal) == mph.Killed(number)


def test_keyword_arguments_are_a_dict():
    with pytest.raises(TypeError, match="give a dict of keyword arguments"):
        mph.spawn(print, kwargs=[("end", "")])
