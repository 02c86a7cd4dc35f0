"""Go on after a worker's death: its place gets a new process, which is sent the tasks it owed.

Stock torch raises once and goes on with fewer workers, and all that the dead one owed is lost.

1. The supervisor sees the death, and lists the worker in `group.lost`.
2. The reader, which is the pin thread or else the caller, takes every whole batch out of the dead
   worker's socket. At its end it sets `group.vacancy`, and reads nothing more.
3. In the program's next call of the iterator, `Tries` counts the death and says whether it is an
   error. Only now is it certain which batches have arrived.
4. The same call, or after an error the next one, starts the new worker and ends the vacancy.

Steps 3 and 4 run on the caller's thread. So the fork happens where the first ones did, a Ctrl-C can
interrupt it, and a program that leaves its loop on the error gets no new process.

Some places get no new worker: that of an iterable dataset, which cannot be replayed, and that of a
worker that the program has terminated. The iterator then goes on without them, as on stock.
"""

import hashlib
import multiprocessing
import traceback
import weakref
from queue import Empty
from typing import Callable, Dict, Optional, Set, cast

from .._base.deferral import deferral
from .._base.protocols import Message, ProcessContext
from .._base.settings import DEFAULT_GRACE
from .._channel import segments, status
from .._group.group import Endpoint
from .._group.handle import Loss, WorkerHandle
from .._group.tries import Tries, Verdict
from .._reports import death, events, log
from . import launch, waiting
from .pin import PinnedQueue
from .queues import TaskQueue
from .results import ResultQueue
from .state import IteratorState


class Again(BaseException):
    """Comes out of the framework's `__next__`, so that we call it again. It is no `Exception`,
    because neither torch nor a subclass may take it for an error."""


class Skipped(Again):
    """Comes in the turn of a lost batch. The program has had that error at the time of the loss."""


class Places(Endpoint):
    """Stands in front of the queue from which the framework's iterator gets its batches."""

    def __init__(
        self, state: IteratorState, results: ResultQueue, pinned: Optional[PinnedQueue]
    ) -> None:
        self._state = weakref.ref(state)
        self._supervisor, self._group = state.supervisor, state.group
        self._results, self._is_pinning = results, pinned is not None
        self._take: Callable[[bool, Optional[float]], Message] = (pinned or results).get
        self._arrived = (pinned or results).messages
        self._tries = [Tries() for _ in state.group.workers]
        self._generations = [0] * len(self._tries)  # how many new workers each place has had
        self._outcomes: Dict[int, str] = {}  # by place, what has become of the batch in hand
        self._given_up: Set[int] = set()
        vars(pinned or results.queue)["get"] = self.get
        state.group.endpoints.append(self)

    def get(self, block: bool = True, timeout: Optional[float] = None) -> Message:
        group = self._group
        while True:
            if group.lost or group.vacancy:
                self.attend()
            try:
                return self._take(block, timeout)
            except waiting.Vacancy:
                pass
            except Empty:  # On this, torch looks for dead workers and gives them up.
                if not (group.lost or self._end_stuck_worker(timeout)):
                    raise

    def close(self) -> None:
        self._take = self._results.get  # The pinned queue and this object hold each other.

    def has_gap(self) -> bool:
        """Whether a persistent loader would begin its next epoch with a place empty."""
        gone = (each for each in self._group.workers if each.is_terminated or not each.is_live)
        return not all(map(self._can_replace, gone))

    def attend(self) -> None:
        """Deal with each death that is known."""
        try:
            while (self._group.lost or self._group.vacancy) and self._step():
                pass
        except Exception as error:
            if self._group.call:
                raise waiting.Bypass(error) from None
            # A subclass has gone around our `__next__`, which alone can skip a lost batch.
            self._group.request_stop(str(error))
            raise

    def _step(self) -> bool:
        """False if the next step has to wait until the program has taken what has arrived."""
        group, vacancy = self._group, self._group.vacancy
        waiting.check(group)
        dead = next((worker for worker in list(group.lost) if worker.has_hung_up), None)
        if dead is not None:
            group.lost.remove(dead)
            self._judge(dead)
        elif vacancy is None and not self._is_pinning:
            self._results.read_rest(group.lost[0])
        elif vacancy is None or vacancy.is_live or vacancy in group.lost:
            self._wait_for_news()
        elif self._can_replace(vacancy):
            self._replace(vacancy)
        elif self._arrived:  # torch would raise a KeyError for a batch of a worker that it skips.
            return False
        else:
            self._abandon(vacancy.number)
        return True

    def _wait_for_news(self) -> None:
        """The pin thread has yet to read a dead worker's last batch, or the supervisor to see the
        end of one that has hung up. Either takes a moment, unless it is stuck."""
        group, limit = self._group, self._limit()
        try:
            waiting.wait(group, group.pin.news.wait, max(limit, DEFAULT_GRACE) if limit else None)
        except Empty:
            errors = [worker.loss.error for worker in list(group.lost) if worker.loss]
            group.request_stop("\n".join([*errors, events.timeout_text(group, limit)]))

    # What a death costs.

    def _judge(self, worker: WorkerHandle) -> None:
        """Raise its error, unless a retry is due."""
        assert worker.loss is not None
        config, traffic, words = self._group.config, self._group.traffic, worker.status
        if not self._can_replace(worker):
            if worker.number not in traffic.ended or traffic.acknowledgements:
                raise self._without(worker.loss)
            if worker.is_terminated or not config.retries:  # Its whole share has arrived.
                raise worker.loss.exception()
            return
        # A persistent worker that dies between two epochs has nothing that the program wants.
        is_between = traffic.acknowledgements > 0 and not self._group.lifecycle.is_starting
        retries = 0 if words.has_raised else max(config.retries, int(is_between))
        is_loading = (
            words.state == status.LOADING and words.batch in traffic.unanswered[worker.number]
        )
        self._count(worker.number, worker.loss, words.batch if is_loading else None, retries)

    def _count(self, place: int, loss: Loss, batch: Optional[int], retries: int) -> None:
        layout, traffic = self._group.config.layout, self._group.traffic
        unanswered = traffic.unanswered[place]
        task = None if batch is None else unanswered[batch]
        verdict, tries = self._tries[place].count(task, traffic.answers[place], retries)
        if verdict is Verdict.RETRY:
            self._outcomes[place] = "" if batch is None else death.retried(batch, tries, retries)
            return
        if verdict is Verdict.GIVE_UP and not traffic.acknowledgements:
            if layout.workers_status:
                self._given_up.add(place)
                raise self._without(loss)
            # Before 1.2, torch cannot do without a worker. A loop that skips errors must still end.
            batch = min(unanswered, default=None)
        if batch is not None:
            del unanswered[batch]
            self._arrived.append(layout.failed_batch(batch, place, Skipped()))
        self._outcomes[place] = death.cost(batch, tries)
        could_retry = not (
            self._group.config.retries or self._group.workers[place].status.has_raised
        )
        advice = death.GOES_ON_OR_RETRIES if could_retry else death.GOES_ON
        raise loss.exception(f"\n{log.prefix()}{self._outcomes[place]} {advice}")

    def _without(self, loss: Loss) -> Exception:
        """The error for a worker that gets no replacement."""
        group = self._group
        # torch counts on an answer from each worker when an epoch begins.
        if group.traffic.acknowledgements or not group.config.layout.workers_status:
            group.request_stop(loss.error, kind=loss.kind)
        lost = death.SHARE_LOST if group.config.is_stream else death.TASKS_LOST
        waiting.check(group)
        return loss.exception(f"\n{log.prefix()}{lost} {death.OTHERS_GO_ON}")

    def _abandon(self, place: int) -> None:
        group = self._group
        gets_tasks = getattr(self._iterator(), group.config.layout.workers_status or "")
        was_awaited, gets_tasks[place] = gets_tasks[place], False
        group.end_vacancy()
        if was_awaited:
            group.traffic.abandoned.add(place)
            if group.call:  # torch may be waiting for that worker's batch, and has to look again.
                raise Again

    def _end_stuck_worker(self, timeout: Optional[float]) -> bool:
        """If this was the loader's own time-out and retries are on, the worker that owes the
        earliest batch is killed. That then counts as its death."""
        group = self._group
        if not (group.config.retries and timeout and timeout == self._limit()):
            return False
        owed = ((list(group.traffic.unanswered[w.number]), w) for w in group.live_workers())
        earliest = {worker: min(batches) for batches, worker in owed if batches}
        worker = min(earliest, key=earliest.__getitem__, default=None)
        if worker is None or group.pin.is_busy() or not self._can_replace(worker):
            return False
        if not worker.timeout:  # One that is stuck in the kernel can take seconds to die.
            worker.end_as_stuck(events.on_stuck(group, worker, timeout))
        return True

    # The new worker.

    def _can_replace(self, worker: WorkerHandle) -> bool:
        state, place = self._state(), worker.number
        if worker.is_terminated or place in self._given_up or place in self._group.traffic.retired:
            return False
        return bool(state and state.recipes and state.recipes[place].seed_position is not None)

    def _replace(self, old: WorkerHandle) -> None:
        """Unless a new worker has been started, the vacancy stays, also after an interrupt."""
        group, state = self._group, self._state()
        assert state is not None
        launcher = launch.Launcher(self._supervisor, state.sent)
        is_in_constructor, launcher.can_retry = group.lifecycle.is_starting, True
        try:
            group.lifecycle.restart()
            waiting.check(group)
            self._start(launcher, state, old)
            launch.wait_until_guarded(group)
            return
        except Exception as error:
            waiting.check(group)
            frames = traceback.walk_tb(error.__traceback__)
            if not group.vacancy or any(deferral.runs_handler(frame) for frame, _ in frames):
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
        group, place = self._group, old.number
        processes = getattr(self._iterator(), group.config.layout.workers or "")
        tasks = [each for each in group.endpoints if isinstance(each, TaskQueue)][place]
        self._supervisor.pause()
        tasks.close()
        new, slot = group.add_worker(place, state.recipes[place].allowed)
        if group.config.method != "fork":  # It answers for signals while the new worker imports.
            self._supervisor.start()
        recipe = _with_new_seed(state.recipes[place], place, self._generations[place] + 1)
        if recipe.context.get_start_method() != group.config.method:  # The program has set another.
            former = cast(ProcessContext, multiprocessing.get_context(group.config.method))
            recipe = recipe._replace(context=former)
        process = launcher.make(recipe, new, slot)
        process.daemon = processes[place].daemon
        # The other workers' batches have piled up behind the dead one's. A forked worker would keep
        # their memory while it lives, so one death by the OOM killer would make the next likelier.
        owed = [batch for batch, (number, _) in group.traffic.owed.items() if number == place]
        try:
            with segments.not_inherited(self._results.segments_from(min(owed)) if owed else ()):
                process.start()
        except BaseException:
            deferral.excuse(group)  # A Ctrl-C need not wait for a spawned worker's imports.
            raise
        finally:
            if new.popen or new.loss:
                self._generations[place] += 1
                processes[place] = process
                self._results.listen_to(new)
                tasks.connect(new)
                group.end_vacancy()
                events.on_replacement(old, new, self._outcomes.pop(place, ""))

    def _iterator(self) -> object:
        state = self._state()
        return state and state.iterator()

    def _limit(self) -> float:
        """The loader's time-out, or 0."""
        return getattr(self._iterator(), self._group.config.layout.timeout or "", 0)


def _with_new_seed(recipe: launch.Recipe, place: int, generation: int) -> launch.Recipe:
    """The seed is the same in each repeat of a run, and takes no number from its generators.

    The next worker has the first seed plus one, so a sum would repeat that worker's augmentations.
    It has 62 bits, because torch adds the worker's id and needs a signed 64-bit result.
    """
    args, position = list(recipe.args), recipe.seed_position
    assert position is not None
    digest = hashlib.sha256(f"{args[position]} {place} {generation}".encode()).digest()
    args[position] = int.from_bytes(digest[:8], "big") >> 2
    return recipe._replace(args=args)
