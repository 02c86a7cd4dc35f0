"""What a death costs, and when a new worker starts. The sockets are real, and the workers not."""

import multiprocessing
from types import SimpleNamespace

import fakes
import pytest

from torchfix._caller import calls
from torchfix._caller.queues import ResultQueue, TaskQueue
from torchfix._caller.replacement import Replacer, _with_new_seed
from torchfix._channel.status import State
from torchfix._channel.transport import Sender
from torchfix._contract import Transfer
from torchfix._group.group import Loss
from torchfix._reports import events as reports

pytestmark = pytest.mark.usefixtures("events")


def loop(dataset, seed):
    pass


SPEC = calls.WorkerSpec(None, loop, ["dataset", 1234], {}, {}, None, 0)


class Iterator:
    """It has given batches 0 and 2 to worker 0, and 1 and 3 to worker 1."""

    def __init__(self, group, can_replace=True):
        self.group, self.started, self._workers_status = group, [], [True, True]
        supervisor = SimpleNamespace(group=group)
        call = SimpleNamespace(instance=self, patched_class=Iterator)
        self.state = calls.IteratorState(call, supervisor, {})
        self.state.specs += [SPEC] * 2 * can_replace
        self._tasks = [TaskQueue(group, worker) for worker in group.workers]
        self._results = ResultQueue(supervisor, multiprocessing.SimpleQueue(), True)
        for worker in group.workers:
            self._results.inbox.listen_to(worker)
        for batch in range(4):
            self._tasks[batch % 2].put((batch, [batch]))
        self.replacer = Replacer(self.state, self._results, None)
        self.replacer._replace = self._start

    def _start(self, old):
        """Notes what the new worker would be sent."""
        self.started.append(list(self.group.traffic.unanswered[old.number]))
        self._tasks[old.number].close()
        new = fakes.add_worker(self.group, old.number)
        self._results.inbox.listen_to(new)
        self._tasks[old.number].connect(new)
        self.group.resume_reading()

    def send(self, batch):
        sender = Sender(Transfer(), 0, "", self.group.workers[batch % 2].far_channel)
        sender.send(sender.pack(batch, (batch, "data")))
        assert sender.wait(30)

    def kill(self, loading=None):
        worker = self.group.workers[0]
        if loading is not None:
            worker.status.state, worker.status.batch = State.LOADING, loading
        self.group.note_loss(worker, Loss(worker.pid, "It has died.", ""))
        worker.give_up()

    def deal(self):
        calls.supervised(self.group, self.replacer.handle_deaths)

    def get(self):
        return calls.supervised(self.group, self.replacer.get)


def test_a_death_costs_the_batch_in_hand_and_only_the_next_call_starts_a_worker(new_group):
    batches = Iterator(new_group())
    batches.kill(loading=0)
    with pytest.raises(RuntimeError, match="It has died.\ntorchfix: Batch 0 is lost"):
        batches.deal()
    assert not batches.started
    number, error = batches.get()
    assert (number, type(error), batches.started) == (0, calls.SkipBatch, [[2]])


@pytest.mark.posix("unread batches to outlive their worker")
def test_a_batch_that_has_arrived_is_neither_lost_nor_loaded_again(new_group):
    batches = Iterator(new_group())
    batches.send(0)
    batches.kill(loading=0)  # It has died before its status could say that it was done.
    with pytest.raises(RuntimeError, match="No batch is lost"):
        batches.deal()
    assert (batches.get(), batches.started) == ((0, "data"), [[2]])


def test_with_retries_a_batch_has_that_many_more_workers(new_group):
    batches = Iterator(new_group(retries=2))
    for _ in range(2):
        batches.kill(loading=0)
        batches.deal()
    batches.kill(loading=0)
    with pytest.raises(RuntimeError, match="Batch 0 is lost, after 3 tries"):
        batches.deal()
    assert batches.started == [[0, 2]] * 2


def test_a_worker_that_has_raised_is_not_retried(new_group):
    batches = Iterator(new_group(retries=2))
    batches.group.workers[0].status.has_raised = True
    batches.kill()
    with pytest.raises(RuntimeError, match="It has died"):
        batches.deal()


@pytest.mark.parametrize("why", ["stream", "terminated", "dies at each start"])
def test_the_framework_goes_on_without_a_worker_that_is_not_replaced(new_group, why):
    batches = Iterator(new_group(is_stream=why == "stream"), can_replace=why != "stream")
    for _ in range(2 * (why == "dies at each start")):
        batches.kill()
        with pytest.raises(RuntimeError, match="a new worker goes on"):
            batches.deal()
        batches.deal()
    batches.group.workers[0].is_terminated = why == "terminated"
    batches.kill()
    with pytest.raises(RuntimeError, match="any other workers go on"):
        batches.deal()
    with pytest.raises(calls.RepeatNext):
        batches.deal()
    batches.send(1)
    assert batches.get() == (1, "data") and batches._workers_status == [False, True]
    assert batches.replacer.has_gap()


def test_each_new_seed_is_repeatable_and_unlike_any_other():
    def seeds():
        return [_with_new_seed(SPEC, worker, n).args[1] for worker in range(8) for n in (1, 2)]

    assert seeds() == seeds() and len({seed >> 8 for seed in seeds()}) == 16
    assert all(0 <= seed < 2**62 for seed in seeds()) and SPEC.args == ["dataset", 1234]


def test_the_last_time_out_has_the_keys_of_the_worker_whose_error_it_is(new_group, events):
    group = new_group()
    for worker in group.workers:
        keys = {"worker": worker.number}
        worker.end_as_stuck(Loss(worker.pid, f"timed out in {worker.pid}", "", keys=keys))
    reports.on_last_try(group, group.workers[1].timeout.exception(" Batch 1 is lost."), 2)
    assert events == [("timeout", {"seconds": 2, "worker": 1})]
