"""One iterator's workers, and all that the threads of the main process share about them.

A group never holds its iterator, so that dropping the iterator can stop the group.
"""

import os
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Callable, List, Optional, Tuple, Type

from .._base import clock, processes, received, system
from .._base.config import Config
from .._base.naming import Locate
from .._base.wakeup import LockWakeup, PipeWakeup
from .._channel import requests
from .._channel.sender import Sender
from .._channel.status import Header, Slot, StatusFile
from .handle import Loss, WorkerHandle
from .lifecycle import Lifecycle
from .totals import Totals
from .traffic import Traffic


class Call:
    """One call from the program into the iterator. Only the caller writes it, but for these two."""

    has_stall_report = has_sigterm_report = False

    def __init__(self) -> None:
        self.thread, self.began_at = threading.get_ident(), clock.now()
        self.waited = self.waited_since_sigterm = self.paused = 0.0
        self.is_waiting = False  # Otherwise it is in the sampler, or in unpickling a batch.
        self.starting: Optional[int] = None  # the worker whose `start()` is under way


class PinState:
    """What the pin-memory thread is doing. Only the `pin` module writes it."""

    def __init__(self) -> None:
        self.thread: Optional[threading.Thread] = None
        self.is_set_up = threading.Event()
        self.has_batch = False
        self.news = LockWakeup()  # for a caller that waits for a pinned batch, or for a death
        self.go_on = LockWakeup()  # for the thread, while the group has a vacancy

    def is_busy(self) -> bool:
        return self.thread is not None and (self.has_batch or not self.is_set_up.is_set())


class Endpoint:
    """One of our stand-ins for a queue or an event, as the supervisor sees it."""

    def drain(self) -> None:
        """Called again and again while the workers stop."""

    def disown(self) -> None:
        """Called in a forked child."""

    def close(self) -> None:
        """Called once, when they have gone."""


class WorkerGroup:
    def __init__(self, config: Config, totals: Totals, locate: Locate) -> None:
        self.config, self.pid, self.totals, self.locate = config, os.getpid(), totals, locate
        self.transfer = config.transfer()
        self.lifecycle = Lifecycle()
        self.traffic = Traffic(config)
        self.pin, self.reporting = PinState(), threading.Lock()
        self.call: Optional[Call] = None
        self.workers: List[WorkerHandle] = []  # the latest process in each place
        self.lost: List[WorkerHandle] = []  # dead ones that the caller has yet to deal with
        # Nothing is read from any worker while this is set. See `_caller/replacement.py`.
        self.vacancy: Optional[WorkerHandle] = None
        self.endpoints: List[Endpoint] = []
        self.queues: List[object] = []  # the multiprocessing queues behind those
        self.oom_kills = processes.oom_kills() if config.fixes.stall_report else None
        self._owners: List[Callable[[], object]] = []
        self._pids_key: Optional[int] = None
        self._placeholders = processes.occupy_standard_descriptors()
        self._status_file: Optional[StatusFile] = StatusFile(config.size)
        self.header = self._status_file.header
        totals.copy_to(self.header)
        self.requests = requests.pipe() if config.fixes.stall_report else None
        self.header.pipe = requests.inode(self.requests)
        ends = system.pipe()
        self.stopping = PipeWakeup(*ends)  # Nobody reads this one, so it stays readable for good.
        self.supervisor_wakeup = PipeWakeup(*reversed(ends))
        if config.fixes.worker:
            received.users.add(self.supervisor_wakeup)
            received.update()

    @property
    def is_inherited(self) -> bool:
        return self.pid != os.getpid()

    def live_workers(self) -> List[WorkerHandle]:
        return [worker for worker in self.workers if worker.is_live]

    def serves(self, thing: object) -> bool:
        """Whether these are the workers of that loader or iterator."""
        meant = {id(each) for each in self.config.layout.stands_for(thing) if each is not None}
        return any(id(owner()) in meant for owner in self._owners)

    def add_owner(self, owner: object) -> None:
        with suppress(TypeError):  # A program's stand-in for a loader may allow no weak reference.
            self._owners.append(weakref.ref(owner))

    def count_batch(self) -> None:
        self.header.batches = self.totals.batches = self.totals.batches + 1

    def count_wait(self, call: Call) -> None:
        seconds = clock.now() - call.began_at - call.paused
        self.header.waited = self.totals.waited = self.totals.waited + seconds

    def batches_in_transit(self, worker: WorkerHandle) -> int:
        return 0 if worker.has_hung_up else worker.status.put - worker.received

    def add_worker(self, number: int, allowed: int) -> Tuple[WorkerHandle, Slot]:
        """A handle for that place, and the worker's own way to its status. If the place has had a
        worker, the supervisor must be paused. For `allowed`, see `writing.allowance`."""
        assert self._status_file is not None
        formers = self.workers[number : number + 1]
        for former in formers:
            former.close()
        ours, theirs = self._status_file.slots(number)
        if formers:
            ours.clear()
            self.oom_kills = processes.oom_kills()
        status = ours.status(self._status_file.memory)
        if self.config.method == "fork":
            status.inherited = processes.anonymous_bytes(self.pid)
        where = f"in sending a task to DataLoader worker process {number}"
        sender = partial(Sender, self.config.layout, self.transfer, allowed, where)
        worker = WorkerHandle(ours, status, self.supervisor_wakeup, sender)
        self.workers[number : number + 1] = [worker]
        return worker, theirs

    def note_loss(self, worker: WorkerHandle, loss: Loss) -> None:
        if self.config.survives_death:
            worker.note_loss(loss)
            self.lost.append(worker)
        else:
            self.request_stop(loss.error, kind=loss.kind)

    def note_hang_up(self, worker: WorkerHandle) -> None:
        """The reader has come to the end of this worker's channel."""
        if self.config.survives_death and worker.number not in self.traffic.retired:
            self.vacancy = worker
        worker.note_hang_up()
        self.pin.news.wake()

    def end_vacancy(self) -> None:
        self.vacancy = None
        self.pin.go_on.wake()

    def leave_shutdown_to_framework(self) -> None:
        """Replace the configuration, before the first worker. Only torch's own shutdown can stop
        torch's own pin loop, and whether one will run is not known any earlier."""
        fixes = self.config.fixes._replace(shutdown=False, dead_worker=False)
        self.config = self.config._replace(fixes=fixes)

    def note_pids_registered(self, key: int) -> None:
        """torch's SIGCHLD handler watches the workers under this key."""
        self._pids_key = key

    def unregister_pids(self) -> None:
        if self._pids_key is not None:
            self.config.layout.unregister_pids(self._pids_key)
            self._pids_key = None

    def request_stop(
        self, error: Optional[str] = None, hurry: bool = False, kind: Type[Exception] = RuntimeError
    ) -> None:
        """Tell everyone to stop. Anything may call this, and may repeat it if it was cut short."""
        if self.is_inherited:
            return
        if error:
            self.lifecycle.fail(error, kind)
        if hurry:
            self.lifecycle.hurry()
        if not self.lifecycle.is_stop_requested:
            self.lifecycle.stop(frozenset(w.number for w in self.workers if w.is_busy))
        self.unregister_pids()
        for worker in self.workers:
            worker.status.stop = 1
        self.stopping.wake()
        self.pin.go_on.wake()
        self.pin.news.wake()
        self.supervisor_wakeup.wake()

    def disown(self) -> None:
        """Called in a forked child, which must neither take batches nor keep the workers alive."""
        self.lifecycle.stop()
        self._status_file, self.header, self.requests = None, Header(), None
        for worker in self.workers:
            worker.close_our_ends()  # A worker lives for as long as anyone holds its lifeline.
        for endpoint in self.endpoints:
            endpoint.disown()

    def close(self) -> None:
        """Drop every descriptor. A thread that still uses one keeps it open until it is done."""
        for worker in self.workers:
            worker.close()
        self.endpoints, self.queues, self._status_file = [], [], None
        self.header, self.requests = Header(), None
        self.traffic.close()
        self.stopping.close()
        self.supervisor_wakeup.close()
        received.users.discard(self.supervisor_wakeup)
        received.update()
        processes.vacate(self._placeholders)
        self.lifecycle.finish()
