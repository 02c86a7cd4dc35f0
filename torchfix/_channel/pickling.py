"""Pickling a message: its descriptors, an adapter's reducers, and the error if it fails.

Runs in both processes, on the thread that pickles or unpickles.

We use multiprocessing's own pickler, so that every reducer that torch and the program have
registered keeps working. Two hooks in it act on a thread that is inside `call`, and on no other.

One adds an adapter's reducers to each new pickler.

The other takes the descriptors out of a message. Shared memory pickles as a `Duplicate`, whose
`detach()` gives the receiver a descriptor. Python's own fetches that from the live sender, over a
new connection. Ours is a `Reference`, which only names one that has come with the message.
"""

import itertools
import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from functools import wraps
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple, Type, TypeVar

from .._base.frames import resolve
from .._contract import Reducers, Site

T = TypeVar("T")
Lock = Tuple[Callable[[], object], int, int]  # a weak reference to a map, its address and its size
_serials = itertools.count()
# The key names a message. An entry stays for as long as a reducer puts off its `detach()`.
arrived: Dict[int, "Descriptors"] = {}


class OnUnpickle:
    """Unpickling this calls the function, and gives its result."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> Tuple[Any, ...]:
        return self._call


class Descriptors:
    """One message's descriptors. Dropping this closes those that have not been handed out."""

    maps: Dict[int, memoryview]  # the receiver's maps of its sender's segments
    numbers: List[int] = []  # for `__del__`, if a Ctrl-C has unwound a worker inside `__init__`

    def __init__(self) -> None:
        # This names it among the messages of all processes. A pid has at most 22 bits, so 40 for
        # the serial number make 62, which fit in a frame's header.
        self.message = os.getpid() << 40 | next(_serials)
        self.numbers = []  # Each is -1 once it has been handed out.
        self.locks: List[Lock] = []  # the maps that have taken the place of those of segments

    def is_unclaimed(self) -> bool:
        return max(self.numbers) >= 0

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for number in self.numbers:
            if number >= 0:
                close(number)


class Reference(NamedTuple):
    message: int
    position: int

    def detach(self) -> int:
        numbers = arrived[self.message].numbers
        number, numbers[self.position] = numbers[self.position], -1
        return number


class Collector:
    """Gathers the descriptors of what is pickled."""

    found: Optional[Descriptors] = None

    def add(self, number: int) -> Reference:
        found = self.found = self.found or Descriptors()
        found.numbers.append(os.dup(number))  # A reducer may close its own at once.
        return Reference(found.message, len(found.numbers) - 1)


class _Local(threading.local):
    reducers: Optional[Reducers] = None
    collector: Optional[Collector] = None


_local = _Local()
default = Reducers()  # for the picklers outside `call`. An adapter may replace it.
# Each pickler's `reducer_override`, in a worker that has got classes by value; see `link`.
override: Optional[Callable[[Any], object]] = None


def call(ours: Reducers, collector: Optional[Collector], work: Callable[..., T], *args: Any) -> T:
    """Call `work` with both hooks on. A reducer may pickle a message of its own, so calls nest."""
    outer = _local.reducers, _local.collector
    try:
        _local.reducers, _local.collector = ours, collector
        return work(*args)
    finally:
        _local.reducers, _local.collector = outer


def collecting(original: Callable[[int], object]) -> Callable[[int], object]:
    """Wrap the function that makes a `Duplicate`."""

    @wraps(original)
    def duplicate(fd: int) -> object:
        collector = _local.collector
        return original(fd) if collector is None else collector.add(fd)

    return duplicate


def adding(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the constructor of multiprocessing's pickler, which makes a table for each instance."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        if override and not hasattr(self, "reducer_override"):
            self.reducer_override = override
        original(self, *args, **kwargs)
        (_local.reducers or default).add_to(self.dispatch_table)

    return __init__


def wrap_duplicate(site: Site) -> object:
    return collecting(site.original)


def wrap_pickler(site: Site) -> object:
    return adding(site.original)


# Errors that cross between the processes. An exception itself often does not pickle, so its class
# and a text go instead.


Original = Optional[Tuple[type, str]]  # the type and text of an exception inside a message
# The characters of a traceback that are kept. At 4 bytes each, they fit in the 1 MB that a worker
# has in the status file.
_LONGEST = 100_000
IN_FLIGHT = (
    "Too many references: this user's processes have more descriptors in sockets than this one's "
    "limit on open files. Raise `ulimit -n`"
)
_NO_FREE_DESCRIPTORS = (
    "Too many open files: this process has no room for the descriptors of the tensors that it "
    "was sent. Close some files, keep clones of shared tensors, or raise `ulimit -n`."
)


class Failure(NamedTuple):
    """Takes the place of a message that could not be pickled, sent or rebuilt."""

    batch: int
    error: Exception


class Traceback(Exception):
    """The text of a traceback, to show as an error's cause."""


def describe_error(
    error: Exception, where: str, original: Original = None
) -> Tuple[Type[Exception], str]:
    """The type and text to raise in another process, in the form that torch gives its own."""
    kind, text = type(error), f"Caught {type(error).__name__} {where}.\nOriginal {_text(error)}"
    if original is not None:
        kind, text = original[0], f"{original[1]}\nThat error could not be sent as it is. {text}"
    if issubclass(kind, StopIteration):  # Out of `next()`, it would end the epoch in silence.
        return RuntimeError, text
    # A class that is local to a function does not pickle, but one of its bases does.
    for base in kind.__mro__:
        with suppress(Exception):
            if issubclass(base, Exception) and base is not Exception:
                pickle.dumps(base)
                return base, text
    return RuntimeError, text


def rebuild_error(kind: Type[Exception], text: str) -> Exception:
    """An exception of that class which shows that text, or else a RuntimeError that does."""
    with suppress(Exception):  # Its constructor may want other arguments.
        error = kind(_Unquoted(text) if issubclass(kind, KeyError) else text)
        if text in str(error):
            return error
    return RuntimeError(text)


class _Unquoted(str):
    """A KeyError shows the `repr` of its text, which would be one quoted line."""

    def __repr__(self) -> str:
        return str(self)


def error_to_text(error: Exception) -> bytes:
    """An error as text: one line with the names of its classes, and then its traceback."""
    names = " ".join(f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__)
    return f"{names}\n{_text(error)[-_LONGEST:]}".replace("\0", "").encode(errors="replace")


def error_from_text(written: str) -> Tuple[Type[Exception], str]:
    """The first of those classes that this process has already imported, and the traceback."""
    names, _, text = written.partition("\n")
    for module, _, name in (each.partition(":") for each in names.split()):
        with suppress(Exception):
            kind = getattr(*resolve(sys.modules[module], name))
            if issubclass(kind, Exception):
                return RuntimeError if issubclass(kind, StopIteration) else kind, text
    return RuntimeError, text


def without_frames(error: Exception) -> Exception:
    """An error waits for its turn inside the iterator, so its frames must not hold the iterator."""
    cause = Traceback(f"A message from a DataLoader's queue could not be rebuilt.\n{_text(error)}")
    error.__cause__, error.__context__ = cause, None
    return error.with_traceback(None)


def not_received() -> Exception:
    """The error for descriptors that did not arrive. The kernel drops them without giving a cause
    when this process has no room for them, and torch raises a RuntimeError for that."""
    return RuntimeError(_NO_FREE_DESCRIPTORS)


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))
