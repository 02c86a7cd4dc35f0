"""One iterator's workers, and all that the threads of the main process share about them.

Runs on the caller, the pin thread and the supervisor. They take no lock, so each piece of state has
one writer, which its class names.

    iterator --> WorkerGroup --> a WorkerHandle for each worker id
                     ^       --> Lifecycle, Traffic, Totals, the status file
                     |       --> Endpoints, which act for the framework's queues
                 Supervisor

A group never holds its iterator or its dataset. The supervisor's thread holds the group, and so
would keep the iterator alive, and dropping that could then never stop the workers.
"""

import itertools
import os
import socket
import threading
import weakref
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.process import BaseProcess
from typing import Callable, Dict, List, NamedTuple, Optional, Set, Tuple, Type

from .._base import clock, files, processes, stdlib, system
from .._base.protocols import Message
from .._base.system import LockWakeup, PipeWakeup
from .._channel import pickling, requests, transport
from .._channel.status import Header, Slot, State, Status, StatusFile, control_socket_pair
from .._channel.transport import Packet, Sender
from .._contract import NO_BATCH, Config, EventKeys, Locate
from . import received
from .deferral import on_main_thread
from .lifecycle import Lifecycle


class StopRequested(BaseException):
    """Comes out of a wait when a stop is requested. It is no `Exception`, because torch would catch
    that, and raise an error of its own about dead workers."""


class WorkerGone(BaseException):
    """Comes out of a read or a wait while reading is paused. See `_caller/replacement.py`."""


class Loss(NamedTuple):
    """How a worker has gone before its time."""

    pid: int
    error: str  # for `next()` to raise
    summary: str  # for one line, as in "is killed by signal: Killed. It was loading batch 3"
    kind: Type[Exception] = RuntimeError  # or that of its own error, if unpickling has raised one
    keys: EventKeys = {}  # what it had in hand, for the log

    def exception(self, more: str = "") -> Exception:
        return pickling.rebuild_error(self.kind, self.error + more)


class WorkerHandle:
    """The main process's handle on one worker process.

    Its `number` is what the framework calls the worker's id. After a death that id gets a new
    handle, so whatever concerns the process is kept on the handle or is keyed by it. The `far_`
    ends are the worker's, and we close our copies once it has started.
    """

    def __init__(
        self,
        slot: Slot,
        status: Status,
        supervisor: PipeWakeup,
        sender: Callable[[socket.socket], Sender],
    ) -> None:
        self.number, self.status, self._supervisor = slot.number, status, supervisor
        self.slot: Optional[Slot] = slot
        self.process: Optional[BaseProcess] = None
        self.popen: Optional[stdlib.Popen] = None
        self.pid = 0  # until it has started
        self.is_terminated = False  # The program has called `Process.terminate()`.
        self.timeout: Optional[Loss] = None  # The caller wants it killed, as it is stuck.
        self.loss: Optional[Loss] = None  # It has died, and the iterator can go on.
        self.has_hung_up = False  # All that it has sent has been read.
        self.sent = self.received = 0  # counts of messages
        self.channel, self.far_channel = transport.socket_pair()
        self.sender = sender(self.channel)
        self.control, self.far_control = control_socket_pair()
        self._lifeline: object  # Dropping this closes it.
        self.far_lifeline, self._lifeline = Pipe(duplex=False)
        self._parent = os.getpid()

    @property
    def is_live(self) -> bool:
        """Whether it has started, and the supervisor has not yet seen its end."""
        return self.popen is not None and not self.popen.is_given_up

    @property
    def is_busy(self) -> bool:
        """Whether the dataset's code may be running, before the worker's exit hooks."""
        return self.status.state < State.IDLE or self.status.state == State.LOADING

    def adopt(self, process: BaseProcess) -> None:
        """Take charge of the process, once it has started."""
        popen = stdlib.Popen(process, self._terminate)
        self._close_far_ends()
        self.process, self.pid, self.popen = process, popen.pid, popen
        self.status.pid = self.pid

    def has_exited(self) -> bool:
        return self.popen is not None and self.popen.has_exited()

    def give_up(self) -> None:
        if self.popen is not None:
            self.popen.give_up()
        self.status.pid = 0

    def end_as_stuck(self, timeout: Loss) -> None:
        self.timeout = timeout
        self._supervisor.wake()

    def note_loss(self, loss: Loss) -> None:
        """The channel's reader gets what is in the socket and then its end, even if a child that
        the worker has forked still holds the other side."""
        self.loss = loss
        self._close_far_ends()  # They are still open if it has died inside `Process.start`.
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def note_sent(self) -> None:
        self.sent += 1

    def note_received(self) -> None:
        self.received += 1

    def note_hang_up(self) -> None:
        self.has_hung_up = True

    def ask(self, request: bytes) -> bool:
        with suppress(OSError):
            return bool(self.control.send(request))
        return False

    def close_our_ends(self) -> None:
        self.channel.close()
        self.control.close()
        # `Connection.close` notes that it is closed only afterwards. A child that another thread
        # forked in between would close the number again, which by then may be its own lifeline.
        self._lifeline = None

    def close(self) -> None:
        """Free every descriptor and break every cycle, as a program may turn the collector off."""
        self.close_our_ends()
        self._close_far_ends()
        self.status, self.slot = self.status.copy(), None
        if self.popen is not None:
            self.popen.close()

    def _close_far_ends(self) -> None:
        self.far_channel.close()
        self.far_control.close()
        self.far_lifeline.close()

    def _terminate(self) -> None:
        """The program's `Process.terminate()`, after which it wants no replacement."""
        if os.getpid() == self._parent and not self.loss:  # As on stock, a dead one is left alone.
            self.is_terminated = True
            if os.name == "posix":
                # The supervisor carries it out. A SIGTERM from here would pass for the job's, if
                # the program calls this from its own handler.
                self._supervisor.wake()
            elif self.popen is not None:  # Windows sends no signal.
                self.popen.terminate()


class Traffic:
    """What has been sent to the workers, and what has come back.

    A batch first *arrives*, when the reader takes it off its worker's socket. Later it is
    *delivered* to the framework's iterator. With pinning, the pin thread has it in between.
    """

    def __init__(self, config: Config) -> None:
        self._messages, self._is_stream = config.layout.messages, config.is_stream
        # Until it is delivered: by batch, its worker and its task. Reports name samples from this.
        self.outstanding: Dict[int, Tuple[int, object]] = {}
        # Until it has arrived: for each id, by batch, what a new worker has to be sent. That is
        # kept as it was pickled, because a sampler may go on to fill the same list again.
        self.unanswered: List[Dict[int, Packet]] = [{} for _ in range(config.size)]
        self.answers = [0] * config.size  # how many messages have arrived from each id
        self.acknowledgements = 0  # how many are still to come for the beginning of an epoch
        self.ended: Set[int] = set()  # the ids whose iterable has ended in this epoch
        self.retired: Set[int] = set()  # those whose worker the framework has told to exit
        self.abandoned: Set[int] = set()  # those that have lost their worker, and get no other

    def note_sent(self, worker: int, message: Message, packet: Packet) -> None:
        if self._messages.is_task(message):
            self.outstanding[message[0]] = worker, message[1]
            self.unanswered[worker][message[0]] = packet
        elif message is None:
            self.retired.add(worker)
        elif self._messages.is_resume(message):
            self.acknowledgements += 1
            self.unanswered[worker] = {NO_BATCH: packet}  # Nobody wants the last epoch's batches.

    def note_arrived(self, worker: int, batch: int, message: Message) -> None:
        self.unanswered[worker].pop(batch, None)
        self.answers[worker] += 1
        if batch == NO_BATCH:
            self.ended.discard(worker)
        elif self._is_stream and self._messages.ends_stream(message):
            self.ended.add(worker)

    def note_delivered(self, message: Message) -> None:
        key = message[0] if type(message) is tuple and message else message
        if type(key) is int:
            self.outstanding.pop(key, None)
        elif self._messages.is_resume(key):
            self.acknowledgements -= 1
            if not self.acknowledgements:
                # An exhausted iterable's worker never answers its last tasks.
                self.outstanding.clear()

    def close(self) -> None:
        """Tasks can hold tensors."""
        self.outstanding, self.unanswered = {}, [{} for _ in self.answers]


class Totals:
    """How many batches a loader has given, and how long its loop has waited, over all its epochs.
    The callers of its iterators add to it."""

    def __init__(self, config: Config, loader: object) -> None:
        self.kind, self.dataset, self.workers = config.layout.kind, config.dataset, config.size
        self.number = self.batches = self.earlier_batches = 0
        self.waited = self.earlier_waited = 0.0
        self.loader: Callable[[], object] = lambda: None
        with suppress(TypeError):  # What a program passes as a loader may allow no weak reference.
            self.loader = weakref.ref(loader)  # A callback would swallow a Ctrl-C that lands in it.

    def copy_to(self, header: Header) -> None:
        header.loader, header.batches, header.waited = self.number, self.batches, self.waited
        header.earlier_batches, header.earlier_waited = self.earlier_batches, self.earlier_waited
        header.set_names(self.kind, self.dataset)


_totals: Dict[int, Totals] = {}  # by number
_loader_numbers = itertools.count()


def all_totals() -> List[Totals]:
    return [each for _, each in sorted(dict(_totals).items()) if each.loader() is not None]


def totals_of(loader: object, config: Config) -> Totals:
    """Some programs make their loader anew for each epoch, and `profile` should see one loader and
    not many. So a new one takes the number of a like one that has gone, and notes its counts."""
    known, new = list(_totals.values()), Totals(config, loader)
    for each in known:
        if each.loader() is loader:
            return each
    like = (each for each in known if (each.dataset, each.workers) == (new.dataset, new.workers))
    former = next((each for each in like if each.loader() is None), None)
    new.number = former.number if former else next(_loader_numbers)
    if former:
        new.earlier_batches = former.earlier_batches + former.batches
        new.earlier_waited = former.earlier_waited + former.waited
    _totals[new.number] = new
    return new


def forget_totals() -> None:
    """A forked child counts for itself."""
    global _loader_numbers
    _totals.clear()
    _loader_numbers = itertools.count()


class Call:
    """One call from the program into the iterator.

    The caller writes what it is doing here, and the supervisor reads that to time the call. The two
    flags say which reports the call has had, so that none comes twice. Whoever reports sets those.
    """

    has_stall_report = has_sigterm_report = False

    def __init__(self) -> None:
        self.thread, self.began_at = threading.get_ident(), clock.now()
        self.waited = self.waited_since_sigterm = self.paused = 0.0
        self.is_waiting = False  # Otherwise it is in the sampler, or in unpickling a batch.
        self.starting: Optional[int] = None  # the worker whose `start()` is under way


class PinState:
    """What the pin-memory thread is doing. Only `_caller/pin.py` writes it."""

    def __init__(self) -> None:
        self.thread: Optional[threading.Thread] = None
        self.is_set_up = threading.Event()
        self.has_batch = False
        self.news = LockWakeup()  # for a caller that waits for a pinned batch, or for a death
        self.go_on = LockWakeup()  # for the thread, while reading is paused

    def is_busy(self) -> bool:
        return self.thread is not None and (self.has_batch or not self.is_set_up.is_set())


class Endpoint:
    """An object of ours that acts for one of the framework's queues or events."""

    def drain(self) -> None:
        """Called again and again while the workers stop."""

    def disown(self) -> None:
        """Called in a forked child."""

    def close(self) -> None:
        """Called once, when they have gone."""


class WorkerGroup:
    def __init__(self, config: Config, totals: Totals, locate: Locate) -> None:
        self.config, self.pid, self.totals, self.locate = config, os.getpid(), totals, locate
        self.transfer = config.layout.transfer(config)
        self.lifecycle = Lifecycle()
        self.traffic = Traffic(config)
        self.pin, self.reporting = PinState(), threading.Lock()
        self.call: Optional[Call] = None
        self.workers: List[WorkerHandle] = []  # the latest process for each id
        self.lost: List[WorkerHandle] = []  # dead ones that the caller has yet to deal with
        # The worker whose socket has ended. Nothing is read from any worker while this is set.
        self.paused_for: Optional[WorkerHandle] = None
        self.endpoints: List[Endpoint] = []
        self.queues: List[object] = []  # the multiprocessing queues behind those
        self.oom_kills = processes.oom_kills() if config.fixes.stall_report else None
        self._owners: List[Callable[[], object]] = []
        self._pids_key: Optional[int] = None
        self._placeholders = files.occupy_standard_descriptors()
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
        with suppress(TypeError):  # What a program passes as a loader may allow no weak reference.
            self._owners.append(weakref.ref(owner))

    def count_batch(self) -> None:
        self.header.batches = self.totals.batches = self.totals.batches + 1

    def count_wait(self, call: Call) -> None:
        seconds = clock.now() - call.began_at - call.paused
        self.header.waited = self.totals.waited = self.totals.waited + seconds

    def batches_in_transit(self, worker: WorkerHandle) -> int:
        return 0 if worker.has_hung_up else worker.status.put - worker.received

    def add_worker(self, number: int, allowed: int) -> Tuple[WorkerHandle, Slot]:
        """A handle for that id, and the worker's own way to its status. If the id has had a
        worker, the supervisor must be paused. For `allowed`, see `transport.allowance`."""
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
        sender = partial(Sender, self.transfer, allowed, where)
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
            self.paused_for = worker
        worker.note_hang_up()
        self.pin.news.wake()

    def resume_reading(self) -> None:
        self.paused_for = None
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

    def raise_if_stopping(self) -> None:
        if self.lifecycle.is_stop_requested:
            # Only `calls.supervised` makes the first an error, and a subclass may go around it.
            raise StopRequested if self.call else self.stop_error()

    def stop_error(self) -> BaseException:
        """Why this group serves no more batches."""
        if self.is_inherited:
            return RuntimeError(
                f"This DataLoader iterator belongs to process {self.pid}, and this is a fork of "
                "it. Call iter() on the loader to get workers of this process's own."
            )
        if self.lifecycle.is_exiting and not on_main_thread():
            return SystemExit()  # This ends a daemon thread without a traceback.
        text = self.lifecycle.error or "This DataLoader iterator has been shut down."
        return pickling.rebuild_error(self.lifecycle.error_kind, text)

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
        files.vacate(self._placeholders)
        self.lifecycle.finish()
