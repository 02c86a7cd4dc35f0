"""Programs in unusual surroundings, on stock torch and with torchfix."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import random
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
from support import (
    CUT_SHORT,
    LOGGED,
    LONG,
    RELEASE,
    allow,
    descriptors,
    events,
    gated,
    indices,
    linux,
    parity,
    posix,
    print_no_events,
    resource,
    results,
    said,
    take,
    until,
    when,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say


def warns_natively(index):
    for descriptor in (0, 2):
        ctypes.CDLL(None).write(descriptor, b"libpng warning\n", 15)


@posix("a C library that bears a write to a closed descriptor")
@parity
@pytest.mark.parametrize("closed", [0, 2])
def test_a_closed_standard_descriptor(closed):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.close(closed)
    sys.stderr = None
    say(indices(loader(Samples(8, warns_natively), timeout=10)))


@posix("SIGCHLD")
@parity
def test_an_ignored_sigchld():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    batches = iter(loader(Samples(4)))
    say(indices(batches), [worker.exitcode for worker in workers_of(batches)])
    say(subprocess.call(["false"]), len(multiprocessing.active_children()))


@parity(start_method="fork")  # A fork server's workers are not the program's children.
def test_a_handler_for_sigchld():
    heard = []
    signal.signal(signal.SIGCHLD, lambda *_: heard.append(True))
    say(indices(loader(Samples(4))))
    until(lambda: heard)


@parity(start_method="fork")
def test_sigwait():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    batches = iter(loader(Samples(12)))
    seen = take(batches, 2)
    os.killpg(0, signal.SIGTERM)
    time.sleep(0.2)  # nothing should happen, so there is no event to wait for
    say(signal.sigwait([signal.SIGTERM]), seen + indices(batches))


@posix("signals for one thread")
@pytest.mark.job
def test_our_thread_takes_no_signal_that_the_program_blocks_later():
    batches = iter(loader(Samples(12)))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    assert indices(batches) == list(range(12))
    assert signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1


def freeze_clock():
    now = time.monotonic()
    time.monotonic = lambda: now


def hold_many_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
    while os.open(os.devnull, os.O_RDONLY) < 1024:  # beyond what `select` can watch
        pass


SET_UPS = {
    "frozen_clock": freeze_clock,
    "mocked_open": lambda: mock.patch("builtins.open", mock.mock_open(read_data="a")).start(),
    "mocked_listdir": lambda: mock.patch("os.listdir", return_value=["cat.jpg"]).start(),
    "many_files": hold_many_files,
    "fatal_sigpipe": lambda: signal.signal(signal.SIGPIPE, signal.SIG_DFL),
    "own_sigurg": lambda: signal.signal(signal.SIGURG, lambda *_: say("SIGURG")),
    "socket_timeout": lambda: socket.setdefaulttimeout(30),
    "eager_collector": lambda: gc.set_threshold(1),
}
MARKS = {
    # With that clock and a fork server, stock torch hangs as it starts its second worker.
    "frozen_clock": parity(start_method="fork" if os.name == "posix" else "spawn"),
    "mocked_open": parity(start_method="fork"),  # Stock torch cannot spawn meanwhile.
    "many_files": [parity, posix("resource limits")],
    "fatal_sigpipe": [parity, posix("SIGPIPE")],
    "own_sigurg": [parity, posix("SIGURG")],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, parity)) for name in sorted(SET_UPS)]
)
def test_a_setting_of_the_whole_process(name):
    SET_UPS[name]()
    say(list(loader("abcd")), multiprocessing.active_children())
    say(next(iter(loader("abcd" * 9))), multiprocessing.active_children())


@pytest.mark.job(TORCHFIX_STALL_SECONDS="0.2", **LOGGED)
def test_a_stall_is_reported_and_survived_while_listdir_is_mocked():
    print_no_events()
    SET_UPS["mocked_listdir"]()
    when(lambda: any(event["event"] == "stall" for event in events()), allow)
    assert indices(loader(Samples(4, gated()))) == [0, 1, 2, 3]


@pytest.mark.job(says=CUT_SHORT, TORCHFIX_GRACE_SECONDS="0.2")
def test_time_limits_run_on_while_the_clock_is_frozen():
    freeze_clock()
    batches = iter(loader(Samples(work=parts.blocked), timeout=0.2))
    until(lambda: said("busy") == 2)
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    del batches
    assert not multiprocessing.active_children()


def segfaults(index):
    ctypes.string_at(0)


@parity(start_method="fork")
def test_torchs_own_word_on_a_crash_although_the_program_has_faulthandler_on():
    faulthandler.enable()
    with pytest.raises(RuntimeError):
        results(segfaults)
    say("raised")
    os._exit(0)  # stock's handler for SIGCHLD would raise the death again


def use_tmpdir(folder):
    os.environ["TMPDIR"], tempfile.tempdir = os.path.abspath(folder), None


def sweep():
    for name in os.listdir("tmp"):
        shutil.rmtree(os.path.join("tmp", name))


def waits_for_sweep(index):
    parts.wait_for()


@parity
def test_tmpdir_is_swept_between_epochs_and_before_the_first_batch():
    os.mkdir("tmp")
    use_tmpdir("tmp")
    for _ in range(2):
        batches = iter(loader(Samples(4, waits_for_sweep)))
        # multiprocessing keeps the fork server's socket there.
        if multiprocessing.get_start_method() != "forkserver":
            sweep()
        open("go", "w").close()
        say(indices(batches))
        os.remove("go")


@linux("/proc")
@parity(start_method="fork")
def test_no_temporary_folder_is_usable():
    tempfile.tempdir = "/proc/nonexistent"  # as a full or a read-only one fails
    say(results(abs, 4))


def shortens_tmpdir(worker_id):
    use_tmpdir("short")


@parity(start_method="fork")
def test_worker_init_fn_chooses_a_tmpdir_that_a_socket_fits_in():
    os.mkdir("short")
    os.mkdir("long" * 30)
    use_tmpdir("long" * 30)
    say(indices(loader(Samples(4), worker_init_fn=shortens_tmpdir, timeout=5)))
    say(os.listdir("short"), os.listdir("long" * 30))


@parity(start_method="fork")
def test_the_program_sets_tmpdir_after_its_first_loader():
    say(indices(loader(Samples(2))))
    os.mkdir("later")
    os.environ["TMPDIR"] = os.path.abspath("later")
    say(os.path.basename(tempfile.gettempdir()) == "later")


@linux("/proc")
@pytest.mark.job
@pytest.mark.parametrize("count", [1, 9])
def test_no_descriptor_is_left_for_the_next_start_to_close(count):  # stock's joins see to that
    list(loader("a"))
    multiprocessing.active_children()
    before = descriptors()
    list(zip(range(count), loader("abcd", num_workers=3)))
    assert descriptors() == before


@linux("/proc")
@parity
def test_the_process_is_as_before_after_a_loop():
    def state():
        until(lambda: threading.active_count() == 1)  # stock's feeder threads end a moment later
        handlers = [signal.getsignal(signum) for signum in range(1, 32)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return descriptors(), handlers, mask, signal.set_wakeup_fd(-1), dict(os.environ)

    list(loader(range(2)))
    before = state()
    list(loader(range(2)))
    say([now == then for now, then in zip(state(), before)])
    say([getattr(handler, "__name__", handler) for handler in before[1]], *before[2:4])


@pytest.mark.once
@pytest.mark.skipif(RELEASE < (2, 4), reason="earlier ones cannot compile on their rows' Pythons")
@parity(LONG)
@pytest.mark.parametrize("first", ["dynamo", "loader"])
def test_dynamo_traces_no_loader_code(first):
    if first == "loader":
        list(loader(range(2)))
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def evaluate(batches):
        iterator = iter(batches)
        total = next(iterator).sum()
        for batch in iterator:
            total = total + batch.sum()
        return total

    say([int(evaluate(loader(range(8), batch_size=2))) for _ in range(2)], len(graphs))
    seen = (reference() for reference in torch._dynamo.convert_frame.input_codes.seen)
    files = {code.co_filename for code in seen if code}
    say([file for file in files if "/torchfix/" in file and "_doctor" not in file])


def aborts(index):
    os.abort()


@parity(start_method="fork")
def test_the_programs_crash_log_gets_a_workers_stack():
    with open("crashes", "w+") as crashes:
        faulthandler.enable(crashes)
        with pytest.raises(RuntimeError):
            results(aborts)
        crashes.seek(0)
        say("in aborts" in crashes.read())
    os.remove("crashes")
    os._exit(0)  # stock's handler for SIGCHLD would raise the death again


def refuse_sigaltstack():
    """As a sandbox does, by a seccomp filter."""
    number, refuse, allow = {"x86_64": 131, "aarch64": 132}[os.uname().machine], 0x50001, 0x7FFF0000
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, refuse), (6, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, words = ctypes.CDLL(None), ctypes.c_ulong
    assert not libc.prctl(38, *map(words, (1, 0, 0, 0)))  # PR_SET_NO_NEW_PRIVS
    assert not libc.prctl(22, words(2), struct.pack("HP", len(steps), ctypes.addressof(code)))


@linux("seccomp")
@pytest.mark.once
@parity(LONG, start_method="spawn")
def test_a_sandbox_that_refuses_an_alternate_stack():
    refuse_sigaltstack()
    say(indices(loader(Samples(2), num_workers=1)))


def seeds_by_search(worker_id):
    found = [each for each in gc.get_objects() if type(each) is Generator]
    for generator in found:
        generator.seed(worker_id)
    garbage = GARBAGE[0]
    gc.collect()
    say(len(found), garbage() is None, gc.isenabled())


class Generator(random.Random):
    def draw(self, index):
        return self.randrange(1000), gc.get_threshold()


GARBAGE = []


@parity(start_method="fork")
def test_worker_init_fn_sees_every_object_and_can_collect():
    gc.collect()
    gc.set_threshold(10**6)
    cycle = type("Garbage", (), {})
    GARBAGE.append(weakref.ref(cycle))
    del cycle
    say(results(Generator(7).draw, 2, worker_init_fn=seeds_by_search))


def collector(index):
    return gc.isenabled(), gc.get_threshold()[0]


@parity(start_method="fork")
def test_what_worker_init_fn_does_to_the_collector_stands():
    for init in (lambda _: gc.disable(), lambda _: gc.set_threshold(12345), int):
        say(results(collector, worker_init_fn=init))
