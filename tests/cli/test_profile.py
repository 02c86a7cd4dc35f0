"""`profile` on real jobs. Their bottlenecks are so plain that a busy machine cannot hide them."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from support import (
    ROOT,
    Calls,
    allow_pinning,
    command_line,
    fix,
    linux,
    native,
    profile,
    run_command,
)

from torchfix._base import processes
from torchfix._doctor import parts
from torchfix._doctor.harness import host
from torchfix._doctor.parts import Samples, loader, say

pytestmark = [linux("/proc"), fix("stall_report")]


def reads_slowly(index):
    time.sleep(0.02)


def says_its_interval(index):
    say("interval", round(sys.getswitchinterval() * 1e6))
    time.sleep(0.002)


def train(work, step=0, size=10**6, workers=2, batch_size=2):
    source = loader(Samples(size, globals()[work]), num_workers=workers, batch_size=batch_size)
    for count, _ in enumerate(batch for _ in itertools.count() for batch in source):
        time.sleep(step)
        if count == workers:
            say("ready")


quick = parts.quick


def running(launch, function, *args, **env):
    job = launch(function, *args, **env)
    job.wait_for("ready")
    return job


def only_loader(job, seconds=1.5):
    ((found,),) = [process["loaders"] for process in profile(job.pid, seconds)]
    return found


def test_a_starved_loop_with_its_line_and_a_step(launch):
    job = running(launch, train, "reads_slowly")
    found = only_loader(job)
    assert found["waiting_share"] > 0.7 and found["bound_by"] == "io"
    assert found["hot_lines"][0]["function"] == "reads_slowly"
    assert found["worker_time"]["loading"] > 0.7 and 5 < found["batches_per_second"] < 55
    assert found["advice"][0].startswith("Try num_workers=")
    assert {each["pid"] for each in found["workers"]} == set(job.workers)
    (inspected,) = json.loads(run_command("inspect", job.pid, "--json").stdout)["processes"]
    (other,) = inspected["loaders"]
    assert set(other) < set(found) and set(other["workers"][0]) < set(found["workers"][0])
    assert not job.stderr and job.status is None


def test_a_loader_that_keeps_up_gets_no_advice(launch):
    found = only_loader(running(launch, train, "quick", 0.3))
    assert "keeps up" in found["verdict"] and (found["bound_by"], found["advice"]) == (None, [])


def test_the_switch_interval_is_shortened_for_a_sample_and_comes_back(launch):
    """What that gains depends on a free core, so `test_bottlenecks.py` measures it."""
    job = running(launch, train, "says_its_interval", 0, 10**6, 1, 32)
    assert only_loader(job)["hot_lines"]
    job.until(lambda: job.said("interval")[-1:] == ["5000"], "usual interval")
    assert set(job.said("interval")) == {"20", "5000"}


def with_own_interval():
    sys.setswitchinterval(0.25)
    train("says_if_changed")


def says_if_changed(index):
    if sys.getswitchinterval() != 0.25:
        say("changed")
    time.sleep(0.001)


@pytest.mark.once
def test_a_programs_own_switch_interval_is_left_alone(launch):
    job = running(launch, with_own_interval, start_method="fork")
    assert only_loader(job, 1)["hot_lines"] and not job.said("changed")


def with_a_new_loader_each_epoch():
    for epoch in itertools.count():
        list(loader(Samples(2)))
        if epoch == 1:
            say("ready")


@pytest.mark.parametrize(
    "function, args", [(train, ("quick", 0, 4)), (with_a_new_loader_each_epoch, ())]
)
def test_many_short_epochs_are_one_loader(launch, function, args):
    job = running(launch, function, *args, start_method="fork")
    found = only_loader(job, 2)
    assert found["waiting_share"] > 0.5 and "persistent_workers=True" in found["advice"][0]
    assert not job.stderr and job.status is None


def train_and_validate():
    sources = loader(Samples(12, reads_slowly)), loader(Samples(4, reads_slowly), num_workers=1)
    for source in itertools.cycle(sources):
        list(source)
        say("ready")


@pytest.mark.once
def test_loaders_that_take_turns_are_told_apart(launch):
    job = running(launch, train_and_validate, start_method="fork")
    text = run_command("profile", job.pid, "--seconds", 2).stdout
    found = re.findall(r"waits for the loader of Samples \(id (\d)\) (\d+) %", text)
    assert [number for number, _ in found] == ["0", "1"]
    assert 60 < sum(int(share) for _, share in found) < 110


def slow_sampler():
    for index in itertools.count():
        time.sleep(0.1)
        if index == 6:
            say("ready")
        yield [index]


def slow_pin(tensor, *args, **kwargs):
    time.sleep(0.1)
    say("ready")
    return tensor


def held_up_by(what):
    if what == "sampler":
        list(loader(Samples(), batch_sampler=slow_sampler()))
    allow_pinning()
    parts.torch.Tensor.pin_memory = slow_pin
    list(loader(Samples(), pin_memory=True))


@pytest.mark.parametrize("what, advice", [("sampler", "the sampler"), ("pin", "pin_memory=False")])
def test_idle_workers_are_not_blamed(launch, what, advice):
    found = only_loader(running(launch, held_up_by, what), 1)
    (step,) = found["advice"]
    assert found["worker_time"]["idle"] > 0.7 and advice in step


class Growing(Samples):
    """Each sample takes 200 kB."""

    def __init__(self, how):
        self.how, self.kept = how, []
        self.notes = [f"{n:0300}" for n in range(400_000 * (how == "reads"))]

    def __getitem__(self, index):
        if self.how == "reads":
            sum(map(len, self.notes[index * 600 : index * 600 + 600]))
        else:
            self.kept.append(b"x" * 200_000)
        return index

    def __len__(self):
        return 10**4


def grows(how):
    for index in loader(Growing(how), num_workers=1):
        time.sleep(0.015)
        if index == 2:
            say("ready")


@native("a count of private memory")
@pytest.mark.parametrize("how, advice", [("reads", "in NumPy arrays"), ("keeps", "only grows")])
def test_copies_are_told_from_new_memory(launch, how, advice):
    found = only_loader(running(launch, grows, how, start_method="fork"), 2)
    (worker,) = found["workers"]
    assert 4 << 20 < worker["private_growth_bytes"] < worker["private_bytes"] < 100 << 20
    assert advice in found["advice"][-1]


def has_grown():
    notes = Growing("reads").notes
    batches = iter(loader(Calls(4, lambda index: sum(map(len, notes)))))
    next(batches), next(batches)
    say("ready")
    parts.wait_for()


@pytest.mark.once
def test_copies_from_before_the_watch_are_named_too(launch):
    found = only_loader(running(launch, has_grown, start_method="fork"), 0.3)
    (step,) = found["advice"]
    assert "has already copied 1" in step and found["workers"][0]["private_bytes"] > 100 << 20


class Terminal:
    """The command, with a terminal as its stderr."""

    def __init__(self, *words):
        self.master, slave = os.openpty()
        options = {"stdout": subprocess.PIPE, "stderr": slave, "universal_newlines": True}
        env = {**os.environ, "PYTHONPATH": ROOT}
        # As from a terminal. A shell that runs the tests in the background ignores SIGINT.
        self.process = subprocess.Popen(
            command_line(*words), env=env, **options, **host.POPEN_OPTIONS
        )
        self.shown = ""
        os.close(slave)

    def wait_for(self, text):
        while text not in self.shown:
            self.shown += os.read(self.master, 4096).decode()

    def finish(self):
        with suppress(OSError):  # That is the end of a terminal's output.
            self.wait_for("\0")
        os.close(self.master)
        text = self.process.communicate(timeout=30)[0]
        assert self.process.returncode == 0 and "\n" not in self.shown
        assert self.shown.endswith("\r\x1b[K")
        return text


@native("a terminal that hangs up")
@pytest.mark.parametrize("end", ["Ctrl-C", "the job's"])
def test_an_early_end_prints_what_was_seen(launch, end):
    job = running(launch, train, "reads_slowly")
    terminal = Terminal("profile", job.pid, "--seconds", " 1H")
    terminal.wait_for("Watching: 2 of 3600 s")
    if end == "Ctrl-C":
        terminal.process.send_signal(signal.SIGINT)
    else:
        job.signal_group(signal.SIGKILL)
    lines = terminal.finish().splitlines()
    assert lines[0].startswith(f"Process {job.pid}: ") and len(lines) <= 24
    assert lines[2].startswith("The loop waits for the loader of Samples ")
    assert any(line.startswith("    loading") and "#" * 25 in line for line in lines)
    assert " " * 13 + "time.sleep(0.02)" in lines and any(" MiB (" in line for line in lines)


def hangs():
    list(loader(Calls(1, parts.blocked), num_workers=1))


@pytest.mark.once
def test_a_hang_gets_no_advice_on_speed_and_a_stopped_job_no_verdict(launch):
    job = launch(hangs)
    job.wait_for("busy")
    (step,) = only_loader(job, 0.5)["advice"]
    assert step.startswith("No batch came") and "inspect" in step
    job.signal_group(signal.SIGSTOP)
    job.until(lambda: processes.state(job.pid) == "T", "stop")
    assert "No loader with workers ran" in run_command("profile", job.pid, "--seconds", 0.2).stdout


@pytest.mark.once
@pytest.mark.parametrize(
    "words, status, text",
    [
        ([1 << 23], 1, f"there is no process {1 << 23}."),
        (["train.py"], 2, "'train.py' is not a process id."),
        *(([1, "--seconds", each], 2, f"not {each!r}.") for each in ("0", "-3", "nan", "soon")),
    ],
)
def test_bad_input_gets_one_message(words, status, text):
    done = run_command("profile", *words)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (status, "") and text in line


RANK = """
import torchfix, time, warnings
from torch.utils.data import DataLoader
warnings.simplefilter("ignore")
for step, _ in enumerate(DataLoader(range(10**6), num_workers=1)):
    step or print(flush=True)
    time.sleep(0.05)
"""
HOST = """
import json, os, subprocess, sys
def start(**env):
    env.update(os.environ)
    rank = subprocess.Popen([sys.executable, "-c", {rank!r}], env=env, stdout=-1)
    rank.stdout.readline()
    return rank.pid
def ask(*words):
    done = subprocess.run([*{command!r}, *words], stdout=-1, stderr=-1, universal_newlines=True)
    print("done", json.dumps([done.returncode, done.stdout, done.stderr]), flush=True)
ask("inspect")
print("pid", start(RANK="0"), flush=True)
ask("inspect")
print("pid", start(RANK="1"), flush=True)
ask("profile", "--seconds", "0.5", "--json")
print("pid", start(), flush=True)
ask("profile")
"""


@pytest.mark.once
def test_with_no_pid_it_takes_the_only_job_or_lists_them(execute):
    alone = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(f"{' '.join(alone)} true", shell=True).returncode:
        pytest.skip("cannot hide this machine's other jobs here")
    script = HOST.format(rank=RANK, command=command_line())
    job = execute(*alone, sys.executable, "-c", script, TORCHFIX_START_METHOD="fork")
    none, one, ranks, many = (json.loads(job.wait_for("done", n)) for n in (1, 2, 3, 4))
    pids = [int(each) for each in job.said("pid")]
    assert none[:2] == [1, ""] and "none of your processes" in none[2]
    assert one[0] == 0 and one[1].startswith(f"Process {pids[0]}, rank 0: ")
    found = json.loads(ranks[1])["processes"]
    assert [(each["pid"], each["rank"]) for each in found] == [(pids[0], 0), (pids[1], 1)]
    assert all(each["loaders"][0]["batches_per_second"] for each in found)
    assert many[:2] == [1, ""] and "3 jobs can answer" in many[2]
    assert [int(line.split()[0]) for line in many[2].splitlines()[1:]] == pids
