"""Gives a template's ranks the random generators that fresh interpreters would have.

A global generator that an import has seeded must start from that state in every rank, and any other must
differ by rank and by test. The state alone does not tell which is the case. So the template wraps the seeding
functions while the project's code runs, and each rank reseeds the generators that nobody has seeded.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _State(NamedTuple):
    origin: object  # a seed changes this, and a few draws do not
    position: object


class _Generator(NamedTuple):
    module: str
    seed: str  # the names of two functions of that module
    set_state: str
    state: Callable[[Any], _State]  # these two take the module
    reseed: Callable[[Any], object]


def _state_of_random(module: Any) -> _State:
    _, (*block, position), next_gaussian = module.getstate()
    return _State(block, (position, next_gaussian))


def _state_of_numpy(module: Any) -> _State:
    state = module.get_state(legacy=False)
    block = state["state"].pop("key", None)  # which only the default algorithm has
    return _State(repr(state) if block is None else block.tobytes(), repr(state))


def _state_of_torch(module: Any) -> _State:
    """What a library draws from this one is likely to be weights, so every draw counts."""
    return _State(module.default_generator.get_state().tolist(), None)


_GENERATORS = (
    _Generator("random", "seed", "setstate", _state_of_random, lambda module: module.seed()),
    _Generator("numpy.random", "seed", "set_state", _state_of_numpy, lambda module: module.seed()),
    _Generator(
        "torch",
        "manual_seed",
        "set_rng_state",
        _state_of_torch,
        lambda module: module.default_generator.seed(),
    ),
)
MODULES = frozenset(generator.module for generator in _GENERATORS)


class Generators:
    """What a template knows of its generators. Its forks inherit it."""

    def __init__(self) -> None:
        self._seeded: set[str] = set()  # the names of their modules
        self._states: dict[str, _State] = {}  # at the last look
        self._state_of_random = random.getstate()
        # Those that libraries keep for themselves, as Faker does.
        self._unseeded_instances: weakref.WeakSet[random.Random] = weakref.WeakSet()

    def changed(self, *, by_library: bool = False) -> list[str]:
        """Return the modules whose generators have been used since the last call, and had no known seed.

        ``by_library`` passes over a few draws, which libraries make for their own use, as JAX does.
        """
        earlier = self._states
        self._states = {generator.module: generator.state(module) for generator, module in _loaded()}
        self._state_of_random = random.getstate()
        pairs = {name: (earlier.get(name, state), state) for name, state in self._states.items()}
        return [
            name
            for name, (old, new) in pairs.items()
            if name not in self._seeded and (old.origin != new.origin if by_library else old != new)
        ]

    def prepare_for_library(self) -> None:
        """A Mersenne Twister replaces its block at the first draw and at every 624th, so start a new one."""
        for generator, module in _loaded():
            if generator.module not in self._seeded and generator.module != "torch":
                module.seed()
                module.random()
                self._states[generator.module] = generator.state(module)

    @contextlib.contextmanager
    def noting_seeds(self, check: Callable[[], object]) -> Iterator[None]:
        """Record which global generators the block seeds. ``check`` must call ``changed``."""
        with contextlib.ExitStack() as stack:
            for generator, module in _loaded():
                seed = self._wrap_seed(generator.module, getattr(module, generator.seed), check)
                set_state = self._wrap_set_state(generator.module, getattr(module, generator.set_state))
                stack.enter_context(_replaced(module, generator.seed, seed))
                stack.enter_context(_replaced(module, generator.set_state, set_state))
            yield

    @contextlib.contextmanager
    def noting_instances(self) -> Iterator[None]:
        """Record the instances of ``random.Random`` that the block creates without a seed."""
        original = random.Random.seed

        def seed(instance: random.Random, a: Any = None, version: int = 2) -> None:
            original(instance, a, version)
            with contextlib.suppress(TypeError):  # a subclass may be unhashable
                if a is None:
                    self._unseeded_instances.add(instance)
                else:
                    self._unseeded_instances.discard(instance)

        with _replaced(random.Random, "seed", seed):
            yield

    def is_unseeded(self, instance: object) -> bool:
        return any(instance is each for each in self._unseeded_instances)

    def renew(self) -> None:
        """Call it in each fork of the template."""
        for generator, module in _loaded():
            if generator.module not in self._seeded:
                generator.reseed(module)
        if "random" in self._seeded:  # the standard library reseeds it at every fork
            random.setstate(self._state_of_random)
        for instance in list(self._unseeded_instances):
            random.Random.seed(instance)

    def _wrap_seed(self, name: str, seed: Callable[..., object], check: Callable[[], object]) -> object:
        @functools.wraps(seed)
        def wrapper(*args: object, **kwargs: object) -> object:
            check()  # the seed would hide an earlier draw
            result = seed(*args, **kwargs)
            value = next(iter([*args, *kwargs.values()]), None)
            if value is None:
                self._seeded.discard(name)
            else:
                self._seeded.add(name)
            return result

        return wrapper

    def _wrap_set_state(self, name: str, set_state: Callable[..., object]) -> object:
        @functools.wraps(set_state)
        def wrapper(*args: object, **kwargs: object) -> object:
            self._seeded.discard(name)  # the state may be one from before the seed
            return set_state(*args, **kwargs)

        return wrapper


@contextlib.contextmanager
def _replaced(owner: object, name: str, wrapper: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if getattr(owner, name) is wrapper:  # else the import has put in a function of its own
            setattr(owner, name, original)


def _loaded() -> Iterator[tuple[_Generator, Any]]:
    for generator in _GENERATORS:
        module = sys.modules.get(generator.module)
        # This passes over a mock, and over a module whose import has only begun.
        if type(module) is type(sys) and generator.seed in vars(module):
            yield generator, module
