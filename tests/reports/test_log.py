"""Events reach the logger and the log file, and neither can hold up the job."""

import logging
import logging.config
import os
import re
import signal
import socket
import threading
import time
import traceback
import warnings

import pytest
from platforms import IS_NATIVE
from support import (
    CUT_SHORT,
    LOGGED,
    PROMPT,
    RELEASE,
    Calls,
    Stream,
    all_gone,
    allow,
    events,
    fix,
    gated,
    gil_stacks,
    indices,
    iterable,
    job,
    linux,
    posix,
    said,
    until,
    when,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say
from torchfix._reports import log

SOON = {"TORCHFIX_STALL_SECONDS": "0.3", "start_method": "fork"}


def listen(name="torchfix", emit=None):
    records, handler = [], logging.Handler()
    handler.emit = emit or records.append
    logging.getLogger(name).addHandler(handler)
    return records


def stall_until(condition):
    when(condition, allow)
    assert indices(loader(Samples(1, gated()), num_workers=1)) == [0]


@fix("stall_report")
@job(RANK="3", TORCHFIX_GRACE_SECONDS="0.1", **SOON, **LOGGED)
def test_each_event_is_one_line_of_format_1_and_one_record():
    records = listen()
    logging.getLogger("torchfix").setLevel(logging.INFO)
    stall_until(events)
    batches = iter(loader(Samples(work=parts.blocked_in_native_code)))
    until(lambda: said("busy") == 3)
    dead, stuck = workers_of(batches)
    os.kill(dead.pid, signal.SIGKILL)
    pytest.raises(RuntimeError, next, batches)
    del batches
    lines = events()
    names = [line["event"] for line in lines if line["event"] != "stall" or line is lines[0]]
    assert names == ["stall", "recovery", "worker_death", "worker_kill", "cut_short"]
    assert [r.getMessage() for r in records] == [f"torchfix: rank 3: {e['message']}" for e in lines]
    assert [line["worker_pid"] for line in lines[-3:-1]] == [dead.pid, stuck.pid]
    assert "in _gated\n" in lines[0]["message"] and lines[0]["seconds"] >= 0.3
    assert ("in blocked_in_native_code\n" in lines[-1]["message"]) == IS_NATIVE
    for line in lines:
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}\+00:00", line["time"])
        identity = line["format"], line["host"], line["pid"], line["rank"]
        assert identity == (1, socket.gethostname(), os.getpid(), 3)
    assert threading.active_count() == 1


def stall_with(configuration):
    if configuration == "root at ERROR":
        logging.basicConfig(level=logging.ERROR, format="logged %(levelname)s %(message)s")
    elif configuration == "dictConfig":
        log.emit("recovery", "an earlier event")
        log.flush()
        handlers = {"stderr": {"class": "logging.StreamHandler"}}
        logging.config.dictConfig(
            {"version": 1, "handlers": handlers, "root": {"handlers": [*handlers]}}
        )
    elif configuration == "silenced":
        logging.getLogger("torchfix").setLevel(logging.ERROR)
    stall_until(events)


@fix("stall_report")
@pytest.mark.parametrize(
    "configuration, start",
    [("none", ""), ("dictConfig", ""), ("root at ERROR", "logged WARNING "), ("silenced", None)],
)
def test_a_report_is_printed_once_unless_its_logger_is_silenced(launch, configuration, start):
    job = launch(stall_with, configuration, **SOON, **LOGGED)
    job.finish()
    stalls = [event["message"] for event in events(job.folder) if event["event"] == "stall"]
    printed = "" if start is None else "".join(f"{start}torchfix: {text}\n" for text in stalls)
    assert stalls and job.stderr == printed


def with_stuck_handler():
    listen("", lambda record: (say("stuck"), time.sleep(600)))
    batches = iter(loader(Samples(work=parts.blocked)))
    when(lambda: said("stuck"), os.kill, workers_of(batches)[0].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="is killed by signal"):
        next(batches)
    del batches
    all_gone(PROMPT)


@fix("stall_report")
def test_a_stuck_handler_holds_up_neither_supervision_nor_the_file_nor_the_exit(launch):
    job = launch(with_stuck_handler, TORCHFIX_GRACE_SECONDS="0", **SOON, **LOGGED)
    job.finish()
    assert "worker_death" in [event["event"] for event in events(job.folder)]


@posix("mkfifo")
@fix("stall_report")
@job(TORCHFIX_LOG_FILE="fifo", **SOON)
def test_a_stuck_file_does_not_hold_up_the_logger():
    os.mkfifo("fifo")
    records = listen()
    stall_until(lambda: records)
    os.open("fifo", os.O_RDWR)  # Otherwise the exit would give it some seconds.


@fix("stall_report")
@job(**SOON)
def test_a_handler_that_raises_costs_nothing():
    listen(emit=lambda record: (say("called"), 1 / 0))
    stall_until(lambda: said("called") == 2)


@fix("stall_report")
@job(TORCHFIX_LOG_FILE="no/such/folder", **SOON)
def test_a_path_that_cannot_be_written_gives_one_warning_at_once():
    records = listen()
    caught = []  # Free-threaded Python's `catch_warnings` misses those of other threads.
    warnings.showwarning = lambda message, *args, **kwargs: caught.append(str(message))
    warnings.simplefilter("always", RuntimeWarning)
    list(loader(Samples(1)))
    assert len(caught) == 1
    stall_until(lambda: len(records) == 2)
    (text,) = caught
    assert re.fullmatch("TORCHFIX_LOG_FILE=.*no/such/folder' cannot be written: No such.*", text)


@posix("fork")
@job
def test_many_ranks_share_one_file():
    text = 'é \u2028 \udc80 %s "\n{"event": "forged"}\n' * 3000
    for rank in range(8):
        if not os.fork():
            os.environ["RANK"] = str(rank)
            log.use_file("events")
            for _ in range(20):
                log.emit("recovery", text)
            log.flush(60)
            os._exit(0)
    assert [os.wait()[1] for _ in range(8)] == [0] * 8
    assert sorted(line["rank"] for line in events()) == sorted([*range(8)] * 20)
    assert {line["message"] for line in events()} == {text}


def fails_at_6(index):
    return {}["50% of\na key"] if index == 6 else index


def origin_of(batches, kind):
    """What the error's traceback says, and that the log says the same."""
    with pytest.raises(kind) as caught:
        list(batches)
    assert "torchfix:" not in str(caught.value)
    (message,) = {line["message"] for line in events()[:1] if line["event"] == "dataset_error"}
    origin = re.match(r"\w+ was raised in (.*)\.\n", message).group(1)
    if RELEASE >= (1, 2) or "KeyError" not in message:  # Those raise a KeyError in their own way.
        assert f'File "<torchfix: raised in {origin}>"' in "".join(traceback.format_tb(caught.tb))
    return re.sub(r"pid \d+", "pid", origin)


@fix("stall_report")
@job(**LOGGED)
@pytest.mark.parametrize("batch_size, worker, batch", [(1, 0, 6), (4, 1, 1)])
def test_a_datasets_error_says_which_sample_and_worker(batch_size, worker, batch):
    origin = origin_of(loader(Calls(8, fails_at_6), batch_size=batch_size), Exception)
    assert origin == f"DataLoader worker {worker} (pid), while it loaded sample 6 of batch {batch}"
    assert "50% of" in events()[0]["message"]


def bad_collate(samples):
    raise ValueError


@fix("stall_report")
@job(**LOGGED)
def test_an_error_in_collating_names_the_whole_batch():
    origin = origin_of(loader(Samples(2), batch_size=2, collate_fn=bad_collate), ValueError)
    assert origin.endswith("while it loaded batch 0, of sample indices [0, 1]")


@iterable
@fix("stall_report")
@job(**LOGGED)
def test_an_iterables_error_names_its_batch():
    origin = origin_of(loader(Stream(8, fails_at_6), num_workers=1), KeyError)
    assert origin.endswith("while it loaded batch 6")


@iterable
@job(**LOGGED)
def test_an_error_of_worker_init_fn_is_not_blamed_on_a_sample():
    with pytest.raises(ValueError) as caught:
        list(loader(Samples(2), worker_init_fn=bad_collate))
    assert "raised in" not in "".join(traceback.format_tb(caught.tb)) and not events()


@gil_stacks
@linux("the stack of a worker that holds the GIL")
@fix("stall_report")
@job(TORCHFIX_GRACE_SECONDS="0.3", says=CUT_SHORT)
def test_a_sample_that_is_cut_short_in_native_code_is_named_with_its_line():
    batches = iter(loader(Samples(work=parts.blocked_in_native_code), num_workers=1))
    until(lambda: said("busy"))
    del batches
    with open("err") as err:
        assert re.search("(?s)sample 0 of batch 0.*in blocked_in_native_code\n", err.read())
