"""Tests that time spent suspended by Ctrl-Z, or in an IDE's debugger, does not count towards a timeout."""

import json
import os
import queue
import signal
import socket
import threading
import time

import pytest
from support import WAIT_TIMEOUT

import pytest_mpharness as mph

TIMEOUT = 3


@pytest.mark.parametrize("name", ["test_ranks", "test_driver", "test_job"])
def test_a_suspended_controller_does_not_time_out(project, name):
    project.write(f"""
        pytestmark = pytest.mark.mp(start_method="fork", nprocs=1, timeout={TIMEOUT})

        def wait(*_):
            announce()
            open("resume").close()

        def test_ranks(): wait()
        def test_driver(mp_context): mp_context.start_processes(wait)
        def test_job(mp_context): mp_context.executor(job_timeout={TIMEOUT}).submit(wait).result()
    """)
    os.mkfifo(project.path / "resume")
    with project.running("-mpytest", f"test_it.py::{name}", announcements=1) as process:
        process.send_signal(signal.SIGSTOP)
        time.sleep(TIMEOUT + 0.5)  # This test needs a real sleep, because it is about elapsed time.
        process.send_signal(signal.SIGCONT)
        resume = os.open(project.path / "resume", os.O_RDWR)  # With O_RDWR, this does not wait for a reader.
        code = process.wait(WAIT_TIMEOUT)
        os.close(resume)
    assert code == 0, project.read("output")


class Ide:
    """A minimal debugpy client, which stands in for an IDE.

    It sets one breakpoint in a process and in its children. It keeps each process that stops there waiting
    for longer than the timeout.
    """

    def __init__(self, path, line):
        self.breakpoints = {"source": {"path": str(path)}, "breakpoints": [{"line": line}]}
        self.hits = queue.SimpleQueue()

    def attach(self, port, arguments):
        threading.Thread(target=self._serve, args=(port, arguments), daemon=True).start()

    def _serve(self, port, arguments):
        with (
            socket.create_connection(("127.0.0.1", port)) as connection,
            connection.makefile("rb") as replies,
        ):

            def send(command, **arguments):
                body = json.dumps({"seq": 1, "type": "request", "command": command, "arguments": arguments})
                connection.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())

            send("initialize", adapterID="test")
            send("attach", **arguments)
            while header := replies.readline():
                replies.readline()
                message = json.loads(replies.read(int(header.split()[1])))
                event, body = message.get("event"), message.get("body")
                if event == "initialized":
                    send("setBreakpoints", **self.breakpoints)
                    send("configurationDone")
                elif event == "debugpyAttach":
                    self.attach(body["connect"]["port"], body)
                elif event == "stopped":
                    self.hits.put(body["reason"])
                    time.sleep(TIMEOUT + 0.5)
                    send("continue", threadId=body["threadId"])
                elif event == "terminated":
                    return


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_rank_at_a_debugpy_breakpoint_does_not_time_out(project, method):
    pytest.importorskip("debugpy")
    project.pytester.makepyfile(
        test_it=f"import pytest\n@pytest.mark.mp(nprocs=1, timeout={TIMEOUT})\ndef test_a():\n    print()"
    )
    port, ide = mph.get_context().free_port(), Ide(project.path / "test_it.py", 4)
    script = f"""
        import debugpy
        debugpy.listen(("127.0.0.1", {port}))
        announce()
        debugpy.wait_for_client()
        sys.exit(pytest.main(["--mp-start-methods={method}"]))
    """
    project.write(script, "script.py")
    with project.running("script.py", announcements=1) as process:
        ide.attach(port, {"subProcess": True})
        assert ide.hits.get(timeout=WAIT_TIMEOUT) == "breakpoint"
        assert process.wait(WAIT_TIMEOUT) == 0, project.read("output")
