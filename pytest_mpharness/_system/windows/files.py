"""Creates and reads the temporary files that hold the ranks' output and large messages, on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
from ctypes import wintypes
from io import FileIO

from ..._util.unpatched import os, tempfile
from .. import temporary_folders

_APPEND_ACCESS = 0x4 | 0x80 | 0x100000  # FILE_APPEND_DATA | FILE_READ_ATTRIBUTES | SYNCHRONIZE
_SHARE_ALL = 7  # FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE
_ERROR_HANDLE_EOF = 38
_INVALID_HANDLE_VALUE = -1

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.ReOpenFile.restype = ctypes.c_ssize_t


class _Overlapped(ctypes.Structure):
    """The OVERLAPPED structure, which tells ``ReadFile`` at which offset to read."""

    _fields_ = (("status", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))


def on_disk() -> FileIO:
    """Return a new file in the temporary folder.

    The system deletes the file when its last handle closes, so a killed process cannot leave it behind.
    """
    with tempfile.TemporaryFile(buffering=0, dir=temporary_folders.own()) as wrapper:
        return FileIO(os.dup(wrapper.fileno()), "r+")


in_memory = on_disk


def appender(file: FileIO) -> FileIO:
    """Open ``file`` again, so that it always writes at the end.

    The result has a file position of its own. A duplicate would not do, because on Windows ``read_at`` moves
    the position of ``file``.
    """
    handle = _kernel32.ReOpenFile(_handle_of(file.fileno()), _APPEND_ACCESS, _SHARE_ALL, 0)
    if handle == _INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return FileIO(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "w")


def read_at(fd: int, length: int, offset: int) -> bytes:
    """Read up to ``length`` bytes at ``offset``. Unlike on Unix, this moves the file position."""
    buffer = ctypes.create_string_buffer(length)
    count = wintypes.DWORD()
    position = _Overlapped(offset=offset)
    has_read = _kernel32.ReadFile(_handle_of(fd), buffer, length, ctypes.byref(count), ctypes.byref(position))
    if not has_read:
        error_code = ctypes.get_last_error()
        if error_code != _ERROR_HANDLE_EOF:
            raise ctypes.WinError(error_code)
    return buffer.raw[: count.value]


def is_disk_full(file: FileIO) -> bool:
    """Return False. The harness does not check for a full disk on Windows."""
    return False


def open_in(pid: int) -> dict[int, os.stat_result] | None:
    """Return None, which means that the process's open files are unknown."""
    return None


def paths_open_in(pid: int) -> list[str]:
    """Return an empty list, which means that the process's open files are unknown."""
    return []


def _handle_of(fd: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(fd))
