"""Go on after a worker's death: its id gets a new process, which is sent the unanswered tasks.

Runs on the caller.

Stock torch raises once and goes on with fewer workers, and every batch that the dead one had yet to
send is lost. A loop that skips errors can then wait for ever.

1. The supervisor sees the death, and lists the worker in `group.lost`.
2. The reader, which is the pin thread or else the caller, takes every whole batch out of the dead
   worker's socket. At its end it sets `group.paused_for`, and reads nothing more.
3. In the program's next call of the iterator, `Tries` counts the death and says whether it is an
   error. Only now is it certain which batches have arrived.
4. The same call, or after an error the next one, starts the new worker and resumes the reading.

Steps 1 and 2 can come in either order. Steps 3 and 4 run on the caller's thread. So the fork
happens where the first ones did, a Ctrl-C can interrupt it, and a program that leaves its loop on
the error gets no new process.

Some workers get no replacement: that of an iterable dataset, which cannot be replayed, and one that
the program has terminated. The iterator then goes on without them, as on stock.
"""

import hashlib
import multiprocessing
import traceback
import weakref
from enum import Enum
from queue import Empty
from typing import Callable, Dict, MutableMapping, Optional, Set, Tuple, cast

from .._base.protocols import Message, ProcessContext
from .._base.settings import DEFAULT_GRACE
from .._channel import segments
from .._channel.status import State
from .._group.deferral import deferral
from .._group.group import Endpoint, Loss, WorkerGone, WorkerHandle
from .._reports import events, log, texts
from . import calls, launch
from .calls import IteratorState, RepeatNext, SkipBatch
from .pin import PinnedQueue
from .queues import ResultQueue, TaskQueue

# Two deaths in a row can be chance: a kill, and then the OOM killer while the new worker starts. So
# a program that goes on after its errors can have that many, and lose no batch.
_ERRORS_WITHOUT_LOSS = 2


class Verdict(Enum):
    RETRY = "a new worker goes on, with no error"
    ERROR = "the program gets an error, and loses the batch in hand if there is one"
    GIVE_UP = "it gets an error, and more new workers would only die as well"


class Tries:
    """Counts the deaths under one worker id, and says what each one costs.

    A death in the middle of a batch counts against that batch, since a sample that crashes one
    worker will likely crash the next. Any other counts against the id, until a batch arrives from
    there. So workers that die while they start are not replaced for ever.
    """

    def __init__(self) -> None:
        # The key is the task, and not its number, which a persistent loader uses in each epoch.
        self._by_task: MutableMapping[object, int] = weakref.WeakKeyDictionary()
        self._in_a_row = self._answers = 0

    def count(self, task: Optional[object], answers: int, retries: int) -> Tuple[Verdict, int]:
        """Count a death with that task in hand, when that many answers have come from this id.

        Also gives the number of deaths that the verdict rests on.
        """
        if answers != self._answers:
            self._in_a_row, self._answers = 0, answers
        if task is not None:
            self._in_a_row = 0  # This worker has got through its start.
            deaths = self._by_task[task] = self._by_task.get(task, 0) + 1
        else:
            deaths = self._in_a_row = self._in_a_row + 1
            if deaths > retries + _ERRORS_WITHOUT_LOSS:
                return Verdict.GIVE_UP, deaths
        return Verdict.RETRY if deaths <= retries else Verdict.ERROR, deaths


class Replacer(Endpoint):
    """Stands in front of the queue from which the framework's iterator gets its batches."""

    def __init__(
        self, state: IteratorState, results: ResultQueue, pinned: Optional[PinnedQueue]
    ) -> None:
        self._state = weakref.ref(state)
        self._supervisor, self._group = state.supervisor, state.group
        self._results, self._is_pinning = results, pinned is not None
        self._inbox = results.inbox
        self._take: Callable[[bool, Optional[float]], Message] = (pinned or results).get
        self._arrived = (pinned or results.inbox).messages
        self._tries = [Tries() for _ in state.group.workers]
        self._generations = [0] * len(self._tries)  # how many new workers each id has had
        self._outcomes: Dict[int, str] = {}  # by id, what has become of the batch in hand
        self._given_up: Set[int] = set()
        vars(pinned or results.inbox.queue)["get"] = self.get
        state.group.endpoints.append(self)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        group = self._group
        while True:
            if group.lost or group.paused_for:
                self.handle_deaths()
            try:
                return self._take(block, timeout)
            except WorkerGone:
                pass
            except Empty:  # On this, torch looks for dead workers and gives them up.
                if not (group.lost or self._end_stuck_worker(timeout)):
                    raise

    def close(self) -> None:
        self._take = self._results.get  # The pinned queue and this object hold each other.

    def has_gap(self) -> bool:
        """Whether a persistent loader would begin its next epoch with a worker missing."""
        gone = (each for each in self._group.workers if each.is_terminated or not each.is_live)
        return not all(map(self._can_replace, gone))

    def handle_deaths(self) -> None:
        """Deal with each death that is known."""
        try:
            while (self._group.lost or self._group.paused_for) and self._step():
                pass
        except Exception as error:
            if self._group.call:
                raise calls.CarriedError(error) from None
            # A subclass has gone around our `__next__`, which alone can skip a lost batch.
            self._group.request_stop(str(error))
            raise

    def _step(self) -> bool:
        """Take the next of the steps above. False if that has to wait until the program has taken
        what has arrived."""
        group, gone = self._group, self._group.paused_for
        group.raise_if_stopping()
        dead = next((worker for worker in list(group.lost) if worker.has_hung_up), None)
        if dead is not None:
            group.lost.remove(dead)
            self._judge(dead)
        elif gone is None and not self._is_pinning:
            self._inbox.read_rest(group.lost[0])
        elif gone is None or gone.is_live or gone in group.lost:
            self._wait_for_news()
        elif self._can_replace(gone):
            self._replace(gone)
        elif self._arrived:  # torch would raise a KeyError for a batch of a worker that it skips.
            return False
        else:
            self._abandon(gone.number)
        return True

    def _wait_for_news(self) -> None:
        """The pin thread has yet to read a dead worker's last batch, or the supervisor to see the
        end of one that has hung up. Either takes a moment, unless it is stuck."""
        group, limit = self._group, self._limit()
        try:
            calls.wait(group, group.pin.news.wait, max(limit, DEFAULT_GRACE) if limit else None)
        except Empty:
            errors = [worker.loss.error for worker in list(group.lost) if worker.loss]
            group.request_stop("\n".join([*errors, events.timeout_text(group, limit)]))

    # What a death costs.

    def _judge(self, worker: WorkerHandle) -> None:
        """Raise its error, unless a retry is due."""
        assert worker.loss is not None
        config, traffic, status = self._group.config, self._group.traffic, worker.status
        if not self._can_replace(worker):
            if worker.number not in traffic.ended or traffic.acknowledgements:
                raise self._without(worker.loss)
            if worker.is_terminated or not config.retries:  # Its whole share has arrived.
                raise worker.loss.exception()
            return
        # A persistent worker that dies between two epochs has nothing that the program wants.
        is_between = traffic.acknowledgements > 0 and not self._group.lifecycle.is_starting
        retries = 0 if status.has_raised else max(config.retries, int(is_between))
        is_loading = (
            status.state == State.LOADING and status.batch in traffic.unanswered[worker.number]
        )
        self._count(worker.number, worker.loss, status.batch if is_loading else None, retries)

    def _count(self, worker_id: int, loss: Loss, batch: Optional[int], retries: int) -> None:
        """Count a death with that batch in hand. Unless it is retried, raise the error that says
        its cost."""
        layout, traffic = self._group.config.layout, self._group.traffic
        unanswered = traffic.unanswered[worker_id]
        task = None if batch is None else unanswered[batch]
        verdict, tries = self._tries[worker_id].count(task, traffic.answers[worker_id], retries)
        if verdict is Verdict.RETRY:
            self._outcomes[worker_id] = texts.retried(batch, tries, retries)
            return
        if verdict is Verdict.GIVE_UP and not traffic.acknowledgements:
            if layout.workers_status:
                self._given_up.add(worker_id)
                raise self._without(loss)
            # Before 1.2, torch cannot do without a worker. A loop that skips errors must still end.
            batch = min(unanswered, default=None)
        if batch is not None:
            del unanswered[batch]
            self._arrived.append(layout.messages.failed_batch(batch, worker_id, SkipBatch()))
        self._outcomes[worker_id] = texts.cost_of_death(batch, tries)
        could_retry = not (
            self._group.config.retries or self._group.workers[worker_id].status.has_raised
        )
        advice = texts.GOES_ON_OR_RETRIES if could_retry else texts.GOES_ON
        raise loss.exception(f"\n{log.prefix()}{self._outcomes[worker_id]} {advice}")

    def _without(self, loss: Loss) -> Exception:
        """The error for a worker that gets no replacement."""
        group = self._group
        # torch counts on an answer from each worker when an epoch begins.
        if group.traffic.acknowledgements or not group.config.layout.workers_status:
            group.request_stop(loss.error, kind=loss.kind)
        lost = texts.SHARE_LOST if group.config.is_stream else texts.TASKS_LOST
        group.raise_if_stopping()
        return loss.exception(f"\n{log.prefix()}{lost} {texts.OTHERS_GO_ON}")

    def _abandon(self, worker_id: int) -> None:
        """Tell the framework to give this worker no more tasks, as stock does after a death."""
        group = self._group
        gets_tasks = getattr(self._iterator(), group.config.layout.workers_status or "")
        was_awaited, gets_tasks[worker_id] = gets_tasks[worker_id], False
        group.resume_reading()
        if was_awaited:
            group.traffic.abandoned.add(worker_id)
            if group.call:  # torch may be waiting for that worker's batch, and has to look again.
                raise RepeatNext

    def _end_stuck_worker(self, timeout: Optional[float]) -> bool:
        """If this was the loader's own time-out and retries are on, the worker that has the
        earliest batch is killed. That then counts as its death."""
        group = self._group
        if not (group.config.retries and timeout and timeout == self._limit()):
            return False
        due = ((list(group.traffic.unanswered[w.number]), w) for w in group.live_workers())
        earliest = {worker: min(batches) for batches, worker in due if batches}
        worker = min(earliest, key=earliest.__getitem__, default=None)
        if worker is None or group.pin.is_busy() or not self._can_replace(worker):
            return False
        if not worker.timeout:  # One that is stuck in the kernel can take seconds to die.
            worker.end_as_stuck(events.on_stuck(group, worker, timeout))
        return True

    # The new worker.

    def _can_replace(self, worker: WorkerHandle) -> bool:
        state, worker_id = self._state(), worker.number
        if (
            worker.is_terminated
            or worker_id in self._given_up
            or worker_id in self._group.traffic.retired
        ):
            return False
        return bool(state and state.specs and state.specs[worker_id].seed_position is not None)

    def _replace(self, old: WorkerHandle) -> None:
        """Unless a new worker has been started, reading stays paused, also after an interrupt."""
        group, state = self._group, self._state()
        assert state is not None
        launcher = launch.Launcher(self._supervisor, state.sent)
        is_in_constructor, launcher.can_retry = group.lifecycle.is_starting, True
        try:
            group.lifecycle.restart()
            group.raise_if_stopping()
            self._start(launcher, state, old)
            launch.wait_until_protected(group)
            return
        except Exception as error:
            group.raise_if_stopping()
            codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            is_handlers = any(deferral.runs_handler(c.co_filename, c.co_name) for c in codes)
            if not group.paused_for or is_handlers:
                raise
            # The system has refused a process, or the dataset no longer pickles.
            cause = f"No new worker could be started. {type(error).__name__}: {error}"
        finally:
            if not is_in_constructor:
                group.lifecycle.start()
            launcher.close()
        text = f"{old.loss.error if old.loss else ''}\n{log.prefix()}{cause}"
        self._count(old.number, Loss(old.pid, text, ""), None, group.config.retries)

    def _start(self, launcher: launch.Launcher, state: IteratorState, old: WorkerHandle) -> None:
        group, worker_id = self._group, old.number
        processes = getattr(self._iterator(), group.config.layout.workers or "")
        tasks = [each for each in group.endpoints if isinstance(each, TaskQueue)][worker_id]
        self._supervisor.pause()
        tasks.close()
        new, slot = group.add_worker(worker_id, state.specs[worker_id].allowed)
        if group.config.method != "fork":  # It answers for signals while the new worker imports.
            self._supervisor.start()
        spec = _with_new_seed(state.specs[worker_id], worker_id, self._generations[worker_id] + 1)
        if spec.context.get_start_method() != group.config.method:  # The program has set another.
            former = cast(ProcessContext, multiprocessing.get_context(group.config.method))
            spec = spec._replace(context=former)
        process = launcher.make(spec, new, slot)
        process.daemon = processes[worker_id].daemon
        # The other workers' batches have piled up behind the dead one's. A forked worker would keep
        # their memory while it lives, so one death by the OOM killer would make the next likelier.
        due = [batch for batch, task in group.traffic.outstanding.items() if task[0] == worker_id]
        try:
            with segments.not_inherited(self._inbox.segments_from(min(due)) if due else ()):
                process.start()
        except BaseException:
            deferral.note_harmless(group)  # A Ctrl-C need not wait for a spawned worker's imports.
            raise
        finally:
            if new.popen or new.loss:
                self._generations[worker_id] += 1
                processes[worker_id] = process
                self._inbox.listen_to(new)
                tasks.connect(new)
                group.resume_reading()
                events.on_replacement(old, new, self._outcomes.pop(worker_id, ""))

    def _iterator(self) -> object:
        state = self._state()
        return state and state.iterator()

    def _limit(self) -> float:
        """The loader's time-out, or 0."""
        return getattr(self._iterator(), self._group.config.layout.timeout or "", 0)


def _with_new_seed(spec: calls.WorkerSpec, worker_id: int, generation: int) -> calls.WorkerSpec:
    """The seed is the same in each repeat of a run, and takes no number from its generators.

    The next worker has the first seed plus one, so a sum would repeat that worker's augmentations.
    It has 62 bits, because torch adds the worker's id and needs a signed 64-bit result.
    """
    args, position = list(spec.args), spec.seed_position
    assert position is not None
    digest = hashlib.sha256(f"{args[position]} {worker_id} {generation}".encode()).digest()
    args[position] = int.from_bytes(digest[:8], "big") >> 2
    return spec._replace(args=args)
