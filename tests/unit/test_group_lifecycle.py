"""The phases and transitions of one iterator's workers."""

import itertools

from torchfix._group.lifecycle import Lifecycle, Phase

TRANSITIONS = {
    "start": Lifecycle.start,
    "stop": Lifecycle.stop,
    "finish": Lifecycle.finish,
}
DIAGRAM = {
    Phase.STARTING: {"start": Phase.RUNNING, "stop": Phase.CANCELLED, "finish": Phase.STOPPED},
    Phase.RUNNING: {"stop": Phase.STOPPING, "finish": Phase.STOPPED},
    Phase.CANCELLED: {"start": Phase.STOPPING, "finish": Phase.STOPPED},
    Phase.STOPPING: {"finish": Phase.STOPPED},
    Phase.STOPPED: {},
}


def test_every_sequence_of_transitions_follows_the_diagram():
    for names in itertools.product(TRANSITIONS, repeat=4):
        lifecycle, phase = Lifecycle(), Phase.STARTING
        for name in names:
            TRANSITIONS[name](lifecycle)
            phase = DIAGRAM[phase].get(name, phase)
            assert lifecycle.phase is phase
            assert lifecycle.is_starting == (phase in (Phase.STARTING, Phase.CANCELLED))
            assert lifecycle.is_stop_requested == (phase not in (Phase.STARTING, Phase.RUNNING))


def test_a_repeated_stop_does_not_extend_the_grace(now):
    lifecycle = Lifecycle()
    assert lifecycle.since_stop(2000) < 0
    lifecycle.stop(frozenset([1]))
    now[0] += 4
    lifecycle.stop(frozenset([1, 2]))
    assert (lifecycle.since_stop(1005), lifecycle.busy_at_stop) == (5, {1})


def test_only_waits_after_a_sigterm_count_and_only_for_a_minute(now):
    lifecycle = Lifecycle()
    lifecycle.hear_sigterm()
    assert lifecycle.counts_since_sigterm(900, 1001) and lifecycle.counts_since_sigterm(1059, 1100)
    assert not lifecycle.counts_since_sigterm(900, 999)
    assert not lifecycle.counts_since_sigterm(1061, 1062)


def test_the_first_error_stands():
    lifecycle = Lifecycle()
    lifecycle.fail("cause")
    lifecycle.fail("effect")
    assert lifecycle.error == "cause"


def test_late_news_of_a_ctrl_c_does_not_interrupt_a_resumed_loader(now):
    lifecycle = Lifecycle()
    lifecycle.interrupt()
    lifecycle.resume()
    lifecycle.hear_ctrl_c()
    assert not lifecycle.is_interrupted
    now[0] += 1
    lifecycle.hear_ctrl_c()
    assert lifecycle.is_interrupted
