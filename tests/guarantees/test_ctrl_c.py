"""Tests that Ctrl-C at any line of a launch leaves no process behind, and does not hang the next launch."""

import pytest

SCRIPT = """
    import linecache, psutil
    from multiprocessing import resource_tracker
    from pytest_mpharness._controller import forkserver

    def trace(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno
        if os.getpid() != me.pid or "pytest_mpharness" not in place[0]:
            return None
        # Python handles a signal only at a call or a loop.
        if event == "line" and place not in seen and "(" in linecache.getline(*place):
            seen.add(place)
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return trace

    def launch():
        mph.start_processes(abs, start_method="%s", kill_after=0.1)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    me, seen, count = psutil.Process(), set(), None
    launch()
    while count != (count := len(seen)):
        sys.settrace(trace)
        try:
            launch()
        except KeyboardInterrupt:
            pass
        sys.settrace(None)
        helpers = [rank.record.pid for fork_server in forkserver.pool.keys for rank in fork_server._ranks]
        helpers.append(resource_tracker._resource_tracker._pid)
        assert {child.pid for child in me.children(recursive=True)} <= set(helpers)
    print(count)
"""


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.thorough)])
def test_ctrl_c_at_each_line_of_a_launch(project, method):
    result = project.python(SCRIPT % method)
    assert result.ret == 0
    assert int(result.outlines[0]) > 200
