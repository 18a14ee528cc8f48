"""The files that hold output and large messages, on Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
import msvcrt
from ctypes import wintypes
from io import FileIO

from ..._util.unpatched import os, tempfile
from .. import temporary_folders

_APPEND = 0x4 | 0x80 | 0x100000  # FILE_APPEND_DATA, FILE_READ_ATTRIBUTES, SYNCHRONIZE
_SHARE_ALL = 7
_END_OF_FILE = 38

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.ReOpenFile.restype = ctypes.c_ssize_t


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", ctypes.c_size_t * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))


def on_disk() -> FileIO:
    """The system deletes it with its last handle, so no death can leave it behind."""
    with tempfile.TemporaryFile(buffering=0, dir=temporary_folders.own()) as wrapper:
        return FileIO(os.dup(wrapper.fileno()), "r+")


in_memory = on_disk


def appender(file: FileIO) -> FileIO:
    """It has an offset of its own, since a read moves that of ``file``."""
    handle = _kernel.ReOpenFile(_handle(file.fileno()), _APPEND, _SHARE_ALL, 0)
    if handle == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    return FileIO(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "w")


def read_at(fd: int, length: int, offset: int) -> bytes:
    buffer, count, place = ctypes.create_string_buffer(length), wintypes.DWORD(), _Overlapped(offset=offset)
    has_read = _kernel.ReadFile(_handle(fd), buffer, length, ctypes.byref(count), ctypes.byref(place))
    if not has_read and (code := ctypes.get_last_error()) != _END_OF_FILE:
        raise ctypes.WinError(code)
    return buffer.raw[: count.value]


def is_disk_full(file: FileIO) -> bool:
    return False


def open_in(pid: int) -> dict[int, os.stat_result] | None:
    return None


def _handle(fd: int) -> wintypes.HANDLE:
    return wintypes.HANDLE(msvcrt.get_osfhandle(fd))
