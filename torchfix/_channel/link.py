"""All that the main process gives a new worker. It pickles, for spawn and forkserver."""

import os
from multiprocessing.connection import Connection
from socket import socket
from typing import Any, NamedTuple, Optional, Sequence

from .._base.config import Config
from .status import Slot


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
    """A file that the main process has open for reading. See `_worker/file_positions.py`."""

    descriptor: int
    path: str
    flags: int
    position: int
    facts: os.stat_result


class Link(NamedTuple):
    config: Config
    slot: Slot
    stopping: Connection  # turns readable when the workers are asked to stop
    lifeline: Connection  # closes when the main process dies
    control: socket  # see `control`
    channel: socket  # tasks come down it, and batches go up
    allowed: int  # see `writing.allowance`
    unblock: Sequence[int]  # the signals that we, and not the program, blocked to start the worker
    spared: Sequence[int]  # the signals that must not end it if they are the job's
    positions: Positions
    files: Sequence[OpenFile]  # those in which a forked worker gets a position of its own

    @property
    def is_forked(self) -> bool:
        return self.config.method == "fork"
