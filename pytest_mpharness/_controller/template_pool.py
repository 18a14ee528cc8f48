"""The controller's templates. It keeps a few, and ends those that were used least recently."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from .. import _system as system
from . import interrupts
from .forkserver import Template

# Of spawned templates, and as many again of those that were forked from another. Each has two processes.
_MOST_OF_A_KIND = 4


@dataclass
class Pool:
    keys: dict[Template, Hashable] = field(default_factory=dict)  # the oldest template first
    lock: threading.RLock = field(default_factory=threading.RLock)
    # What `preloading` has learnt about imports, which outlasts the templates that have tried them.
    findings: dict[Hashable, object] = field(default_factory=dict)
    _first_environ: Mapping[str, str] | None = None

    def first_environ(self, environ: Mapping[str, str]) -> Mapping[str, str]:
        """Return what the first call was given. It stands for the environment before any test."""
        self._first_environ = self._first_environ or environ
        return self._first_environ

    def find(self, key: Hashable, is_suitable: Callable[[Template], bool] | None = None) -> Template | None:
        """Return the oldest suitable template that was added with this key, and note its use."""
        for template in [template for template, own in self.keys.items() if own == key]:
            if not template.is_alive():
                self.retire(template)
            elif is_suitable is None or is_suitable(template):
                template.used_at = system.now()
                return template
        return None

    def add(self, key: Hashable, create: Callable[[], Template]) -> Template:
        with interrupts.held():  # one that is not in the pool would never be retired
            template = create()
            template.hold()
            self.keys[template] = key
        alike = [other for other in self.keys if (other.parent is None) == (template.parent is None)]
        if len(alike) > _MOST_OF_A_KIND:
            self.retire(min(alike, key=lambda other: other.used_at))
        return template

    def retire(self, template: Template) -> None:
        """End it, and the templates that were forked from it, once their ranks have ended."""
        for child in [other for other in self.keys if other.parent is template]:
            self.retire(child)
        with interrupts.held():
            del self.keys[template]
            template.let_go(retire=True)


current = Pool()


def retire_all() -> None:
    with current.lock:
        for template in [template for template in current.keys if template.parent is None]:
            current.retire(template)
        current.findings.clear()


def _forget_in_child() -> None:
    global current
    current = Pool()


system.at_fork(after_in_child=_forget_in_child)
