"""When a deferred handler runs. The signals are real, and this process sends them to itself."""

import os
import signal
import time

import pytest

from torchfix._base import frames
from torchfix._group.deferral import deferral

pytestmark = pytest.mark.posix("signals that a process can send to itself")
OWNER = object()


class Stop(Exception):
    pass


def send(signum=None):
    os.kill(os.getpid(), signum or signal.SIGUSR1)


@pytest.fixture
def log(monkeypatch):
    """The handler of SIGUSR1 adds to this, and that of SIGUSR2 raises."""

    def stop(signum, frame):
        raise Stop

    log, signums = [], (signal.SIGUSR1, signal.SIGUSR2)
    before = list(map(signal.signal, signums, (lambda *_: log.append("handler"), stop)))
    # With this much time, no handler is forced because the machine is busy.
    monkeypatch.setattr("torchfix._group.deferral.MAX_DELAY", 600)
    yield log
    list(map(signal.signal, signums, before))


def test_a_handler_waits_for_the_end_of_the_call_and_is_then_the_programs_again(log):
    handler = signal.getsignal(signal.SIGUSR1)
    deferral.run(OWNER, lambda: (send(), send(), log.append("bookkeeping")))
    assert log == ["bookkeeping", "handler"]  # Two signals merge, as they can in the kernel.
    assert signal.getsignal(signal.SIGUSR1) is handler
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL


def test_at_a_safe_point_it_runs_at_once_and_so_does_one_that_is_pending(log):
    def call():
        send()
        log.append("bookkeeping")
        deferral.wait(OWNER, lambda: (log.append("wait"), send(), log.append("more")))

    deferral.run(OWNER, call)
    assert log == ["bookkeeping", "handler", "wait", "handler", "more"]


def test_the_wait_of_a_loader_inside_anothers_sampler_is_not_safe(log):
    def inner():
        deferral.wait("inner", send)
        log.append("inner")

    deferral.run(OWNER, lambda: (deferral.run("inner", inner), log.append("outer")))
    assert log == ["inner", "outer", "handler"]


def test_each_pending_handler_runs_although_one_raises(log):
    with pytest.raises(Stop):
        deferral.run(OWNER, lambda: (send(signal.SIGUSR2), send()))
    assert log == ["handler"]


def test_a_sampler_with_a_try_gets_the_exception_at_once(log):
    def sampler():
        try:
            send(signal.SIGUSR2)
            log.append("not interrupted")
        except Stop as error:
            return deferral.was_forced(error)

    assert deferral.run(OWNER, sampler) is True and not log


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_call_that_blocks_is_interrupted_and_only_outside_a_wait_is_that_forced(
    log, monkeypatch, is_safe
):
    def block():
        send(signal.SIGUSR2)
        time.sleep(60)

    def call():
        with pytest.raises(Stop) as caught:
            deferral.wait(OWNER, block) if is_safe else block()
        return deferral.was_forced(caught.value)

    monkeypatch.setattr("torchfix._group.deferral.MAX_DELAY", 0.01)
    monkeypatch.setattr(frames, "may_catch", lambda *_: False)  # That `with` is not a sampler's.
    assert deferral.run(OWNER, call) is not is_safe


def test_a_handler_that_sets_another_keeps_it(log):
    signal.signal(signal.SIGUSR1, lambda *_: signal.signal(signal.SIGUSR1, signal.SIG_IGN))
    deferral.run(OWNER, lambda: deferral.wait(OWNER, send))
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_IGN


def test_an_exception_from_a_finalizer_is_raised_after_it():
    class Dropped:
        def __del__(self):
            deferral.raise_soon(Stop())

    with pytest.raises(Stop):
        Dropped()
        time.sleep(60)
    assert signal.getsignal(signal.SIGURG) == signal.SIG_DFL
