"""Workers that are not forked start side by side, and one that cannot start says why."""

import errno
import functools
import io
import multiprocessing
import os
import sqlite3
import sys
import threading
import time
import weakref
from multiprocessing import reduction

import pytest
import torch
from support import (
    LONG,
    PICKLING,
    Calls,
    Stream,
    all_gone,
    allow,
    first,
    fix,
    indices,
    iterable,
    job,
    linux,
    native,
    parity,
    persistent,
    posix,
    print_no_events,
    results,
    said,
    until,
)

import torchfix
from torchfix._caller import launch as launching
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say
from torchfix._worker import helper

SPAWNING = [
    pytest.param("spawn", marks=pytest.mark.once),
    pytest.param("forkserver", marks=posix("a fork server")),
]


class Call:
    """Unpickling this makes the call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def heavy(call, size=4, kilobytes=2000):
    """A dataset of more than a pipe holds, whose unpickling begins with that call."""
    dataset = Samples(size)
    dataset.call, dataset.paths = call, [f"{number:01000}" for number in range(kilobytes)]
    return dataset


def meet(count):
    say("arrived")
    until(lambda: said("arrived") == count)


@fix("spawning")
@job(LONG)
@pytest.mark.parametrize("method", SPAWNING)
def test_no_worker_waits_for_another_to_read_a_large_dataset(method):
    multiprocessing.set_start_method(method, force=True)
    assert indices(loader(heavy(Call(meet, 2)))) == [0, 1, 2, 3]


class Copy(list):
    """It lives for as long as the main process holds the pickle that it is in."""

    live = weakref.WeakValueDictionary()

    def __reduce__(self):
        return list, ()


class Counted(Samples):
    def __getstate__(self):
        copy = Copy.live[said("held")] = Copy()
        say("held", len(Copy.live))
        return {**vars(self), "copy": copy}


@job(LONG, start_method=PICKLING)
@pytest.mark.parametrize("megabytes, most", [(1, 1), (5, 2)])
def test_the_main_process_holds_only_so_many_pickles(megabytes, most):
    launching._MOST_UNREAD, dataset = megabytes << 20, Counted(4)
    vars(dataset).update(vars(heavy(Call(time.sleep, 0.3))))
    batches = iter(loader(dataset, num_workers=3))
    with open("out") as out:
        assert max(int(line.split()[1]) for line in out if line.startswith("held")) == most
    assert not Copy.live and indices(batches) == [0, 1, 2, 3]


@parity(LONG, start_method=PICKLING)
@pytest.mark.once
def test_a_time_out_does_not_count_the_start_of_a_large_dataset():
    dataset = heavy(Call(time.sleep, 3), 1, 220)  # A socket can hold that much.
    say(indices(loader(dataset, num_workers=1, timeout=2)))


def delay_the_helper():
    serve = helper._serve
    helper._serve = lambda *args: (time.sleep(5), serve(*args))


@posix("/proc")
@job(LONG, start_method=PICKLING)  # and so nothing on stderr
@pytest.mark.once
def test_a_worker_that_waits_for_our_thread_to_begin_is_no_deadlock():
    assert indices(loader(heavy(Call(delay_the_helper), 1, 220), num_workers=1)) == [0]


@posix("a pipe that holds 64 KB")
@parity(LONG, start_method=PICKLING)
def test_iter_does_not_wait_for_the_workers_of_a_small_dataset():
    batches = iter(loader(heavy(Call(parts.wait_for), kilobytes=50), num_workers=1))
    allow()
    say(indices(batches))


class Connected(Samples):
    """All that can be pickled only while a process starts, and a state for each worker."""

    def __init__(self):
        self.size, self.count, self.padding = 2, 0, bytes(1 << 20)
        self.lock, self.value = multiprocessing.Lock(), multiprocessing.Value("i")
        self.queue = multiprocessing.SimpleQueue()

    def __getstate__(self):
        self.count += 1
        return {**vars(self), "number": self.count}

    def __getitem__(self, index):
        with self.lock:
            self.value.value += 1
        self.queue.put(index)
        return self.number


@parity(LONG, start_method=PICKLING)
def test_each_worker_has_a_pickle_of_its_own_with_the_programs_locks_and_queues():
    dataset = Connected()
    say(list(loader(dataset, collate_fn=first)), dataset.count, dataset.value.value)
    say(sorted(dataset.queue.get() for _ in range(2)))


class Packing(Samples):
    def __getstate__(self):
        return {"size": 1, "packed": torch.ones(3), "call": Call(time.sleep, 0.5), "": bytes(9999)}

    def __getitem__(self, index):
        return int(self.packed.sum())


@job(LONG, start_method=PICKLING)
def test_a_tensor_that_getstate_has_made_lasts_until_the_worker_has_it():
    assert list(loader(Packing(1), collate_fn=first, num_workers=1)) == [3]


LOCK = threading.Lock()


def dump_with_locks(thing, file, protocol=None):
    pickler = reduction.ForkingPickler(file, protocol)
    pickler.dispatch_table[type(LOCK)] = lambda lock: (io.BytesIO, ())
    pickler.dump(thing)


@parity(LONG, start_method=PICKLING)
def test_a_pickler_that_the_program_has_put_in_is_used():
    reduction.dump, dataset = dump_with_locks, Samples(1)
    dataset.lock = LOCK
    say(indices(loader(dataset, num_workers=1)))


def ours(index):
    return {name for name in sys.modules if name.startswith("torchfix")} - PRELOADED


def _note_preloaded():
    PRELOADED.update(sys.modules)


PRELOADED = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_note_preloaded)


@posix("a fork server")
@pytest.mark.skipif(sys.version_info < (3, 7), reason="needs fork hooks")
@job(start_method="forkserver")
def test_a_worker_of_the_fork_server_imports_nothing_of_ours():
    assert results(ours) == [set()]


@posix("a fork server")
def test_our_preload_imports_neither_torch_nor_a_dependency(execute):
    code = "import sys, torchfix._adapters.preloaded; print('loaded', *sys.modules)"
    job = execute(sys.executable, "-c", code)
    job.finish()
    assert not {"torch", "numpy", "wrapt", "cloudpickle"} & set(job.said("loaded")[0].split())


# Errors.


class StaleIndex(OSError):
    pass


def fail(name):
    raise {"KeyError": KeyError, "StaleIndex": StaleIndex, "Stop": StopIteration}[name]("rows")


@fix("spawning")
@job(LONG, start_method=PICKLING)
def test_an_error_in_unpickling_comes_from_next_with_its_type_and_traceback():
    cases = ("KeyError", KeyError, 1), ("StaleIndex", StaleIndex, 2000), ("Stop", RuntimeError, 1)
    for name, kind, kilobytes in cases:
        batches = iter(loader(heavy(Call(fail, name), kilobytes=kilobytes), num_workers=1))
        error = pytest.raises(kind, next, batches).value
        assert type(error) is kind and "__main__" not in str(error) and "RETRIES" not in str(error)
        assert ", in fail\n    raise {" in str(error) and "exited unexpectedly" in str(error)


@fix("spawning")
@job(LONG, start_method=PICKLING, TORCHFIX_RETRIES="2")
@pytest.mark.once
@pytest.mark.parametrize(
    "kind", ["map", pytest.param("stream", marks=iterable), pytest.param("kept", marks=persistent)]
)
def test_a_loop_that_skips_such_errors_ends(kind):
    print_no_events()
    dataset = Stream(2) if kind == "stream" else Samples(2)
    dataset.call, errors = Call(fail, "KeyError"), 0
    options = {"persistent_workers": True} if kind == "kept" else {}
    batches = iter(loader(dataset, num_workers=1, **options))
    while errors < 9:
        try:
            assert next(batches, None) is None
            break
        except KeyError:
            errors += 1
    assert 0 < errors < 9


@job(LONG, start_method=PICKLING, TORCHFIX_DISABLE="shutdown")
@pytest.mark.once
def test_that_error_has_its_type_where_a_death_ends_the_iterator():
    with pytest.raises(KeyError, match="in fail\n"):
        list(loader(heavy(Call(fail, "KeyError")), num_workers=1))


class Slotted:
    __slots__ = ("database", "unset")


class Forgetful(Samples):
    def __getstate__(self):
        return {**vars(self), "first": None}


@fix("spawning")
@job(LONG, start_method=PICKLING)
def test_what_cannot_be_pickled_is_named_by_its_path():
    parts.warnings.simplefilter("ignore")  # From 2.10, torch warns as well.
    inner, holder = Forgetful(1), Slotted()
    inner.first = Slotted()  # The shorter path is one that `__getstate__` leaves out.
    holder.database = inner.first.database = sqlite3.connect(":memory:")
    inner.lock, inner.table = multiprocessing.Lock(), torch.zeros(1)  # These are not to blame.
    inner.splits = {"train": [inner, holder]}
    dataset = torch.utils.data.ConcatDataset([Samples(1), inner])
    text = str(pytest.raises(TypeError, iter, loader(dataset)).value)
    assert "dataset.datasets[1].splits['train'][1].database, of type sqlite3.Connection," in text
    assert "pickle" in text.splitlines()[0] and "worker_init_fn" in text
    with pytest.raises(TypeError, match=r"worker_init_fn\.args\[0\], of type _thread\.lock"):
        iter(loader(Calls(1, abs), worker_init_fn=functools.partial(print, LOCK)))
    all_gone()


def refuse(number):
    raise OSError(number, os.strerror(number))


@posix("fork")
@fix("1")
@job(start_method="fork")
@pytest.mark.parametrize("name, cure", [("ENOMEM", "START_METHOD=spawn"), ("EAGAIN", "ulimit -u")])
def test_a_refused_fork_names_the_workers_and_the_cure(name, cure):
    number, forks = getattr(errno, name), [os.fork]
    os.fork = lambda: forks.pop()() if forks else refuse(number)
    error = pytest.raises(OSError, iter, loader(Samples(4))).value
    assert error.errno == number and type(error) is type(OSError(number, ""))
    assert "worker 1, with num_workers=2" in str(error) and cure in str(error)
    all_gone()


@native("a limit on processes that is enforced")
@linux("a limit on processes")
@pytest.mark.skipif(os.name == "posix" and os.getuid() != 0, reason="changes its user")
@job(start_method="fork")
def test_the_systems_own_refusal():
    import resource

    list(loader(Samples(1)))
    os.setuid(54321)  # root is exempt
    resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
    with pytest.raises(BlockingIOError, match="Lower num_workers"):
        iter(loader(Samples(4)))
    assert not torchfix.status()["loaders"]
