"""A page of memory that the main process shares with one loader's workers.

It has no lock, because a killed worker would keep it. Each word has one writer.
"""

from multiprocessing.heap import Arena
from typing import Any

# A worker's row. The main process writes the first two words, and the worker the others.
STOP = 0  # 1: end after the sample in hand
ORDER = 1  # UNWIND, or a signal to die of
STATE = 2
BATCH = 3  # the number of the batch in hand
POSITION = 4  # which of its samples is in hand, or -1 if that is not known
FOLLOWS = 5  # a bit for each signal that the worker leaves to the main process
HELPER = 6  # the kernel's id of the worker's helper thread
DUMPS = 7  # how many requests for a stack that thread has answered
_WORDS = 8  # one cache line

UNWIND = -1
STARTING, GUARDED, INITIALIZING, IDLE, LOADING, SENDING, LEAVING, DONE = range(8)

# A worker sends the main process the number of each signal that it gets, as one byte.
CONFIRMED = 0x80  # added when our own handler has run, and so no handler of the dataset's


class Board:
    def __init__(self, workers: int) -> None:
        self._arena = Arena(workers * _WORDS * 8)  # unlike an mmap, it pickles for spawn
        # Touch it now: once shared memory is full, a first touch is a SIGBUS.
        self._arena.buffer[:] = bytes(self._arena.size)

    def row(self, worker: int) -> Any:
        return memoryview(self._arena.buffer).cast("q")[worker * _WORDS : (worker + 1) * _WORDS]
