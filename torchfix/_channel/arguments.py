"""How the dataset and the other arguments get to a worker that is not forked.

Python writes them to a pipe, and the worker reads them only after it has imported the program. If
they are more than that pipe holds, `Process.start()` waits, and so stock's workers start one after
another. We pickle them apart from the `Process`, and a large pickle goes down the worker's channel,
before its first task. The sender's thread waits for the worker, and the next one can start.

The worker unpickles them at the same point as on stock, and as they come, so it holds no copy.
"""

import io
import pickle
from socket import socket
from typing import TYPE_CHECKING, Any, Callable, Dict, List, NamedTuple, Tuple, Union

from .._base import system
from . import by_value, framing
from .status import Status

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Arguments(NamedTuple):
    """The framework's loop for a worker, and what it is called with."""

    loop: Callable[..., None]
    args: List[Any]
    kwargs: Dict[str, Any]


Delivery = Union[bytes, int]  # a pickle, or the size of one that comes down the channel


class Pickled:
    """Goes among a `Process`'s arguments, and unpickles as what `receive(delivery)` returns.

    The pickling has to happen inside `Process.start()`. Only there does Python let a lock, a queue
    or a descriptor be pickled for a new process.
    """

    def __init__(
        self,
        arguments: Arguments,
        receive: Callable[[Delivery], Arguments],
        explain: Callable[[Arguments, Exception], None],
    ) -> None:
        self._arguments, self._receive, self._explain = arguments, receive, explain
        self.parts: List[framing.Bytes] = []  # for the channel
        self.size = 0
        # Its memo keeps alive what a `__getstate__` has made. On Windows, the shared memory of such
        # a tensor would otherwise be gone before the worker has opened it.
        self.pickler: by_value.Pickler

    def __reduce__(self) -> Tuple[Callable[[Delivery], Arguments], Tuple[Delivery]]:
        parts = self.parts
        self.pickler = by_value.Pickler(lambda data: parts.append(bytes(data)))
        try:
            self.pickler.dump((self._arguments, self.pickler.sent))
        except Exception as error:
            self._explain(self._arguments, error)
            raise
        self.size = sum(map(len, parts))
        if self.size > system.PIPE_ROOM:
            return self._receive, (self.size,)
        self.parts = []
        return self._receive, (b"".join(parts),)


def load(delivery: Delivery, channel: socket, words: Status) -> Arguments:
    if isinstance(delivery, bytes):
        arguments, received = pickle.loads(delivery)
    else:
        arguments, received = pickle.load(io.BufferedReader(_Start(channel, delivery, words)))
    by_value.note_received(received)
    return arguments  # type: ignore[no-any-return]


class _Start(io.RawIOBase):
    """The first so many bytes of the channel. A reader's buffer must not take a task after them."""

    def __init__(self, channel: socket, size: int, words: Status) -> None:
        self._channel, self._left, self._status = channel, size, words

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        size = min(self._left, len(memoryview(buffer)), framing.MOST_BYTES)
        count = self._channel.recv_into(buffer, size) if size else 0
        self._left -= count
        self._status.has_read_arguments = not self._left
        return count
