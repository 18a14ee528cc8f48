"""Gives forked ranks the random generators that they would have had under ``spawn``.

``random``, NumPy and PyTorch each have a global generator. If an import has seeded one, every rank must start
from that state. Otherwise the state must differ between ranks and between tests. The state alone does not
show which case applies. So the fork server wraps the seeding functions while the project's code runs, and
each rank reseeds the generators that no import has seeded.

An import that draws from an unseeded generator cannot be preloaded, because all ranks would share the values
that it drew. This module detects such draws by comparing each generator's state with an earlier one.

Runs in the fork server, except for ``Generators.reseed_after_fork``, which runs in each forked process.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple


class _State(NamedTuple):
    """A generator's state, in two parts, so that seeding can be distinguished from a few draws.

    ``random`` and NumPy use a Mersenne Twister, which holds a block of 624 numbers and a position within that
    block. A draw only advances the position, until the block is used up and replaced.
    """

    origin: object  # Seeding changes this part. In a Mersenne Twister it is the block.
    position: object  # This part covers the draws that leave `origin` unchanged.


class _Generator(NamedTuple):
    """Describes how to inspect and seed the global generator of one module."""

    module: str  # This is the module's name.
    seed: str  # This is the name of the module's function that seeds the generator.
    set_state: str  # This is the name of the module's function that restores a saved state.
    state: Callable[[Any], _State]  # This takes the module, and returns the generator's current state.
    reseed: Callable[[Any], object]  # This takes the module, and gives the generator a random seed.


def _state_of_random(module: Any) -> _State:
    _version, internal_state, next_gaussian = module.getstate()
    *block, position = internal_state
    return _State(block, (position, next_gaussian))


def _state_of_numpy(module: Any) -> _State:
    state = module.get_state(legacy=False)
    # Only the default algorithm, the Mersenne Twister, has a block. With any other, the whole state serves as
    # the origin.
    block = state["state"].pop("key", None)
    return _State(repr(state) if block is None else block.tobytes(), repr(state))


def _state_of_torch(module: Any) -> _State:
    """Return PyTorch's whole state as the origin, so that even one draw by a library counts as a change.

    The values that a library draws from this generator are likely to be a model's weights.
    """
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
    """Tracks which random generators the fork server's imports have seeded. Forked processes inherit it."""

    def __init__(self) -> None:
        self._seeded: set[str] = set()  # These modules have a global generator that an import has seeded.
        self._states: dict[str, _State] = {}  # This holds each generator's last known state, by module name.
        self._saved_random_state = random.getstate()  # Ranks restore this state if `random` has been seeded.
        # Libraries such as Faker create generators of their own without a seed. Each rank reseeds them.
        self._unseeded_instances: weakref.WeakSet[random.Random] = weakref.WeakSet()

    def poll_changes(self, *, by_library: bool = False) -> list[str]:
        """Return the names of the modules whose unseeded generators have changed since the last call.

        The current states are saved for the next call. With ``by_library``, a few draws do not count as a
        change, because libraries such as JAX make them for their own use.
        """
        earlier = self._states
        self._states = {
            generator.module: generator.state(module) for generator, module in _loaded_generators()
        }
        self._saved_random_state = random.getstate()
        changed_modules = []
        for name, new in self._states.items():
            if name in self._seeded:
                continue
            old = earlier.get(name, new)  # A module that has only just been loaded counts as unchanged.
            has_changed = old.origin != new.origin if by_library else old != new
            if has_changed:
                changed_modules.append(name)
        return changed_modules

    def prepare_for_library(self) -> None:
        """Start a new block in each unseeded Mersenne Twister, so that a library can make a few draws.

        The generator replaces its block at the first draw after seeding, and then once in every 624 numbers.
        That would look as if the library had seeded it. Reseeding and drawing once here puts the next
        replacement as far off as possible. PyTorch is left out, because any change of its state already
        counts as a use of the generator.
        """
        for generator, module in _loaded_generators():
            if generator.module not in self._seeded and generator.module != "torch":
                module.seed()
                module.random()
                self._states[generator.module] = generator.state(module)

    @contextlib.contextmanager
    def recording_seeds(self, check: Callable[[], object]) -> Iterator[None]:
        """Record which global generators are seeded inside the ``with`` block.

        ``check`` is called just before each seeding. It must call ``poll_changes``, to detect earlier draws.
        """
        with contextlib.ExitStack() as stack:
            for generator, module in _loaded_generators():
                seed = self._wrap_seed(generator.module, getattr(module, generator.seed), check)
                set_state = self._wrap_set_state(generator.module, getattr(module, generator.set_state))
                stack.enter_context(_replaced(module, generator.seed, seed))
                stack.enter_context(_replaced(module, generator.set_state, set_state))
            yield

    @contextlib.contextmanager
    def recording_instances(self) -> Iterator[None]:
        """Record the instances of ``random.Random`` that the ``with`` block creates without a seed."""
        original = random.Random.seed

        # The constructor calls this method too. The parameters have the same names as in the original.
        def seed(instance: random.Random, a: Any = None, version: int = 2) -> None:
            original(instance, a, version)
            with contextlib.suppress(TypeError):  # An instance of a subclass may be unhashable.
                if a is None:
                    self._unseeded_instances.add(instance)
                else:
                    self._unseeded_instances.discard(instance)

        with _replaced(random.Random, "seed", seed):
            yield

    def is_unseeded(self, instance: object) -> bool:
        """Return whether the object is a ``random.Random`` that an import has created without a seed."""
        return any(instance is each for each in self._unseeded_instances)

    def reseed_after_fork(self) -> None:
        """Reseed each generator that no import has seeded. Call this in each process that is forked."""
        for generator, module in _loaded_generators():
            if generator.module not in self._seeded:
                generator.reseed(module)
        if "random" in self._seeded:
            # The standard library reseeds this generator at every fork, so put the seeded state back.
            random.setstate(self._saved_random_state)
        for instance in list(self._unseeded_instances):
            random.Random.seed(instance)

    def _wrap_seed(self, name: str, seed: Callable[..., object], check: Callable[[], object]) -> object:
        """Wrap the seeding function of the module ``name``, to record whether it is given a seed."""

        @functools.wraps(seed)
        def wrapper(*args: object, **kwargs: object) -> object:
            check()  # Seeding overwrites the state, which would hide an earlier draw.
            result = seed(*args, **kwargs)
            # The seed is the first argument. Without one, the generator has taken a random seed.
            arguments = [*args, *kwargs.values()]
            if not arguments or arguments[0] is None:
                self._seeded.discard(name)
            else:
                self._seeded.add(name)
            return result

        return wrapper

    def _wrap_set_state(self, name: str, set_state: Callable[..., object]) -> object:
        """Wrap the function that restores a saved state, so that a call marks the generator as unseeded."""

        @functools.wraps(set_state)
        def wrapper(*args: object, **kwargs: object) -> object:
            self._seeded.discard(name)  # The state may have been saved before the generator was seeded.
            return set_state(*args, **kwargs)

        return wrapper


@contextlib.contextmanager
def _replaced(owner: object, name: str, wrapper: object) -> Iterator[None]:
    """Replace an attribute of ``owner`` with ``wrapper`` for the duration of the ``with`` block."""
    original = getattr(owner, name)
    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        # If the import has replaced the wrapper with a function of its own, leave that function in place.
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)


def _loaded_generators() -> Iterator[tuple[_Generator, Any]]:
    """Yield each global generator whose module has been imported, together with that module."""
    for generator in _GENERATORS:
        module = sys.modules.get(generator.module)
        # Skip a mock, and a module whose import has not yet defined the seeding function.
        if type(module) is ModuleType and generator.seed in vars(module):
            yield generator, module
