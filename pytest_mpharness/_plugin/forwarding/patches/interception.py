"""Detects each patch as it is made, by wrapping the methods of ``unittest.mock`` and ``MonkeyPatch``.

That also covers pytest-mock, and libraries such as responses and moto. The wrappers are installed in the
controller, and only while a wide fixture is being set up.

Imports are intercepted too. A module that the fixture imports is missing from the snapshot that was taken
before the set-up, so its state has to be copied just after the import.
"""

from __future__ import annotations

import contextlib
import functools
import importlib._bootstrap
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, Protocol

import pytest

from ... import compat, pytest_version
from .slots import MISSING, Slot

__tracebackhide__ = True

_MOCK_MODULES = ("unittest.mock", "mock.mock")  # The second one is the backport on PyPI.


class Listener(Protocol):
    """Receives what an ``Interceptor`` detects."""

    def patched(self, slot: Slot, original: object) -> None:
        """Handle a patch that has just been made. ``original`` is ``MISSING`` if the slot had no value."""

    def patched_dict(self, target: Any, original: Mapping[object, object]) -> None:
        """Handle the start of a ``patch.dict``. ``original`` is a copy of the earlier contents."""

    def imported(self, module: ModuleType) -> None:
        """Handle a module whose import has just finished."""


class Interceptor:
    """Wraps the patching tools and the import system, and reports their use to a listener."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.error: BaseException | None = None  # This is set if a patch could not be recorded.
        self._originals: dict[tuple[Any, str], object] = {}  # the wrapped functions, by owner and name

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Install the wrappers for the duration of the block. Blocks must not be nested."""
        for method in ("setattr", "delattr", "setitem", "delitem"):
            self._wrap(pytest.MonkeyPatch, method, self._around_monkeypatch)
        self._wrap(importlib._bootstrap, "_load_unlocked", self._around_import)
        self._wrap_mock()
        try:
            yield
        finally:
            while self._originals:
                (owner, name), original = self._originals.popitem()
                setattr(owner, name, original)

    def _wrap(self, owner: Any, name: str, around: Callable[..., object]) -> None:
        """Redirect calls of a function to ``around(original, *args, **kwargs)``, unless it is wrapped."""
        if (owner, name) in self._originals:
            return
        original = getattr(owner, name)
        self._originals[owner, name] = original

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> object:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    def _wrap_mock(self) -> None:
        """Wrap ``patch`` and ``patch.dict`` in each of the mock modules that has been imported."""
        for name in _MOCK_MODULES:
            mock: Any = sys.modules.get(name)
            # The class is missing if the module has not been imported, or if its import has not finished.
            if hasattr(mock, "_patch_dict"):
                self._wrap(mock._patch, "__enter__", self._around_mock_patch)
                self._wrap(mock._patch_dict, "_patch_dict", self._around_mock_patch_dict)

    def _around_import(self, load: Callable[..., ModuleType], /, spec: object) -> ModuleType:
        module = load(spec)
        self._wrap_mock()  # The new module may be one of the mock modules.
        self._listener.imported(module)
        return module

    def _around_monkeypatch(
        self, method: Callable[..., None], patch: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        """Call a method of ``MonkeyPatch``, and report the entries that it adds to its undo lists."""
        counts = None
        with self._deferring_version_error():
            counts = compat.count_patches(patch)
        method(patch, *args, **kwargs)
        if counts is not None:
            with self._deferring_version_error():
                for owner, key, original, is_item in compat.patches_since(patch, counts, missing=MISSING):
                    self._listener.patched(Slot(owner, key, is_item), original)

    @contextlib.contextmanager
    def _deferring_version_error(self) -> Iterator[None]:
        """Store the error in ``self.error`` if the block fails because pytest's private API has changed.

        Raising it here would break the fixture for ordinary tests too. The recorder raises it later, in the
        tests that need the patches.
        """
        try:
            with pytest_version.checked():
                yield
        except pytest_version.UnsupportedPytest as error:
            self.error = error

    def _around_mock_patch(self, enter: Callable[..., object], /, patcher: Any) -> object:
        result = enter(patcher)
        # The slot of a class or a module covers only its own `__dict__`, so an attribute that was inherited
        # counts as missing. mock uses `DEFAULT` for an attribute that did not exist at all.
        is_inherited = not patcher.is_local and issubclass(type(patcher.target), type | ModuleType)
        if is_inherited or patcher.temp_original is sys.modules[type(patcher).__module__].DEFAULT:
            original = MISSING
        else:
            original = patcher.temp_original
        self._listener.patched(Slot(patcher.target, patcher.attribute), original)
        return result

    def _around_mock_patch_dict(self, patch_dict: Callable[..., None], /, patcher: Any) -> None:
        patch_dict(patcher)
        before = patcher._original
        cleared_keys = before if patcher.clear else ()
        unique_keys = dict.fromkeys([*cleared_keys, *patcher.values])
        for key in unique_keys:
            self._listener.patched(Slot(patcher.in_dict, key, is_item=True), before.get(key, MISSING))
        self._listener.patched_dict(patcher.in_dict, before)
