"""Let a dataset start processes in a worker, as it can with `num_workers=0`.

Runs on whichever thread of a worker starts a process, and in that child.

Python forbids a daemonic process, which a worker is, to have children: they would be orphans when
it is terminated. We lift that rule and prevent the orphans. Each child gets the reading end of a
pipe, and the kernel kills it when the other end closes, as it does the worker itself.

The worker still says that it is daemonic. joblib, for one, goes by that, and so does not start a
process for each core in each worker.
"""

import multiprocessing
import os
import threading
import weakref
from functools import wraps
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import MutableMapping

from .._base import stdlib, system
from .._channel.pickling import OnUnpickle

_ATTRIBUTE = "_torchfix_lifeline"
_writers: MutableMapping[BaseProcess, Connection] = weakref.WeakKeyDictionary()
_starting = threading.local()
_is_allowed = False


def allow() -> None:
    global _is_allowed
    if _is_allowed or not system.KILLS_WITH_PARENT:  # A worker's own worker has inherited this.
        return
    stock, _is_allowed = BaseProcess.start, True

    @wraps(stock)
    def start(self: BaseProcess) -> None:
        # A program that has got round the rule itself may mean its children to outlive the worker.
        if not multiprocessing.current_process().daemon:
            return stock(self)
        reader, _writers[self] = multiprocessing.Pipe(duplex=False)
        try:
            # A forked child finds its end in the first of these, and a spawned one in the second.
            _starting.reader, vars(self)[_ATTRIBUTE] = reader, OnUnpickle(_arm, reader)
            with stdlib.allowing_children():
                stock(self)
            system.kill_with_parent(self.pid or 0, reader)
        finally:
            vars(self).pop(_ATTRIBUTE, None)
            vars(_starting).clear()
            reader.close()

    BaseProcess.start = start  # type: ignore[method-assign]
    stdlib.after_fork(_after_fork)


def _after_fork() -> None:
    _writers.clear()  # A child lives for as long as anyone holds the other end of its pipe.
    if vars(_starting):
        _arm(vars(_starting).pop("reader"))


def _arm(reader: Connection) -> Connection:
    """The child does this too, because the worker may be killed before it has got that far."""
    system.kill_with_parent(os.getpid(), reader)
    if os.name == "posix" and system.readable([reader], 0):
        os._exit(1)
    return reader
