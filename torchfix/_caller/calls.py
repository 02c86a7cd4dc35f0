"""One call from the program into its iterator, from our method down to the wait for a worker.

Runs on the caller.

Our methods go on the framework's own iterator class, so that a subclass's overrides and `super()`
reach them as they reach torch's. Each passes straight through for an iterator that has no workers
of ours. For one that has, `next()` goes like this:

    __next__            keeps the batch in `state.kept` until the program has it
      deferring         puts off the program's signal handlers
        supervised      lets the supervisor time the call, and explains what it raises
          torch's own __next__
            the queue's get
              wait      the one place where a handler may raise

On stock, a Ctrl-C anywhere in torch's `__next__` can lose a batch. Here it comes out of `wait`,
where torch has changed nothing yet, or else after the batch is in `state.kept`, from where the next
call hands it out.

On the way out, each method empties the frames of the traceback. A notebook keeps the last one, and
through it the iterator and all its workers.
"""

import os
import sys
import weakref
from contextlib import suppress
from inspect import CO_GENERATOR
from queue import Empty
from types import FrameType, TracebackType
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, TypeVar

from .._base import clock, frames
from .._base.protocols import ProcessContext, Protocol
from .._base.settings import DEFAULT_GRACE
from .._channel.link import Positions, Sent
from .._contract import Construction, Layout, Site
from .._group import received
from .._group.deferral import MAX_DELAY, deferral, on_main_thread
from .._group.group import Call, StopRequested, WorkerGroup
from .._reports import events, log
from .._supervisor.supervisor import Supervisor
from . import stopping
from .stopping import ATTRIBUTE


class WorkerSpec(NamedTuple):
    """The framework's call of `Process` for one worker, less the queues that we have taken over."""

    context: ProcessContext
    target: Callable[..., None]
    args: List[Any]
    kwargs: Dict[str, Any]  # for the target
    options: Dict[str, Any]  # for `Process`
    positions: Positions
    allowed: int  # see `transport.allowance`

    @property
    def seed_position(self) -> Optional[int]:
        """Where the seed is among `args`. None if the program has hidden the loop's signature."""
        names = frames.parameters(self.target)[: len(self.args)]
        return next((at for at, name in enumerate(names) if name in ("seed", "base_seed")), None)


class RepeatNext(BaseException):
    """Comes out of the framework's `__next__`, so that we call it again. It is no `Exception`,
    because neither torch nor a subclass may take it for an error."""


class SkipBatch(RepeatNext):
    """Comes in the turn of a lost batch. The program has had that error at the time of the loss."""


class DeathHandler(Protocol):
    """What the methods need of `replacement.Replacer`."""

    def handle_deaths(self) -> None: ...
    def has_gap(self) -> bool: ...


NOTHING = object()


class IteratorState:
    """What we keep on each iterator that has workers of ours. Only the caller writes it."""

    def __init__(self, call: Construction, supervisor: Supervisor, sent: Sent) -> None:
        self.iterator, self.patched_class = weakref.ref(call.instance), call.patched_class
        self.supervisor, self.group = supervisor, supervisor.group
        self.kept = NOTHING  # what `next()` has made and not yet handed out
        # While a reset is cut short, this is a weak reference to the loader.
        self.redo_reset: Optional[Callable[[], object]] = None
        # How to make each worker again. These hold the dataset, which may hold the iterator, so the
        # group must not have them: its thread would keep that cycle alive for good.
        self.specs: List[WorkerSpec] = []
        # The classes that workers have got by value. A notebook may define one anew while batches
        # with instances of the old one are still to come.
        self.sent = sent
        self.replacer: Optional[DeathHandler] = None  # unless a death ends the iterator
        running.add(self)


running: "weakref.WeakSet[IteratorState]" = weakref.WeakSet()


def state_of(iterator: object) -> Optional[IteratorState]:
    return vars(iterator).get(ATTRIBUTE)


# The methods. `_patching/table.py` calls the outer function of each, to make it.


_FORMER_CLASS = "_torchfix_base"


class _Failed:
    """An error of `next()`, kept like a batch so that an interrupt cannot take its place."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def next_batch(site: Site) -> object:
    def __next__(self: object) -> object:
        state: Optional[IteratorState] = None
        outcome: List[object] = []
        try:
            state = self.__dict__.get(ATTRIBUTE)
            if state is None:
                return site.bind(self)()
            if state.kept is NOTHING:
                deferring(state.group, _advance, state, self, site)
            # The program's handlers are back. Until we have returned, `except` keeps the outcome.
            outcome = [state.kept]
            state.kept = NOTHING
            if type(outcome[0]) is not _Failed:
                state.group.lifecycle.resume()
                return outcome[0]
            raise outcome[0].error
        except BaseException as error:
            if ATTRIBUTE not in self.__dict__:
                raise
            del self  # This frame is still running, so `strip_frames` cannot empty it.
            if state is not None:
                # If a handler has raised just now, the next call hands out what it has displaced.
                if outcome and not (type(outcome[0]) is _Failed and outcome[0].error is error):
                    state.kept = outcome[0]
                if type(state.kept) is _Failed:
                    strip_frames(state.kept.error)
            outcome = []
            strip_frames(error, state.group if state else None)
            raise error

    # Until torch 1.12, `next` is a second name for `__next__`.
    is_next = getattr(site.owner, site.name) is site.owner.__next__ or site.name == "__next__"
    return site.method(__next__) if is_next else None


def _advance(state: IteratorState, iterator: object, site: Site) -> None:
    """Have the framework make the next batch, and keep that or its error."""
    try:
        loader = state.redo_reset and state.redo_reset()
        if loader is not None and site.layout.reset:
            getattr(iterator, site.layout.reset)(loader)
        state.kept = supervised(state.group, _next, state, site.bind(iterator))
        state.group.count_batch()
    except Exception as error:
        state.kept = _Failed(error)


def _next(state: IteratorState, original: Callable[[], object]) -> object:
    while True:
        try:
            if state.group.lost and state.replacer:  # Its error comes even if a batch is ready.
                state.replacer.handle_deaths()
            return original()
        except RepeatNext as again:
            again.__traceback__ = None  # One of its frames holds it, and another the iterator.


def reset(site: Site) -> object:
    """A persistent loader calls `_reset` on its one iterator at each epoch's beginning."""

    def _reset(self: object, loader: object, *args: Any, **kwargs: Any) -> object:
        state = state_of(self)
        if state is None or state.group.lifecycle.is_starting:
            return site.bind(self)(loader, *args, **kwargs)
        group = state.group
        try:
            has_ended = group.lifecycle.is_stop_requested or group.is_inherited
            if has_ended or (state.replacer and state.replacer.has_gap()):
                _restart(state, self, loader)
            else:
                deferring(
                    group, supervised, group, _resume, state, self, site, loader, args, kwargs
                )
        except BaseException as error:
            del self, loader
            strip_frames(error, group)
            raise error
        return None

    return site.method(_reset)


def _resume(
    state: IteratorState,
    iterator: object,
    site: Site,
    loader: object,
    args: Sequence[Any],
    kwargs: Dict[str, Any],
) -> None:
    """Begin an epoch with the same workers. If a Ctrl-C cuts this short, `_advance` repeats it."""
    state.kept, state.redo_reset = NOTHING, weakref.ref(loader)
    # torch would take the acknowledgements of a reset that was cut short for those of this one.
    while state.group.traffic.acknowledgements > 0:
        getattr(iterator, site.layout.data_queue).get()
    try:
        site.bind(iterator)(loader, *args, **kwargs)
    finally:
        if not state.group.traffic.acknowledgements:
            state.redo_reset = None


def _restart(state: IteratorState, iterator: object, loader: object) -> None:
    """Give a persistent loader's iterator new workers, as its own have gone, or some have."""
    if not state.group.is_inherited:
        stopping.stop(state.supervisor)
    iterator.__class__ = vars(type(iterator)).get(_FORMER_CLASS, type(iterator))
    for name in [name for name in vars(iterator) if name.startswith(ATTRIBUTE)]:
        del vars(iterator)[name]
    arguments = state.group.config.layout.restart_arguments(loader)
    state.patched_class.__init__(iterator, *arguments)  # type: ignore[misc]


def shutdown(site: Site) -> object:
    # At exit, this module's globals may have gone before the iterator does.
    attribute, getpid, is_finalizing = ATTRIBUTE, os.getpid, sys.is_finalizing

    def shut_down(self: object, *args: Any, **kwargs: Any) -> object:
        state: Optional[IteratorState] = self.__dict__.get(attribute)
        if state is None:
            return site.bind(self)(*args, **kwargs)
        if state.group.pid != getpid() or is_finalizing():
            return None
        return deferring(state.group, _shut_down, state, self, site, args, kwargs)

    return site.method(shut_down)


def _shut_down(
    state: IteratorState, iterator: object, site: Site, args: Sequence[Any], kwargs: Dict[str, Any]
) -> object:
    """The framework's own shutdown runs, to update its own state. Its first use of a queue or of
    the done event ends the workers, so its joins find nothing to wait for."""
    group = state.group
    group.unregister_pids()
    if site.layout.pids_flag:
        setattr(iterator, site.layout.pids_flag, False)
    try:
        # With that fix off, it could hang on a lock that was held by a worker that we have ended.
        if group.config.fixes.shutdown or not group.lifecycle.is_stop_requested:
            return site.bind(iterator)(*args, **kwargs)
        return None
    finally:
        stopping.stop(state.supervisor)


def keep_for_running(make_methods: Callable[[Layout, type], Dict[str, object]]) -> None:
    """`disable()` has taken our methods off the class, so give each running iterator its own."""
    for state in list(running):
        iterator = state.iterator()
        if iterator is None or _FORMER_CLASS in vars(type(iterator)):
            continue
        kind, patched = type(iterator), state.patched_class
        ours = type(patched.__name__, (patched,), {"__module__": patched.__module__})
        for name, method in make_methods(state.group.config.layout, ours).items():
            setattr(ours, name, method)
        bases = (ours,) if kind is patched else (kind, ours)
        namespace = {"__module__": kind.__module__, _FORMER_CLASS: kind}
        iterator.__class__ = type(kind.__name__, bases, namespace)


# Around the framework's own code.


T = TypeVar("T")
_FRAMEWORKS = ("torch.utils.data.", "torch._utils", "torchdata.", "mxnet.gluon.data.")
_CUT_SHORT = (
    "This DataLoader iterator cannot go on: KeyboardInterrupt had to be raised in the middle of "
    "its bookkeeping, as its sampler or a worker's start would not return. Call iter() on the "
    "loader again."
)


def deferring(group: WorkerGroup, function: Callable[..., T], *args: object) -> T:
    """Call it with the program's signal handlers deferred, if that fix is on."""
    if group.config.fixes.interrupts:
        return deferral.run(group, function, *args)
    return function(*args)


def supervised(group: WorkerGroup, function: Callable[..., T], *args: object) -> T:
    """Call into the framework while the supervisor times the call, and explain what it raises.

    Our own exceptions are no `Exception`s, so that they get past torch. Here each becomes the error
    that the program sees. That is raised after the `except` blocks, so it has none of ours as
    context.
    """
    if group.lifecycle.error or group.is_inherited:
        raise group.stop_error()
    if on_main_thread():  # An event loop may have taken the wake-up descriptor since the last call.
        received.update()
    outer, call = group.call, Call()
    group.call, group.header.waiting_since = call, call.began_at
    try:
        result = function(*args)
        if call.has_stall_report:
            events.on_recovery(call)
        return result
    except Preempted as error:
        strip_frames(error)
        failure: Optional[BaseException] = events.sigterm_error(group, call.waited_since_sigterm)
        group.lifecycle.preempt()  # Leaving the loop must not wait for the stuck worker.
    except CarriedError as carrier:
        failure = carrier.args[0]
        if failure and group.config.layout.is_timeout(failure):
            events.on_last_try(group, failure, call.waited)
    except BaseException as error:
        group.call = outer
        if isinstance(error, StopIteration) and call.has_stall_report:
            events.on_recovery(call)
        if isinstance(error, KeyboardInterrupt):
            group.lifecycle.interrupt()
            events.on_ctrl_c(group, call.waited)
            # Going on would silently lose a batch. After any other exception, stock does just that.
            if deferral.was_forced(error):
                group.request_stop(_CUT_SHORT)
                raise
        # torch's own checks can fail on a group that has just ended. The program needs the cause.
        is_effect = isinstance(error, (AssertionError, RuntimeError, ValueError))
        if not (group.lifecycle.error and is_effect) and not isinstance(error, StopRequested):
            if group.config.layout.is_timeout(error):
                events.on_timeout(group, error, call.waited)
            log.flush()  # The program may read the log next, or print a traceback.
            raise
        strip_frames(error)
        failure = None
    finally:
        group.call, group.header.waiting_since = outer, outer.began_at if outer else 0
        if outer is None:
            group.count_wait(call)
    try:
        log.flush()
        raise failure or group.stop_error()
    finally:
        del failure  # Otherwise it would hold its own traceback, through this frame.


def strip_frames(error: BaseException, group: Optional[WorkerGroup] = None) -> None:
    """Empty our frames and the framework's, so that a kept traceback does not keep the iterator.

    Follow this with `raise error`. Before Python 3.11, a bare `raise` brings the old frames back.
    """
    if group is not None and isinstance(error, KeyboardInterrupt):
        group.lifecycle.interrupt()
    shown, has_program_run = None, False
    trace = error.__traceback__
    while trace is not None:
        if shown is None and not frames.is_ours(trace.tb_frame.f_code.co_filename):
            shown = trace
        has_program_run |= not _is_library(trace.tb_frame)
        trace = trace.tb_next
    link: Optional[BaseException] = error
    for _ in range(8):  # A chain of exceptions can be a loop, and real ones are shorter than this.
        if link is not None:
            _clear(link.__traceback__)
            link = link.__cause__ or link.__context__
    # For a Ctrl-C, the libraries' frames say nothing, but a slow sampler's frames do.
    is_plain_ctrl_c = isinstance(error, KeyboardInterrupt) and not has_program_run
    error.__traceback__ = None if is_plain_ctrl_c else shown


def _is_library(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_FRAMEWORKS) or frames.is_ours(frame.f_code.co_filename)


def _clear(trace: Optional[TracebackType]) -> None:
    while trace is not None:
        frame: Optional[FrameType] = trace.tb_frame
        trace = trace.tb_next
        # A frame also holds its callers, even those that have returned and are in no traceback.
        with suppress(RuntimeError):  # From here up, the frames are still running.
            while frame is not None and _is_library(frame):
                caller = frame.f_back
                if not frame.f_code.co_flags & CO_GENERATOR:  # Clearing would close a generator.
                    frame.clear()
                    frame.f_locals  # noqa: B018 - This refreshes the copy that a tracer has made.
                frame = caller


# Waiting for a worker.


# A signal that comes just before a system call, or to another thread, does not end that call, and
# Python would run its handler only afterwards. So a wait is cut into slices of as many seconds as a
# handler may be put off.
_SLICE = MAX_DELAY


class Preempted(BaseException):
    """Comes out of a wait that has gone on for too long after a handled SIGTERM."""


class CarriedError(BaseException):
    """Carries an exception past torch, which would replace it and give a dead worker up."""


def wait(group: WorkerGroup, ready: Callable[[float], object], timeout: Optional[float]) -> None:
    """Call `ready(seconds)` until it is truthy. Signal handlers may raise from here."""
    call = group.call or Call()  # A subclass may wait outside any call of ours.
    try:
        call.is_waiting = group.header.awaits_workers = True
        _wait(group, call, ready, timeout)
    finally:
        call.is_waiting = group.header.awaits_workers = False


def _wait(
    group: WorkerGroup, call: Call, ready: Callable[[float], object], timeout: Optional[float]
) -> None:
    waited, is_extended = 0.0, False
    while True:
        group.raise_if_stopping()
        seconds = _SLICE if timeout is None else max(0.0, min(_SLICE, timeout - waited))
        start = clock.now()
        is_ready, elapsed = deferral.wait(group, ready, seconds), clock.now() - start
        # A busy machine wakes us up to 50 ms late. Any more than that was a pause: Ctrl-Z, a
        # debugger, or the program's own handler. A pause must not count towards a time-out.
        spent = min(elapsed, seconds + 0.05)
        call.paused += elapsed - spent
        if is_ready:
            return
        waited += spent
        call.waited += spent
        # After Empty, torch would find a fresh death before the supervisor has explained it.
        if timeout is not None and waited >= timeout and not _has_lost_worker(group):
            if is_extended or not timeout or not _is_late_in_transit(group):
                raise Empty
            timeout, is_extended = timeout + max(timeout, DEFAULT_GRACE), True
        # After SIGTERM, a stuck worker would keep the program from saving until SIGKILL comes.
        if call is group.call and group.lifecycle.counts_since_sigterm(call.began_at, start):
            call.waited_since_sigterm += spent
            if call.waited_since_sigterm >= 2 * (group.config.grace or DEFAULT_GRACE):
                raise Preempted
        group.supervisor_wakeup.wake()  # A dead worker's forked child can hide the death from it.


def _report_sigterm(owner: object) -> None:
    if isinstance(owner, WorkerGroup):
        events.on_sigterm(owner)
        log.flush()


deferral.before_sigterm = _report_sigterm


def safe_point(group: WorkerGroup) -> None:
    """Let deferred signal handlers run, and raise if a stop has been requested."""
    wait(group, lambda seconds: True, None)


def _has_lost_worker(group: WorkerGroup) -> bool:
    serving = (w for w in group.workers if w.number not in group.traffic.retired and not w.loss)
    return group.config.fixes.dead_worker and any(worker.has_exited() for worker in serving)


def _is_late_in_transit(group: WorkerGroup) -> bool:
    """Whether a time-out must be put off, once. A stuck worker or pin thread must still trip it."""
    return not group.pin.is_busy() and any(group.batches_in_transit(w) > 0 for w in group.workers)
