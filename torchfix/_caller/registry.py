"""All the worker groups of this process, to end together on request or at exit."""

import atexit
import os
from typing import Callable, List, Optional

from .._base import received, stdlib
from .._base.config import Config
from .._base.deferral import deferral
from .._base.layout import Construction
from .._group import totals
from .._group.group import WorkerGroup
from .._reports import log
from .._supervisor.supervisor import Supervisor
from . import stopping

_supervisors: List[Supervisor] = []  # one for each group whose workers may be alive
_pid = 0  # of the process that made them
_is_exit_hook_due: Optional[Callable[[], bool]] = None


def add(config: Config, call: Construction) -> Supervisor:
    global _pid, _is_exit_hook_due
    counts = totals.of_loader(config.layout.loader(call), config)
    locate = config.layout.locator(config.layout.dataset(call), is_workers_own=False)
    supervisor = Supervisor(WorkerGroup(config, counts, locate), _supervisors)
    _pid = os.getpid()
    _supervisors.append(supervisor)
    if not (_is_exit_hook_due and _is_exit_hook_due()):
        # This priority puts it after the program's hooks where it can, but before those that close
        # queues (10) and unlink the semaphores that workers need.
        _is_exit_hook_due = stdlib.at_exit(_at_exit, priority=11)
    return supervisor


def groups() -> List[WorkerGroup]:
    return [supervisor.group for supervisor in list(_supervisors)]


def release_all() -> None:
    forget_inherited()
    deferral.run(None, _release, list(_supervisors))


def release(thing: object) -> None:
    """End the workers of this loader or iterator."""
    forget_inherited()
    ending = [each for each in list(_supervisors) if each.group.serves(thing)]
    deferral.run(None, _release, ending)


def _release(ending: List[Supervisor]) -> None:
    for supervisor in ending:
        supervisor.group.request_stop(
            "torchfix.release() has ended this DataLoader iterator's workers. "
            "Call iter() on the loader for new ones.",
            hurry=True,
        )
    stopping.stop_all(ending, None)


def _at_exit() -> None:
    # The exit is under way, so all that a Ctrl-C can still mean is "do not wait".
    try:
        deferral.run(None, _stop_for_exit, False)
    except KeyboardInterrupt:
        deferral.run(None, _stop_for_exit, True)
    log.before_exit()


def _stop_for_exit(hurry: bool) -> None:
    ending = list(_supervisors)
    for group in (supervisor.group for supervisor in ending):
        group.lifecycle.exit()
        error = "This DataLoader iterator's workers have ended, as the process is exiting."
        group.request_stop(error, hurry=hurry or not group.config.fixes.shutdown)
    stopping.stop_all(ending, None)


def forget_inherited() -> None:
    """In a forked child, drop all claim to the parent's workers."""
    global _pid, _is_exit_hook_due
    if _pid in (0, os.getpid()):
        return
    _pid, _is_exit_hook_due = 0, None
    deferral.forget()
    received.forget()
    totals.forget()
    for group in groups():
        group.disown()
        for worker in group.workers:
            stdlib.forget_child(worker.process)
    _supervisors.clear()


stdlib.after_fork(forget_inherited)
if not hasattr(os, "register_at_fork"):  # Python 3.6 does not tell us of a plain `os.fork`.
    atexit.register(forget_inherited)
