"""Fixtures for the tests with a real engine. It listens on every address, so it runs only in namespaces."""

import os
import sys

import pytest
from two_hosts import TwoHosts


@pytest.fixture(autouse=True)
def engine_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


@pytest.fixture
def hosts(project, monkeypatch):
    """Yield two hosts that share the project's folder. Afterwards, assert that both are left empty."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setenv("UCX_TLS", "tcp,self")  # MPICH would otherwise find that the hosts share memory.
    with TwoHosts(project) as two_hosts:
        yield two_hosts
        two_hosts.assert_nothing_is_left()
