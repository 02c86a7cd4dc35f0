"""Stop a worker at the end of a sample, without rewriting the framework's loops over samples."""

from functools import wraps
from typing import Any, Iterator, Sequence

from .._base.board import ORDER, POSITION, STOP
from .worker_signals import Leave


class Stopped(Exception):
    """The framework takes this for a failed batch, so its loop and any wrapper end as usual."""


class Indices(list):  # type: ignore[type-arg]
    """A batch's indices, which look at the worker's row of the board before each sample."""

    def __init__(self, indices: Any, row: Any) -> None:
        super().__init__(indices)
        self._row = row

    def __iter__(self) -> Iterator[Any]:
        row = self._row
        for position, index in enumerate(list.__iter__(self)):
            if row[STOP]:
                raise Stopped
            if row[ORDER]:
                raise Leave
            row[POSITION] = position
            yield index
        row[POSITION] = -1


def watch_loops(methods: Sequence[Any], row: Any) -> None:
    """These bound methods each loop over samples. Their callers give them lists of their own."""
    datasets = {id(method.__self__) for method in methods}

    def watching(original: Any) -> Any:
        @wraps(original)
        def method(self: Any, indices: Any) -> Any:
            return original(self, Indices(indices, row) if id(self) in datasets else indices)

        return method

    for function, kind in {method.__func__: type(method.__self__) for method in methods}.items():
        owner = next(base for base in kind.__mro__ if function in vars(base).values())
        setattr(owner, function.__name__, watching(function))
