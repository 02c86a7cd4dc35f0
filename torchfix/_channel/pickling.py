"""Two hooks in multiprocessing's pickling. They act on a thread that is inside `call`.

One gives each new pickler an adapter's reducers. Those that the framework and the program have
registered stay as they are.

The other takes the descriptors out of a message. Shared memory pickles as a `Duplicate`, whose
`detach()` gives the receiver a descriptor. Python's own fetches that from the live sender, over a
new connection. Ours only names one that has come with the message.
"""

import itertools
import os
import threading
from functools import wraps
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple, TypeVar

from .._base.patch import Site
from .._base.transfer import Reducers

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
        self.message = os.getpid() << 40 | next(_serials)  # names it among those of all processes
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
override: Optional[Callable[[Any], object]] = (
    None  # each pickler's `reducer_override`; see `by_value`
)


def call(ours: Reducers, collector: Optional[Collector], work: Callable[..., T], *args: Any) -> T:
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
