"""Stop a worker at the end of a sample, without rewriting the framework's loops over samples."""

from functools import wraps
from types import MethodType
from typing import Callable, Iterable, Iterator, Sequence

from .._channel.status import COLLATING, NO_SAMPLE, UNWIND, Status
from .handlers import WorkerExit


class Stopped(Exception):
    """The framework takes this for a failed batch, so its loop and any wrapper end as usual."""


class Indices(list):  # type: ignore[type-arg]  # Python 3.6's generic classes are slow to make.
    """A batch's indices, which look at the worker's status before each sample.

    At a request to stop, the batch ends early. It still goes through `collate_fn`, which may have
    to remove its samples' temporary files.
    """

    def __init__(self, indices: Iterable[object], words: Status, may_end: bool = True) -> None:
        super().__init__(indices)
        self._status, self._may_end = words, may_end

    def __iter__(self) -> Iterator[object]:
        words = self._status
        for position, index in enumerate(list.__iter__(self)):
            if words.order == UNWIND:
                raise WorkerExit
            if words.stop and self._may_end:
                if not position:
                    raise Stopped
                del self[position:]  # With `drop_last`, torch drops a batch shorter than this list.
                break
            words.position, words.sample = position, index if type(index) is int else NO_SAMPLE
            yield index
        words.position, words.sample = COLLATING, NO_SAMPLE


def only_sample(indices: object) -> int:
    """For the status, the index in a batch of one."""
    index = indices[0] if type(indices) is list and len(indices) == 1 else indices
    return index if type(index) is int else NO_SAMPLE


def watch_loops(methods: Sequence[MethodType], words: Status, may_end: bool) -> None:
    """These methods each loop over samples, and their callers give them lists of their own."""
    datasets = {id(method.__self__) for method in methods}

    def watching(original: Callable[..., object]) -> Callable[..., object]:
        @wraps(original)
        def method(self: object, indices: Iterable[object]) -> object:
            is_watched = id(self) in datasets
            return original(self, Indices(indices, words, may_end) if is_watched else indices)

        return method

    for function, kind in {method.__func__: type(method.__self__) for method in methods}.items():
        owner = next(base for base in kind.__mro__ if function in vars(base).values())
        setattr(owner, function.__name__, watching(function))
