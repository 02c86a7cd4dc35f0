"""Whose a worker's signal is. Each test plays both the worker's handlers and the main process's."""

from types import SimpleNamespace

import pytest

from torchfix._base import system
from torchfix._channel.status import ASKING, State, Whose
from torchfix._group import received
from torchfix._supervisor.signal_reports import WINDOW, SignalReports

TERM = int(system.TERM)


class Scene:
    def __init__(self, group, now, monkeypatch):
        self.group, self.worker, self._now = group, group.workers[0], now
        self.record, self.orders = {}, []
        monkeypatch.setattr(received, "read", lambda: dict(self.record))
        monkeypatch.setattr(received, "could_miss", lambda signum: False)
        self.worker.status.follows = self.worker.status.dies_of = 1 << TERM
        self.begin()

    def begin(self):
        escalation = SimpleNamespace(order=lambda worker, order: self.orders.append(order))
        self._reports = SignalReports(self.group, escalation)

    def main_gets(self):
        self.record[TERM] = self._now[0]
        self.wait(0)

    def worker_gets(self, runs_python=True):
        for report in (TERM, TERM | ASKING)[: 1 + runs_python]:
            self.worker.status.asked += report != TERM
            self.worker.far_control.send(bytes([report]))
            assert system.readable([self.worker.control], 30) and self._reports.read(self.worker)
        self.wait(0)

    def wait(self, seconds):
        self._now[0] += seconds
        self._reports.judge()

    @property
    def verdict(self):
        status = self.worker.status
        return status.verdict(TERM) if status.answered == status.asked else "none yet"


@pytest.fixture
def scene(new_group, now, monkeypatch):
    return Scene(new_group(1), now, monkeypatch)


@pytest.mark.parametrize("steps", [("main_gets", "worker_gets"), ("worker_gets", "main_gets")])
def test_it_is_the_jobs_if_both_get_it_in_either_order(scene, now, steps):
    getattr(scene, steps[0])()
    scene.wait(0.9 * WINDOW)
    getattr(scene, steps[1])()
    assert scene.verdict == Whose.JOB and scene.group.lifecycle.follows_sigterm(now[0])


def test_a_worker_alone_waits_out_the_window_and_then_has_it_to_itself(scene, now):
    scene.worker_gets()
    scene.wait(0.9 * WINDOW)
    assert scene.verdict == "none yet"
    scene.wait(0.2 * WINDOW)
    assert scene.verdict == Whose.WORKER and not scene.orders
    assert not scene.group.lifecycle.follows_sigterm(now[0])


@pytest.mark.parametrize("state, whose", [(State.IDLE, Whose.WORKER), (State.STARTING, Whose.JOB)])
def test_an_old_signal_counts_only_for_a_worker_that_could_not_take_it(scene, state, whose):
    scene.worker.status.state = state
    scene.main_gets()
    scene.wait(10)
    scene.worker_gets()
    scene.wait(2 * WINDOW)
    assert scene.verdict == whose


def test_what_came_before_the_loader_does_not_count(scene, now):
    scene.record[TERM] = now[0]
    scene.begin()
    scene.worker_gets()
    scene.wait(2 * WINDOW)
    assert scene.verdict == Whose.WORKER


def test_a_main_process_that_could_have_missed_it_says_so_at_once(scene, monkeypatch):
    monkeypatch.setattr(received, "could_miss", lambda signum: True)
    scene.worker_gets()
    assert scene.verdict == Whose.UNKNOWN


@pytest.mark.parametrize("has_our_handler", [True, False])
def test_a_worker_in_native_code_is_made_to_die_of_its_own_signal(scene, has_our_handler):
    scene.worker.status.follows = has_our_handler << TERM
    scene.worker_gets(runs_python=False)
    scene.wait(2 * WINDOW)
    assert scene.orders == [TERM] * has_our_handler
