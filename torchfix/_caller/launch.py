"""Start one worker, so that no signal reaches it before its handlers are in place.

Runs on the caller.

A Ctrl-C goes to every process of the job. One that reaches a worker in its first milliseconds, or
during a spawned one's seconds of imports, would kill it with a traceback. So the worker starts with
the job's signals blocked, and unblocks them once it has our handlers.

A fork copies each lock as it is, so none of our threads may be at work during one: `_fork` first
ends the supervisor's thread, and waits for the log and for any pin thread that is starting. Spawn
and forkserver need hooks inside multiprocessing, which are in `spawning`.
"""

import multiprocessing
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing.process import BaseProcess
from typing import List, Optional, Sequence, Tuple

from .._base import clock, signals, stdlib, system
from .._channel import pickling
from .._channel.link import Arguments, Link, OpenFile, Pickled, Sent
from .._channel.pickling import OnUnpickle
from .._channel.status import Slot
from .._contract import Reducers
from .._group.deferral import MAX_DELAY
from .._group.group import Call, StopRequested, WorkerGroup, WorkerHandle
from .._reports import events, log, starting
from .._reports.starting import ForkAlarm
from .._supervisor.supervisor import Supervisor
from .._worker import inherited, main
from . import calls, stopping
from .calls import WorkerSpec
from .spawning import Launch

METHODS = ("fork", "spawn", "forkserver")
FAILED_TO_START = "This DataLoader iterator failed to start."
# We hold this many bytes of pickles that workers have yet to read, or else one pickle, as stock
# does. That is room for 8 workers with a million paths each. Larger datasets go one at a time.
_MOST_UNREAD = 256 << 20


class Launcher:
    """Starts some workers of one group, all of them or a replacement. Close it afterwards."""

    def __init__(self, supervisor: Supervisor, sent: Sent) -> None:
        self._supervisor, self._group, self._sent = supervisor, supervisor.group, sent
        self._alarm: Optional[ForkAlarm] = None
        self._reducers: Optional[Reducers] = None
        self._files: Sequence[OpenFile] = ()
        self._processes: List[BaseProcess] = []
        self._unread: List[Tuple[WorkerHandle, Pickled]] = []
        self.can_retry = False  # whether a worker that dies in `start()` is to be replaced

    def make(self, spec: WorkerSpec, worker: WorkerHandle, slot: Slot) -> BaseProcess:
        """A process whose `start` is ours."""
        group, config = self._group, self._group.config
        arguments = Arguments(spec.target, spec.args, spec.kwargs)
        if self._reducers is None:
            if config.method == "fork":
                self._files = inherited.note_files(config, spec.positions.dataset_in(spec.args))
                self._alarm = ForkAlarm(group)
            self._reducers = group.transfer.for_start(arguments)
        assert group.stopping.reader is not None
        link = Link(
            config=config,
            slot=slot,
            stopping=group.stopping.reader,
            lifeline=worker.far_lifeline,
            control=worker.far_control,
            channel=worker.far_channel,
            allowed=spec.allowed,
            unblock=signals.unblocked(system.GROUP),
            spared=_spared() if config.fixes.worker else (),
            positions=spec.positions,
            files=self._files,
        )
        unsent = [link]  # `spawning.prepare` takes it from there, to send it ahead.
        first = link if link.is_forked else OnUnpickle(main.before_unpickling, unsent)
        dropped = OnUnpickle(id, group.transfer.for_worker())  # The worker keeps nothing of this.
        # The target is a plain function of ours. A wrapper would pickle as the original, if at all.
        process = spec.context.Process(
            target=main.main, args=(first, dropped, arguments), **spec.options
        )
        process.authkey = process.authkey  # This sets its class; see `stdlib.mend_preparation`.
        pickled = None
        if not link.is_forked and config.fixes.spawning and stdlib.pickles_as_usual(process):
            pickled = Pickled(arguments, main.receive, partial(starting.explain_pickling, config))
            stdlib.set_arguments(process, (first, dropped, pickled))
        vars(process)["start"] = partial(self._start, worker, unsent, process, pickled)
        self._processes.append(process)
        return process

    def _start(
        self,
        worker: WorkerHandle,
        unsent: List[Link],
        process: BaseProcess,
        pickled: Optional[Pickled],
    ) -> None:
        """Takes the place of `Process.start`."""
        group, config = self._group, self._group.config
        del vars(process)["start"]
        calls.safe_point(group)  # A Ctrl-C need not wait for the remaining workers.
        is_default_unset = multiprocessing.get_start_method(allow_none=True) is None
        call = group.call
        assert self._reducers is not None
        # Celery's, Dask's and a Pool's processes are daemonic. Our lifeline prevents their orphans.
        allowing = stdlib.allowing_children() if config.fixes.worker else ExitStack()
        with Launch(worker, unsent, config.fixes.worker) as launch, allowing:
            try:
                if call is not None:
                    call.starting = worker.number
                if self._alarm is not None:
                    _fork(self._supervisor, worker, process, self._alarm)
                else:
                    group.supervisor_wakeup.wake()  # It has to listen to this worker from now on.
                    pickling.call(self._reducers, None, process.start)
            except (ConnectionError, EOFError):
                # The worker has died before it had read its pickle.
                if not launch.has_begun:
                    raise
                loss = events.on_death(group, worker, *launch.await_death())
                if not self.can_retry:
                    group.request_stop(loss.error)
                    raise StopRequested from None
                vars(process)["join"] = _never_started
                group.note_loss(worker, loss)
            except OSError as error:
                starting.explain_refusal(error, config, worker.number)
                raise
            finally:
                if call is not None:
                    call.starting = None
                if stdlib.has_started(process):
                    _adopt(group, worker, process)
                    if pickled is not None:
                        self._send(worker, pickled)
                else:
                    launch.abort()
                if config.is_method_by_setting and is_default_unset:
                    multiprocessing.set_start_method(None, force=True)  # Spawning has set it.
        if self._unread:
            unstarted = (each for each in self._processes if "start" in vars(each))
            is_last = len(group.workers) == config.size and not any(unstarted)
            self._await_readers(0 if is_last else _MOST_UNREAD - self._unread[-1][1].size)

    def _send(self, worker: WorkerHandle, pickled: Pickled) -> None:
        self._sent.update(pickled.pickler.sent)
        if pickled.parts:
            worker.sender.send_bytes(pickled.parts)
            self._unread.append((worker, pickled))

    def _await_readers(self, limit: int) -> None:
        """Wait until the pickles that workers have yet to read have at most that many bytes.

        After the last worker we wait for all. With a large dataset, stock's `iter()` returns only
        when its workers have imported the program, so a program's `timeout=` need not cover that.
        """
        group, call, unread = self._group, self._group.call or Call(), self._unread
        start = clock.now()
        try:
            while sum(pickled.size for _, pickled in unread) > max(limit, 0):
                call.starting = unread[0][0].number
                calls.safe_point(group)
                # Looking every millisecond would take the CPU from the workers' imports. So each
                # pause is a hundredth of the wait so far, which is all that it can add to that.
                time.sleep(min(0.001 + (clock.now() - start) / 100, 0.025))
                unread[:] = [each for each in unread if not _is_done_reading(each[0])]
        finally:
            call.starting = None

    def close(self) -> None:
        """The supervisor runs again after this, whatever has happened."""
        group = self._group
        while self._processes:  # One that has not started is in a cycle with its `start`.
            vars(self._processes.pop()).pop("start", None)
        self._unread.clear()
        if self._alarm is not None:
            self._alarm.close()
        if self._reducers is not None:
            self._reducers.close()
        group.supervisor_wakeup.wake()
        try:
            self._supervisor.start()
        except RuntimeError:  # No thread can start, so this one has to clean up.
            group.request_stop(FAILED_TO_START, hurry=True)
            group.lifecycle.start()
            self._supervisor.run()


def _is_done_reading(worker: WorkerHandle) -> bool:
    return bool(worker.status.has_read_arguments) or worker.has_exited()


def _never_started(timeout: Optional[float] = None) -> None:
    """The framework's shutdown joins each process, and `Process.join` would raise for this one."""


def _spared() -> Sequence[int]:
    """A spared worker that holds the GIL cannot notice that a signal has ended the main process.
    Where the kernel does not kill it then, as on macOS, it has to die of that signal itself."""
    return [s for s in system.GROUP if system.KILLS_WITH_PARENT or not system.has_default_action(s)]


def _fork(
    supervisor: Supervisor, worker: WorkerHandle, process: BaseProcess, alarm: ForkAlarm
) -> None:
    group = supervisor.group
    supervisor.pause()
    log.flush()  # The child would inherit the locks that a handler holds.
    for other in stopping.groups():
        # A starting pin thread holds locks that the child would inherit (pytorch #130610).
        if other.pin.thread is not None:
            while not other.pin.is_set_up.wait(0.025):
                calls.safe_point(group)
    # A signal with its default action stays unblocked, so that `kill` still ends a hang in fork.
    handled = [signum for signum in system.GROUP if not system.has_default_action(signum)]
    fixes = group.config.fixes
    hiding_garbage = inherited.forking(fixes.inherited_garbage)
    with signals.blocked(handled if fixes.worker else ()), hiding_garbage:
        try:
            main.forking.worker = worker.status, fixes.worker
            alarm.call(worker.number, process.start)
        finally:
            main.forking.worker = None


def _adopt(group: WorkerGroup, worker: WorkerHandle, process: BaseProcess) -> None:
    if group.config.fixes.worker and group.config.method == "forkserver":
        # The worker arms its lifeline itself, but only after imports that may take seconds.
        system.kill_with_parent(process.pid or 0, worker.far_lifeline)
    worker.adopt(process)
    if group.config.method != "fork":  # Otherwise the supervisor is paused.
        group.supervisor_wakeup.wake()


def wait_until_protected(group: WorkerGroup) -> None:
    """The program may set a handler next, and a forked worker that has not run yet would miss that.
    The wait ends well before a Ctrl-C would be forced."""
    deadline = clock.now() + MAX_DELAY / 2
    while group.config.method == "fork" and clock.now() < deadline:
        if group.lifecycle.is_stop_requested or all(
            w.status.state or w.loss for w in group.workers
        ):
            return
        time.sleep(0.0001)
