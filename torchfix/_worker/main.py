"""What runs in a worker, around the framework's own loop."""

import multiprocessing
import os
import sys
import time
from contextlib import suppress
from multiprocessing.synchronize import Event
from typing import Any, Callable, Dict, List, Optional

from .._base import clock, stdlib, system
from .._channel import arguments, failures, framing, pickling, status
from .._channel.arguments import Arguments
from .._channel.link import Link
from .._channel.status import Status
from . import children, file_positions, garbage, handlers, helper, origin, samples
from .handlers import WorkerExit
from .queues import Results, Tasks

_link: Link
_status = Status()  # It is private and all zeros until there is a link.


def before_import(link: Link) -> None:
    """A spawned worker calls this first, so that our exit hooks run after the program's."""
    if os.name == "posix":
        for end in (link.stopping, link.lifeline, link.control, link.channel):
            os.set_inheritable(end.fileno(), False)
    link.channel.setblocking(True)  # The program may have set a default time-out for sockets.
    link.control.setblocking(False)
    _connect(link)
    _status.state = status.IMPORTING


def before_unpickling(unsent: List[Link]) -> Link:
    """A spawned worker calls this after it has imported the program, before it has the dataset."""
    if unsent:  # A third party's way of spawning has left out `before_import`.
        before_import(unsent[0])
    if framing.HAS_DESCRIPTORS:
        stdlib.wrap_duplicate(pickling.collecting)
    stdlib.wrap_pickler(pickling.adding)
    handlers.connect(_link, _status)  # Importing the program may have installed its handlers.
    _status.state = status.UNPICKLING
    return _link


def receive(delivery: arguments.Delivery) -> Arguments:
    """A spawned worker calls this next. If it fails, the main process raises that error."""
    try:
        return arguments.load(delivery, _link.channel, _status)
    except Exception as error:
        if _link.config.fixes.dead_worker:
            with suppress(OSError):  # /dev/shm may be full. Python then prints the error.
                _link.slot.write_dump(failures.write_down(error))
                _status.has_raised = True
                sys.exit(1)
        raise


def main(link: Link, _: object, job: Arguments) -> None:
    """The target of every worker process. `_` is what is left of `Transfer.for_worker`."""
    if link.is_forked:
        garbage.pause()
        _connect(link)
        file_positions.reopen(link.files)
    results = Results(link, _status)
    try:
        try:
            _set_up(link, results, link.positions.dataset_in(job.args))
            _run_loop(link, results, job.loop, list(job.args), job.kwargs)
        finally:
            handlers.stop_unwinding()
    except BaseException as error:
        # Native code may replace a WorkerExit on its way: `os.stat` makes it a SystemError.
        causes = (error, error.__cause__, error.__context__)
        if not {WorkerExit, samples.Stopped}.intersection(map(type, causes)):
            _status.has_raised = isinstance(error, Exception)
            results.finish()
            raise
    # The traceback has gone, so an iterable's generator has been closed by now.
    _status.state = status.DONE
    results.finish()


def _connect(link: Link) -> None:
    global _link, _status
    _link, _status = link, link.slot.status()
    if link.config.fixes.worker:
        # The main process does this too, for a spawned worker that is still importing.
        system.kill_with_parent(os.getpid(), link.lifeline)
    handlers.connect(link, _status)


def _set_up(link: Link, results: Results, dataset: object) -> None:
    handlers.take_over(link, dataset)
    _status.state = status.GUARDED
    parent = getattr(multiprocessing, "parent_process", None)
    if parent and os.name == "posix":  # The main process closes its end of this pipe.
        os.dup2(link.lifeline.fileno(), parent().sentinel, inheritable=False)
    helper.start(link, _status)
    if link.config.fixes.worker:
        children.allow()
    origin.record(system.TERM)  # faulthandler may have put in a stack of its own.
    link.config.layout.prepare_exit()
    results.transfer.prepare_worker()
    results.locate = link.config.layout.locator(dataset, is_workers_own=True)
    _status.state = status.INITIALIZING


def _run_loop(
    link: Link, results: Results, loop: Callable[..., None], args: List[Any], kwargs: Dict[str, Any]
) -> None:
    at = link.positions
    args[at.tasks] = Tasks(link, _status, results, link.config.layout.sample_probe(args))
    args[at.results] = results
    if at.done is not None:
        args[at.done] = _Done(args[at.done])
    loop(*args, **kwargs)


class _Done:
    """Stands in for the done event, whose lock a killed worker may hold."""

    def __init__(self, event: Optional[Event]) -> None:
        self._status, self._event = _status, event  # The real one comes only if `shutdown` is off.

    def is_set(self) -> bool:
        return bool(self._status.stop or (self._event is not None and self._event.is_set()))

    def wait(self, timeout: Optional[float] = None) -> bool:
        start = clock.now()
        while not self.is_set() and (timeout is None or clock.now() - start < timeout):
            time.sleep(0.005)
        return self.is_set()
