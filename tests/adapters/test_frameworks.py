"""Real frameworks. `./dev frameworks` installs them and runs this file."""

import io
import itertools
import logging
import os
import pdb
import signal
import sys
import tarfile
import threading
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy
import pytest
import torch
from support import (
    KILLED,
    LOGGED,
    LONG_GRACE,
    PROMPT,
    Calls,
    Iterable,
    Stream,
    all_gone,
    ctrl_c,
    dies_at,
    events,
    fix,
    indices,
    job,
    print_no_events,
    said,
    skipping_errors,
    take,
    until,
)

import torchfix
from torchfix._doctor.harness import is_running
from torchfix._doctor.parts import Samples, index_of, loader, say

pytestmark = pytest.mark.frameworks
SCRIPTS = Path(__file__).with_name("framework_scripts.py")
START = 180  # seconds: these import a lot
RETRY = {"TORCHFIX_RETRIES": "1", **LOGGED}
TORCHRUN = (
    *(sys.executable, "-m", "_torchfix_entry", "run"),
    *("torchrun", "--standalone", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
)


def preempt(job):
    job.wait_for("ready", limit=START)
    job.signal_group(signal.SIGTERM)
    job.allow()
    job.finish()


@fix("shutdown")
def test_lightning_ctrl_c(execute):
    job = execute(sys.executable, SCRIPTS, "lightning", "blocked", **LONG_GRACE)
    job.wait_for("ready", limit=START)
    job.wait_for("busy", 2)
    job.signal_group(signal.SIGINT)
    job.workers_gone(PROMPT)
    job.finish([1])


@fix("worker")
def test_lightning_sigterm(execute):
    job = execute(sys.executable, SCRIPTS, "lightning", "quick")
    preempt(job)
    assert job.said("steps") == ["3"]


@pytest.mark.parametrize("is_off", ["1", "0"], ids=["stock", "torchfix"])
def test_numba_in_a_forked_worker_under_lightning_is_an_error(execute, is_off):
    job = execute(sys.executable, SCRIPTS, "lightning", "numba", TORCHFIX_DISABLE=is_off)
    job.until(lambda: job.status is not None, "exit", START)
    assert job.status == 1 and "RuntimeError: DataLoader worker" in job.stderr
    assert "fork() called from a process already using GNU OpenMP" in job.stderr
    assert (job.said("steps"), job.said("total")) == (["0"], [])


@fix("worker")
def test_hugging_face_saves_on_sigterm(execute):
    job = execute(sys.executable, SCRIPTS, "hugging_face", HF_HUB_OFFLINE="1")
    preempt(job)
    assert job.said("checkpoints") == ["checkpoint-3"]


@fix("worker")
def test_both_ranks_under_torchrun_finish_their_step(execute):
    job = execute(*TORCHRUN, SCRIPTS, "rank", GLOO_SOCKET_IFNAME="lo")
    job.wait_for("ready", 2, limit=START)
    os.kill(job.pid, signal.SIGTERM)
    job.until(lambda: job.stderr.count("closing signal SIGTERM") == 2, "signal to the ranks")
    job.allow()
    job.finish([1], tracebacks=1)  # the launcher's own
    assert job.said("steps") == ["3 8", "3 8"]


def finish_after_a_kill(job, ranks):
    job.wait_for("ready", ranks, limit=START)
    os.kill(job.workers[0], signal.SIGKILL)
    job.allow()
    job.finish(limit=START)
    assert [event["event"] for event in events(job.folder)] == ["worker_death", "worker_replaced"]
    assert job.stderr.count("Its replacement has pid") == 1
    return [int(index) for index in job.said("batch")]


@fix("dead_worker")
def test_lightning_finishes_after_a_worker_is_killed(execute):
    job = execute(sys.executable, SCRIPTS, "lightning_epochs", **RETRY)
    assert finish_after_a_kill(job, 1) == list(range(20)) * 2


@fix("dead_worker")
def test_two_ranks_under_torchrun_finish_after_a_worker_is_killed(execute):
    job = execute(*TORCHRUN, SCRIPTS, "ranks_epoch", GLOO_SOCKET_IFNAME="lo", **RETRY)
    assert sorted(finish_after_a_kill(job, 2)) == list(range(40))


@fix("worker")
def test_a_jupyter_kernel(tmp_path, monkeypatch, watch):
    from jupyter_client import KernelManager

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.start_kernel(cwd=str(tmp_path))
    client, printed = kernel.client(), []

    def on_output(message):
        printed.append(message["content"].get("text", ""))
        if "press stop" in printed[-1]:
            kernel.interrupt_kernel()

    def cell(code):
        reply = client.execute_interactive(code, output_hook=on_output, timeout=START)
        return reply["content"].get("ename", "ok")

    try:
        client.start_channels()
        client.wait_for_ready()
        assert cell("from torchfix._doctor.parts import *; import multiprocessing as mp") == "ok"
        assert (
            cell("kept = loader(Samples(9), persistent_workers=True, worker_init_fn=None)") == "ok"
        )
        stop = "print('press stop', flush=True); wait_for_signal()"
        assert cell(f"for _ in kept: {stop}") == "KeyboardInterrupt"
        assert cell("assert list(map(index_of, kept)) == list(range(9))") == "ok"
        show = "print('pids', *(p.pid for p in mp.active_children()), flush=True)"
        stuck = "loader(Samples(work=blocked, first=1))"
        assert cell(f"del kept\nfor _ in {stuck}: {show}; {stop}") == "KeyboardInterrupt"
        pids = "".join(printed).partition("pids")[2].partition("\n")[0].split()
        assert len(pids) == 2
        until(lambda: not any(is_running(int(pid)) for pid in pids), PROMPT)
        assert cell("class Row(int): pass\nSCALE = 3") == "ok"
        options = "collate_fn=lambda rows: Row(rows[0] * SCALE), multiprocessing_context='spawn'"
        assert cell(f"rows = list(loader([1, 2], {options}, worker_init_fn=None))") == "ok"
        assert cell("assert rows == [3, 6] and type(rows[0]) is Row") == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


@fix("worker")
@job
def test_ctrl_c_at_a_pdb_prompt():
    class Keyboard(io.StringIO):
        def readline(self):
            ctrl_c()
            return "continue\n"

    batches = iter(loader(Samples(12)))
    seen = take(batches, 4)
    debugger = pdb.Pdb(stdin=Keyboard(), stdout=io.StringIO())
    debugger.use_rawinput = False
    debugger.set_trace()
    assert seen + indices(batches) == list(range(12))


@fix("worker")
@job
def test_a_loader_that_keeps_one_endless_iterator():
    endless = iter(loader(Samples(), batch_sampler=([i % 5] for i in itertools.count())))
    seen = take(endless, 7)
    ctrl_c()
    assert seen + take(endless, 13) == list(range(5)) * 4


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.simplefilter("ignore")  # torchdata calls what torch has deprecated
    print_no_events()
    return StatefulDataLoader(dataset, num_workers=2, **options)


@fix("worker")
@job(START)
@pytest.mark.parametrize("persistent", [False, True])
def test_stateful_loader_saves_on_sigterm_and_resumes(persistent):
    def shuffled():
        seed = torch.Generator().manual_seed(1)
        return stateful(Samples(20), shuffle=True, generator=seed, persistent_workers=persistent)

    signal.signal(signal.SIGTERM, lambda *_: None)
    first, second = shuffled(), shuffled()
    batches = iter(first)
    seen = take(batches, 3)
    os.killpg(0, signal.SIGTERM)
    seen += take(batches, 6)
    second.load_state_dict(first.state_dict())
    assert seen + indices(second) == indices(shuffled())
    assert torchfix.status()["frameworks"]["torchdata"]["on"]
    torchfix.release()
    all_gone()
    assert sorted(indices(first)) == list(range(20))


def unpicklable_at_3(index):
    return threading.Lock() if index == 3 else index


@fix("1")
@job(START)
def test_a_stateful_loader_raises_an_unpicklable_batch_in_its_turn():
    batches = iter(stateful(Calls(6, unpicklable_at_3), batch_size=None))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    assert list(batches) == [4, 5]


class Offsets(Iterable):
    """Its state is its own array, which it goes on changing."""

    def __init__(self, broken=None):
        # torchdata would take an array of one element for unchanged, as it equals itself.
        self.offset, self.broken = numpy.zeros(2, int), broken

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.offset = state["offset"].copy()

    def __iter__(self):
        while self.offset[0] < 20:
            self.offset += 1
            index = 2 * int(self.offset[0] - 1) + torch.utils.data.get_worker_info().id
            say("loaded")
            # The bytes fill the socket, so that the next batch's write has to wait.
            yield index, threading.Lock() if index == self.broken else bytes(1 << 20)


@fix("1")
@job(START)
def test_a_stateful_loaders_checkpoint_counts_only_what_was_handed_out():
    before, after = (stateful(Offsets(), batch_size=None, prefetch_factor=4) for _ in range(2))
    batches = iter(before)
    until(lambda: said("loaded") == 8)
    seen = [next(batches)[0] for _ in range(4)]
    after.load_state_dict(before.state_dict())
    assert seen + [index for index, _ in after] == list(range(40))


@fix("1")
@job(START)
def test_a_stateful_loader_ends_when_a_state_is_lost_and_its_checkpoint_stays_right():
    before, after = stateful(Offsets(5), batch_size=None), stateful(Offsets(), batch_size=None)
    batches = iter(before)
    seen = [next(batches)[0] for _ in range(5)]
    with pytest.raises(TypeError, match="cannot pickle"):
        next(batches)
    with pytest.raises(RuntimeError, match="state was lost"):
        next(batches)
    after.load_state_dict(before.state_dict())
    assert seen + [index for index, _ in after] == list(range(40))


def checkpoints_of(source):
    """After each batch or error of one epoch: the batches so far, and the checkpoint if any."""
    batches, seen = iter(source), []
    while True:
        try:
            seen.append(index_of(next(batches)))
        except StopIteration:
            return
        except RuntimeError as error:
            assert KILLED in str(error)
            say("error")
        try:
            yield seen[:], source.state_dict()
        except RuntimeError as error:
            assert "has gone on without a dead worker" in str(error)
            yield seen[:], None


def resumed(source, checkpoint):
    source.load_state_dict(checkpoint)
    return indices(source)


@fix("dead_worker")
@job(START)
@pytest.mark.parametrize("retries, every", [(1, 1), (1, 3), (0, 1), (0, 3), (0, 4)])
def test_each_checkpoint_of_a_stateful_loader_is_right_around_a_replacement(retries, every):
    os.environ["TORCHFIX_RETRIES"] = str(retries)
    make = lambda: stateful(Samples(12, dies_at(5)), snapshot_every_n_steps=every)  # noqa: E731
    steps = list(checkpoints_of(make()))
    assert steps[-1][0] == [index for index in range(12) if retries or index != 5]
    assert said("error") == (not retries)
    for seen, checkpoint in steps:
        assert resumed(make(), checkpoint) == list(range(max(seen, default=-1) + 1, 12))


@fix("dead_worker")
@job(START, **RETRY)
def test_a_stateful_loader_replaces_a_worker_that_its_constructor_waits_for():
    source = stateful(Samples(6), worker_init_fn=dies_at(1), persistent_workers=True)
    assert indices(source) == indices(source) == list(range(6)) and said("died1") == 1


class HasState:
    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class SamplesWithState(HasState, Samples):
    pass


@fix("dead_worker")
@job(START, **RETRY)
def test_a_worker_with_a_state_is_not_replaced():
    seen, (error,) = skipping_errors(stateful(SamplesWithState(12, dies_at(3))))
    assert "is not replaced" in error and seen[:3] == [0, 1, 2] and seen[-1] == 11


class Resumable(HasState, Stream):
    def __iter__(self):
        for sample in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            yield sample


@fix("dead_worker")
@job(START, **RETRY)
@pytest.mark.parametrize("kind, every", [("Resumable", 1), ("Resumable", 2), ("Stream", 1)])
def test_a_stream_that_has_lost_a_worker_gives_a_right_checkpoint_or_none(kind, every):
    logging.disable()  # torchdata warns of a stream that has no state.
    make = lambda: stateful(globals()[kind](12, dies_at(5)), snapshot_every_n_steps=every)  # noqa: E731
    steps = list(checkpoints_of(make()))
    assert steps[-1][0] == [0, 1, 2, 3, 4, 6, 8, 10] and said("error") == 1
    assert bool(steps[-1][1]) == ((kind, every) == ("Resumable", 1))
    for seen, checkpoint in (step for step in steps if step[1]):
        assert sorted(seen + resumed(make(), checkpoint)) == list(range(12))


class InterruptsOnce(list):
    armed = True

    def __iter__(self):
        for task in super().__iter__():
            if task == [7] and InterruptsOnce.armed:
                InterruptsOnce.armed = False
                os.killpg(0, signal.SIGINT)
            yield task


@fix("interrupts")
@job(START)
def test_a_checkpoint_after_ctrl_c_does_not_count_the_batch_in_flight():
    tasks = InterruptsOnce([index] for index in range(12))
    first, second = (stateful(Samples(), batch_sampler=tasks) for _ in range(2))
    seen = []
    with pytest.raises(KeyboardInterrupt):
        for batch in first:
            seen.append(batch)
    second.load_state_dict(first.state_dict())
    assert indices([*seen, *second]) == list(range(12))


@job(**LOGGED)
def test_torchdatas_nodes_are_listed_as_stock():
    import torchdata.stateful_dataloader

    assert torchfix.status()["loaders"] == []
    import torchdata.nodes  # noqa: F401

    (entry,) = torchfix.status()["loaders"]
    assert (entry["kind"], entry["on"], events()[0]["event"]) == ("torchdata.nodes", False, "stock")


def fails_or_hangs(index):
    return 1 / index and time.sleep(600)


@job(TORCHFIX_TIMEOUT_SECONDS="2")
def test_a_stateful_loader_names_a_sample_times_out_and_is_released():
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.simplefilter("ignore")  # torchdata calls what torch has deprecated
    source = StatefulDataLoader(Calls(2, fails_or_hangs), num_workers=1)
    batches = iter(source)
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "while it loaded sample 0 of batch 0" in "".join(traceback.format_tb(caught.tb))
    with pytest.raises(RuntimeError, match="timed out after 2 seconds"):
        next(batches)
    torchfix.release(source)
    all_gone(PROMPT)


@job
def test_release_takes_a_loader_that_accelerate_has_prepared():
    from accelerate.data_loader import prepare_data_loader

    prepared = prepare_data_loader(loader(Samples(4), persistent_workers=True))
    assert indices(prepared) == [0, 1, 2, 3] and len(torchfix.status()["loaders"]) == 1
    torchfix.release(prepared)
    assert torchfix.status()["loaders"] == [] and indices(prepared) == [0, 1, 2, 3]


@pytest.mark.parametrize("prefix, is_whole", [("trap '' TERM USR1; ", True), ("", False)])
@job
def test_a_webdataset_pipe_survives_sigterm_only_with_the_manuals_trap(prefix, is_whole):
    import webdataset

    with webdataset.TarWriter("shard.tar") as shard:
        for index in range(100):  # far more than a pipe holds, so `cat` is still at work
            shard.write({"__key__": str(index), "bin": bytes(1 << 16)})
    signal.signal(signal.SIGTERM, lambda *_: None)
    dataset = webdataset.WebDataset(f"pipe:{prefix}cat shard.tar", shardshuffle=False)
    batches = iter(loader(dataset, batch_size=None, num_workers=1))
    seen = [next(batches)]
    os.killpg(0, signal.SIGTERM)
    with suppress(OSError, tarfile.ReadError):
        seen.extend(batches)
    assert (len(seen) == 100) == is_whole
