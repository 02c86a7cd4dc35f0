"""The phase of one iterator's workers, and how they are to be stopped.

Runs on any thread of the main process, in finalizers and in signal handlers.

     STARTING ---- start ----> RUNNING
        |     <-- restart ---     |
       stop                      stop
        v                         v
     CANCELLED --- start ----> STOPPING ---- finish ----> STOPPED

The caller makes `start` and `restart`, the supervisor `finish`, and anything may `stop`. A stop
that comes while the caller is still forking has to wait, or a worker would start after the others
have gone: that is CANCELLED.

A finalizer can interrupt a thread that holds any lock, so no transition takes one, or waits. Each
only sets a value, which makes it safe to repeat after an interrupt. The phase follows from three
such values, and so two transitions that race give one result in either order.
"""

import sys
from enum import Enum
from typing import FrozenSet, Optional, Type

from .._base import clock

# For this many seconds after a handled SIGTERM, every wait has a limit. Slurm, Kubernetes and
# torchrun send SIGKILL after 30 s by default. A program that is still running after twice that has
# only been asked to save.
AFTER_SIGTERM = 60.0


class Phase(Enum):
    STARTING = "the caller is starting workers"
    RUNNING = "the workers serve"
    CANCELLED = "a stop is requested, and the caller is still starting workers"
    STOPPING = "the workers are on their way out"
    STOPPED = "they have gone, and every descriptor is closed"


class Lifecycle:
    def __init__(self) -> None:
        self._has_started = self._has_finished = False
        self._stopped_at: Optional[float] = None
        self.busy_at_stop: FrozenSet[int] = frozenset()  # the workers that had work in hand then
        self._sigterm_at = self._raised_at = float("-inf")
        self.error: Optional[str] = None  # why `next()` must fail from now on
        self.error_kind: Type[Exception] = RuntimeError
        self.is_hurried = False  # The workers get no grace.
        self.is_aborted = False  # They get no time to clean up either.
        self.is_exiting = False  # The whole process is on its way out.
        self.is_interrupted = False  # A Ctrl-C has come since the last batch was handed out.
        self.is_preempted = False  # Since then, a wait has reached its limit after a SIGTERM.
        self._past_interrupts: FrozenSet[int] = frozenset()  # ids of exceptions from before it

    @property
    def phase(self) -> Phase:
        if self._has_finished:
            return Phase.STOPPED
        if self._stopped_at is None:
            return Phase.RUNNING if self._has_started else Phase.STARTING
        return Phase.STOPPING if self._has_started else Phase.CANCELLED

    @property
    def is_starting(self) -> bool:
        """Whether the phase is STARTING or CANCELLED."""
        return not (self._has_started or self._has_finished)

    @property
    def is_stop_requested(self) -> bool:
        """Whether the phase is CANCELLED, STOPPING or STOPPED."""
        return self._stopped_at is not None

    def since_stop(self, now: float) -> float:
        return float("-inf") if self._stopped_at is None else now - self._stopped_at

    def follows_sigterm(self, now: float) -> bool:
        return now - self._sigterm_at < AFTER_SIGTERM

    def counts_since_sigterm(self, call_began_at: float, now: float) -> bool:
        """Whether a wait that begins now, in that call, counts towards the limit after SIGTERM."""
        return call_began_at - AFTER_SIGTERM < self._sigterm_at < now

    # Transitions between phases.

    def start(self) -> None:
        """The constructor, or a worker's replacement, has returned or raised."""
        self._has_started = True

    def restart(self) -> None:
        """A worker is to be replaced. Check for a stop after this: one that was requested earlier
        may finish at any moment, whereas a later one waits for `start`."""
        self._has_started = False

    def stop(self, busy: FrozenSet[int] = frozenset()) -> None:
        """The first request starts the grace."""
        if self._stopped_at is None:
            self.busy_at_stop = busy
            self._stopped_at = clock.now()

    def finish(self) -> None:
        self.stop()
        self._has_finished = True

    # Transitions that say how to stop.

    def fail(self, error: str, kind: Type[Exception] = RuntimeError) -> None:
        """The first error is the cause, and later ones are its effects."""
        if not self.error:
            self.error_kind, self.error = kind, error

    def hurry(self) -> None:
        self.is_hurried = True

    def abort(self) -> None:
        self.is_hurried = self.is_aborted = True

    def exit(self) -> None:
        self.is_exiting = True

    # Transitions for signals.

    def interrupt(self) -> None:
        """A call into the iterator has been cut short."""
        self.is_interrupted, self._raised_at = True, clock.now()

    def hear_ctrl_c(self) -> None:
        """The supervisor has learnt of a Ctrl-C.

        If a call has just raised it, the program may have caught it and resumed before the
        supervisor got to run, and it must not count again. Half a second is far longer than that
        delay, and shorter than a person takes to see that the first Ctrl-C was caught.
        """
        if clock.now() - self._raised_at >= 0.5:
            self.is_interrupted = True

    def hear_sigterm(self) -> None:
        """A worker has got a SIGTERM that the program handles."""
        self._sigterm_at = clock.now()

    def preempt(self) -> None:
        self.is_preempted = True

    def resume(self) -> None:
        """The loader has begun or has handed out a batch, so no earlier Ctrl-C hurries its stop."""
        self.is_interrupted = self.is_preempted = False
        self._past_interrupts = _interrupts()

    def is_unwinding_ctrl_c(self) -> bool:
        """Whether this thread leaves its loop for a KeyboardInterrupt from since the last batch.

        A program may run a whole loop inside its `except KeyboardInterrupt`, to validate before it
        saves. That interrupt is older than the loop, and must not cut its workers short.
        """
        return not _interrupts() <= self._past_interrupts


def _interrupts() -> FrozenSet[int]:
    """The id of each KeyboardInterrupt that this thread is handling, or that went uncaught.

    Keeping the exceptions themselves would keep their frames, and so the iterator.
    """
    error: Optional[BaseException]
    seen = {}
    for error in (sys.exc_info()[1], getattr(sys, "last_value", None)):
        while error is not None and id(error) not in seen:
            seen[id(error)] = isinstance(error, KeyboardInterrupt)
            error = error.__context__
    return frozenset(filter(seen.get, seen))
