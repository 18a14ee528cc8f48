"""Values on their way to ranks, and results on their way back.

Finds the part of a value that keeps it from being pickled.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import marshal
import math
import mmap
import operator
import pickle
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import BytesIO, FileIO  # before any test can mock them
from itertools import islice
from multiprocessing import connection, context, reduction
from pickle import dumps
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

import cloudpickle

from .. import _system as system
from .._system import private_fds
from .._util.records import light_dataclass
from .channel import write_all
from .imports import Modules

Reducer = Callable[[Any], Any]

_LARGE = 1 << 20  # bytes
_ATOMS = (type(None), bool, int, float, str)
_WINDOWS_PIPE = getattr(connection, "PipeConnection", None)

# In a rank: the descriptors that came with its job.
_received_fds: list[int] = []

# In a rank: its own copies of the modules that a parcel names by path.
_modules_by_path: dict[str, ModuleType] = {}

# In a rank: for each class that came by value, the id of the controller's original.
_originals: dict[type, int] = {}


def set_received_fds(fds: Sequence[int]) -> None:
    """Record the descriptors that came with a message. Call this in a rank before unpickling its values."""
    _received_fds[:] = fds


def register_modules(modules: Iterable[ModuleType]) -> None:
    """Record a rank's own copies of the modules that pickles refer to by path, which are conftests."""
    _modules_by_path.update({str(module.__file__): module for module in modules})


def module_at(path: str | None) -> ModuleType | None:
    return _modules_by_path.get(path or "")


class Unsendable(Exception):
    def __init__(self, label: str, explanation: str, advice: str | None) -> None:
        """With ``advice`` the value is a lock, of which no rank must be told to build its own."""
        super().__init__(label, explanation, advice)
        self.label, self.explanation, self.advice = label, explanation, advice


class _LockOfFork(pickle.PicklingError):
    ADVICE = "Make it with mp_context or, in a fixture of wider scope, with pytest_mpharness.get_context()."


@light_dataclass
class PickledValues:
    """Values by label. Under fork it holds the values themselves, and nothing is pickled."""

    values: Mapping[str, Any] | None
    data: bytes = b""
    modules: Modules | None = None
    fds: tuple[int, ...] = ()
    file: _SentFd | int | None = None  # which holds the data in its place, if that is large

    @classmethod
    def pack(
        cls,
        values: Mapping[str, Any],
        start_method: str,
        by_path: Sequence[ModuleType] = (),
        reduce: Reducer | None = None,
        *,
        share_tensors: bool = True,
        may_use_a_file: bool = False,
    ) -> PickledValues:
        """Raises Unsendable, with the label of the value at fault.

        ``by_path`` are modules that the rank will have loaded, but whose name may stand for another.
        ``reduce`` is asked first how to pickle each object, and returns NotImplemented to decline.
        ``may_use_a_file`` spares the controller copies of large data, and costs it a descriptor.
        """
        if start_method == "fork" or not values:
            return cls(values)
        new_pickler = functools.partial(_OutboundPickler, by_path, reduce, share_tensors)
        output = _Output(_LARGE if may_use_a_file else math.inf)
        try:
            pickler = new_pickler(output)
            pickler.write(values)
        except Exception as error:
            label, path, cause = _find_unpicklable_part(
                values, lambda x: new_pickler(BytesIO()).write(x), error
            )
            reason = str(cause).rstrip(".") or type(cause).__name__
            advice = cause.ADVICE if isinstance(cause, _LockOfFork) else None
            raise Unsendable(label, f"{reason}, in {path}" if path else reason, advice) from None
        modules = Modules.locate(pickler.modules)
        file = None if output.file is None else pickler.duplicate_for_child(output.file.fileno())
        # The values stay alive with the parcel: a lock that is collected is gone for the ranks too.
        pickled = cls(values, output.memory.getvalue(), modules, tuple(pickler.fds), file)
        vars(pickled)["output"] = output  # and so does the file
        return pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return PickledValues, (None, self.data, self.modules, (), self.file) if self.data or self.file else (
            {},
        )

    def unpack(self) -> Mapping[str, Any]:
        if self.values is not None:
            return self.values
        if self.modules is not None:
            self.modules.install()
        if not isinstance(self.file, int):
            return _load(BytesIO(self.data), len(self.data))
        # All ranks share the file's offset, so each reads it through a mapping.
        with FileIO(self.file), mmap.mmap(self.file, 0, access=mmap.ACCESS_READ) as data:
            return _load(data, len(data))


def _load(file: Any, size: int) -> Mapping[str, Any]:
    unpickler = pickle.Unpickler(file)
    values: Mapping[str, Any] = unpickler.load()
    if file.tell() < size:
        classes, of_main = unpickler.load()
        _originals.update(classes)
        # The script does not run again, but what came from it must pickle by name, as for a queue.
        vars(sys.modules["__main__"]).update(of_main)
    return values


class _Output:
    """Takes a pickle into memory, and moves it to a file once it passes ``limit`` bytes."""

    def __init__(self, limit: float) -> None:
        self.memory = BytesIO()
        self.file: FileIO | None = None
        self._limit = limit

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        view = pickle.PickleBuffer(data).raw()
        if self.file is None and self.memory.tell() + len(view) > self._limit:
            self.file = private_fds.private(system.files.in_memory)
            weakref.finalize(self, private_fds.close, self.file).atexit = False
            write_all(self.file, self.memory.getvalue())
            self.memory = BytesIO()
        if self.file is None:
            self.memory.write(view)
        else:
            write_all(self.file, view)


@light_dataclass
class _SentFd:
    """It arrives as the rank's own number for the descriptor."""

    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_fd, (self.index,)


def _received_fd(index: int) -> int:
    return _received_fds[index]


@light_dataclass
class _DupFd:
    fd: int

    def detach(self) -> int:
        return self.fd


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, output: BytesIO | _Output) -> None:
        super().__init__(output, pickle.HIGHEST_PROTOCOL)

    @classmethod
    def pack(cls, value: object) -> bytes:
        output = BytesIO()
        cls(output).dump(value)
        return output.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:  # cloudpickle would drop the file name, and tracebacks their source
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _OutboundPickler(_Pickler):
    """cloudpickle for code, and multiprocessing's own reducers for queues, locks and shared memory.

    To those reducers it poses as the Popen of a process that is being spawned.
    """

    dispatch_table: ClassVar[Mapping[type, Any]] = ChainMap(
        cloudpickle.Pickler.dispatch_table,
        reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
    )
    DupFd = _DupFd

    def __init__(
        self,
        by_path: Sequence[ModuleType],
        reduce: Reducer | None,
        share_tensors: bool,
        output: BytesIO | _Output,
    ) -> None:
        super().__init__(output)
        self._share_tensors = share_tensors
        self._by_path = by_path
        self._reduce = reduce
        self.fds: list[int] = []
        self.modules: set[str] = set()
        self._classes: list[tuple[type, int]] = []
        self._of_main: dict[str, object] = {}

    def write(self, value: object) -> None:
        before = context.get_spawning_popen()
        context.set_spawning_popen(self)
        try:
            self.dump(value)
            if self._classes or self._of_main:
                self.dump((list(self._classes), dict(self._of_main)))
        finally:
            context.set_spawning_popen(before)

    def duplicate_for_child(self, fd: int) -> _SentFd:
        self.fds.append(system.pipes.Handle(fd))
        return _SentFd(len(self.fds) - 1)

    def reducer_override(self, obj: Any) -> Any:
        if self._reduce is not None and (reduced := self._reduce(obj)) is not NotImplemented:
            return reduced
        kind = type(obj)
        if "torch" in sys.modules and str(kind.__module__).partition(".")[0] == "torch":
            from . import tensors

            if (reduced := tensors.reduce(obj, share=self._share_tensors)) is not NotImplemented:
                return reduced
        locks = sys.modules.get("multiprocessing.synchronize")
        if locks and issubclass(kind, locks.SemLock) and obj._semlock.name is None and not _WINDOWS_PIPE:
            raise _LockOfFork("it holds a lock of the fork start method")
        if kind is _WINDOWS_PIPE:  # whose own reducer serves only one receiver
            return kind, (self.duplicate_for_child(obj.fileno()), obj.readable, obj.writable)
        if issubclass(kind, type | FunctionType) and (path := _home_among(self._by_path, obj)):
            return _from_module_at, (path, obj.__qualname__)
        reduced = super().reducer_override(obj)
        if issubclass(kind, ModuleType):
            self.modules.add(obj.__name__)
        elif issubclass(kind, type | FunctionType) and reduced is NotImplemented:
            self.modules.add(obj.__module__)
        elif issubclass(kind, type | FunctionType):
            if issubclass(kind, type):
                self._classes.append((obj, id(obj)))
            if vars(sys.modules["__main__"]).get(name := obj.__name__) is obj:
                self._of_main[name] = obj
        return reduced


def _home_among(modules: Sequence[ModuleType], obj: Any) -> str | None:
    for module in modules:
        with contextlib.suppress(AttributeError):
            if obj.__module__ == module.__name__ and operator.attrgetter(obj.__qualname__)(module) is obj:
                return module.__file__
    return None


def _from_module_at(path: str, qualname: str) -> object:
    return operator.attrgetter(qualname)(_modules_by_path[path])


class _ResultPickler(_Pickler):
    """Sends a local class home as the class that the controller has, so that isinstance and == hold."""

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_local = reduced is not NotImplemented and issubclass(type(obj), type)
        if not is_local or obj.__module__ == "builtins":
            return reduced
        copy = None
        with contextlib.suppress(Exception):
            copy = _Pickler.pack(obj)
        # Under fork a class has the id that it had in the controller.
        return _same_class, (obj.__bases__[0], obj.__name__, _originals.get(obj, id(obj)), copy)


def _same_class(base: type, name: str, original_id: int, copy: bytes | None) -> Any:
    candidate: type
    for candidate in type.__subclasses__(base):
        if id(candidate) == original_id and candidate.__name__ == name:
            return candidate
    if copy is None:
        raise pickle.UnpicklingError(f"class {name} exists only in the rank, and cannot be pickled")
    return pickle.loads(copy)


def pack_result(value: object) -> bytes:
    """Without multiprocessing's reducers, which need the sender alive. ``pickle.loads`` reads it."""
    return dumps(value) if type(value) in _ATOMS else _ResultPickler.pack(value)


_MAX_DEPTH = 5
_MAX_PARTS = 200


def _find_unpicklable_part(
    values: Mapping[str, object], pack: Callable[[object], object], error: Exception
) -> tuple[str, str, Exception]:
    """The label of the value at fault, a phrase for the part of it (or ""), and that part's error."""
    label = ", ".join(values)
    steps: list[str] = []
    seen: set[int] = set()
    parts: Iterator[tuple[str, object]] = iter(values.items())
    for depth in range(_MAX_DEPTH):
        for name, part in parts:
            if id(part) in seen:
                continue
            try:
                pack(part)
            except Exception as its_error:
                if depth and type(its_error) is not type(error):
                    continue  # such as the raw lock inside one that has said why it cannot travel
                error = its_error
                seen.add(id(part))
                label, steps = (label, [*steps, name]) if depth else (name, steps)
                parts = iter(_readable_parts(part))
                break
        else:
            break
    return label, " of ".join(reversed(steps)), error


def _readable_parts(value: object) -> list[tuple[str, object]]:
    """Return the parts up to the first error. A mock that poses as a function may raise one."""
    found = []
    with contextlib.suppress(Exception):
        for part in islice(_parts(value), _MAX_PARTS):
            found.append(part)
    return found


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield f"the captured variable {name!r}", cell.cell_contents
        for name in _names(value.__code__):
            if name in value.__globals__:
                yield f"the global {name!r}", value.__globals__[name]
        for name, parameter in inspect.signature(value).parameters.items():
            yield f"the default for {name!r}", parameter.default
    elif inspect.ismethod(value):
        yield "the object", value.__self__
    elif isinstance(value, functools.partial):
        yield "the function", value.func
        yield from ((f"argument {key!r}", x) for key, x in (*enumerate(value.args), *value.keywords.items()))
    elif isinstance(value, dict):
        yield from ((f"item {key!r}", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"item {index}", item) for index, item in enumerate(value))
    else:
        public = ((name, x) for name, x in getattr(value, "__dict__", {}).items() if name[:1] != "_")
        yield from ((f"attribute {name!r}", item) for name, item in public)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
