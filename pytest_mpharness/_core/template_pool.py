"""Which template serves a launch, and what it has imported for that."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from . import interruptions, system
from .records import record
from .surroundings import Surroundings
from .templates import Template

_MAX_TEMPLATES = 6
_READ_AT_START = ("PYTHON", "LD_", "DYLD_", "LC_", "LANG")  # by the interpreter or the loader


@record
class Preload:
    """What a template can do once for all the ranks that it forks."""

    family: Hashable  # preloads of one family share a template
    versions: Mapping[str, Hashable]  # what `load` brings in, by name
    load: Callable[[], object]  # pickles


@dataclass
class _Pool:
    templates: dict[Hashable, Template] = field(default_factory=dict)  # least recently used first
    unsafe: set[Hashable] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)


_pool = _Pool()


def acquire(
    surroundings: Surroundings,
    preload: Preload | None,
    warm: Sequence[str],
    deadline: float,
    stack: ExitStack,
) -> Template:
    """A template that is ready to fork, and is held until ``stack`` closes.

    It has imported the libraries ``warm`` and, unless that fails or makes forking unsafe, ``preload``.
    """
    with _pool.lock:
        for wanted in filter(None, (preload, Preload(None, {}, int))):
            versions = {**dict.fromkeys(f"library {name}" for name in warm), **wanted.versions}
            load = functools.partial(_import_and_load, warm, wanted.load)
            if template := _prepared(
                surroundings, replace(wanted, versions=versions, load=load), deadline, stack
            ):
                return template
        template = _prepared(surroundings, Preload("bare", {}, int), deadline, stack)
        assert template is not None
        return template


def retire_all() -> None:
    with _pool.lock:
        for key in list(_pool.templates):
            _retire(key)
        _pool.unsafe.clear()


def _prepared(
    surroundings: Surroundings, preload: Preload, deadline: float, stack: ExitStack
) -> Template | None:
    early = {name: x for name, x in surroundings.environ.items() if name.startswith(_READ_AT_START)}
    given = {**early, **surroundings.env_option}
    key = (preload.family, frozenset(given.items()), tuple(surroundings.sys_path))
    attempt = (key, frozenset(preload.versions.items()))
    if attempt in _pool.unsafe:
        return None

    if template := _pool.templates.get(key):
        outdated = any(template.versions.get(name, new) != new for name, new in preload.versions.items())
        if outdated or not template.is_alive():
            _retire(key)
    with interruptions.held():  # one that is not in the pool would never be retired
        template = _pool.templates.pop(key, None)
        if template is None:
            template = Template(surroundings.for_template(given))
            template.hold()  # for the pool
        _pool.templates[key] = template
    if len(_pool.templates) > _MAX_TEMPLATES:
        _retire(next(iter(_pool.templates)))

    if preload.versions.keys() - template.versions.keys():
        if not template.load(preload.load, deadline):
            _pool.unsafe.add(attempt)
            _retire(key)
            return None
        template.versions.update(preload.versions)
    with interruptions.held():
        template.hold()
        stack.callback(template.let_go)
    return template


def _retire(key: Hashable) -> None:
    with interruptions.held():
        _pool.templates.pop(key).let_go(retire=True)


def _import_and_load(names: Sequence[str], load: Callable[[], object]) -> None:
    for name in names:
        importlib.import_module(name)
    load()


def _forget_in_child() -> None:
    global _pool
    _pool = _Pool()


system.at_fork(after_in_child=_forget_in_child)
