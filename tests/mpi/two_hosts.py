"""Builds two hosts on this machine, which are joined by a virtual cable and by nothing else but the disk.

Each host has its own network, host name, pids, mounts and monotonic clock. Neither can see or signal the
other's processes, so only an agent on a host can clean that host up.
"""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
from support import WAIT_TIMEOUT, is_alive, tagged_processes

ADDRESSES = {"near": "10.77.0.1", "far": "10.77.0.2"}  # pytest runs on "near".
_SERVER = [sys.executable, "-S", str(Path(__file__).with_name("host_server.py"))]


class TwoHosts:
    def __init__(self, project):
        self._project = project
        self._stack = contextlib.ExitStack()
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.remote_shell = self._folder / "rsh"

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self):
        self.remote_shell.write_text(f'#!/bin/sh\nexec {shlex.join(_SERVER)} run {self._folder} "$@"\n')
        self.remote_shell.chmod(0o755)
        enter = []
        if os.geteuid() != 0:
            # The cable can join only two networks that belong to the same user namespace.
            holder = self._hold(["unshare", "--map-root-user", "sh", "-c", "echo ready; exec cat"])
            enter = ["nsenter", "--user", "--preserve-credentials", f"--target={holder.pid}"]
        holders = []
        for number, address in enumerate(ADDRESSES.values()):
            namespaces = ["--net", "--uts", "--pid", "--mount-proc", "--time", f"--monotonic={number * 5000}"]
            # The shell is pid 1, and reaps orphans.
            serve = ["sh", "-c", '"$@"; exit', "sh", *_SERVER, "serve", str(self._folder / address)]
            holders.append(self._hold([*enter, "unshare", *namespaces, "--kill-child", *serve]))
        near, far = (holder.pid for holder in holders)
        cable = f"ip link add cable type veth peer name cable netns {far}".split()
        subprocess.run([*enter, "nsenter", "--net", f"--target={near}", *cable], check=True)
        names = self._folder / "hosts"
        names.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items())
        )
        for name, address in ADDRESSES.items():
            self.run_on(name, f"hostname {name} && mount --bind {names} /etc/hosts && ip link set lo up")
            self.run_on(name, "mount -t sysfs none /sys")  # MPICH looks for the network interfaces there.
            self.run_on(name, "mount -t tmpfs none /dev/shm")
            self.run_on(name, f"ip address add {address}/24 dev cable && ip link set cable up")
        self._servers = set(tagged_processes(self._project.tag))

    def _hold(self, command):
        """Start a command that prints "ready" and keeps namespaces alive. Closing the hosts kills it."""
        process = self._stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        self._stack.callback(process.kill)
        if process.stdout.readline() != b"ready\n":
            pytest.skip("namespaces cannot be created here")
        return process

    def run_on(self, host, command):
        subprocess.run([self.remote_shell, ADDRESSES[host], command], check=True, timeout=WAIT_TIMEOUT)

    def _pytest_command(self, source, args):
        """Write the test file, and return the command that runs pytest on "near" with ranks on both hosts."""
        self._project.write(source)
        launcher = f"mpiexec -launcher ssh -launcher-exec {self.remote_shell} -hosts near,{ADDRESSES['far']}"
        launcher += f" -localhost {ADDRESSES['near']} -n ${{nprocs}}"
        options = [f"--mp-launcher={launcher}", f"--mp-listen={ADDRESSES['near']}", "--basetemp=temp", "-rA"]
        options.append(f"--mp-timeout={WAIT_TIMEOUT}")
        command = shlex.join([sys.executable, "-mpytest", *options, *args])
        return [self.remote_shell, ADDRESSES["near"], f"cd {self._project.path} && exec {command}"]

    def run_pytest(self, source, *args):
        return self._project.pytester.run(*self._pytest_command(source, args), timeout=3 * WAIT_TIMEOUT)

    @contextlib.contextmanager
    def running_pytest(self, source, announcements):
        """Start pytest, and enter the block after that many calls of ``announce``. Then wait for its end."""
        os.mkfifo(self._project.path / "announcements")
        with open(self._project.path / "announcements", "r+b", buffering=0) as fifo:
            with open(self._project.path / "output", "wb") as output:
                command = self._pytest_command(source, ())
                process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            self._stack.callback(process.wait)
            self._stack.callback(process.kill)
            for _ in range(announcements):
                assert wait([fifo], WAIT_TIMEOUT), self._project.read("output")
                fifo.read(1)
            yield
            process.wait(WAIT_TIMEOUT)

    def process_of_rank(self, rank):
        """Return the rank's process as this test sees it. The rank must have called ``leak_child``."""
        [child] = [
            process
            for process in tagged_processes(self._project.tag)
            if process.name() == "sleep" and process.environ()["MP_RANK"] == str(rank)
        ]
        return child.parent()

    def assert_nothing_is_left(self):
        left = set(tagged_processes(self._project.tag)) - self._servers
        _, alive = psutil.wait_procs(left, 20)
        assert [process.cmdline() for process in alive if is_alive(process.pid)] == []
