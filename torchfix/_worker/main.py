"""A worker's life, from its first line to its exit.

Runs on a worker's loading thread.

    forked                  spawned, or from a fork server
    _after_fork             before_import       our handlers go in
                            (the program is imported)
                            before_unpickling
                            receive             the dataset arrives
    main                    main                the set-up, and then the framework's loop

The steps before `main` run as parts of the worker's pickles; `_caller/launch.py` and `spawning.py`
put them there.
"""

import multiprocessing
import os
import sys
import threading
from contextlib import suppress
from typing import Any, Callable, Dict, List, Optional, Tuple

from .._base import stdlib, system
from .._channel import pickling, transport
from .._channel.link import Arguments, Delivery, Link, load_arguments
from .._channel.status import State, Status
from . import children, handlers, helper, inherited, loop
from .handlers import WorkerExit
from .loop import DoneEvent, Results, Tasks

_link: Link
_status = Status()  # It is private and all zeros until there is a link.


class _Forking(threading.local):
    # While the caller forks a worker: its status, and whether it is to block the job's signals.
    worker: Optional[Tuple[Status, bool]] = None


forking = _Forking()


def _after_fork() -> None:
    """`iter()` waits until a signal to the job can no longer kill the new worker."""
    worker, forking.worker = forking.worker, None
    if worker is not None:
        status, blocks_signals = worker
        system.sigmask(system.GROUP if blocks_signals else (), block=True)
        status.state = State.PROTECTED


stdlib.after_fork(_after_fork)


def before_import(link: Link) -> None:
    """A spawned worker calls this first, so that our exit hooks run after the program's."""
    if os.name == "posix":
        for end in (link.stopping, link.lifeline, link.control, link.channel):
            os.set_inheritable(end.fileno(), False)
    link.channel.setblocking(True)  # The program may have set a default time-out for sockets.
    link.control.setblocking(False)
    _connect(link)
    _status.state = State.IMPORTING


def before_unpickling(unsent: List[Link]) -> Link:
    """A spawned worker calls this after it has imported the program, before it has the dataset."""
    if unsent:  # A third party's way of spawning has left out `before_import`.
        before_import(unsent[0])
    if transport.HAS_DESCRIPTORS:
        stdlib.wrap_duplicate(pickling.collecting)
    stdlib.wrap_pickler(pickling.adding)
    handlers.connect(_link, _status)  # Importing the program may have installed its handlers.
    _status.state = State.UNPICKLING
    return _link


def receive(delivery: Delivery) -> Arguments:
    """A spawned worker calls this next. If it fails, the main process raises that error."""
    try:
        return load_arguments(delivery, _link.channel, _status)
    except Exception as error:
        if _link.config.fixes.dead_worker:
            with suppress(OSError):  # /dev/shm may be full. Python then prints the error.
                _link.slot.write_dump(pickling.error_to_text(error))
                _status.has_raised = True
                sys.exit(1)
        raise


def main(link: Link, _: object, job: Arguments) -> None:
    """The target of every worker process. `_` is what is left of `Transfer.for_worker`."""
    if link.is_forked:
        inherited.pause_collector()
        _connect(link)
        inherited.reopen_files(link.files)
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
        if not {WorkerExit, loop.Stopped}.intersection(map(type, causes)):
            _status.has_raised = isinstance(error, Exception)
            results.finish()
            raise
    # The traceback has gone, so an iterable's generator has been closed by now.
    _status.state = State.DONE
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
    _status.state = State.PROTECTED
    parent = getattr(multiprocessing, "parent_process", None)
    if parent and os.name == "posix":  # The main process closes its end of this pipe.
        os.dup2(link.lifeline.fileno(), parent().sentinel, inheritable=False)
    helper.start(link, _status)
    if link.config.fixes.worker:
        children.allow()
    handlers.record_sender(system.TERM)  # faulthandler may have put in a stack of its own.
    link.config.layout.prepare_exit()
    results.transfer.prepare_worker()
    results.locate = link.config.layout.locator(dataset, is_workers_own=True)
    _status.state = State.INITIALIZING


def _run_loop(
    link: Link,
    results: Results,
    target: Callable[..., None],
    args: List[Any],
    kwargs: Dict[str, Any],
) -> None:
    at = link.positions
    args[at.tasks] = Tasks(link, _status, results, link.config.layout.sample_probe(args))
    args[at.results] = results
    if at.done is not None:
        args[at.done] = DoneEvent(_status, args[at.done])
    target(*args, **kwargs)
