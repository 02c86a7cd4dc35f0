"""What runs in a worker, around the framework's own loop."""

from queue import Empty
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence

from .._base import board, processes
from .._base.board import BATCH, LOADING, POSITION, STATE, STOP
from . import worker_signals
from .worker_signals import Leave


class Link(NamedTuple):
    """All that a worker needs from the main process. It pickles, for spawn and forkserver."""

    layout: Any
    fixes: Any
    number: int
    board: board.Board
    stop: Any  # a pipe that turns readable when the loader is released
    lifeline: Any  # a pipe that closes when the main process dies
    channel: Any  # a socket: signals go up it, requests come down
    ignored: Sequence[int]
    forked: bool
    stack_file: Optional[str]
    roles: Dict[str, int]  # where in the loop's arguments "tasks", "results" and "done" are


def main(link: Link, loop: Callable[..., None], args: List[Any]) -> None:
    """The target of every worker process."""
    row = link.board.row(link.number)
    results = args[link.roles["results"]]
    try:
        try:
            worker_signals.take_over(link, row)
            link.layout.prepare_exit()
            _run(link, row, loop, args)
        finally:
            worker_signals.may_unwind = False
    except BaseException as error:
        # Native code that Leave passes through may replace it: `os.stat` makes it a SystemError.
        if Leave not in map(type, (error, error.__cause__, error.__context__)):
            raise
    row[STATE] = board.LEAVING
    # Leave's traceback has gone, so an iterable's generator has been closed by now.
    if row[STOP] or row[board.ORDER]:
        _abandon(results, flush=link.layout.shares_by_file())
    worker_signals.step_down(link, row)


def _run(link: Link, row: Any, loop: Callable[..., None], args: List[Any]) -> None:
    roles, args = link.roles, list(args)
    args[roles["tasks"]] = _Tasks(link, row, args[roles["tasks"]], link.layout.sample_probe(args))
    args[roles["results"]] = _Results(row, args[roles["results"]])
    if "done" in roles:
        args[roles["done"]] = _Done(row)
    loop(*args)


def _abandon(results: Any, flush: bool) -> None:
    """Do not wait at exit for a reader that has left, or for a lock that a dead worker holds."""
    if hasattr(results, "cancel_join_thread"):
        results.cancel_join_thread()
        if flush and results._thread is not None:
            # A batch that is half sent has files that only the main process can release.
            results._buffer.clear()
            results.close()
            results._thread.join(0.2)


class _Tasks:
    def __init__(self, link: Link, row: Any, queue: Any, probe: Callable[[], bool]) -> None:
        self._link, self._row, self._queue = link, row, queue
        self._probe: Optional[Callable[[], bool]] = probe
        self._wait = processes.poller(queue._reader, link.stop)
        self._by_sample = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Any:
        row, layout = self._row, self._link.layout
        if self._probe is not None:  # dropped after use, because it holds the dataset
            self._by_sample, self._probe = self._probe(), None
        row[STATE] = board.IDLE
        worker_signals.publish(row)
        # torch wakes up only to look for its parent, which the lifeline has made a second resort.
        if not self._wait(timeout and timeout * 4):
            raise Empty
        if row[STOP] or row[board.ORDER]:
            row[STATE] = board.LEAVING
            if not row[STOP]:
                raise Leave
            return layout.stop_message
        try:
            message = self._queue.get()
        except (EOFError, OSError):
            if not self._link.stop.poll():
                raise
            raise Leave from None  # the main process has gone, halfway through a message
        row[POSITION] = -1
        if type(message) is tuple and type(message[0]) is int:
            row[BATCH], task = message
            try:
                if self._by_sample and len(layout.indices(task)) > 1:
                    indices = _Indices(layout.indices(task))
                    indices.row = row
                    message = message[0], layout.with_indices(task, indices)
            except TypeError:
                pass  # not a sequence: what that means is for the framework to say
        row[STATE] = LOADING
        return message


class _Indices(list):  # type: ignore[type-arg]
    """A batch's indices. Every loop over samples runs over these, so we need rewrite none."""

    row: Any

    def __iter__(self) -> Iterator[Any]:
        row = self.row
        for position, index in enumerate(list.__iter__(self)):
            if row[STOP] or row[board.ORDER]:
                row[STATE] = board.LEAVING
                raise Leave
            row[POSITION] = position
            yield index
        row[POSITION] = -1


class _Results:
    def __init__(self, row: Any, queue: Any) -> None:
        self._row, self._queue = row, queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def put(self, message: Any) -> None:
        self._row[STATE] = board.SENDING  # unwinding now could leave the queue's lock taken
        if not self._row[STOP]:
            self._queue.put(message)


class _Done:
    """Stands in for the done event, whose lock a killed worker may hold."""

    def __init__(self, row: Any) -> None:
        self._row = row

    def is_set(self) -> bool:
        return bool(self._row[STOP])
