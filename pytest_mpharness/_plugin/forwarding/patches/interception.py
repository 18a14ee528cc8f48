"""Sees each patch as it is made, by wrapping the methods of ``unittest.mock`` and ``MonkeyPatch``.

That covers pytest-mock, and libraries such as responses and moto. Imports are intercepted too, so that a
module which a fixture imports can be compared with its state after that import.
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

_MOCK_MODULES = ("unittest.mock", "mock.mock")


class Listener(Protocol):
    def patched(self, slot: Slot, original: object) -> None: ...

    def patched_dict(self, target: Any, original: Mapping[object, object]) -> None: ...

    def imported(self, module: ModuleType) -> None: ...


class Interceptor:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.error: BaseException | None = None  # set if a patch could not be recorded
        self._originals: dict[tuple[Any, str], object] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        for method in ("setattr", "delattr", "setitem", "delitem"):
            self._wrap(pytest.MonkeyPatch, method, self._monkeypatch)
        self._wrap(importlib._bootstrap, "_load_unlocked", self._load_module)
        self._wrap_mock()
        try:
            yield
        finally:
            while self._originals:
                (owner, name), original = self._originals.popitem()
                setattr(owner, name, original)

    def _wrap(self, owner: Any, name: str, around: Callable[..., object]) -> None:
        if (owner, name) not in self._originals:
            original = self._originals[owner, name] = getattr(owner, name)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> object:
                return around(original, *args, **kwargs)

            setattr(owner, name, wrapper)

    def _wrap_mock(self) -> None:
        for name in _MOCK_MODULES:
            mock: Any = sys.modules.get(name)
            if hasattr(mock, "_patch_dict"):  # else it is not loaded, or not yet whole
                self._wrap(mock._patch, "__enter__", self._mock_patch)
                self._wrap(mock._patch_dict, "_patch_dict", self._mock_patch_dict)

    def _load_module(self, load: Callable[..., ModuleType], /, spec: object) -> ModuleType:
        module = load(spec)
        self._wrap_mock()
        self._listener.imported(module)
        return module

    def _monkeypatch(self, method: Callable[..., None], patch: Any, /, *args: Any, **kwargs: Any) -> None:
        counts = None
        with self._sparing_plain_tests():
            counts = compat.count_patches(patch)
        method(patch, *args, **kwargs)
        if counts is not None:
            with self._sparing_plain_tests():
                for owner, key, original, is_item in compat.patches_since(patch, counts, missing=MISSING):
                    self._listener.patched(Slot(owner, key, is_item), original)

    @contextlib.contextmanager
    def _sparing_plain_tests(self) -> Iterator[None]:
        try:
            with pytest_version.checked():
                yield
        except pytest_version.UnsupportedPytest as error:
            self.error = error

    def _mock_patch(self, enter: Callable[..., object], /, patcher: Any) -> object:
        result = enter(patcher)
        is_own = patcher.is_local or not issubclass(type(patcher.target), type | ModuleType)
        has_original = is_own and patcher.temp_original is not sys.modules[type(patcher).__module__].DEFAULT
        self._listener.patched(
            Slot(patcher.target, patcher.attribute), patcher.temp_original if has_original else MISSING
        )
        return result

    def _mock_patch_dict(self, patch_dict: Callable[..., None], /, patcher: Any) -> None:
        patch_dict(patcher)
        before = patcher._original
        for key in dict.fromkeys([*(before if patcher.clear else ()), *patcher.values]):
            self._listener.patched(Slot(patcher.in_dict, key, is_item=True), before.get(key, MISSING))
        self._listener.patched_dict(patcher.in_dict, before)
