"""What `profile` makes of its samples."""

import os
import random
import threading
from collections import Counter

import pytest

from torchfix._base import processes
from torchfix._channel.status import Header, State, Status
from torchfix._cli import advice, measurements, ranks, sampling
from torchfix._cli.advice import Cpu, Facts
from torchfix._cli.sampling import Sample
from torchfix._reports import probes
from torchfix._reports.probes import Memory


def loading(batch):
    return Status(pid=1, state=State.LOADING, batch=batch)


def idle(batch):
    return Status(pid=1, state=State.IDLE, batch=batch)


@pytest.mark.parametrize(
    "header, workers, cause",
    [
        ({}, [loading(4), loading(5)], "loading"),
        ({}, [loading(0), loading(1)], "first batch"),
        ({}, [loading(4), idle(7)], "slow batch"),
        ({}, [loading(8), idle(3)], "no work"),
        ({}, [loading(8), Status(state=State.DONE)], "no work"),
        ({}, [idle(4), idle(5)], "hand-over"),
        ({"awaits_workers": 0}, [loading(4), loading(5)], "main process"),
        ({"is_pinning": 1}, [loading(4), idle(5)], "pinning"),
        ({"awaits_workers": 0}, [idle(0), Status()], "restart"),
        ({}, [Status(pid=1, state=State.IDLE, stop=1)], "restart"),
    ],
)
def test_the_cause_of_a_wait(header, workers, cause):
    assert sampling.cause_of_wait(Header(**{"awaits_workers": 1, **header}), workers) == cause


STARVED = Facts(10, 0.5, 100, 4, causes={"loading": 1}, computing=1)


@pytest.mark.parametrize(
    "changes, start",
    [
        ({"cpu": Cpu(32, 32, 5, 4)}, "Try num_workers=8."),
        ({"cpu": Cpu(7, 32, 5, 4)}, "Try num_workers=6."),
        ({"cpu": Cpu(2, 2, 0.1, 0.1), "waiting": 0.99, "computing": 0}, "Try num_workers=16."),
        ({"cpu": Cpu(5, 32, 4.9, 4)}, "Give the job more cores"),
        ({"cpu": Cpu(8, 8, 2, 2), "queueing": 0.5}, "Give the job more cores"),
        ({"causes": {"restart": 1}, "epochs": 2}, "Keep the workers"),
        ({"causes": {"first batch": 1}}, "Make each epoch longer"),
        ({"batches": 0}, "No batch came"),
        ({"waiting": 0, "copied": 1 << 30}, "Hold the dataset's"),
        ({"waiting": 0, "copied_in_all": 1 << 30}, "Hold the dataset's"),
        ({"waiting": 0, "kept": 1 << 30, "copied": 1 << 23}, "Look for a cache"),
    ],
)
def test_the_step_that_the_facts_support(changes, start):
    (step,) = advice.steps(STARVED._replace(**changes))
    assert step.startswith(start)


@pytest.mark.parametrize(
    "changes",
    [
        {"waiting": 0.09, "copied": 1 << 20},
        {"waiting": 0, "copied_in_all": 1 << 30, "workers": 1},
        {"causes": {"restart": 1}},
        {"causes": {"hand-over": 1}},
    ],
)
def test_no_advice_without_a_reason(changes):
    assert advice.steps(STARVED._replace(**changes)) == []


def test_growth_always_gets_one_of_the_two_steps():
    slow = STARVED._replace(cpu=Cpu(32, 32, 5, 4), activities={"sending": 0.5, "loading": 0.5})
    assert [step.split()[0] for step in advice.steps(slow)] == ["Try", "Return"]
    assert [step.split()[0] for step in advice.steps(slow._replace(kept=1e9))] == ["Try", "Look"]


def stack(name):
    return (("train.py", 1, name),)


def test_a_late_sample_of_a_waiting_line_goes_to_the_prompt_ones():
    samples = {
        Sample(stack("read"), was_running=False, is_prompt=True): 10,
        Sample(stack("augment"), was_running=False, is_prompt=False): 5,
        Sample(stack("augment"), was_running=True, is_prompt=True): 10,
        Sample(stack("read"), was_running=True, is_prompt=False): 40,
        Sample(stack("holds_the_gil"), was_running=True, is_prompt=False): 35,
    }
    weights = {each[0][2]: n for each, n in measurements.without_bias(Counter(samples)).items()}
    assert weights == {"read": 15, "augment": 50, "holds_the_gil": 35}


def test_with_no_prompt_sample_the_late_ones_stand():
    samples = Counter({Sample(stack("read"), was_running=False, is_prompt=False): 3})
    assert measurements.without_bias(samples) == {stack("read"): 3}


def test_a_sample_counts_for_the_line_that_is_most_the_users_own():
    lib = "/env/lib/python3.9"
    torch, own = (f"{lib}/site-packages/torch/fetch.py", 1, "fetch"), ("/my/data.py", 2, "load")
    pillow, python = (f"{lib}/site-packages/PIL/Image.py", 3, "open"), (f"{lib}/io.py", 4, "read")
    found = measurements.hot_lines(
        {(torch, own, pillow): 6, (torch, pillow, python): 3, (torch,): 1}
    )
    assert [(each["function"], each["share"], each["calls"]) for each in found] == [
        ("load", 0.6, "open in PIL/Image.py"),
        ("open", 0.3, "read in python3.9/io.py"),
        ("fetch", 0.1, None),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_only_steady_growth_counts(seed):
    swings = random.Random(seed).choices(range(100), k=200)
    assert measurements.steady_growth(swings) == 0
    assert measurements.steady_growth([size + 500 * (n > 70) for n, size in enumerate(swings)]) == 0
    assert 900 < measurements.steady_growth([size + 5 * n for n, size in enumerate(swings)]) < 1100


def test_a_process_whose_memory_cannot_be_read_does_not_hold_up_the_others(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(probes, "memory_of", lambda pid: released.wait(30) if pid == 1 else "read")
    monkeypatch.setattr(ranks, "_FOR_MEMORY", 0.3)
    assert ranks.memory_of([1, 2]) == {2: "read"}
    released.set()


def test_a_page_that_the_main_process_has_rewritten_is_no_copy():
    before = Memory(private=0, anonymous=1 << 30, faults=0)
    assert Memory(1 << 20, 1 << 30, faults=999).copied_since(before) == 1 << 20
    assert Memory(1 << 20, 1 << 30, faults=0).copied_since(before) == 0


@pytest.mark.parametrize(
    "line, files, quota",
    [
        ("0::/pod/job", {"pod/cpu.max": "250000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 2.5),
        ("0::/seen/from/the/host", {"cpu.max": "50000 100000\n"}, 0.5),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400\n", "cpu/cpu.cfs_period_us": "100\n"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, None),
    ],
)
def test_a_quota_is_the_lowest_of_a_cgroups_and_those_above(
    tmp_path, monkeypatch, line, files, quota
):
    for name, text in {"7/cgroup": line, **files}.items():
        os.makedirs(str((tmp_path / name).parent), exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(processes, "PROC", str(tmp_path))
    monkeypatch.setattr(processes, "CGROUPS", str(tmp_path))
    assert measurements.cpu_quota(7) == (quota or float("inf"))
