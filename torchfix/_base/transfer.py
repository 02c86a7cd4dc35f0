"""An adapter's part in getting things to the other process. These base classes change nothing."""

from typing import Any, Callable, Dict

from . import stdlib

ReducerTable = Dict[type, Callable[[Any], object]]  # a pickler's `dispatch_table`


class Reducers:
    extra: ReducerTable = {}  # for types that have no reducer of the program's

    def add_to(self, table: ReducerTable) -> None:
        """Called for each pickler, before it pickles."""
        for kind, reducer in self.extra.items():
            table.setdefault(kind, reducer)

    def dumps(self, message: object) -> memoryview:
        return stdlib.dumps(message)

    def close(self) -> None:
        """Called for a loader's start, once its workers have what was pickled."""


class Transfer:
    has_segments = False  # whether batches go without the framework's own shared memory

    def for_message(self) -> Reducers:
        return Reducers()

    def for_start(self, arguments: object) -> Reducers:
        """For these arguments of a loader's workers, unless these are forked."""
        return Reducers()

    def for_worker(self) -> object:
        """Something that a new worker has to unpickle before the dataset."""

    def prepare_worker(self) -> None:
        """Called in a worker, before the framework's loop."""

    def give_back(self) -> bool:
        """An idle worker frees the memory that no batch is in. True if it has some left."""
        return False
