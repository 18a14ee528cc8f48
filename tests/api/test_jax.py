"""Tests with real JAX on the CPU. Run them with ``tox -e jax``."""

import pytest
from project import manual

pytest.importorskip("jax", reason="needs JAX: tox -e jax")

PAGE = "docs/how-to/jax.md"


def test_the_manuals_example(project):
    assert manual.pages(extra="jax") == [PAGE]
    manual.check(PAGE, project)


def test_a_failure_and_a_skip_beside_the_shutdown_barrier(project):
    (project.path / "conftest.py").write_text(manual.example_files(PAGE)["conftest.py"])
    source = """
        from jax.experimental.multihost_utils import sync_global_devices

        @pytest.mark.mp(timeout=2 * WAIT_TIMEOUT)
        @pytest.mark.parametrize(("end", "rank"), [(pytest.fail, 0), (pytest.skip, 1)])
        def test_a(jax_cluster, mp_rank, end, rank):
            end("why") if mp_rank == rank else sync_global_devices("never")
    """
    result = project.run(source)
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["*the teardown of rank 0 was cut short", "FAILED *- rank 0: Failed: why"])
