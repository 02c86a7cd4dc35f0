"""All that the main process gives a new worker, and how it gets there without a fork.

Runs on the caller, and in a new worker as it unpickles.

A forked worker simply inherits its `Link` and its `Arguments`. Under spawn and forkserver they are
pickled, and stock has two faults there:

- Python writes the pickle to a pipe, and the worker reads it only after it has imported the
  program. If it is more than that pipe holds, `Process.start()` waits, and so workers start one
  after another. See `Pickled`.
- pickle refuses a lambda, and a worker cannot find a notebook's classes. See `Pickler`.
"""

import functools
import io
import os
import pickle
import sys
import weakref
from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from socket import socket
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Dict,
    List,
    MutableMapping,
    NamedTuple,
    Optional,
    Sequence,
    Set,
    Tuple,
    Union,
)

from .._base import stdlib, system
from .._contract import Config
from . import pickling, transport
from .status import Slot, Status


class Positions(NamedTuple):
    """Where these are among the arguments of the framework's worker loop."""

    tasks: int
    results: int
    dataset: int
    done: Optional[int] = None

    def dataset_in(self, args: Sequence[Any]) -> object:
        """From torch 2.14 it comes in a list, which the loop empties."""
        dataset = args[self.dataset]
        return dataset[0] if type(dataset) is list and len(dataset) == 1 else dataset


class OpenFile(NamedTuple):
    """A file that the main process has open for reading. See `_worker/inherited.py`."""

    descriptor: int
    path: str
    flags: int
    position: int
    facts: os.stat_result
    may_be_locked: bool  # The system does not say whether it has an exclusive `flock`.


class Link(NamedTuple):
    """A worker's connections to the main process, and its settings."""

    config: Config
    slot: Slot
    stopping: Connection  # turns readable when the workers are asked to stop
    lifeline: Connection  # closes when the main process dies
    control: socket  # see the end of `status`
    channel: socket  # tasks come down it, and batches go up
    allowed: int  # see `transport.allowance`
    unblock: Sequence[int]  # the signals that we, and not the program, blocked to start the worker
    spared: Sequence[int]  # the signals that must not end it if they are the job's
    positions: Positions
    files: Sequence[OpenFile]  # those in which a forked worker gets a position of its own

    @property
    def is_forked(self) -> bool:
        return self.config.method == "fork"


# Classes and functions by value.


Key = Tuple[int, str]  # a class's or a function's id in the main process, and its name
Sent = Dict[Key, object]

_MAIN = ("__main__", "__mp_main__")  # The main script has the second name in a spawned process.
_VIEWS = (view for kind in (dict, OrderedDict) for view in (kind.keys, kind.values, kind.items))
# Besides functions and classes, datasets often hold these, and pickle refuses them.
_REFUSED: Set[type] = {
    ModuleType,
    MappingProxyType,
    *(type(view(OrderedDict())) for view in _VIEWS),
}
_CACHED = type(lru_cache()(int))
_WATCHED = {FunctionType, _CACHED, *_REFUSED}
# cloudpickle would turn an open text file into a StringIO, in which a byte offset leads to another
# line, and a view of floats into bytes. An error is better than wrong samples.
_ALTERED = (io.TextIOWrapper, memoryview)
_known: MutableMapping[Key, object] = weakref.WeakValueDictionary()


class Pickler(ForkingPickler):
    """Pickles a worker's arguments, also those that pickle refuses or that the worker could not
    find.

    pickle sends a function or a class as its name, and the worker imports that. A lambda and a
    local class have no such name. A notebook's class has one, but a worker cannot import a
    notebook. Under fork nothing is pickled, so such programs have worked until Python 3.14 changed
    the default.

    For just those objects we ask cloudpickle, which sends their code. All else goes as on stock: a
    tensor is shared, and a class that the worker can import is imported. cloudpickle's own pickler
    would send everything in the main script by value, and fail on a lock that one of its methods
    uses.

    This needs `reducer_override`, which Python calls from 3.8.
    """

    def __init__(self, write: Callable[[bytes], object]) -> None:
        super().__init__(SimpleNamespace(write=write))
        self.sent: Sent = {}  # what has gone by value
        self._cloud: Any = None  # cloudpickle's pickler, once it is needed

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if not (kind in _WATCHED or issubclass(kind, type)) or kind in self.dispatch_table:
            return NotImplemented
        if kind in _REFUSED:
            self._load_cloudpickle()  # That puts its reducer in our table.
            return NotImplemented
        if _is_importable(thing) or not self._load_cloudpickle():
            return NotImplemented
        if kind is _CACHED:  # cloudpickle would send this function's name.
            return _with_cache, (thing.__wrapped__, thing.cache_info().maxsize)
        key = id(thing), thing.__qualname__
        self.sent[key] = _known[key] = thing
        if kind is FunctionType and thing.__globals__.get("__name__") in _MAIN:
            # It would get globals of its own, and miss what `worker_init_fn` assigns to one.
            self._cloud.globals_ref.setdefault(id(thing.__globals__), _MAIN_GLOBALS)
        return self._cloud.reducer_override(thing)

    def _load_cloudpickle(self) -> bool:
        if self._cloud is None:
            with suppress(ImportError):  # The error is then pickle's own, as on stock.
                import cloudpickle

                self._cloud = cloudpickle.Pickler(io.BytesIO())
                for kind, reducer in self._cloud.dispatch_table.items():
                    if kind not in _ALTERED:
                        self.dispatch_table.setdefault(kind, reducer)
                self.dispatch_table.setdefault(functools.cached_property, _reduce_property)
        return self._cloud is not None


def _with_cache(function: Callable[..., object], size: Optional[int]) -> object:
    return lru_cache(size, typed=True)(function)  # Python 3.8 does not tell whether it was typed.


def _reduce_property(cached: Any) -> Any:
    """Before Python 3.12, a `cached_property` has a lock."""
    return type(cached), (cached.func,), {"attrname": cached.attrname}


def _is_importable(thing: Any) -> bool:
    """Whether a worker can find this function or class by its name."""
    try:
        pickle.dumps(thing)
    except Exception:
        return False
    # A frozen program has no script, and yet its workers run its main module.
    if thing.__module__ not in _MAIN or getattr(sys, "frozen", False):
        return True
    script = stdlib.main_script()
    return script is not None and thing.__qualname__.partition(".")[0] not in _guarded(script)


@lru_cache(maxsize=None)
def _guarded(script: str) -> Set[str]:
    """The names that only its `if __name__ == "__main__":` block defines, which a worker skips."""
    import ast

    def defined(statements: List[ast.stmt]) -> Set[str]:
        nodes = [node for statement in statements for node in ast.walk(statement)]
        stores = (each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store))
        return {getattr(each, "name", "") for each in nodes} | {
            getattr(n, "id", "") for n in stores
        }

    try:
        with io.FileIO(script) as file:
            statements = ast.parse(file.read(), script).body
    except (OSError, SyntaxError, ValueError):  # It may be compiled, or in an archive.
        return set()
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    guards = {ast.dump(ast.parse(test, mode="eval").body) for test in tests}
    inside: List[ast.stmt] = []
    for statement in statements:
        if isinstance(statement, ast.If) and ast.dump(statement.test) in guards:
            inside, statement.body = inside + statement.body, []
    return defined(inside) - defined(statements)


def _main_globals() -> Dict[str, object]:
    """The globals of a worker's main script. Its module has only a copy of them."""
    copy = vars(sys.modules["__main__"])
    things = list(copy.values())
    things += [m for each in things if issubclass(type(each), type) for m in vars(each).values()]
    used = (each.__globals__ for each in things if type(each) is FunctionType)
    return next((each for each in used if each.get("__name__") == _MAIN[1]), copy)


_MAIN_GLOBALS = pickling.OnUnpickle(_main_globals)


# The way back. A batch may hold an instance of such a class, which must arrive as one of the
# program's own class. Sent by value again, the worker's copy would overwrite that class's methods.


def note_received(received: Sent) -> None:
    """From now on, this worker pickles each of these as its key."""
    keys = {id(thing): (key, thing) for key, thing in received.items()}
    _known.update(received)
    if keys:
        pickling.override = lambda thing: (
            (_look_up, (keys[id(thing)][0],)) if id(thing) in keys else NotImplemented
        )


def _look_up(key: Key) -> object:
    return _known[key]


# Starting side by side.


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

    It pickles the dataset and the other arguments apart from the `Process`. A large pickle goes
    down the worker's socket, before its first task. The sender's thread waits for that worker, and
    the next one can start. The worker unpickles at the same point as on stock, and as the bytes
    come, so it holds no copy.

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
        self.parts: List[transport.Bytes] = []  # for the channel
        self.size = 0
        # Its memo keeps alive what a `__getstate__` has made. On Windows, the shared memory of such
        # a tensor would otherwise be gone before the worker has opened it.
        self.pickler: Pickler

    def __reduce__(self) -> Tuple[Callable[[Delivery], Arguments], Tuple[Delivery]]:
        parts = self.parts
        self.pickler = Pickler(lambda data: parts.append(bytes(data)))
        try:
            self.pickler.dump((self._arguments, self.pickler.sent))
        except Exception as error:
            self._explain(self._arguments, error)
            raise
        self.size = sum(map(len, parts))
        if self.size > system.PIPE_CAPACITY:
            return self._receive, (self.size,)
        self.parts = []
        return self._receive, (b"".join(parts),)


def load_arguments(delivery: Delivery, channel: socket, status: Status) -> Arguments:
    if isinstance(delivery, bytes):
        arguments, received = pickle.loads(delivery)
    else:
        file = io.BufferedReader(_ChannelPrefix(channel, delivery, status))
        arguments, received = pickle.load(file)
    note_received(received)
    return arguments  # type: ignore[no-any-return]


class _ChannelPrefix(io.RawIOBase):
    """The first so many bytes of the channel. A reader's buffer must not take a task after them."""

    def __init__(self, channel: socket, size: int, status: Status) -> None:
        self._channel, self._left, self._status = channel, size, status

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        size = min(self._left, len(memoryview(buffer)), transport.MOST_BYTES)
        count = self._channel.recv_into(buffer, size) if size else 0
        self._left -= count
        self._status.has_read_arguments = not self._left
        return count
