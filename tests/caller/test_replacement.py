"""Promise 8: a run goes on after the loss of a worker."""

import gc
import mmap
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    ITERATOR,
    KILLED,
    LOGGED,
    OPTIONS,
    PROMPT,
    RELEASE,
    Calls,
    Large,
    Stream,
    all_gone,
    allow,
    allow_pinning,
    descriptors,
    dies_at,
    events,
    first,
    fix,
    gone,
    indices,
    iterable,
    job,
    large,
    linux,
    parity,
    persistent,
    posix,
    print_no_events,
    said,
    share_by_file,
    share_first,
    signal_job,
    skipping_errors,
    take,
    until,
    when,
    workers_of,
)

import torchfix
from torchfix._base import processes
from torchfix._doctor import parts
from torchfix._doctor.harness import KILL, Job, is_running
from torchfix._doctor.parts import Samples, index_of, loader, say

RETRY = {"TORCHFIX_RETRIES": "2", **LOGGED}
pinning = pytest.mark.parametrize("pin", [False, True])
goes_on_alone = pytest.mark.skipif(RELEASE < (1, 2), reason="needs torch 1.2")
unread_batches = posix("unread batches to outlive their worker")
pytestmark = fix("dead_worker")
as_on_stock = fix("dead_worker", only_if=False)


def quiet(dataset, pin=False, **options):
    """A loader whose replacements are logged, and not printed."""
    print_no_events()
    allow_pinning()
    return loader(dataset, pin_memory=pin, **options)


def replacements():
    return [event["message"] for event in events() if event["event"] == "worker_replaced"]


def kill(worker):
    """Return when torchfix has seen this death, and not only the system."""
    processes.send(worker.pid, KILL)
    until(lambda: worker.pid not in [each["pid"] for each in states()])


def states():
    return [worker for each in torchfix.status()["loaders"] for worker in each["workers"]]


def all_idle(count=2):
    until(lambda: [worker["state"] for worker in states()] == ["idle"] * count)


# Without retries.


@job
@pinning
@pytest.mark.parametrize("at", [0, 14, 39])
def test_a_death_costs_one_error_and_the_batch_in_hand(pin, at):
    seen, (error,) = skipping_errors(quiet(Large(40, dies_at(at)), pin, batch_size=2))
    assert seen == [index for index in range(0, 40, 2) if index // 2 != at // 2]
    assert KILLED in error and f"Batch {at // 2} is lost." in error and "TORCHFIX_RETRIES" in error
    all_gone(PROMPT)


@goes_on_alone
@parity(start_method="fork")
@as_on_stock
def test_a_loop_that_skips_errors_ends_as_on_stock():
    def epoch():  # Stock raises from a signal handler, which it installs only on the main thread.
        seen, errors = skipping_errors(quiet(Samples(20, dies_at(1)), timeout=1))
        say("last", seen[-1], "had an error", bool(errors))

    thread = threading.Thread(target=epoch)
    thread.start()
    thread.join()


def loads_a_megabyte(index):
    say(f"loaded{index}")
    return torch.full((1,), float(index)), bytes(1 << 20)


@job(**LOGGED)
def test_a_worker_that_dies_idle_costs_no_batch_even_if_it_had_not_sent_all():
    batches = iter(quiet(Calls(8, loads_a_megabyte), collate_fn=first))
    until(lambda: said("loaded2") and said("loaded3"))
    all_idle()
    kill(workers_of(batches)[1])
    with pytest.raises(RuntimeError, match="(?s)had no sample in hand.*No batch is lost"):
        next(batches)
    assert not replacements() and said("worker") == 2
    assert [index_of(tensor) for tensor, _ in batches] == list(range(8))
    assert said("loaded1") == 2 and len(replacements()) == 1


@job(start_method="fork")
@pinning
def test_the_error_does_not_wait_for_a_slow_worker(pin):
    def work(index):
        parts.wait_for() if index == 0 else dies_at(1)(index)

    batches = iter(quiet(Samples(6, work), pin))
    with pytest.raises(RuntimeError, match=KILLED):
        next(batches)
    allow()
    assert indices(batches) == [0, 2, 3, 4, 5]


@job(start_method="fork")
def test_nor_for_the_batches_that_are_ready():
    batches = iter(quiet(Samples(6, lambda index: index or parts.wait_for())))
    when(lambda: batches._torchfix.group.traffic.answers[1] == 2, allow)
    assert take(batches, 1) == [0]
    kill(workers_of(batches)[1])
    pytest.raises(RuntimeError, next, batches).match(KILLED)


@job
@pinning
def test_two_deaths_at_once_are_two_errors(pin):
    batches = iter(quiet(Samples(8), pin))
    until(lambda: said("worker") == 2)
    all_idle()
    for worker in workers_of(batches):
        kill(worker)
    seen, errors = skipping_errors(batches)
    assert seen == list(range(8)) and len(errors) == 2


@job
@as_on_stock
def test_a_kept_error_keeps_no_worker():
    gc.disable()
    with pytest.raises(RuntimeError, match=KILLED) as kept:
        for _ in quiet(Samples(work=dies_at(3))):
            pass
    all_gone(PROMPT)
    assert kept.tb and said("worker") == 2


# With retries.


def draws(index):
    dies_at(5, 9, 12)(index)
    info = getattr(torch.utils.data, "get_worker_info", lambda: None)()
    place = int(os.environ["PLACE"])
    assert info is None or (info.id, info.seed) == (place, torch.initial_seed())
    return index, place, torch.initial_seed(), random.random()


def notes_its_place(worker_id):
    os.environ["PLACE"] = str(worker_id)


def draw_with_deaths(pin):
    torch.manual_seed(0)
    allow_pinning()
    options = {"collate_fn": first, "worker_init_fn": notes_its_place, "pin_memory": pin}
    rows = list(loader(Calls(16, draws), **options))
    assert [tuple(row[:2]) for row in rows] == [(index, index % 2) for index in range(16)]
    assert len({row[3] for row in rows}) == 16
    say("drawn", *sorted({row[2] for row in rows}), torch.rand(1).item())


@pytest.mark.parametrize(
    "method, pin", [("fork", False), ("fork", True), ("spawn", True), ("forkserver", False)]
)
def test_a_retry_costs_nothing_and_says_one_line(launch, method, pin):
    job = launch(draw_with_deaths, pin, start_method=method, **RETRY)
    job.finish(limit=4 * Job.patience)
    assert len(job.said("drawn")[0].split()) == 5 + 1
    replaced = [event for event in events(job.folder) if event["event"] == "worker_replaced"]
    assert job.stderr.splitlines() == [f"torchfix: {event['message']}" for event in replaced]
    is_told = method != "forkserver" or sys.version_info >= (3, 7)  # That server tells no signal.
    assert len(replaced) == 3 and job.stderr.count(KILLED) == 3 * is_told
    line = r"worker 0 \(pid \d+\) .* It was loading sample 12 of batch 12. Batch 12 .* \(1 of 2\)"
    assert re.search(line, job.stderr)


def test_the_new_seeds_are_the_same_in_each_run_and_leave_the_programs_numbers_alone(launch):
    jobs = [launch(draw_with_deaths, False, **RETRY) for _ in range(2)]
    one, other = (job.wait_for("drawn", limit=4 * Job.patience) for job in jobs)
    torch.manual_seed(0)
    torch.LongTensor(1).random_()  # the loader's base seed
    assert one == other and float(one.split()[-1]) == torch.rand(1).item()


@job(**RETRY)
@pinning
def test_each_batch_has_its_own_tries_and_then_the_error_comes(pin):
    seen, errors = skipping_errors(quiet(Samples(8, dies_at(1, 3, times=99)), pin))
    assert seen == [0, 2, 4, 5, 6, 7] and said("died1") == said("died3") == 3
    assert "Batch 1 is lost, after 3 tries" in errors[0] and "sample 3" in errors[1]


@job(**RETRY)
def test_the_manuals_loop_leaves_out_a_batch_that_always_fails():
    manual = Path(__file__).resolve().parents[2] / "docs" / "errors.md"
    (code,) = re.findall(r"(?s)run as skip.py -->\n```python\n(.*?)```", manual.read_text("utf-8"))
    seen = []
    exec(code, {"loader": quiet(Samples(4, dies_at(1, times=99))), "train_step": seen.append})
    assert indices(seen) == [0, 2, 3]


def says_loaded(index):
    say(f"loaded{index}")


@unread_batches
@job(**RETRY)
@pinning
def test_a_batch_that_had_arrived_is_not_loaded_again(pin):
    batches = iter(quiet(Large(8, says_loaded), pin))
    until(lambda: said("loaded2") and said("loaded3"))
    all_idle()
    kill(workers_of(batches)[0])
    assert indices(batches) == list(range(8))
    assert [said(f"loaded{index}") for index in range(8)] == [1] * 8 and len(replacements()) == 1


@job(**RETRY)
def test_a_sampler_may_fill_the_same_list_again():
    def sampler(task):
        for task[0] in range(8):
            yield task

    assert indices(quiet(Samples(8, dies_at(2)), batch_sampler=sampler([0]))) == list(range(8))


@pytest.mark.skipif("in_order" not in OPTIONS, reason="needs torch 2.6")
@job(TORCHFIX_RETRIES="1")
def test_batches_in_any_order_come_once_each():
    work = partial(both, dies_at(3), dies_at(8, times=2))
    seen, errors = skipping_errors(quiet(Samples(20, work), in_order=False))
    assert sorted(seen) == [index for index in range(20) if index != 8] and len(errors) == 1


def both(one, other, index):
    one(index), other(index)


def dies_once_at_three(index):
    if index == 3 and not os.path.exists("has_died"):
        Path("has_died").touch()
        os.kill(os.getpid(), KILL)


@persistent
@job(TORCHFIX_RETRIES="1", **LOGGED)
@pinning
def test_a_persistent_loader_counts_tries_anew_in_each_epoch(pin):
    batches = quiet(Samples(6, dies_once_at_three), pin, persistent_workers=True)
    for epoch in range(3):
        assert indices(batches) == list(range(6)) and len(replacements()) == epoch + 1
        os.remove("has_died")  # so that it dies again


@persistent
@job(**LOGGED)
@pinning
@pytest.mark.parametrize("taken", [1, 6])
def test_a_death_between_two_epochs_replaces_that_worker_alone(pin, taken):
    batches = quiet(Samples(6), pin, persistent_workers=True)
    iterator = iter(batches)
    take(iterator, taken)
    victim, other = workers_of(iterator)
    kill(victim)
    assert indices(batches) == list(range(6)) and len(replacements()) == 1
    assert workers_of(iterator)[1] is other and workers_of(iterator)[0].is_alive()


def leaves_a_child(index):
    parts.warnings.simplefilter("ignore", DeprecationWarning)
    if index == 3 and not said("died3") and os.fork() == 0:
        parts.wait_for()  # and holds the worker's socket open
        os._exit(0)
    dies_at(3)(index)


@posix("fork")
@job(**RETRY)
@pinning
def test_a_child_of_the_dead_worker_holds_nothing_up(pin):
    assert indices(quiet(Samples(8, leaves_a_child), pin)) == list(range(8))
    allow()


@posix("torch_shm_manager")
def test_a_batch_whose_memory_has_gone_with_its_worker_is_loaded_again(launch, can_share_by_file):
    if not can_share_by_file:
        pytest.skip("this torch cannot share by file")
    launch(lose_the_files_of_a_batch, start_method="fork", **RETRY).finish()


def lose_the_files_of_a_batch():
    options = {"num_workers": 1, "collate_fn": share_first, "worker_init_fn": share_by_file}
    batches = iter(quiet(Samples(4, says_loaded), **options))
    until(lambda: said("loaded1"))
    all_idle(1)
    (worker,) = workers_of(batches)
    _, manager = processes.trees([worker.pid], across_sessions=True)
    kill(worker)
    # The worker's own manager removes them when its only client has gone, and then exits.
    until(lambda: not is_running(manager))
    assert not any(f"torch_{worker.pid}_" in name for name in os.listdir("/dev/shm"))
    assert indices(batches) == list(range(4)) and said("loaded0") == 2


def crashes_and_then_exits(index):
    say("try")
    os.abort() if said("try") == 1 else os._exit(3)


@posix("SIGABRT")
@job(TORCHFIX_RETRIES="1", **LOGGED)
def test_the_error_does_not_show_the_crash_of_an_earlier_worker():
    with pytest.raises(RuntimeError, match="exit code 3") as caught:
        list(quiet(Samples(1, crashes_and_then_exits)))
    assert "a crash" in events()[0]["message"] and "a crash" not in str(caught.value)


# Time-outs.


def hangs_in_a_child(times, index):
    if index == 3 and said("child") < times:
        child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        say("child", child.pid)
        try:
            child.wait()
        except BaseException:  # as a dataset does that takes any failure for a corrupt file
            say("swallowed")


@linux("/proc")
@job(start_method="fork", **RETRY)
@pytest.mark.parametrize("pin, is_setting", [(False, False), (True, True)])
def test_a_batch_that_passes_its_time_out_is_tried_again(pin, is_setting):
    os.environ["TORCHFIX_TIMEOUT_SECONDS"] = "1" if is_setting else "0"
    dataset = Samples(8, partial(hangs_in_a_child, 1))
    assert indices(quiet(dataset, pin, timeout=int(not is_setting))) == list(range(8))
    assert [event["event"] for event in events()] == ["worker_kill", "worker_replaced"]
    assert "in hangs_in_a_child" in events()[0]["message"] and not said("swallowed")
    assert "timed out after 1 s. It was loading sample 3" in replacements()[0]


@linux("/proc")
@job(start_method="fork", TORCHFIX_RETRIES="1", **LOGGED)
def test_a_batch_that_always_hangs_ends_in_torchs_error():
    seen, (error,) = skipping_errors(quiet(Samples(8, partial(hangs_in_a_child, 9)), timeout=1))
    assert error.startswith("DataLoader timed out after 1 seconds") and "after 2 tries" in error
    assert seen == [0, 1, 2, 4, 5, 6, 7] and said("child") == 2
    assert [event["event"] for event in events()].count("timeout") == 1


@posix("fork")
@job(start_method="fork", **LOGGED)
@as_on_stock
def test_without_retries_a_time_out_leaves_the_worker_alone():
    batches = iter(quiet(Samples(2, lambda index: parts.wait_for()), timeout=0.2))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    allow()
    assert skipping_errors(batches)[0] == [0, 1] and not replacements()


# Iterable datasets.


@iterable
@job(**RETRY)
@pinning
@pytest.mark.parametrize("at", [1, pytest.param(7, marks=unread_batches)])
def test_a_stream_loses_the_rest_of_one_share_and_says_so(pin, at):
    seen, (error,) = skipping_errors(quiet(Stream(20, dies_at(at)), pin))
    assert seen == [index for index in range(20) if index < at or index % 2 == 0]
    assert KILLED in error and "The rest of that worker's share is lost" in error
    assert not replacements()
    all_gone(PROMPT)


@iterable
@unread_batches
@job
@pinning
def test_a_stream_keeps_the_batches_that_the_dead_worker_had_sent(pin):
    batches = iter(quiet(Stream(12), pin))
    until(lambda: batches._torchfix.group.workers[0].status.put == 2)
    all_idle()
    kill(workers_of(batches)[0])
    assert skipping_errors(batches)[0] == [0, 1, 2, 3, 5, 7, 9, 11]


@iterable
@job(start_method="fork")
@pinning
def test_a_stream_goes_on_when_the_dead_worker_owed_nothing_and_another_is_slow(pin):
    batches = iter(quiet(Stream(12, lambda i: i or parts.wait_for()), pin, timeout=0.3))
    until(lambda: batches._torchfix.group.workers[1].status.put == 2)
    until(lambda: states()[1]["state"] == "idle")
    kill(workers_of(batches)[1])
    for words in (KILLED, "timed out"):
        with pytest.raises(RuntimeError, match=words):
            next(batches)
    allow()
    assert skipping_errors(batches)[0] == [0, 1, 2, 3, 4, 6, 8, 10]


@persistent
@job(**RETRY)
@pytest.mark.parametrize("at", [1, pytest.param(3, marks=unread_batches)])
def test_a_persistent_stream_begins_its_next_epoch_with_all_new_workers(at):
    batches = quiet(Stream(8, dies_at(at)), persistent_workers=True)
    assert skipping_errors(batches)[0] == [i for i in range(8) if i < at or i % 2 == 0]
    # Workers shuffle their common list of shards by the base seed, so they must all have the same.
    assert indices(batches) == list(range(8)) and said("worker") == 4


class Uneven(Stream):
    def __iter__(self):
        if torch.utils.data.get_worker_info().id == 0:
            yield from (torch.full((1,), float(index)) for index in range(self.size))


@persistent
@job(**RETRY)
def test_a_worker_whose_stream_has_ended_loses_nothing():
    batches = iter(quiet(Uneven(8), persistent_workers=True))
    seen = take(batches, 3)
    kill(workers_of(batches)[1])
    assert seen + indices(batches) == list(range(8))


# What is not tried again.


def dies_starting(worker_id):
    say(f"start{worker_id}")
    if worker_id == 1:
        os._exit(7)


@job(**RETRY)
def test_workers_that_keep_dying_while_they_start_end_in_the_error():
    with pytest.raises(RuntimeError, match="(?s)exit code 7.*was in its set-up"):
        list(quiet(Samples(8), worker_init_fn=dies_starting))
    assert said("start1") == 3


@job
def test_a_loop_that_skips_errors_ends_even_then():
    seen, errors = skipping_errors(quiet(Samples(12), worker_init_fn=dies_starting))
    if RELEASE < (1, 2):
        assert seen == [0, 2, 4, 6, 8, 10] and len(errors) == 2 + 6
    else:  # The other worker takes over, as on stock.
        assert seen == sorted(seen) and {0, 2, 4, 10, 11} <= {*seen} and len(errors) == 3
        assert "the batches that it had yet to send are lost" in errors[-1]


def raises(index):
    say("try")
    raise ValueError


@job(**RETRY)
@as_on_stock
def test_an_exception_of_the_dataset_is_not_tried_again():
    with pytest.raises(ValueError):
        list(quiet(Samples(1, raises)))
    assert said("try") == 1 and not replacements()


def raise_in_worker_init_fn():
    with pytest.raises((ValueError, RuntimeError)):  # Before 1.2, that ends the worker.
        list(quiet(Samples(1), num_workers=1, worker_init_fn=raises))


@as_on_stock
def test_nor_is_one_of_worker_init_fn(launch):
    job = launch(raise_in_worker_init_fn, **RETRY)
    job.finish(tracebacks=int(RELEASE < (1, 2)))
    assert len(job.said("try")) == 1


@job(**RETRY)
@pytest.mark.parametrize("how", ["terminate", "release", "drop"])
def test_what_the_program_ends_is_not_replaced(how):
    batches = iter(quiet(Samples(20)))
    take(batches, 2)
    workers = workers_of(batches)
    if how == "terminate":
        workers[0].terminate()
        workers[0].join()
        if os.name == "nt":  # Python's own code for a terminated process
            assert workers[0].exitcode == -signal.SIGTERM
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(batches)
        assert RELEASE < (1, 2) or indices(batches)[-1] == 19
    else:
        kill(workers[0])
        if how == "release":
            torchfix.release()
            pytest.raises(RuntimeError, next, batches).match("release")
    del batches
    assert gone(workers) and said("worker") == 2 and not replacements()


@job
def test_terminating_a_worker_that_is_already_dead_changes_nothing():
    batches = iter(quiet(Samples(6, dies_at(0))))
    pytest.raises(RuntimeError, next, batches)
    workers_of(batches)[0].terminate()
    assert indices(batches) == [1, 2, 3, 4, 5]


@pytest.mark.skipif(RELEASE < (1, 4), reason="needs torch 1.4")
@job(TORCHFIX_RETRIES="1")
def test_a_subclass_with_a_next_of_its_own_has_retries_and_ends_at_an_error():
    class Direct(ITERATOR):
        def __next__(self):
            return self._next_data()

    batches = Direct(quiet(Samples(9, partial(both, dies_at(0), dies_at(8, times=2)))))
    assert take(batches, 2) == [0, 1]
    error = pytest.raises(RuntimeError, list, batches).value  # torch puts its own error in front.
    assert "exited unexpectedly" in str(error) and KILLED in str(error.__context__)
    until(lambda: not states())


# Starting the new worker.


class Heavy(Samples):
    """The call that starts a spawned worker waits while that unpickles this."""

    def __init__(self, size, work, on_arrival):
        super().__init__(size, work)
        self.on_arrival = on_arrival

    def __reduce__(self):
        return Samples, (self.size, self.work), {"_": Arrival(self.on_arrival), "": bytes(1 << 20)}


class Arrival:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        return self.action, ()


def dies_in_some_starts():
    say("start")
    if said("start") in (1, 3, 5):
        os.kill(os.getpid(), KILL)


@job(4 * Job.patience, start_method="spawn", **RETRY)
@pytest.mark.once
@pytest.mark.parametrize("off", ["", "spawning"])
def test_a_death_inside_the_start_of_a_spawned_worker_is_tried_again(off):
    os.environ["TORCHFIX_DISABLE"] = off  # Without that fix, the death is inside `Process.start`.
    dataset = Heavy(4, dies_at(2), dies_in_some_starts)
    assert indices(quiet(dataset, num_workers=1)) == list(range(4))
    assert said("start") == 4 and len(replacements()) == 3
    iter(quiet(dataset, num_workers=1))._shutdown_workers()  # This joins what has never started.


def blocks_in_the_second_start():
    say("start", os.getpid())
    if said("start") == 2:
        parts.wait_for()


@job(4 * Job.patience, start_method="spawn", **RETRY)
@pytest.mark.once
def test_a_caught_ctrl_c_during_a_slow_replacement_costs_nothing():
    batches = iter(quiet(Heavy(4, dies_at(0), blocks_in_the_second_start), True, num_workers=1))
    when(lambda: said("start") == 2, signal_job, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    allow()
    assert indices(batches) == list(range(4)) and len(replacements()) == 1 and said("start") == 2


@posix("fork")
@job(start_method="fork", **RETRY)
@pytest.mark.parametrize("change", ["start_method", "disable"])
def test_the_new_worker_starts_as_the_first_did_whatever_has_changed_since(change):
    batches = iter(quiet(Large(12, lambda index: dies_at(6)(index))))
    seen = take(batches, 1)
    if change == "disable":
        torchfix.disable()
    else:
        multiprocessing.set_start_method("spawn", force=True)
    assert seen + indices(batches) == list(range(12)) and len(replacements()) == 1


@linux("/proc")
@job(4 * Job.patience, start_method="forkserver", **RETRY)
@pytest.mark.once
def test_the_fork_server_can_die_too():
    batches = iter(quiet(Samples(12), num_workers=1))
    seen = take(batches, 1)
    (worker,) = workers_of(batches)
    os.kill(int(processes.stat(worker.pid)[1]), KILL)
    kill(worker)
    assert seen + indices(batches) == list(range(12))


def with_forks(*outcomes):
    """Each of the next forks first calls one of these. Nothing else can refuse root a process."""
    real, left = os.fork, list(outcomes)
    os.fork = lambda: (left and left.pop(0)(), real())[1]


def refuse():
    raise BlockingIOError(11, "Resource temporarily unavailable")


@posix("fork")
@job(start_method="fork", **RETRY)
@pytest.mark.parametrize("refusals", [2, 3])
def test_a_refused_fork_counts_as_a_try(refusals):
    batches = iter(quiet(Samples(8, dies_at(3))))
    with_forks(*[refuse] * refusals)
    seen, errors = skipping_errors(batches)
    assert seen == list(range(8)) and len(errors) == refusals - 2
    assert all(KILLED in error and "No new worker could be started" in error for error in errors)


@posix("SIGUSR1")
@job(start_method="fork", **RETRY)
def test_a_handlers_exception_during_a_replacement_is_the_programs():
    class Alarm(Exception):
        pass

    def on_signal(signum, frame):
        raise Alarm

    def signal_and_stall():
        os.kill(os.getpid(), signal.SIGUSR1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
        parts.wait_for()

    signal.signal(signal.SIGUSR1, on_signal)
    batches = iter(quiet(Samples(8, lambda index: (parts.wait_for("1"), dies_at(0)(index)))))
    with_forks(signal_and_stall)
    allow("1")
    pytest.raises(Alarm, next, batches)
    assert indices(batches) == list(range(8))


@posix("fork")
@job(start_method="fork", **RETRY)
def test_a_release_from_another_thread_during_a_replacement_leaves_no_worker():
    def release():
        thread = threading.Thread(target=torchfix.release)
        thread.start()
        thread.join()

    batches = iter(quiet(Samples(8, dies_at(0))))
    with_forks(release)
    pytest.raises(RuntimeError, list, batches).match("release")
    all_gone(PROMPT)


def train_on_after_a_replacement():
    signal.signal(signal.SIGTERM, lambda *_: say("handler"))
    batches = iter(quiet(Samples(work=dies_at(0))))
    take(batches, 4)
    say("ready")
    until(lambda: said("handler"))
    time.sleep(1)  # A worker that took the signal for its own would have died of it by now.
    say("seen", *take(batches, 6), len(replacements()))
    next(iter(loader(Samples(work=parts.blocked), num_workers=1)))


@posix("SIGTERM")
def test_a_new_worker_bears_the_jobs_signals_and_dies_with_the_main_process(launch):
    job = launch(train_on_after_a_replacement, **RETRY)
    job.wait_for("ready")
    job.signal_group(signal.SIGTERM)
    assert job.wait_for("seen") == "4 5 6 7 8 9 1" and len(job.said("handler")) == 1
    job.wait_for("busy")
    os.kill(job.pid, KILL)
    job.workers_gone(PROMPT)


# Leaks.


@linux("/proc")
@job(start_method="fork", TORCHFIX_RETRIES="1")
@pinning
def test_replacements_leak_nothing(pin):
    def threads():
        return len(os.listdir("/proc/self/task"))

    gc.disable()
    skipping_errors(quiet(Large(4, dies_at(1, times=2)), pin))
    before, most = descriptors(), threads()  # One of those may be about to end.
    work = partial(both, dies_at(*range(4, 40, 2)), dies_at(41, times=2))
    batches = iter(quiet(Large(60, work), pin))
    take(batches, 8)
    early = descriptors()
    take(batches, 24)
    assert descriptors() <= early + 2  # A batch that is being received has one.
    assert len(skipping_errors(batches)[1]) == 1
    del batches
    until(lambda: descriptors() == before and threads() <= most, PROMPT)


@job
@as_on_stock
def test_a_dataset_that_holds_its_iterator_is_collected():
    dataset = Samples()
    dataset.iterator = iter(quiet(dataset))
    held = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert held() is None
    all_gone(PROMPT)


def count_locks():
    """A tensor keeps its segment from being used again by a map of one page, and an array by a
    private map. On an old torch, a tensor is copied out."""
    with open("/proc/self/maps") as maps:
        found = re.findall(r"(?m)^(\w+)-(\w+) ...(.) .*memfd:torchfix ", maps.read())
    return sum(kind == "p" or int(b, 16) - int(a, 16) == mmap.PAGESIZE for a, b, kind in found)


def counts_inherited_locks(index):
    if index == 0 and not said("died0"):
        until(lambda: said("sent"))
    dies_at(0)(index)
    return large(count_locks()), large(0).numpy()


@linux("segments")
@job(start_method="fork", **RETRY)
def test_a_new_worker_does_not_keep_the_memory_of_the_batches_that_were_waiting():
    batches = iter(quiet(Calls(4, counts_inherited_locks), collate_fn=first))
    traffic = batches._torchfix.group.traffic
    when(lambda: traffic.answers[1] == 2, say, "sent")
    kept = list(batches)
    assert index_of(kept[0][0]) == 0
    # A child of the program's may read these, and so has to keep them as they are.
    child = multiprocessing.Process(target=lambda: sys.exit(count_locks()))
    child.start()
    child.join()
    assert child.exitcode == count_locks() >= 4
