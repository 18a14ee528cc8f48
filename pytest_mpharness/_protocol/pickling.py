"""Pickles the values that a controller sends to its ranks, and the results that ranks send back.

The standard ``pickle`` is not enough for either direction. Tests pass lambdas and local classes, which need
cloudpickle, together with queues and locks, which need the reducers of ``multiprocessing``. A reducer is a
function that tells pickle how to rebuild an object. cloudpickle pickles a function or a class *by reference*,
as its module and name, if it can be imported. Otherwise it pickles it *by value*, with its code.

- ``PickledValues.pack`` runs in the controller. It makes one pickle for all ranks, and collects the file
  descriptors and the modules that the pickle needs. If pickling fails, it searches the values for the part
  that cannot be pickled, so that the error can name it.
- ``PickledValues.unpack`` runs in a rank.
- ``pack_result`` pickles return values, exceptions and the values of collectives. A class that the controller
  has sent by value arrives back there as the original class.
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
from io import BytesIO, FileIO  # These are bound now, before a test can mock them.
from itertools import islice
from multiprocessing import connection, context, reduction
from pickle import dumps
from types import CodeType, FunctionType, ModuleType
from typing import Any, ClassVar

import cloudpickle

from .. import _system as system
from .._system import private_fds
from .._util.records import light_dataclass
from . import machine_bound
from .channel import write_all
from .imports import Modules
from .machine_bound import REMOTE

Reducer = Callable[[Any], Any]

_IN_MEMORY_LIMIT = 1 << 20  # A pickle of more bytes than this goes to a file, if the caller allows that.
_SIMPLE_TYPES = (type(None), bool, int, float, str)  # A result of these types does not need cloudpickle.
_WINDOWS_PIPE = getattr(connection, "PipeConnection", None)  # This is None on other systems.

# In a rank, this holds the descriptors that came with the message whose values are being unpickled.
_received_fds: list[int] = []

# In a rank, this holds the rank's own copies of the modules that a pickle refers to by path.
_modules_by_path: dict[str, ModuleType] = {}

# In a rank, this maps each class that was pickled by value to the id of the original in the controller.
_originals: dict[type, int] = {}


def set_received_fds(fds: Sequence[int]) -> None:
    """Record the descriptors that came with a message. Call this in a rank before unpickling its values."""
    _received_fds[:] = fds


def register_modules(modules: Iterable[ModuleType]) -> None:
    """Record a rank's own copies of the modules that pickles refer to by path, which are conftests."""
    _modules_by_path.update({str(module.__file__): module for module in modules})


def module_at(path: str | None) -> ModuleType | None:
    """Return the module that ``register_modules`` has recorded for this file, or None."""
    return _modules_by_path.get(path or "")


class PackError(Exception):
    """Raised if a value cannot be pickled for the ranks. The caller builds the user's message from it.

    Attributes:
        label: The label of the value that cannot be pickled.
        explanation: The text of the pickling error, and the part of the value that has caused it.
        advice: What the user should do if the cause is a lock that cannot be sent, and otherwise
            None. It must replace the usual advice to build the value in each rank, because the ranks would
            then not share the lock.
    """

    def __init__(self, label: str, explanation: str, advice: str | None) -> None:
        super().__init__(label, explanation, advice)
        self.label = label
        self.explanation = explanation
        self.advice = advice


class _ForkLockError(pickle.PicklingError):
    """Raised for a lock that was made for the ``fork`` start method. A process can only inherit that."""

    ADVICE = "Make it with mp_context or, in a fixture of wider scope, with pytest_mpharness.get_context()."


@light_dataclass
class PickledValues:
    """A set of labelled values, in the form in which they are sent to ranks.

    Under ``fork`` nothing is pickled, because the ranks inherit this object together with the values.

    Attributes:
        values: The original values, by label. It is None in a rank that has received them as a pickle.
        data: The pickle, unless it is in ``file``.
        modules: The modules that the pickle refers to.
        fds: The descriptors that the controller must send together with this object.
        file: The file that holds a large pickle instead of ``data``. It is a ``_SentFd`` in the controller,
            and a descriptor in a rank.
    """

    values: Mapping[str, Any] | None
    data: bytes = b""
    modules: Modules | None = None
    fds: tuple[int, ...] = ()
    file: _SentFd | int | None = None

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
        """Pack values in the controller. Raise ``PackError`` if one of them cannot be pickled.

        Args:
            values: The values, each under the label by which an error message names it.
            start_method: The ranks' start method, or ``REMOTE``. Any method but ``fork`` makes a pickle.
            by_path: Modules that the rank will have loaded, but whose names are ambiguous, as those of
                conftests are. The pickle refers to their functions and classes by the module's file.
            reduce: A reducer that is tried first for each object. It returns NotImplemented to decline.
            share_tensors: Whether PyTorch's tensors are moved to shared memory, instead of being copied.
            may_use_a_file: Whether a large pickle may be written to a file. The controller then makes no
                copies of the data in its memory, but holds one more descriptor.
        """
        if start_method == "fork" or not values:
            return cls(values)
        pickler_class = _RemotePickler if start_method == REMOTE else _OutboundPickler
        new_pickler = functools.partial(
            pickler_class, by_path, reduce, share_tensors and start_method != REMOTE
        )
        output = _Output(_IN_MEMORY_LIMIT if may_use_a_file else math.inf)
        try:
            pickler = new_pickler(output)
            pickler.write(values)
        except Exception as error:
            label, path, cause = _find_unpicklable_part(
                values, lambda part: new_pickler(BytesIO()).write(part), error
            )
            reason = str(cause).rstrip(".") or type(cause).__name__
            advice = (
                cause.ADVICE
                if isinstance(cause, _ForkLockError | machine_bound.CannotCrossMachines)
                else None
            )
            raise PackError(label, f"{reason}, in {path}" if path else reason, advice) from None
        modules = Modules.locate(pickler.modules)
        file = None if output.file is None else pickler.add_fd(output.file.fileno())
        # Keep the values alive. A lock that is garbage-collected here could no longer be opened by the ranks.
        pickled = cls(values, output.memory.getvalue(), modules, tuple(pickler.fds), file)
        # Keep the output alive too, because its file is closed when it is garbage-collected.
        vars(pickled)["output"] = output
        return pickled

    def __reduce__(self) -> tuple[Any, ...]:
        """Send only the pickle, without the original values. If there is no pickle, send no values."""
        if self.data or self.file:
            return PickledValues, (None, self.data, self.modules, (), self.file)
        return PickledValues, ({},)

    def unpack(self) -> Mapping[str, Any]:
        """Return the values by label. If they came with descriptors, call ``set_received_fds`` first."""
        if self.values is not None:
            return self.values
        if self.modules is not None:
            self.modules.install()
        if not isinstance(self.file, int):
            return _load(BytesIO(self.data), len(self.data))
        # Map the file instead of reading it, because all ranks share one file offset.
        with FileIO(self.file), mmap.mmap(self.file, 0, access=mmap.ACCESS_READ) as data:
            return _load(data, len(data))


def _load(file: Any, size: int) -> Mapping[str, Any]:
    """Unpickle what ``_OutboundPickler.write`` has written, which is ``size`` bytes long."""
    unpickler = pickle.Unpickler(file)
    values: Mapping[str, Any] = unpickler.load()
    if file.tell() < size:
        class_ids, main_globals = unpickler.load()
        _originals.update(class_ids)
        # A rank does not run the controller's script again. Put the script's functions and classes into
        # `__main__`, so that the standard pickle can find them by name, as when the rank uses a queue.
        vars(sys.modules["__main__"]).update(main_globals)
    return values


class _Output:
    """A pickler's output, which is kept in memory until it exceeds ``limit`` bytes, and then in a file."""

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
    """A placeholder for a descriptor, which is unpickled as the rank's own number for that descriptor.

    ``index`` is the descriptor's position among those that are sent with the message.
    """

    index: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_fd, (self.index,)


def _received_fd(index: int) -> int:
    return _received_fds[index]


@light_dataclass
class _DupFd:
    """The wrapper in which the reducers of ``multiprocessing`` expect to receive a descriptor."""

    fd: int

    def detach(self) -> int:
        return self.fd


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that keeps the file names of code objects."""

    def __init__(self, output: BytesIO | _Output) -> None:
        super().__init__(output, pickle.HIGHEST_PROTOCOL)

    @classmethod
    def pack(cls, value: object) -> bytes:
        output = BytesIO()
        cls(output).dump(value)
        return output.getvalue()

    def reducer_override(self, obj: Any) -> Any:
        # cloudpickle would drop the code's file name, and tracebacks would then show no source lines.
        if type(obj) is CodeType:
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


class _OutboundPickler(_Pickler):
    """Pickles values for ranks, and collects the descriptors and the modules that the pickle needs.

    It uses cloudpickle for code, and the reducers of ``multiprocessing`` for queues, locks and shared memory.
    Those reducers expect a process to be in the middle of being spawned, and pass descriptors through its
    ``Popen`` object. This class acts as that object, which is why it has ``DupFd`` and
    ``duplicate_for_child``.

    Attributes:
        fds: The descriptors to send with the pickle.
        modules: The names of the modules that the pickle refers to.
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
        # These record what has been pickled by value: each class with its id, and the globals of `__main__`.
        self._class_ids: list[tuple[type, int]] = []
        self._main_globals: dict[str, object] = {}

    def write(self, value: object) -> None:
        """Pickle the value. A second pickle follows if ``_load`` must register what was pickled by value."""
        previous_popen = context.get_spawning_popen()
        context.set_spawning_popen(self)
        try:
            self.dump(value)
            if self._class_ids or self._main_globals:
                # Both pickles use the same memo, so this one refers to the objects in the first.
                self.dump((list(self._class_ids), dict(self._main_globals)))
        finally:
            context.set_spawning_popen(previous_popen)

    def duplicate_for_child(self, fd: int) -> _SentFd:
        return self.add_fd(fd)

    def add_fd(self, fd: int) -> _SentFd:
        """Add a descriptor to those that will be sent, and return the placeholder to pickle for it."""
        self.fds.append(system.pipes.Handle(fd))
        return _SentFd(len(self.fds) - 1)

    def reducer_override(self, obj: Any) -> Any:
        """Return a reduce tuple for ``obj``, or NotImplemented to have it pickled in the usual way."""
        if self._reduce is not None:
            reduced = self._reduce(obj)
            if reduced is not NotImplemented:
                return reduced

        kind = type(obj)
        if "torch" in sys.modules and str(kind.__module__).partition(".")[0] == "torch":
            from . import tensors

            reduced = tensors.reduce(obj, share=self._share_tensors)
            if reduced is not NotImplemented:
                return reduced

        # A rank opens a lock by its name, and a lock that was made for `fork` has none. On Windows no lock
        # has a name, and its handle is sent instead.
        locks = sys.modules.get("multiprocessing.synchronize")
        if locks and issubclass(kind, locks.SemLock) and obj._semlock.name is None and not _WINDOWS_PIPE:
            raise _ForkLockError("it holds a lock of the fork start method")
        if kind is _WINDOWS_PIPE:  # The standard reducer for this class works for only one receiver.
            return kind, (self.duplicate_for_child(obj.fileno()), obj.readable, obj.writable)

        is_class_or_function = issubclass(kind, type | FunctionType)
        if is_class_or_function:
            path = _defining_file(self._by_path, obj)
            if path:
                return _from_module_at, (path, obj.__qualname__)

        # Let cloudpickle decide, and record what the rank will need to unpickle the object.
        reduced = super().reducer_override(obj)
        if issubclass(kind, ModuleType):
            self.modules.add(obj.__name__)
        elif is_class_or_function and reduced is NotImplemented:  # It is pickled by reference.
            self.modules.add(obj.__module__)
        elif is_class_or_function:  # It is pickled by value.
            if issubclass(kind, type):
                self._class_ids.append((obj, id(obj)))
            name = obj.__name__
            if vars(sys.modules["__main__"]).get(name) is obj:
                self._main_globals[name] = obj
        return reduced


class _RemotePickler(_OutboundPickler):
    """Pickles values for the ranks of a launcher, and refuses those that work only within one machine."""

    def duplicate_for_child(self, fd: int) -> _SentFd:
        raise machine_bound.CannotCrossMachines("shared memory or an open descriptor")

    def reducer_override(self, obj: Any) -> Any:
        machine_bound.check(obj)
        reduced = super().reducer_override(obj)
        pathlib = sys.modules.get("pathlib")
        if reduced is NotImplemented and pathlib and type(obj) is pathlib.PosixPath:
            # Older Pythons pickle a path in parts. In one piece, a rank can look for `tmp_path` in the
            # pickle.
            return type(obj), (str(obj),)
        return reduced


def _defining_file(modules: Sequence[ModuleType], obj: Any) -> str | None:
    """Return the file of the module in ``modules`` that defines this function or class, or None."""
    for module in modules:
        with contextlib.suppress(AttributeError):
            if obj.__module__ == module.__name__ and operator.attrgetter(obj.__qualname__)(module) is obj:
                return module.__file__
    return None


def _from_module_at(path: str, qualname: str) -> object:
    """Return a function or class from the rank's own copy of a module. Unpickling calls this in a rank."""
    return operator.attrgetter(qualname)(_modules_by_path[path])


class _ResultPickler(_Pickler):
    """Pickles a rank's results, so that a local class arrives as the class that the controller already has.

    If the controller got a copy of the class instead, ``isinstance`` and ``==`` would fail for its instances.
    """

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        is_local_class = reduced is not NotImplemented and issubclass(type(obj), type)
        # cloudpickle also has reducers for built-in types such as NoneType, which are not local classes.
        if not is_local_class or obj.__module__ == "builtins":
            return reduced
        pickled_copy = None
        with contextlib.suppress(Exception):
            pickled_copy = _Pickler.pack(obj)
        # A class that was inherited through a fork still has the id that it had in the controller.
        original_id = _originals.get(obj, id(obj))
        return _find_original_class, (obj.__bases__[0], obj.__name__, original_id, pickled_copy)


def _find_original_class(base: type, name: str, original_id: int, pickled_copy: bytes | None) -> Any:
    """Return the subclass of ``base`` that has this name and id. Unpickling a result calls this.

    If this process has no such class, as when the rank has defined it, unpickle the copy instead.
    """
    candidate: type
    for candidate in type.__subclasses__(base):
        if id(candidate) == original_id and candidate.__name__ == name:
            return candidate
    if pickled_copy is None:
        raise pickle.UnpicklingError(f"class {name} exists only in the rank, and cannot be pickled")
    return pickle.loads(pickled_copy)


def pack_result(value: object) -> bytes:
    """Pickle a result, in a form that a plain ``pickle.loads`` can read.

    The reducers of ``multiprocessing`` are not used, because they need the sender to be still alive.
    """
    return dumps(value) if type(value) in _SIMPLE_TYPES else _ResultPickler.pack(value)


# The search for an unpicklable part goes this many levels deep, and tries this many parts of each object.
_MAX_DEPTH = 5
_MAX_PARTS = 200


def _find_unpicklable_part(
    values: Mapping[str, object], pack: Callable[[object], object], error: Exception
) -> tuple[str, str, Exception]:
    """Find the cause of ``error``, which was raised by pickling all the values together.

    Call ``pack`` on each value to find the first that fails, then on each part of that value, and so on.

    Returns:
        The label of the value, a phrase that names the unpicklable part, and the error for that part. The
        phrase reads like "item 0 of the captured variable 'locks'", and is empty if no part was found. If no
        value fails by itself, the label lists all of them.
    """
    label = ", ".join(values)
    steps: list[str] = []  # These names lead from the value down to the unpicklable part.
    seen: set[int] = set()  # This holds the ids of the objects on that path, so that a cycle is not followed.
    parts: Iterator[tuple[str, object]] = iter(values.items())
    for depth in range(_MAX_DEPTH):
        for name, part in parts:
            if id(part) in seen:
                continue
            try:
                pack(part)
            except Exception as part_error:
                # A part that fails in another way is not the cause. For example, a lock of the fork start
                # method has its own helpful error, and the raw lock inside it has only a generic one.
                if depth > 0 and type(part_error) is not type(error):
                    continue
                error = part_error
                seen.add(id(part))
                if depth == 0:
                    label = name
                else:
                    steps.append(name)
                parts = iter(_readable_parts(part))
                break
        else:
            break  # No part fails, so the object that contains them is the cause.
    return label, " of ".join(reversed(steps)), error


def _readable_parts(value: object) -> list[tuple[str, object]]:
    """Return the named parts of a value, up to the first one that cannot be read.

    Reading the parts can raise an exception, as it does for a mock that claims to be a function.
    """
    found = []
    with contextlib.suppress(Exception):
        for part in islice(_parts(value), _MAX_PARTS):
            found.append(part)
    return found


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """Yield the objects that ``value`` refers to, each with the phrase that names it in an error message."""
    if isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty if the variable has no value.
                yield f"the captured variable {name!r}", cell.cell_contents
        for name in _names_used_by(value.__code__):
            if name in value.__globals__:
                yield f"the global {name!r}", value.__globals__[name]
        for name, parameter in inspect.signature(value).parameters.items():
            yield f"the default for {name!r}", parameter.default
    elif inspect.ismethod(value):
        yield "the object", value.__self__
    elif isinstance(value, functools.partial):
        yield "the function", value.func
        for key, argument in [*enumerate(value.args), *value.keywords.items()]:
            yield f"argument {key!r}", argument
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"item {key!r}", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield f"item {index}", item
    else:
        for name, attribute in getattr(value, "__dict__", {}).items():
            if name[:1] != "_":
                yield f"attribute {name!r}", attribute


def _names_used_by(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that the code uses, including in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used_by(constant)
