"""`status()["loaders"]` and `release(loader)`."""

import json
import multiprocessing.dummy
import signal
import subprocess
import sys
import time
from types import ModuleType

import pytest
from support import (
    DEFAULT_CONTEXT,
    LOGGED,
    OPTIONS,
    Calls,
    allow,
    events,
    gated,
    gone,
    indices,
    job,
    persistent,
    posix,
    said,
    signal_main,
    take,
    until,
    when,
    workers_of,
)
from torch.utils.data import DataLoader

import torchfix
from torchfix._doctor.parts import Samples, loader

has_context = pytest.mark.skipif("multiprocessing_context" not in OPTIONS, reason="needs torch 1.2")


def listed():
    return json.loads(json.dumps(torchfix.status()))["loaders"]


@job
def test_status_lists_each_live_iterator_with_workers():
    assert listed() == [] and torchfix.status()["version"] == torchfix.__version__
    plain = iter(loader(Samples(), num_workers=0))
    batches = iter(loader(Samples(8, gated(), first=6), batch_size=4))
    next(batches)
    until(lambda: said("busy"))
    (entry,) = listed()
    assert (entry["on"], entry["dataset"], entry["waiting_seconds"]) == (True, "Samples", None)
    pid = workers_of(batches)[1].pid
    assert entry["workers"][1] == {
        "id": 1,
        "pid": pid,
        "state": "loading",
        "batch": 1,
        "sample": 6,
        "source_dataset": "Samples",
        "source_index": 6,
        "source_parts": [],
    }
    when(lambda: listed()[0]["waiting_for_batch"] == 1, allow)
    assert indices(batches) == [4] and listed() == []
    del plain


def totals(*keys):
    return [tuple(each[key] for key in keys) for each in torchfix.status()["totals"]]


@job
@pytest.mark.parametrize(
    "options", [{}, pytest.param({"persistent_workers": True}, marks=persistent)]
)
def test_totals_run_over_a_loaders_epochs_and_outlast_its_workers(options):
    train, validation = loader(Samples(6), **options), loader(Samples(2))
    for _ in range(2):
        list(train), list(validation)
    assert totals("id", "dataset", "batches") == [(0, "Samples", 12), (1, "Samples", 4)]
    batches = iter(train)
    next(batches)
    assert [(each["id"], each["batches"]) for each in listed()] == [(0, 13)]
    assert listed()[0]["waited_seconds"] == totals("waited_seconds")[0][0] > 0
    del validation
    assert totals("id") == [(0,)]
    anew = loader(Samples(3))
    list(anew)
    assert totals("id", "batches") == [(0, 13), (1, 3)]


def waited():
    return listed()[0]["waited_seconds"]


@posix("SIGUSR1")
@job
def test_waited_seconds_count_the_wait_and_neither_the_step_nor_a_handler():
    batches = iter(loader(Samples(2, gated(), first=1), num_workers=1))
    next(batches)
    before, start = waited(), time.monotonic()
    signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(1), allow()))
    time.sleep(0.5)
    when(lambda: (listed()[0]["waiting_seconds"] or 0) > 0.3, signal_main, signal.SIGUSR1)
    next(batches)
    # Of the handler's second, at most one slice of the wait can pass for waiting.
    assert 0.29 < waited() - before < time.monotonic() - start - 0.5 - 0.69


@job
def test_a_batch_that_fails_is_not_counted():
    source = loader(Calls(4, fails_at_2))
    batches = iter(source)
    with pytest.raises(ValueError):
        list(batches)
    assert totals("batches") == [(2,)]


def fails_at_2(index):
    return int("x") if index == 2 else index


class Foreign(DEFAULT_CONTEXT):
    def get_start_method(self, allow_none=False):
        return "loky"


@has_context
@job(**LOGGED)
def test_a_third_partys_context_is_listed_and_logged_once():
    for _ in range(2):
        assert indices(loader(Samples(2), multiprocessing_context=Foreign())) == [0, 1]
    named = listed()[0]["kind"], listed()[0]["reason"]
    # A spawned worker imports the program again, and must not repeat the event.
    again = f"from torchfix._patching import gate; gate.note_stock(*{named!r})"
    subprocess.check_call([sys.executable, "-c", again])
    (entry,), (event,) = listed(), events()
    assert not entry["on"] and "third party's (test_loaders.Foreign)" in entry["reason"]
    assert event["event"] == "stock" and entry["reason"] in event["message"]


class Threads(DEFAULT_CONTEXT):
    Process = multiprocessing.dummy.Process


@has_context
@job
def test_thread_workers_are_listed():
    with pytest.raises(TypeError):  # That ends it before torch's loop can run in a thread.
        iter(loader(Samples(), multiprocessing_context=type("T", (Threads,), {"Queue": None})()))
    assert [entry["reason"] for entry in listed()] == ["its workers are threads"]


@job
def test_a_loader_under_gevent_is_listed():
    sys.modules["gevent.monkey"] = ModuleType("gevent.monkey")
    sys.modules["gevent.monkey"].saved = {"os": {}}
    assert indices(loader(Samples(1))) == [0]
    assert [entry["reason"] for entry in listed()] == [
        "gevent has monkey-patched the standard library"
    ]


@job
@pytest.mark.parametrize("by", ["loader", "iterator"])
def test_release_ends_only_the_workers_that_it_is_given(by):
    dataset = Samples(6)
    source = loader(dataset)
    one, two, other = iter(source), iter(source), iter(loader(dataset))
    torchfix.release(source if by == "loader" else one)
    assert gone(workers_of(one)) and gone(workers_of(two)) == (by == "loader")
    with pytest.raises(RuntimeError, match=r"torchfix.release\(\) has ended"):
        next(one)
    assert indices(other) == indices(source) == list(range(6))


class Wrapping(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@job
def test_a_subclasss_generator_stands_for_its_loader():
    batches = iter(Wrapping(Samples(), num_workers=1))
    next(batches)
    torchfix.release(batches)
    assert not multiprocessing.active_children()


@persistent
@job
def test_a_released_persistent_loader_starts_anew_and_can_be_released_again():
    source, other = (loader(Samples(4), persistent_workers=True) for _ in range(2))
    kept = workers_of(iter(other))
    for _ in range(2):
        assert take(iter(source), 2) == [0, 1]
        workers = workers_of(source._iterator)
        torchfix.release(source)
        assert gone(workers)
    assert indices(other) == [0, 1, 2, 3] and workers_of(other._iterator) == kept


@job
def test_release_takes_nothing_else_and_is_quiet_about_a_loader_with_no_workers():
    batches = iter(loader(Samples(4)))
    plain = loader(Samples(), num_workers=0)
    for thing in (
        None,
        0,
        "loader",
        Calls(1, int),
        [plain],
        iter([]),
        (n for n in ()),
        type(plain),
    ):
        with pytest.raises(TypeError, match=f"its iterator, not {type(thing).__name__}$"):
            torchfix.release(thing)
    for thing in (plain, iter(plain), loader(Samples())):
        torchfix.release(thing)
    assert indices(batches) == [0, 1, 2, 3]
