"""All the crews of this process: ending them together, at exit, and after a fork."""

import atexit
import os
import threading
import weakref
from multiprocessing import process, util
from typing import Any, List

from .._base import board, shield, signals
from . import leaving
from .crew import Crew
from .keeper import Keeper

crews: List[Crew] = []  # those whose workers may be alive
built: "weakref.WeakSet[Crew]" = weakref.WeakSet()  # and those that an iterator still holds
_exit_hook: Any = None


class _Local(threading.local):
    context: Any = None  # of the iterator that this thread is building
    launch: Any = None  # set while this thread is inside multiprocessing on our behalf


local = _Local()


def add(crew: Crew) -> None:
    global _exit_hook
    crew.keeper = Keeper(crew, crews.remove)
    crews.append(crew)
    built.add(crew)
    if _exit_hook is None or not _exit_hook.still_active():
        # Unlike atexit, this also runs when a `multiprocessing.Process` ends. Its priority puts it
        # after the program's hooks where it can, but before those that close queues (10) and unlink
        # the semaphores that workers need.
        _exit_hook = util.Finalize(None, _at_exit, exitpriority=11)


def release_all() -> None:
    forget_inherited()
    shield.run(None, _release_all)


def _release_all() -> None:
    ending = list(crews)
    for crew in ending:
        crew.release(
            "torchfix.release() has ended this DataLoader iterator's workers. "
            "Call iter() on the loader for new ones.",
            hurry=True,
        )
    leaving.stop_all(ending, None)


def _at_exit() -> None:
    # The exit is under way, so all that a Ctrl-C can still mean is "do not wait".
    try:
        shield.run(None, _stop_for_exit, False)
    except KeyboardInterrupt:
        shield.run(None, _stop_for_exit, True)


def _stop_for_exit(hurry: bool) -> None:
    ending = list(crews)
    for crew in ending:
        crew.exiting = True
        error = "This DataLoader iterator's workers have ended, as the process is exiting."
        crew.release(error, hurry=hurry or "shutdown" not in crew.fixes)
    leaving.stop_all(ending, None)


def forget_inherited(_: object = None) -> None:
    """In a forked child: drop all claim to the parent's workers."""
    global _exit_hook
    if _exit_hook is None or _exit_hook._pid == os.getpid():
        return
    launch = local.launch
    if launch is not None and launch.child is not None:
        # This is a new worker, and `iter()` waits until a signal to the job cannot kill it.
        signals.mask(signals.GROUP if launch.follows else (), block=True)
        launch.child.row[board.STATE] = board.GUARDED
    _exit_hook = local.context = local.launch = None
    shield.forget()
    for crew in crews:
        crew.released_at = 0.0  # so that no wait in here can take the parent's batches
        if crew.board is not None:
            crew.board.forget_unclaimed()
        for child in crew.children:
            child.close()  # or the worker would outlive the parent as long as we do
            # Or multiprocessing's exit hook would try to terminate and join it.
            process._children.discard(child.process)  # type: ignore[attr-defined]
    crews.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_inherited)
else:  # Python 3.6 tells us only of multiprocessing's own forks
    util.register_after_fork(local, forget_inherited)
    atexit.register(forget_inherited)
