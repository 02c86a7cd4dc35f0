"""When a stall is reported."""

import pytest

from torchfix._base import clock
from torchfix._group.group import Call
from torchfix._supervisor.supervisor import StallClock


@pytest.fixture
def reports(monkeypatch):
    """The wait that each report states, when the supervisor looks at these times."""

    def reports(times, threshold=8, paused=(), new_calls=(), deadlocked=()):
        now, found = [0], []
        monkeypatch.setattr(clock, "now", lambda: now[0])
        call = Call()
        stall_clock = StallClock(
            threshold, lambda _: now[0] in paused, lambda: now[0] in deadlocked
        )
        for now[0] in times:
            call = Call() if now[0] in new_calls else call
            stall_clock.look(call, lambda call, waited: found.append((now[0], waited)))
        return found

    return reports


def test_at_the_threshold_and_each_time_that_the_wait_has_doubled(reports):
    assert reports(range(40)) == [(8, 8), (16, 16), (32, 32)]


@pytest.mark.parametrize("first_look", [1, 7, 30])
def test_the_default_threshold_is_kept_whenever_the_supervisor_first_looks(reports, first_look):
    assert reports(range(first_look, 400), threshold=300) == [(300, 300)]


@pytest.mark.parametrize("since, found", [(0, 4), (50, 52)])
def test_a_deadlock_is_reported_at_once_and_then_as_any_stall(reports, since, found):
    times = reports(range(700), threshold=300, deadlocked=range(since, 700))
    assert times == [(found, found), (300, 300), (600, 600)]


def test_never_with_a_threshold_of_zero(reports):
    assert reports(range(40), threshold=0, deadlocked=range(40)) == []


def test_each_call_starts_from_zero(reports):
    assert reports(range(22), new_calls=(6, 12)) == [(20, 8)]


def test_time_in_a_debugger_does_not_count(reports):
    assert reports(range(20), paused=range(3, 13)) == [(18, 8)]


def test_time_for_which_the_whole_job_was_stopped_does_not_count(reports):
    assert reports([*range(4), *range(500, 510)]) == [(505, 8)]
