"""The texts of stall reports and of dead workers' errors."""

import signal

import pytest

from torchfix._channel.status import State
from torchfix._reports import texts
from torchfix._reports.facts import Outstanding, Worker
from torchfix._reports.texts import Death, Evidence

STACK = (("data.py", 3, "__getitem__"),)
SIGKILL, SIGBUS = (getattr(signal, name, 0) for name in ("SIGKILL", "SIGBUS"))
LOADING = Worker(1, 101, State.LOADING, 5, 1, [10, 11], system_state="S", stack=STACK)
OWED = [Outstanding(4, 0, [8, 9]), Outstanding(5, 1, [10, 11])]


def idle(number):
    return Worker(number, 100 + number, State.IDLE, system_state="S")


def describe(*workers, method="fork"):
    return texts.stall_report(workers, OWED, False, method, "LIMIT").lines


def test_a_stall_names_the_busy_worker_first_and_groups_the_others():
    assert describe(idle(0), LOADING, idle(2), idle(3)) == [
        "  Worker 1 (pid 101) has not delivered batch 5, of sample indices [10, 11]. "
        "It is loading sample 11 of batch 5.",
        "  Worker 1 (pid 101) is asleep:",
        '    File "data.py", line 3, in __getitem__',
        "  Workers 0, 2-3 are idle.",
        "  If loading is just this slow, raise LIMIT.",
    ]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_lock_is_blamed_on_fork_only_under_fork(method):
    lines = describe(LOADING._replace(is_deadlocked=True), method=method)
    assert ("TORCHFIX_START_METHOD=spawn" in lines[-1]) == (method == "fork")


def test_a_worker_in_a_debugger_is_no_stall():
    assert describe(LOADING._replace(system_state="t")) == []


def test_a_report_on_many_workers_stays_short():
    workers = [LOADING._replace(number=n, stack=(("data.py", n, "f"),)) for n in range(64)]
    lines = describe(*workers)
    assert len(lines) == 11 and lines[-2] == "  Workers 4-63 are elsewhere."


@pytest.mark.parametrize(
    "changes, text",
    [
        ({"position": -1}, "batch 5, of sample indices [10, 11]"),
        ({"position": -1, "indices": ["key"]}, "sample 'key' of batch 5"),
        ({"indices": [None, None]}, "batch 5"),
    ],
)
def test_what_a_worker_has_in_hand(changes, text):
    assert LOADING._replace(**changes).in_hand == text


def test_what_a_worker_that_has_not_stopped_is_doing():
    states = (State.LOADING, State.INITIALIZING, State.DONE)
    assert [
        texts.stopping_line(LOADING._replace(state=state)).partition(": ")[2] for state in states
    ] == [
        "loading sample 11 of batch 5.",
        "in its set-up.",
        "in its clean-up or its exit hooks.",
    ]


@pytest.mark.parametrize(
    "facts, how",
    [
        *(
            pytest.param(facts, "is killed by signal: Killed", marks=pytest.mark.posix("SIGKILL"))
            for facts in (Death(7, -SIGKILL), Death(7, 0, order=SIGKILL))
        ),
        (Death(7, -signal.SIGTERM), "is killed by signal: Terminated"),
        (Death(7, 0, order=signal.SIGTERM), "is killed by signal: Terminated"),
        (Death(7, 0xC0000005), "exited unexpectedly with exit code 3221225477 (0xC0000005)"),
        (Death(7, 3), "exited unexpectedly with exit code 3"),
        (Death(7, None), "exited unexpectedly, and something else took its exit status"),
    ],
)
def test_a_death_has_both_of_torchs_texts(facts, how):
    text = texts.death_headline(facts)
    assert text.startswith(f"DataLoader worker (pid 7) {how}")
    assert text.endswith(". DataLoader worker (pid(s) 7) exited unexpectedly")


@pytest.mark.posix("SIGKILL and SIGBUS")
@pytest.mark.parametrize(
    "code, state, evidence, cause",
    [
        (-SIGKILL, State.LOADING, Evidence(oom_kills=(0, 1)), "cause: out of memory"),
        (-SIGKILL, State.LOADING, Evidence(oom_kills=(1, 1)), "another process"),
        (-SIGKILL, State.LOADING, Evidence(), "cannot be read here"),
        (-SIGBUS, State.LOADING, Evidence(shared_memory=(64, 60, 4)), "--shm-size"),
        (-SIGBUS, State.LOADING, Evidence(shared_memory=(9e9, 0, 9e9)), "a mapped file"),
        (-signal.SIGSEGV, State.LOADING, Evidence(dump="Fatal Python error"), "native code"),
        (1, State.STARTING, Evidence("spawn", True), "spawn (see TORCHFIX_START_METHOD)"),
    ],
)
def test_the_likely_cause_of_a_death(code, state, evidence, cause):
    assert cause in texts.explain_death(Death(7, code), LOADING._replace(state=state), evidence)[1]


@pytest.mark.posix("SIGKILL and SIGBUS")
def test_a_killed_workers_error_tells_memory_from_dev_shm():
    def cause(signum, **evidence):
        return texts.explain_death(Death(7, -signum), LOADING, Evidence(**evidence))[1]

    assert "a larger /dev/shm will not help" in cause(SIGKILL, oom_kills=(0, 1))
    small, large = (64, 60, 4), (9e9, 0, 9e9)
    assert "Batches do not" not in cause(SIGBUS, shared_memory=small)
    assert "Batches do not" in cause(SIGBUS, shared_memory=small, batches_need_mount=False)
    assert "batch" not in cause(SIGBUS, shared_memory=large, batches_need_mount=False)


@pytest.mark.posix("SIGKILL")
@pytest.mark.parametrize(
    "others, text, names_copies",
    [
        ([(900, 700), (1100, 900)], "about 1,000 MiB of private memory. Of that, 800 MiB", True),
        ([(1000, 100)], "about 1,000 MiB of private memory.", False),
        ([(15, 12)], "about 15 MiB of private memory.", False),
        ([], "No other worker is left to measure.", False),
    ],
)
def test_copy_on_read_is_named_only_where_it_explains_the_memory(others, text, names_copies):
    sizes = [(private << 20, copied << 20) for private, copied in others]
    last = texts.explain_death(
        Death(7, -SIGKILL), LOADING, Evidence(oom_kills=(0, 1), others=sizes)
    )[-1]
    assert text in last and ("copy-on-read" in last) == names_copies


def test_no_cause_is_made_up():
    lines = texts.explain_death(Death(7, 1), LOADING, Evidence())
    assert lines == ["worker 1 was loading sample 11 of batch 5."]
