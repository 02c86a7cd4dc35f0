"""What runs in a worker, around the framework's own loop."""

import atexit
import faulthandler
import gc
import io
import os
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import current_process, util
from queue import Empty
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence

from .._base import board, clock, processes
from .._base.board import BATCH, LOADING, POSITION, STATE, STOP
from . import samples, worker_helper, worker_signals
from .worker_signals import Leave


class Link(NamedTuple):
    """All that a worker needs from the main process. It pickles, for spawn and forkserver."""

    layout: Any
    fixes: Any
    slot: board.Slot
    stop: Any  # a pipe that turns readable when the loader is released
    lifeline: Any  # a pipe that closes when the main process dies
    channel: Any  # a socket: signals go up it, requests come down
    unblock: Sequence[int]  # the signals that only we have blocked, to start the worker
    forked: bool
    senders: Optional[List[str]]  # see `own_signals.find`
    roles: Dict[str, int]  # where in the loop's arguments "tasks", "results" and "done" are

    def __reduce__(self) -> Any:
        return _arrive, tuple(self)


_TORCHS_PATIENCE = 5.0
_REMOVAL_PRIORITY = -100  # of multiprocessing's exit hook that removes its temporary folder
_row: Any = None


def before_import(unblock: Sequence[int]) -> None:
    """A spawned worker calls this first, so that these exit hooks run after the program's."""
    atexit.register(_shorten_finalization)
    worker_signals.begin(unblock)


def _arrive(*fields: Any) -> Link:
    """A spawned worker unpickles its link after it has imported the program, before the dataset."""
    link = Link(*fields)
    if os.name == "posix":
        for end in (link.stop, link.lifeline, link.channel):
            os.set_inheritable(end.fileno(), False)
    _connect(link)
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
    row, results = _row, args[link.roles["results"]]
    try:
        try:
            _set_up(link, row)
            _run(link, row, loop, args, kwargs)
        finally:
            worker_signals.may_unwind = False
    except BaseException as error:
        # Native code that Leave passes through may replace it: `os.stat` makes it a SystemError.
        causes = (error, error.__cause__, error.__context__)
        if not {Leave, samples.Stopped}.intersection(map(type, causes)):
            raise
    # Leave's traceback has gone, so an iterable's generator has been closed by now.
    row[STATE] = board.DONE
    if row[STOP] or row[board.ORDER]:
        _abandon(results, flush=link.layout.shares_by_file())


def _set_up(link: Link, row: Any) -> None:
    if "stall_report" in link.fixes:
        faulthandler.disable()  # or `enable` would not put its handlers in front of torch's
    worker_signals.take_over(link)
    row[STATE] = board.GUARDED
    if not link.forked:
        with suppress(OSError):
            link.channel.send(b"\0")  # no signal: it wakes the keeper, to see that we have started
    sys.excepthook = _quiet(sys.excepthook)
    util.get_temp_dir = _noting(util.get_temp_dir, row)
    worker_helper.start(link, row)
    link.layout.prepare_exit()
    row[STATE] = board.INITIALIZING


def _run(link: Link, row: Any, loop: Callable[..., None], args: List[Any], kwargs: Any) -> None:
    roles, args = link.roles, list(args)
    args[roles["tasks"]] = _Tasks(link, row, args[roles["tasks"]], link.layout.sample_probe(args))
    args[roles["results"]] = _Results(row, args[roles["results"]])
    if "done" in roles:
        args[roles["done"]] = _Done(row, args[roles["done"]])
    loop(*args, **kwargs)


def _abandon(results: Any, flush: bool) -> None:
    """Do not wait at exit for a reader that has left, or for a lock that a dead worker holds."""
    if hasattr(results, "cancel_join_thread"):
        results.cancel_join_thread()
        if flush and results._thread is not None:
            # A batch that is half sent has files that only the main process can release.
            results._buffer.clear()
            results.close()
            results._thread.join(0.2)


def _shorten_finalization() -> None:
    """A spawned worker spends half a second collecting torch at exit, too long after a Ctrl-C."""
    if _row is not None and _row[board.ORDER] and hasattr(gc, "freeze"):
        for each in gc.get_objects():  # a file that only a cycle holds will not be closed now
            if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):
                    each.flush()
        gc.freeze()


def _noting(get_temp_dir: Callable[[], str], row: Any) -> Callable[[], str]:
    """Leave it to the main process to remove the folder that holds a worker's socket.

    A killed worker cannot, and an exiting one would race its feeder thread, which fills the folder.
    """
    pid, lock, hooks = os.getpid(), threading.RLock(), vars(util)["_finalizer_registry"]
    # Or the worker could exit while that thread is making the folder.
    util.Finalize(None, lock.acquire, exitpriority=_REMOVAL_PRIORITY + 1)

    def noting() -> str:
        if os.getpid() != pid or vars(current_process())["_config"].get("tempdir"):
            return get_temp_dir()
        with lock:
            earlier, folder = set(hooks), get_temp_dir()
            if board.write_folder(row, folder):
                for key in set(hooks) - earlier:
                    if key[0] == _REMOVAL_PRIORITY:
                        hooks[key].cancel()
        return folder

    return noting


def _quiet(excepthook: Any) -> Any:
    """multiprocessing prints a traceback when we stop fetching a tensor halfway."""

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        module = trace and trace.tb_frame.f_globals.get("__name__")
        hung_up = isinstance(error, (OSError, EOFError))
        if not (hung_up and module == "multiprocessing.resource_sharer"):
            excepthook(kind, error, trace)

    return hook


class _Tasks:
    def __init__(self, link: Link, row: Any, queue: Any, probe: Any) -> None:
        self._link, self._row, self._queue, self._probe = link, row, queue, probe
        self._wait: Any = None
        self._by_sample = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def _begin(self) -> None:
        """After `worker_init_fn`, which may change the dataset or bring in gevent's `poll`."""
        self._wait = processes.poller(self._queue._reader, self._link.stop)
        probe, self._probe = self._probe, None  # dropped, because it holds the dataset
        self._by_sample, loops = probe()
        samples.watch_loops(loops, self._row)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        row, layout, has_lifeline = self._row, self._link.layout, "worker" in self._link.fixes
        if self._probe is not None:
            self._begin()
        row[STATE] = board.IDLE
        worker_signals.publish(row)
        # torch wakes up only to look for its parent, which the lifeline has made a second resort.
        patience = timeout * 4 if timeout == _TORCHS_PATIENCE and has_lifeline else timeout
        if not self._wait(patience if block else 0):
            raise Empty
        if row[STOP] or row[board.ORDER]:
            row[STATE] = board.LEAVING
            if not row[STOP]:
                raise Leave
            return layout.stop_message
        try:
            # Under spawn, the main process's death also ends the wait above.
            message = type(self._queue).get(self._queue, True, None if has_lifeline else timeout)
        except (EOFError, OSError):
            if not self._link.stop.poll():
                raise
            raise Leave from None  # the main process has gone, halfway through a message
        row[POSITION] = -1
        if layout.is_task(message):
            row[BATCH], task = message
            with suppress(TypeError):  # not a sequence: what that means is for the framework to say
                if self._by_sample and len(layout.indices(task)) > 1:
                    indices = samples.Indices(layout.indices(task), row)
                    message = message[0], layout.with_indices(task, indices)
        row[STATE] = LOADING
        return message


class _Results:
    def __init__(self, row: Any, queue: Any) -> None:
        self._row, self._queue = row, queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, *args: Any, **kwargs: Any) -> None:
        row = self._row
        if not row[STOP]:
            before, row[STATE] = row[STATE], board.SENDING  # unwinding could leave a lock taken
            type(self._queue).put(self._queue, *args, **kwargs)
            row[STATE] = before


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
