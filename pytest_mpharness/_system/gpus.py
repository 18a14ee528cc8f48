"""Lists the GPUs that this process may give to its ranks, without initialising CUDA.

A process that has initialised CUDA holds memory on a device, and its forked children cannot use CUDA at all.
So the list comes from ``CUDA_VISIBLE_DEVICES`` or from the program ``nvidia-smi``.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

from .._util import unpatched
from .._util.text import first_line
from .._util.unpatched import os

VARIABLE = "CUDA_VISIBLE_DEVICES"

_ENTRY = re.compile(r"\d+|(GPU|MIG)-[\w/-]+")
_UUID = re.compile(r"GPU-[\w-]+")
_DRIVER_TIMEOUT = 60


class Gpus(NamedTuple):
    """The GPUs that are available."""

    # Each key identifies a device across the machine. Its value is the entry for CUDA_VISIBLE_DEVICES.
    entries: dict[str, str]
    origin: str  # This clause tells the user where the list comes from.


def available() -> Gpus:
    """Return the GPUs that ``CUDA_VISIBLE_DEVICES`` lists or, if it is not set, those of the driver."""
    listed = os.environ.get(VARIABLE)
    if listed is None:
        uuids, origin = _ask_driver(unpatched.shutil.which("nvidia-smi"))
        return Gpus({str(index): str(index) for index in range(len(uuids))}, origin)
    # CUDA ignores an invalid entry, such as "-1", and everything after it.
    valid = itertools.takewhile(_ENTRY.fullmatch, (entry.strip() for entry in listed.split(",")))
    entries = {_identity(entry): entry for entry in valid}
    return Gpus(entries, f"{VARIABLE}={listed!r} lists {len(entries)}")


def _identity(entry: str) -> str:
    """Return the device's index if it is known, so that an index and a UUID name the same device."""
    if entry.isdecimal():
        return str(int(entry))
    uuids, _ = _ask_driver(unpatched.shutil.which("nvidia-smi"))
    # CUDA accepts any unique beginning of a UUID.
    return next((str(index) for index, uuid in enumerate(uuids) if uuid.startswith(entry)), entry)


@functools.cache
def _ask_driver(program: str | None) -> tuple[list[str], str]:
    """Return the UUIDs of the machine's GPUs in the order of their indices, and the clause for ``origin``."""
    if program is None:
        return [], f"there is no nvidia-smi, and {VARIABLE} is not set"
    subprocess = unpatched.subprocess
    command = [program, "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_DRIVER_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"nvidia-smi has not answered in {_DRIVER_TIMEOUT} s, so check the driver") from None
    if answer.returncode != 0:
        return [], f"nvidia-smi has failed: {first_line(answer.stdout + answer.stderr)}"
    lines = [line for line in answer.stdout.splitlines() if line.strip()]
    # A line without a UUID gives an empty string, so that the later devices keep their indices.
    uuids = ["".join(_UUID.findall(line)) for line in lines]
    return uuids, f"nvidia-smi lists {len(uuids)}"
