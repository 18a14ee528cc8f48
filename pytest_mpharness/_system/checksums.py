"""Describes the code that a host would run, so that a controller can compare it with its own."""

from __future__ import annotations

import binascii
import sys
from collections.abc import Iterable
from io import FileIO

from .._util.unpatched import os
from .common import PACKAGE_PARENT

# Pickled functions can be read only by a Python that has the sender's implementation and minor version.
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"


def of_files(paths: Iterable[str]) -> dict[str, int | None]:
    """Return the checksum of each file, or None for a file that cannot be read."""
    checksums: dict[str, int | None] = {}
    for path in paths:
        try:
            with FileIO(path) as file:
                checksums[path] = binascii.crc32(file.readall())
        except OSError:
            checksums[path] = None
    return checksums


def of_package() -> int:
    """Return a checksum of the harness's source. Unlike a version number, it also tells commits apart."""
    paths = []
    for folder, subfolders, names in os.walk(os.path.join(PACKAGE_PARENT, "pytest_mpharness")):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        paths += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sum(checksum or 0 for checksum in of_files(paths).values())
