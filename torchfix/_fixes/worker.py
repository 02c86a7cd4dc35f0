"""What runs in a worker, around the framework's own loop."""

import atexit
import faulthandler
import gc
import io
import multiprocessing.reduction
import os
import time
from contextlib import suppress
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from .._base import board, clock, processes
from .._base.board import STATE, STOP
from .._channel import descriptors
from . import samples, worker_helper, worker_signals
from .worker_queues import Results, Tasks
from .worker_signals import Leave


class Link(NamedTuple):
    """All that a worker needs from the main process. It pickles, for spawn and forkserver."""

    layout: Any
    fixes: Any
    slot: board.Slot
    stop: Any  # turns readable when the loader is released
    lifeline: Any  # a pipe that closes when the main process dies
    control: Any  # a socket: signals go up it, requests come down
    channel: Any  # a socket: tasks come down it, batches go up
    prefetched: int  # how many batches the whole loader has on their way at most
    unblock: Sequence[int]  # the signals that only we have blocked, to start the worker
    forked: bool
    senders: Optional[List[str]]  # see `own_signals.find`
    roles: Dict[str, int]  # where in the loop's arguments "tasks", "results" and "done" are

    def __reduce__(self) -> Any:
        return _arrive, tuple(self)


_row: Any = None


def before_import(unblock: Sequence[int]) -> None:
    """A spawned worker calls this first, so that these exit hooks run after the program's."""
    atexit.register(_shorten_finalization)
    worker_signals.begin(unblock)


def _arrive(*fields: Any) -> Link:
    """A spawned worker unpickles its link after it has imported the program, before the dataset."""
    link = Link(*fields)
    if os.name == "posix":
        for end in (link.stop, link.lifeline, link.control, link.channel):
            os.set_inheritable(end.fileno(), False)
        reduction: Any = multiprocessing.reduction
        reduction.DupFd = descriptors.collecting(reduction.DupFd)
    link.channel.setblocking(True)  # the program may have set a default time-out for sockets
    _connect(link)
    _row[STATE] = board.UNPICKLING
    return link


def _connect(link: Link) -> None:
    global _row
    _row = link.slot.row()
    if "worker" in link.fixes:
        # The main process does this too, for a spawned worker that is still importing.
        processes.kill_on_hangup(link.lifeline, os.getpid())
    worker_signals.connect(link, _row)


def main(link: Link, loop: Callable[..., None], args: List[Any], kwargs: Dict[str, Any]) -> None:
    """The target of every worker process."""
    if link.forked:
        _connect(link)
    row, results = _row, Results(link, _row)
    try:
        try:
            _set_up(link, row)
            _run(link, row, results, loop, args, kwargs)
        finally:
            worker_signals.may_unwind = False
    except BaseException as error:
        # Native code that Leave passes through may replace it: `os.stat` makes it a SystemError.
        causes = (error, error.__cause__, error.__context__)
        if not {Leave, samples.Stopped}.intersection(map(type, causes)):
            results.finish()
            raise
    # Leave's traceback has gone, so an iterable's generator has been closed by now.
    row[STATE] = board.DONE
    results.finish()


def _set_up(link: Link, row: Any) -> None:
    if "stall_report" in link.fixes:
        faulthandler.disable()  # or `enable` would not put its handlers in front of torch's
    worker_signals.take_over(link)
    row[STATE] = board.GUARDED
    parent = getattr(multiprocessing, "parent_process", None)
    if parent and os.name == "posix":  # the main process closes its end of this pipe
        os.dup2(link.lifeline.fileno(), parent().sentinel, inheritable=False)
    worker_helper.start(link, row)
    link.layout.prepare_exit()
    row[STATE] = board.INITIALIZING


def _run(link: Link, row: Any, results: Results, loop: Any, args: List[Any], kwargs: Any) -> None:
    roles, args = link.roles, list(args)
    args[roles["tasks"]] = Tasks(link, row, results, link.layout.sample_probe(args))
    args[roles["results"]] = results
    if "done" in roles:
        args[roles["done"]] = _Done(row, args[roles["done"]])
    loop(*args, **kwargs)


def _shorten_finalization() -> None:
    """A spawned worker spends half a second collecting torch at exit, too long after a Ctrl-C."""
    if _row is not None and _row[board.ORDER] and hasattr(gc, "freeze"):
        for each in gc.get_objects():  # a file that only a cycle holds will not be closed now
            if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):
                    each.flush()
        gc.freeze()


class _Done:
    """Stands in for the done event, whose lock a killed worker may hold."""

    def __init__(self, row: Any, event: Any) -> None:
        self._row, self._event = row, event  # the real one, if the `shutdown` fix is off

    def is_set(self) -> bool:
        return bool(self._row[STOP] or (self._event is not None and self._event.is_set()))

    def wait(self, timeout: Optional[float] = None) -> bool:
        start = clock.now()
        while not self.is_set() and (timeout is None or clock.now() - start < timeout):
            time.sleep(0.005)
        return self.is_set()
