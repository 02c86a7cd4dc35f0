"""Take the descriptors out of a message as it is pickled, and put them back as it is unpickled.

A shared tensor pickles as a `Duplicate`, whose `detach()` gives the receiver a descriptor. Python's
own fetches that from the live sender, over a new connection. Ours only names one that has come with
the message. The framework's reducers run unchanged.
"""

import itertools
import os
import threading
from functools import wraps
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple, Union

from .._base.patch import Site
from . import files

_serials = itertools.count()
# The key names a message. An entry stays for as long as a reducer puts off its `detach()`.
arrived: Dict[int, "Descriptors"] = {}


class Descriptors:
    """One message's descriptors. Dropping this closes those that have not been handed out."""

    def __init__(self) -> None:
        self.message = 0  # names it among those of all processes
        self.numbers: List[int] = []
        # By position, what was in the files for which there was no room. Their numbers are -1.
        self.contents: Dict[int, Union[bytes, memoryview]] = {}
        self.uses: List[int] = []  # for each, how many references are still to be detached

    def add_contents(self, contents: memoryview) -> None:
        self.contents[len(self.numbers)] = contents
        self.numbers.append(-1)

    def close_last(self, count: int) -> None:
        """Make room: keep only the contents of those of the latest that are shared memory."""
        for position in range(len(self.numbers) - count, len(self.numbers)):
            number = self.numbers[position]
            if files.is_nameless(number):
                self.contents[position], self.numbers[position] = files.read_whole(number), -1
                os.close(number)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for number in self.numbers:
            if number >= 0:
                close(number)


class Reference(NamedTuple):
    message: int
    position: int

    def detach(self) -> int:
        held, position = arrived[self.message], self.position
        if position in held.contents:
            with files.shared_copy(held.contents.pop(position)) as file:
                held.numbers[position] = os.dup(file.fileno())
        number = held.numbers[position]
        held.uses[position] -= 1
        if held.uses[position]:
            return os.dup(number)
        held.numbers[position] = -1
        return number


class Collector:
    """Gathers the descriptors of what this thread pickles inside `call`."""

    found: Optional[Descriptors] = None

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check  # raises if the message is no longer wanted
        self._positions: Dict[Tuple[int, int, int], int] = {}

    def call(self, dumps: Callable[[object], memoryview], message: object) -> memoryview:
        outer, _local.collector = _local.collector, self
        try:
            return dumps(message)
        finally:
            _local.collector = outer

    def add(self, number: int) -> Reference:
        self._check()
        found = self.found
        if found is None:
            found = self.found = Descriptors()
            found.message = os.getpid() << 40 | next(_serials)
        # Several views of one storage may each ask, and the receiver needs only one descriptor.
        status = os.fstat(number)
        key = number, status.st_dev, status.st_ino
        position = self._positions.setdefault(key, len(found.numbers))
        if position == len(found.numbers):
            found.numbers.append(os.dup(number))  # A reducer may close its own at once.
            found.uses.append(0)
        found.uses[position] += 1
        return Reference(found.message, position)


class _Local(threading.local):
    collector: Optional[Collector] = None


_local = _Local()


def collecting(original: Callable[[int], object]) -> Callable[[int], object]:
    """Wrap the function that makes a `Duplicate`. Outside a `Collector` this changes nothing."""

    @wraps(original)
    def duplicate(fd: int) -> object:
        collector = _local.collector
        return original(fd) if collector is None else collector.add(fd)

    return duplicate


def wrap_duplicate(site: Site) -> object:
    return collecting(site.original)
