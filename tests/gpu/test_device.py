"""Pinned memory and CUDA tensors. `./dev gpu` runs these on a real device.

The ordinary suite runs each on the CPU, with fakes for the device calls. That checks the real pin
thread and these tests themselves, and nothing about CUDA.
"""

import gc
import signal
import threading
import weakref

import pytest
import torch
from support import (
    KILLED,
    LARGE,
    Calls,
    Large,
    all_gone,
    allow_pinning,
    ctrl_c,
    dies_at,
    freezes,
    index_of,
    indices,
    job,
    posix,
    print_no_events,
    results,
    said,
    skipping_errors,
    take,
    until,
)

from torchfix._doctor import experiments, parts
from torchfix._doctor.parts import loader, say

pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])


def use(device):
    if device == "cpu":
        allow_pinning()
    else:
        assert torch.cuda.is_available(), "this needs a GPU"


def pinned(device, dataset, **options):
    use(device)
    return loader(dataset, pin_memory=True, **options)


def doctors_script(device):
    use(device)
    experiments.pin_batches()


def test_the_doctors_experiment(launch, device):
    experiments.pinning(launch(doctors_script, device))


def train(device):
    for step, batch in enumerate(pinned(device, Large())):
        batch.to(device, non_blocking=True)
        if step == 20:
            say("ready")
            parts.wait_for_signal()


def test_ctrl_c_gives_one_traceback_and_leaves_no_process(launch, device):
    job = launch(train, device)
    job.wait_for("ready")
    job.signal_group(signal.SIGINT)
    job.finish_interrupted()


@job
def test_a_caught_ctrl_c_loses_no_batch(device):
    batches = iter(pinned(device, Large(40)))
    seen = take(batches, 10)
    ctrl_c()
    assert seen + indices(batches) == list(range(40))


@job
def test_break_ends_the_pin_thread_and_the_workers(device):
    batches = pinned(device, Large())
    for last in range(5):
        for batch in batches:
            assert batch.is_pinned()
            if index_of(batch) == last:
                break
        assert threading.active_count() == 1
    all_gone()


@job
def test_a_death_is_one_error_and_costs_only_its_batch(device):
    print_no_events()
    seen, (error,) = skipping_errors(pinned(device, Large(20, dies_at(7))))
    assert KILLED in error and seen == [index for index in range(20) if index != 7]


@job(TORCHFIX_RETRIES="1")
def test_a_replacement_starts_beside_the_pin_thread(device):
    print_no_events()
    batches = pinned(device, Large(40, dies_at(7, 22)))
    assert indices(batch.to(device) for batch in batches) == list(range(40))
    until(lambda: said("worker") == 4)


def varied(index):
    return torch.arange(LARGE, dtype=torch.float32) + index


@job
def test_copies_in_flight_are_not_changed_by_the_reuse_of_segments(device):
    """No copy is awaited, and each batch is dropped at once, so its segment is filled again."""
    dataset = Calls(400, varied)
    copies = [
        batch.to(device, non_blocking=True) for batch in pinned(device, dataset, batch_size=4)
    ]
    expected = loader(dataset, batch_size=4, num_workers=0)
    assert [copy.cpu().equal(batch) for copy, batch in zip(copies, expected)] == [True] * 100


class OnDevice(parts.Samples):
    def __init__(self, device):
        self.size, self.device = 16, device

    def __getitem__(self, index):
        return varied(index).to(self.device)


def load_on_device(device):
    def on_cpu(batch):
        assert batch.device.type == device
        return batch.cpu().clone()

    # A CUDA batch is its worker's memory, so none is kept beyond its turn.
    ours = list(map(on_cpu, loader(OnDevice(device), batch_size=2)))
    expected = loader(OnDevice("cpu"), batch_size=2, num_workers=0)
    assert [one.equal(other) for one, other in zip(ours, expected)] == [True] * 8


@pytest.mark.once
def test_spawned_workers_send_tensors_that_are_on_the_device(launch, device):
    launch(load_on_device, device, start_method="spawn").finish()


class Cycle:
    def __init__(self, tensor):
        self.cycle, self.tensor = self, tensor


@posix("fork")
@freezes
@job(start_method="fork")
def test_a_forked_worker_leaves_a_dead_tensor_alone(device):
    def survives_a_collection(index):
        gc.collect()
        return garbage() is not None

    gc.disable()
    garbage = weakref.ref(Cycle(torch.ones(1 << 20, device=device)))
    assert results(survives_a_collection, 2, num_workers=2) == [True, True]
