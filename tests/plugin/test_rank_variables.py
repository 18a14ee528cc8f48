"""Tests of the variables that the harness sets or removes: for threads, torchrun and outer jobs."""

from os import environ

import pytest


def test_threads(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = """
        AT_IMPORT = os.environ.get("OMP_NUM_THREADS")

        def at_import(rank): return AT_IMPORT

        @pytest.mark.mp
        def test_default(mp_start_method):
            expected = None if mp_start_method == "fork" else "1"
            assert os.environ.get("OMP_NUM_THREADS") == AT_IMPORT == expected

        @pytest.mark.mp(start_method="spawn")
        def test_options(mp_context, monkeypatch):
            def threads(**options): return mp_context.start_processes(at_import, **options).results
            assert threads(threads=3) == ["3", "3"]
            assert threads(threads=None) == threads(nprocs=1) * 2 == [None, None]
            assert threads(env={"OMP_NUM_THREADS": "5"}) == ["5", "5"]
            usable = sorted(os.sched_getaffinity(0))
            assert threads(cpus=[usable, usable[:1]], start_method="forkserver") == [str(len(usable)), "1"]
            assert mph.start_processes(at_import, nprocs=2).results == [None, None]
            [planned] = mp_context.plan(mph.Role("a", ["true"]), threads=4)
            assert planned.env["OMP_NUM_THREADS"] == "4"
            monkeypatch.setenv("OMP_NUM_THREADS", "7")
            assert threads() == threads(threads=2) == ["7", "7"]

        @pytest.mark.mp(start_method="forkserver", nprocs=1, threads=2, driver=False)
        def test_nested(mp_context):
            assert mp_context.start_processes(at_import, threads=3, start_method="spawn").results == ["3"]
    """
    result = project.run_all(source)
    result.assert_outcomes(passed=5)
    notes = [line for line in result.outlines if line.startswith("- ")]
    assert notes == ["- threads=2 has no effect, because OMP_NUM_THREADS=7 is set."]


@pytest.mark.parametrize(
    ("engine", "outer", "kept"),
    [
        (
            "torchrun",
            "RANK=1 WORLD_SIZE=8 MASTER_PORT=9 TORCHELASTIC_USE_AGENT_STORE=True",
            "NCCL_DEBUG=INFO",
        ),
        ("mpiexec", "PMI_RANK=1 PMI_SIZE=8 PMI_FD=6 MPI_LOCALRANKID=1", "OMPI_MCA_btl=self"),
        pytest.param(
            "Slurm",
            "SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_NODELIST=a",
            "SLURM_JOB_ID=5",
            marks=pytest.mark.thorough,
        ),
        pytest.param(None, "SLURM_PROCID=0 SLURM_NTASKS=8", "ENVIRONMENT=BATCH", marks=pytest.mark.thorough),
    ],
)
def test_an_outer_jobs_variables(project, monkeypatch, engine, outer, kept):
    outer, kept = (dict(pair.split("=") for pair in text.split()) for text in (outer, kept))
    for name, value in (outer | kept).items():
        monkeypatch.setenv(name, value)
    source = f"""
        AT_IMPORT = set(os.environ)
        NAME = {next(iter(outer))!r}

        @pytest.mark.mp(start_method="forkserver")
        def test_removed():
            assert (AT_IMPORT | set(os.environ)).isdisjoint({list(outer)})
            assert {kept}.items() <= os.environ.items()

        def test_values_that_the_test_sets(mp_context, monkeypatch):
            def value(rank): return os.environ.get(NAME)
            assert mp_context.start_processes(value, env={{NAME: "1"}}).results == ["1", "1"]
            monkeypatch.setenv(NAME, "3")
            assert mp_context.start_processes(value).results == ["3", "3"]

        def test_isolated():
            assert NAME in os.environ
    """
    result = project.run(
        source, "--mp-isolate", "--mp-start-methods=fork,forkserver", "-knot (sets and server)"
    )
    result.assert_outcomes(passed=3, deselected=1)
    notes = [line.partition(",")[0] for line in result.outlines if "launcher" in line]
    assert notes == ([f"- {engine} has started pytest 8 times"] if engine else [])


@pytest.mark.mp(nprocs=2, torchrun_env=True, env={"ROLE_NAME": "trainer"})
def test_torchrun_env(mp_world):
    assert environ["ROLE_RANK"] == environ["RANK"] == str(mp_world.rank)
    assert (environ["GROUP_RANK"], environ["GROUP_WORLD_SIZE"], environ["ROLE_WORLD_SIZE"]) == ("0", "1", "2")
    assert (environ["TORCHELASTIC_USE_AGENT_STORE"], environ["ROLE_NAME"]) == ("False", "trainer")
    mp_world.assert_same(environ["TORCHELASTIC_RUN_ID"])
