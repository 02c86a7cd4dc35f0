"""An adapter's part in getting things to the other process. These base classes change nothing."""

from typing import Any, Callable, Dict

ReducerTable = Dict[type, Callable[[Any], object]]  # a pickler's `dispatch_table`


class Reducers:
    def add_to(self, table: ReducerTable) -> None:
        """Called for each pickler, before it pickles."""

    def close(self) -> None:
        """Called for a loader's start, once its workers have what was pickled."""


class Transfer:
    may_copy = False  # whether shared memory may arrive as a copy where descriptors are short

    def for_message(self) -> Reducers:
        return Reducers()

    def for_start(self) -> Reducers:
        """For the arguments of a loader's workers, unless these are forked."""
        return Reducers()

    def for_worker(self) -> object:
        """Something that a new worker has to unpickle before the dataset."""

    def prepare_worker(self) -> None:
        """Called in a worker, before the framework's loop."""
