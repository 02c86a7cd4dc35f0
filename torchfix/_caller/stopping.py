"""End an iterator's workers: when it is shut down, dropped or released, and when the process exits.

Runs on the caller, or on whichever thread drops the iterator or has the collector free it.

All four ways lead to `stop_all`, which requests the stop and then waits for the supervisor to carry
it out. Stock waits for one worker after another, and gives up its wait at a Ctrl-C, which leaves
the rest running.

The hard way is the dropped iterator, as at a `break`. A signal handler can raise on entry to a
`__del__`, before any `try`, and Python then prints and drops the exception: the Ctrl-C is lost. So
we run no bytecode there. The work is done by closing a suspended generator, the guard, which is
already inside its `try`.

What still fails: a third interrupt within the microseconds that the guard takes for two is printed
and dropped. So is one on entry to a `__del__` or a shutdown method of the program's own. If the
collector frees an iterator on the supervisor or on its own pin thread, nothing can wait.
"""

import atexit
import os
import sys
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any, Callable, Generator, List, Optional, Sequence

from .._base import stdlib
from .._contract import Config, Construction, Site, is_frameworks
from .._group import received
from .._group.deferral import deferral
from .._group.group import WorkerGroup, forget_totals, totals_of
from .._reports import log
from .._supervisor.supervisor import Supervisor

# The iterator's attribute that holds its `IteratorState`. All our others begin with this too.
ATTRIBUTE = "_torchfix"


_SLICE = 0.025  # the time between chances for a signal handler to run


def stop(supervisor: Supervisor) -> None:
    """End these workers, and return when they have gone."""
    deferral.run(supervisor.group, stop_all, [supervisor], supervisor.group)


def stop_all(supervisors: Sequence[Supervisor], owner: object) -> None:
    """An exception from a signal handler ends the grace, and a second one ends all clean-up."""
    groups = [supervisor.group for supervisor in supervisors]
    for group in groups:
        group.request_stop(hurry=group.lifecycle.is_unwinding_ctrl_c())
    try:
        _join(supervisors, owner)
    except BaseException:
        for group in groups:
            group.request_stop(hurry=True)
        try:
            _join(supervisors, owner)
        except BaseException:
            for group in groups:
                group.lifecycle.abort()
                group.request_stop()
            _join(supervisors, owner)
            raise
        raise
    finally:
        received.update()
        log.flush()


def _join(supervisors: Sequence[Supervisor], owner: object) -> None:
    for supervisor in supervisors:
        # Handlers must not run inside `join`, where an exception can mark a live thread as ended.
        while supervisor.can_be_joined() and not supervisor.join(_SLICE):
            deferral.run_pending(owner)


# The iterator is dropped.


_DEL, _GUARD = "_torchfix_del", "_torchfix_guard"
_Guard = Generator[None, None, object]


class Finalizer(property):
    """A `__del__` that calls the object's `_torchfix_del`, with no bytecode on the way there."""

    def __init__(self, site: Site) -> None:
        super().__init__(attrgetter(_DEL))
        self._default = default_finalizer(site)
        update_wrapper(self, self._default, updated=())

    def __call__(self, owner: object) -> None:
        """A subclass or a monkey-patch calls it on the class."""
        self._default(owner)


def default_finalizer(site: Site) -> Callable[..., object]:
    """The class's `_torchfix_del`, for an iterator that has no guard under that name."""
    # At exit, this module's globals may have gone before the iterator does.
    original, attribute, is_finalizing = site.owner.__del__, ATTRIBUTE, sys.is_finalizing

    def __del__(self: object) -> None:
        if attribute in self.__dict__ and not is_finalizing():
            return _run_deferring(original.__get__(self))
        original.__get__(self)()

    return Site(site.layout, site.owner, "__del__").method(__del__)


def _run_deferring(original: Callable[[], None]) -> None:
    try:
        deferral.run(None, original)
    except Exception:
        raise
    except BaseException as error:
        deferral.raise_soon(error)


def can_skip_del(kind: Any, patched: Any, shutdown: str) -> bool:
    """Whether the `__del__` of this kind of iterator would run no code of the program's."""
    return all(
        getattr(kind, name) is getattr(patched, name)
        and is_frameworks(getattr(patched, name), patched)
        for name in (shutdown, _DEL)
    ) and (kind.__del__ is patched.__del__ and type(kind.__del__) is Finalizer)


def stop_when_dropped(owner: object, supervisor: Supervisor, instead_of_del: bool) -> None:
    """Put a guard among the iterator's attributes, where freeing the iterator closes it. With
    `instead_of_del`, a second one takes the place of the framework's finalizer."""
    former = vars(owner)
    attributes = {name: value for name, value in former.items() if name not in (_DEL, _GUARD)}
    if instead_of_del:
        attributes[_DEL] = _guard([supervisor], is_last=False).close
    # This guard comes last in the dictionary. So the processes, threads and queues, which have
    # finalizers of their own, are freed inside its `try` too.
    held = [supervisor, former.get(ATTRIBUTE), *supervisor.group.queues]
    attributes[_GUARD] = _guard(held, is_last=True)
    object.__setattr__(owner, "__dict__", attributes)
    former.clear()  # Free-threaded Python keeps a replaced dictionary until its next collection.


def _guard(held: List[object], is_last: bool) -> _Guard:
    guard = _until_dropped(partial(_drop, held, is_last), sys.is_finalizing)
    next(guard)
    return guard


def _until_dropped(
    drop: Callable[[Optional[BaseException]], object], is_too_late: Callable[[], bool]
) -> _Guard:
    # A handler can raise just before handlers are deferred, or just after. A loop would have a gap
    # between its rounds, so there is one `try` for each of two signals in quick succession.
    # Each branch returns where it is, because Python 3.11 puts a shared exit outside every `try`.
    try:
        try:
            try:
                yield
            except GeneratorExit:
                # At exit the workers have gone, and this module's globals may have gone too.
                return is_too_late() or deferral.run(None, drop, None)
        except BaseException as error:
            return deferral.run(None, drop, error)
    except BaseException as error:
        return drop(error)
    return None


def _drop(held: List[object], is_last: bool, caught: Optional[BaseException]) -> object:
    if caught is not None:
        deferral.raise_soon(caught)
    if held and isinstance(held[0], Supervisor) and not held[0].group.is_inherited:
        stop_all([held[0]], None)
    held.clear()
    # An exception that is raised any earlier could land in the closing of the sampler's generator.
    return deferral.signal_when_freed() if is_last else None


# All the groups of this process, for `release`, for the exit, and for a fork.


_supervisors: List[Supervisor] = []  # one for each group whose workers may be alive
_pid = 0  # of the process that made them
_is_exit_hook_due: Optional[Callable[[], bool]] = None


def register(config: Config, call: Construction) -> Supervisor:
    """Make a new group, with its supervisor."""
    global _pid, _is_exit_hook_due
    counts = totals_of(call.loader(), config)
    locate = config.layout.locator(call.dataset(), is_workers_own=False)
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
    stop_all(ending, None)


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
    stop_all(ending, None)


def forget_inherited() -> None:
    """In a forked child, drop all claim to the parent's workers.

    Otherwise the child would take the parent's batches, end its workers when it exits, and keep
    them alive after the parent's death by holding their lifelines.
    """
    global _pid, _is_exit_hook_due
    if _pid in (0, os.getpid()):
        return
    _pid, _is_exit_hook_due = 0, None
    deferral.forget()
    received.forget()
    forget_totals()
    for group in groups():
        group.disown()
        for worker in group.workers:
            stdlib.forget_child(worker.process)
    _supervisors.clear()


stdlib.after_fork(forget_inherited)
if not hasattr(os, "register_at_fork"):  # Python 3.6 does not tell us of a plain `os.fork`.
    atexit.register(forget_inherited)
