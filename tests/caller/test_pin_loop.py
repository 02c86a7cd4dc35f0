"""Promise 7. Without a GPU, stand-ins replace the device calls, and the real thread runs."""

import os
import threading

import pytest
import torch
from support import (
    KILLED,
    PROMPT,
    RELEASE,
    all_gone,
    allow,
    allow_pinning,
    fix,
    indices,
    job,
    once_released,
    persistent,
    said,
    take,
    until,
    when,
    workers_of,
)

from torchfix._doctor import parts
from torchfix._doctor.harness import KILL
from torchfix._doctor.parts import Samples, loader, say

KEPT = []


def pinned(dataset, **options):
    allow_pinning()
    return loader(dataset, pin_memory=True, **options)


def announced(index):
    say("loaded")


@fix("pin_loop")
@job
def test_pytorch_23646_nothing_is_pinned_after_shutdown():
    def slow_pin(tensor, *args):
        say("pinning")
        parts.wait_for()
        return tensor

    batches = pinned(Samples(work=announced), num_workers=2)
    torch.Tensor.pin_memory = slow_pin
    batches = iter(batches)
    until(lambda: said("pinning") and said("loaded") == 4)
    once_released(batches, allow)
    del batches
    assert said("pinning") == 1


@job(TORCHFIX_GRACE_SECONDS="600")
def test_the_pin_thread_stops_before_the_workers_do():
    batches = iter(pinned(Samples(work=parts.blocked_in_native_code)))
    (thread,) = [value for value in vars(batches).values() if isinstance(value, threading.Thread)]
    workers = workers_of(batches)
    until(lambda: said("busy") == 2)
    when(lambda: not thread.is_alive(), lambda: [os.kill(w.pid, KILL) for w in workers])
    del batches


class Bulky(Samples):
    def __getitem__(self, index):
        return bytes(4 << 20), torch.zeros(1)  # far more than a pipe holds


@fix("pin_loop")
@job
def test_a_worker_killed_halfway_through_a_message_is_one_error():
    batches = iter(pinned(Bulky()))
    next(batches)
    with pytest.raises(RuntimeError, match=f"{KILLED}.*exited unexpectedly"):
        os.kill(workers_of(batches)[0].pid, KILL)
        for _ in batches:
            pass
    del batches
    all_gone(PROMPT)


@persistent
@fix("pin_loop", only_if=RELEASE == (1, 7))
@job
def test_pinned_persistent_workers_run_epochs_and_exit():
    KEPT.append(pinned(Samples(8), persistent_workers=True))
    assert indices(KEPT[0]) == indices(KEPT[0]) == list(range(8))
    assert take(iter(KEPT[0]), 2) == [0, 1]
