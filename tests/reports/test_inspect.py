"""`inspect` asks a running job, and never disturbs it."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import re
import shutil
import signal
import sys
import threading

import pytest
from platforms import IS_NATIVE
from support import (
    HAS_GIL,
    PROMPT,
    Calls,
    allow_pinning,
    first,
    fix,
    gil_stacks,
    indices,
    job,
    linux,
    many_threads,
    native,
    parity,
    run_command,
    said,
    start_many_threads,
    until,
)
from torch.utils.data.dataset import Subset

import torchfix
from torchfix._base import files, processes, signals, system
from torchfix._channel import requests
from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

pytestmark = linux("/proc")

SLEEP_WITH_GIL = ctypes.PyDLL(None).sleep if os.name == "posix" else None


def inspect(pid, *flags, prefix=()):
    return run_command("inspect", pid, *flags, prefix=prefix)


def ask(pid):
    done = inspect(pid, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["processes"]


def functions(process):
    return [frame["function"] for frame in process["stack"] or ()]


def refusal(pid, **options):
    done = inspect(pid, **options)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    return line


def asleep(job, *pids):
    job.until(lambda: all(processes.state(pid) == "S" for pid in pids), "sleep")


def sleeps_with_gil(index):
    say("busy", os.getpid())
    SLEEP_WITH_GIL(600)
    say("disturbed")


def spins_with_gil(index):
    say("busy", os.getpid())
    sum(range(1 << 62))


def among_many_threads(index):
    start_many_threads()
    parts.blocked(index)


def find(name):
    return globals().get(name) or getattr(parts, name)


def hang(in_worker, in_main=""):
    batches = iter(loader(Samples(8, find(in_worker), first=6), batch_size=4))
    next(batches)
    until(lambda: said("busy"))
    say("ready")
    if in_main:
        find(in_main)(0)
    next(batches)


def test_a_fork_server_that_has_imported_torch_is_no_job(launch):
    job = launch(hang, "blocked", start_method="forkserver")
    job.wait_for("ready")
    assert [process["pid"] for process in ask(job.pid)] == [job.pid]


@fix("stall_report")
@pytest.mark.parametrize(
    "in_worker, in_main",
    [
        ("blocked", ""),
        pytest.param("sleeps_with_gil", "", marks=gil_stacks),
        ("blocked", "blocked"),
        pytest.param("blocked", "sleeps_with_gil", marks=gil_stacks),
        pytest.param("spins_with_gil", "spins_with_gil", marks=gil_stacks),
        pytest.param("among_many_threads", "among_many_threads", marks=many_threads),
    ],
)
def test_it_tells_where_each_process_is(launch, in_worker, in_main):
    job = launch(hang, in_worker, in_main)
    job.wait_for("ready")
    stuck = int(job.wait_for("busy"))
    job.wait_for("busy", 1 + bool(in_main))
    if not in_main:
        asleep(job, job.pid)
    (process,) = ask(job.pid)
    ((idle, busy),) = [each["workers"] for each in process["loaders"]]
    assert process["pid"] == job.pid and (in_main or "hang") in functions(process)
    assert (busy["pid"], busy["state"], busy["batch"], busy["sample"]) == (stuck, "loading", 1, 6)
    assert in_worker in functions(busy)
    if IS_NATIVE:
        assert busy["memory_bytes"] > busy["private_bytes"] > 1 << 20
    assert (idle["state"], idle["sample"], functions(idle)[-1]) == ("idle", None, "_worker_loop")
    waiting = process["loaders"][0]["waiting_seconds"], process["loaders"][0]["waiting_for_batch"]
    assert waiting == (None, None) if in_main else waiting[0] > 0 and waiting[1] == 1
    assert not job.said("disturbed") and not job.stderr and job.status is None


def hang_before_the_helper_has_run():
    processes.thread_id = int  # It then never tells its id.
    hang("sleeps_with_gil")


@gil_stacks
@fix("stall_report")
def test_a_helper_that_has_never_had_the_gil_is_found(launch):
    job = launch(hang_before_the_helper_has_run, start_method="fork")
    job.wait_for("ready")
    (process,) = ask(job.pid)
    assert "sleeps_with_gil" in functions(process["loaders"][0]["workers"][1])
    assert not job.said("disturbed")


class Key:
    def __repr__(self):
        return "key\x1b[2J"


def hang_on_a_key():
    stream = iter(loader(Samples(), num_workers=1))
    list(loader(Calls(1, parts.blocked), batch_sampler=[[Key()]], num_workers=1))
    del stream


@fix("stall_report")
def test_the_text_covers_each_loader_and_a_workers_pid_will_do(launch):
    job = launch(hang_on_a_key, RANK="3")
    worker = job.wait_for("busy")
    asleep(job, job.pid)
    text = inspect(worker).stdout
    assert text.startswith(f"Process {job.pid}, rank 3: ") and "in hang_on_a_key\n" in text
    assert "The loader of Samples is not being waited for.\n" in text
    assert "The loader of Calls has waited " in text and " s for batch 0.\n" in text
    assert f"(pid {worker}) is loading sample key\\x1b[2J of batch 0, asleep, with " in text
    assert "in blocked\n        time.sleep(600)\n" in text


def hang_in_a_subset():
    list(loader(Subset(Samples(9, parts.blocked), [8]), num_workers=1))


@native("a count of private memory")
@fix("stall_report")
def test_the_text_has_the_sample_beneath_a_subset_and_private_memory(launch):
    job = launch(hang_in_a_subset, start_method="fork")
    worker = int(job.wait_for("busy"))
    asleep(job, worker)
    pattern = r"sample 0 of batch 0 \(Samples\[8\]\), asleep, with (\d+) MiB private"
    megabytes = int(re.search(pattern, inspect(job.pid).stdout).group(1))
    assert 0 < megabytes << 20 < processes.anonymous_bytes(worker) / 2


def stuck_sampler():
    yield from ([index] for index in range(6))
    sleeps_with_gil(0)


def hang_in_sampler():
    list(loader(Samples(), batch_sampler=stuck_sampler()))


@gil_stacks
@fix("stall_report")
def test_the_wait_is_known_while_the_gil_is_held_and_while_the_job_is_stopped(launch):
    job = launch(hang_in_sampler)
    job.wait_for("busy")
    (process,) = ask(job.pid)
    assert "stuck_sampler" in functions(process) and process["loaders"][0]["waiting_seconds"] > 0
    job.signal_group(signal.SIGSTOP)
    job.until(lambda: processes.state(job.pid) == "T", "stop")
    (process,) = ask(job.pid)
    assert (process["system_state"], process["stack"]) == ("T", None)
    assert {each["pid"] for each in process["loaders"][0]["workers"]} == set(job.workers)


def rank(number):
    os.setsid()  # as under torchrun
    os.environ["RANK"] = str(number)
    system.kill_with_parent(os.getpid(), PARENT[0])
    os.close(PARENT[1])
    hang("blocked")


def launcher():
    PARENT[:] = os.pipe()
    torchfix.disable()
    for number in range(2):
        if not os.fork():
            PARENT[0] = os.open(f"/proc/self/fd/{PARENT[0]}", os.O_RDONLY)
            torchfix.enable()
            rank(number)
    os.wait()


PARENT = []


@fix("stall_report")
def test_a_launchers_pid_covers_the_ranks(launch):
    job = launch(launcher, start_method="fork")
    job.wait_for("ready", 2)
    found = ask(job.pid)
    assert sorted(each["rank"] for each in found) == [0, 1]
    workers = [worker for each in found for worker in each["loaders"][0]["workers"]]
    assert {each["pid"] for each in workers} == set(job.workers)
    assert sum("blocked" in functions(each) for each in workers) == 2


def waits_for_a_lock(index):
    say("busy", os.getpid())
    threading.Event().wait()


def between_loaders(work):
    list(loader(Samples(2)))
    faulthandler.unregister(signals.DUMP)
    signal.signal(signals.DUMP, lambda *_: say("disturbed"))
    find(work)(0)


def runs_bytecode(index):
    say("busy", os.getpid())
    while True:
        sum(each for each in range(9))


@fix("stall_report")
@pytest.mark.parametrize("work", ["waits_for_a_lock", "runs_bytecode"])
def test_with_no_loader_no_signal_is_sent_and_there_is_no_stack(launch, work):
    job = launch(between_loaders, work)
    job.wait_for("busy")
    (process,) = ask(job.pid)
    assert (process["loaders"], process["stack"]) == ([], None)
    assert not job.said("disturbed") and not job.stderr and job.status is None


def starve_our_thread(signals_are):
    batches = iter(loader(Samples()))
    if signals_are:
        handler = signal.SIG_DFL if signals_are == "reset" else lambda *_: say("disturbed")
        for signum in range(signal.SIGRTMIN, signal.SIGRTMAX):  # Lightning resets them so.
            signal.signal(signum, handler)
        sleeps_with_gil(0)
    sys.setswitchinterval(600)
    threading.Thread(target=runs_bytecode, args=[batches]).start()


@pytest.mark.skipif(not HAS_GIL, reason="needs a GIL")
@fix("stall_report")
@pytest.mark.parametrize("signals_are", ["", "reset", "the program's"])
def test_a_silent_thread_of_ours_is_not_signalled_unless_that_is_harmless(launch, signals_are):
    job = launch(starve_our_thread, signals_are)
    job.wait_for("busy")
    (process,) = ask(job.pid)
    assert process["stack"] is None and len(process["loaders"]) == 1
    assert not job.said("disturbed") and not job.stderr and job.status is None


def naps(index):
    assert ctypes.CDLL(None).usleep(50) == 0, "a signal cut the sleep short"


def train_until_told():
    say("ready")
    allow_pinning()
    while not os.path.exists("go"):
        for expected, index in enumerate(indices(loader(Samples(300, naps), pin_memory=True))):
            assert index == expected


@fix("stall_report")
def test_a_healthy_job_is_not_disturbed(launch):
    job = launch(train_until_told)
    job.wait_for("ready")
    answers = [process for _ in range(10) for process in ask(job.pid)]
    assert any(process["loaders"] for process in answers)
    job.allow()
    job.finish()


def test_a_process_without_torchfix_is_not_signalled(execute):
    code = (
        "import signal as s; every = {*range(1, 32), *range(s.SIGRTMIN, s.NSIG)};"
        "s.pthread_sigmask(s.SIG_BLOCK, every); print('ready', flush=True);"
        "print('got', int(s.sigwait(every)))"
    )
    job = execute(sys.executable, "-c", code)
    job.wait_for("ready")
    assert f"neither process {job.pid} nor one beneath it" in refusal(job.pid)
    os.kill(job.pid, signal.SIGRTMAX)  # Any other that had come would be taken first.
    assert job.wait_for("got") == str(int(signal.SIGRTMAX))
    job.finish()
    assert refusal(job.pid).endswith(f"there is no process {job.pid}.")


def as_nobody():
    os.setuid(65534)
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as for a process that this user has started
    waits_for_a_lock(0)


@native("a change of user")
@pytest.mark.skipif(not shutil.which("setpriv") or os.geteuid(), reason="needs root and setpriv")
def test_another_user_gets_no_answer(launch):
    job = launch(as_nobody)
    job.wait_for("busy")
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    assert "Run this as its user, or as root." in refusal(job.pid, prefix=powerless)


def reuse_descriptors():
    os.closerange(3, 64)
    files = [os.open("data", os.O_CREAT | os.O_WRONLY) for _ in range(3, 64)]
    say("ready", len(files))
    threading.Event().wait()


def test_a_program_that_has_reused_our_descriptor_is_left_alone(launch):
    job = launch(reuse_descriptors)
    job.wait_for("ready")
    assert "Nothing was sent to it." in refusal(job.pid)
    assert (job.folder / "data").read_bytes() == b""


@job
def test_disable_takes_back_the_descriptor_and_the_signals():
    def traces():
        links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
        is_handled = not system.has_default_action(signals.DUMP)
        return [any("torchfix" in os.path.basename(link) for link in links), is_handled]

    assert all(traces())
    torchfix.disable()
    assert not any(traces())


@parity
def test_the_programs_own_use_of_our_signals_stands():
    for signum in (signals.DUMP, signals.FORK_ALARM):
        signal.signal(signum, lambda signum, _: say("handled", signum))
        assert len(list(loader(Samples(2), collate_fn=first))) == 2
        os.kill(os.getpid(), signum)
    until(lambda: not multiprocessing.active_children(), PROMPT)


@job
def test_threads_that_start_their_first_loaders_together_leave_one_answer_file():
    together, make = threading.Barrier(2), files.memory_file
    files.memory_file = lambda name: (together.wait(), make(name))[1]
    requests.refuse()
    threads = [threading.Thread(target=requests.accept) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    links = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
    assert sum(requests.NAME in link for link in links) == 1
