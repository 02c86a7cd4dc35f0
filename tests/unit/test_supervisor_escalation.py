"""How long workers get to stop, and what they are sent when."""

import signal
from types import SimpleNamespace

import pytest

from torchfix._base import processes
from torchfix._channel.status import Order, State
from torchfix._group.group import Loss
from torchfix._group.lifecycle import Lifecycle
from torchfix._supervisor import escalation
from torchfix._supervisor.escalation import Escalation

ENDLESS = float("inf")


@pytest.mark.parametrize(
    "stock_gives, setting, stall, event, expected",
    [
        (15, None, 300, None, 15),
        (ENDLESS, None, 300, None, 300),
        (ENDLESS, None, 1, None, 15),
        (ENDLESS, None, 0, None, ENDLESS),
        (ENDLESS, 2, 300, None, 2),
        (15, None, 300, Lifecycle.exit, 5),
        (15, 60, 300, Lifecycle.exit, 60),
        (15, None, 300, Lifecycle.hear_sigterm, 5),
        (15, 60, 300, Lifecycle.preempt, 0),
    ],
)
def test_the_grace_of_three_busy_workers(stock_gives, setting, stall, event, expected):
    lifecycle, layout = Lifecycle(), SimpleNamespace(stop_seconds={3: stock_gives}.get)
    lifecycle.stop(frozenset([0, 1, 5]))
    if event:
        event(lifecycle)
    config = SimpleNamespace(layout=layout, grace=setting, stall=stall)
    assert Escalation(SimpleNamespace(config=config, lifecycle=lifecycle))._grace() == expected


@pytest.fixture
def story(new_group, now, events, monkeypatch):
    """Stop one worker that never exits. Gives the time at which each thing first happens to it.

    `states` says from which time on the worker is in which state.
    """

    def story(states, request, kernel_state="S", has_our_handler=True):
        group, found, start = new_group(1), {}, now[0]
        (worker,), stages = group.workers, Escalation(group)

        def note(what):
            found.setdefault(what, now[0] - start)

        names = {signal.SIGTERM: "SIGTERM", processes.KILL: "kill"}
        monkeypatch.setattr(processes, "send", lambda pid, signum: note(names[signum]))
        monkeypatch.setattr(processes, "kill_trees", lambda pids: note("kill children"))
        monkeypatch.setattr(processes, "state", lambda pid: kernel_state)
        monkeypatch.setattr(escalation, "wake_worker", lambda worker: None)
        worker.status.state, worker.status.follows = states[0], has_our_handler << signal.SIGTERM
        request(group)
        while worker.is_live:
            worker.status.state = states.get(now[0] - start, worker.status.state)
            stages.advance([worker], now[0])
            if worker.status.order < 0:
                note("unwind" if worker.status.order == Order.UNWIND else "terminate")
            now[0] += 0.125
        return found

    return story


def leave(group):
    group.request_stop()


def ctrl_c(group):
    group.request_stop(hurry=True)


def test_after_break_a_busy_worker_has_its_grace_and_keeps_its_children(story):
    assert story({0: State.LOADING}, leave) == {"terminate": 5, "kill": 5.25}


def test_exit_hooks_get_two_seconds_more(story):
    assert story({0: State.LOADING, 1: State.DONE}, leave) == {"terminate": 7, "kill": 7.25}


@pytest.mark.posix("a SIGTERM that is not a kill")
def test_a_datasets_own_sigterm_handler_gets_that_signal_and_two_seconds(story):
    found = story({0: State.LOADING}, leave, has_our_handler=False)
    assert found == {"terminate": 5, "SIGTERM": 5, "kill": 7}


@pytest.mark.parametrize(
    "states, kernel_state, killed",
    [
        ({0: State.LOADING}, "S", 0.25),
        ({0: State.LOADING}, "R", 1),
        ({0: State.IMPORTING}, "R", 0.125),
        ({0: State.LOADING, 0.125: State.LEAVING}, "S", 2),
        ({0: State.LOADING, 0.125: State.LEAVING, 1.5: State.DONE}, "S", 3.5),
    ],
)
def test_after_ctrl_c_each_step_has_its_own_limit(story, states, kernel_state, killed):
    found = story(states, ctrl_c, kernel_state)
    assert found == {"unwind": 0, "kill children": killed, "kill": killed}


def test_a_second_ctrl_c_leaves_no_time_to_clean_up(story):
    found = story({0: State.LEAVING}, lambda group: (group.lifecycle.abort(), leave(group)))
    assert found["kill"] == 0.125


def test_a_worker_that_has_timed_out_is_never_unwound(story):
    found = story({0: State.LOADING}, lambda group: group.workers[0].end_as_stuck(Loss(0, "", "")))
    assert found == {"kill children": 0}


def test_nobody_waits_for_a_worker_that_outlives_its_kill(story, now, events):
    start = now[0]
    story({0: State.LOADING}, ctrl_c)
    assert 5.25 < now[0] - start <= 5.5
    assert [event for event, _ in events] == ["worker_kill"]
