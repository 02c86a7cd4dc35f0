"""Code that builds on torch's private classes, on stock torch and with torchfix."""

import gc
import inspect
import signal
import textwrap
import types

import pytest
import torch
from support import (
    ITERATOR,
    MODULE,
    RELEASE,
    all_gone,
    allow_pinning,
    ctrl_c,
    indices,
    iterable,
    job,
    once_released,
    parity,
    persistent,
    queue_of,
    results,
    said,
    signal_main,
    take,
    until,
    workers_of,
)

import torchfix
from torchfix._doctor import parts
from torchfix._doctor.harness import Job
from torchfix._doctor.parts import Samples, loader, say


def alive(iterator):
    return [worker.is_alive() for worker in workers_of(iterator)]


class Merging(ITERATOR):
    def __next__(self):
        say("next")
        return super(type(self), self).__next__()

    def _shutdown_workers(self):
        say("before", alive(self))
        super()._shutdown_workers()
        say("after", alive(self))


def leave(batches, how):
    held = [batches.pop()]
    say(indices(held[0]) if how == "end" else take(held[0], 2))
    held.clear()
    say("left")


@parity
@pytest.mark.parametrize("how", ["end", "del"])
def test_a_subclasss_methods_run(how):
    leave([Merging(loader(Samples(4)))], how)


@job
def test_a_subclasss_shutdown_runs_when_the_collector_frees_it():  # old stock releases hang here
    batches = Merging(loader(Samples(4)))
    batches.itself = batches
    del batches
    gc.collect()
    assert said("after") == 1


@parity
@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("name", ["__next__", "_shutdown_workers", "__del__"])
def test_a_monkey_patch_of_the_class_runs(name, moment):
    if moment == "after":  # our own patches
        list(loader(Samples(1)))
    owner = ITERATOR.__mro__[RELEASE >= (1, 4) and name == "__next__"]
    original = getattr(owner, name)
    setattr(owner, name, lambda self: (say(name, alive(self)), original(self))[1])
    leave([iter(loader(Samples(4)))], "del")


@job(TORCHFIX_GRACE_SECONDS="600")
def test_a_ctrl_c_in_a_subclasss_finalizer_is_not_swallowed():
    batches = Merging(loader(Samples(work=parts.blocked)))
    until(lambda: said("busy") == 2)
    once_released(batches, signal_main, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        del batches
        say("went on")
    assert not said("went")


@job
def test_a_running_subclass_keeps_its_methods_and_the_fixes_after_disable():
    class Counting(ITERATOR):
        def _shutdown_workers(self):
            super()._shutdown_workers()
            say("merged")

    batches = Counting(loader(Samples(8)))
    seen = take(batches, 2)
    torchfix.disable()
    ctrl_c()
    assert seen + indices(batches) == list(range(8))
    assert said("merged") == 1
    all_gone()


_RESULTS = "self._worker_result_queue = "
_TARGET = "target=_utils.worker._worker_loop,"
CHANGES = {
    "named process": (_TARGET, _TARGET + " name='loader',"),
    "queue": (_RESULTS, "self.extra = multiprocessing_context.Queue(3); " + _RESULTS),
    "event": (_RESULTS, "self.extra = multiprocessing_context.Event(); " + _RESULTS),
    "process": (
        _RESULTS,
        "p = multiprocessing_context.Process(target=print, args=['hi']); p.start(); p.join(); "
        + _RESULTS,
    ),
    "keywords": (_TARGET, _TARGET + " kwargs={},"),
    "other arguments": (_TARGET, "target=lambda args: _utils.worker._worker_loop(*args),"),
}


@pytest.mark.skipif(RELEASE < (1, 3), reason="edits the source of torch 1.3 and later")
@parity(start_method="fork")
@pytest.mark.parametrize("change", CHANGES)
def test_a_torch_whose_constructor_has_changed(change):
    torchfix.disable()
    source = textwrap.dedent(inspect.getsource(ITERATOR))
    assert CHANGES[change][0] in source
    source = source.replace(*CHANGES[change], 1)
    if change == "other arguments":
        source = source.replace("w.daemon = True", "w.daemon, w._args = True, [w._args]", 1)
        source = source.replace("args=(", "args=(None, ) * 3 + (", 1)
        source = source.replace("[w._args]", "[w._args[3:]]", 1)
    exec(source, vars(MODULE))
    torchfix.enable()
    batches = iter(loader(Samples(4)))
    say([worker.name for worker in workers_of(batches)], indices(batches), alive(batches))
    if change == "queue":
        batches.extra.put("its own")
        say(batches.extra.get())
    if change == "event":
        say(batches.extra.is_set())


@persistent
@parity(start_method="fork")
def test_messages_that_a_subclass_has_made_up():
    original = MODULE._utils.worker._worker_loop

    def loop(kind, dataset, tasks, *args):
        def get(timeout):
            message = tasks.get(timeout=timeout)
            return get(timeout) if message in ("reload", (1,), (1, 2, 3)) else message

        original(kind, dataset, types.SimpleNamespace(get=get), *args)

    list(loader(Samples(1)))
    MODULE._utils.worker._worker_loop = loop
    batches = loader(Samples(4), persistent_workers=True)
    for _ in range(2):
        iterator = iter(batches)
        for message in ("reload", (1,), (1, 2, 3)):
            iterator._index_queues[0].put(message)
        say(indices(iterator))


@pytest.mark.skipif(RELEASE < (1, 2), reason="the loop has another name or protocol before 1.2")
@parity
def test_a_pin_loop_of_the_programs_own():
    def loop(source, sink, device_id, done, *args):
        while not done.is_set():
            number, batch = source.get()
            if number is not None:
                sink.put((number, batch + 100))

    allow_pinning()
    say(indices(loader(Samples(4), pin_memory=True)))
    MODULE._utils.pin_memory._pin_memory_loop = loop
    say(indices(loader(Samples(4), pin_memory=True, timeout=Job.patience)))


@iterable
@parity(start_method="fork")
def test_a_replaced_fetcher_gets_the_samplers_own_indices():
    MODULE._utils.fetch._MapDatasetFetcher.fetch = lambda self, batch: repr(batch)
    say(list(loader(Samples(4), batch_sampler=[torch.arange(2), (2, 3)])))


class Strict(Samples):
    def __getattr__(self, name):
        raise (KeyError if name == "__getitems__" and RELEASE < (1, 13) else AttributeError)(name)


@parity
def test_a_dataset_whose_getattr_raises_its_own_error():
    say(indices(loader(Strict(4), batch_size=2)))


@parity
def test_a_monitor_can_look_at_the_queue_of_results():
    batches = iter(loader(range(3), num_workers=1))
    queue = queue_of(batches)
    until(lambda: queue.qsize() == 2 and not queue.empty())
    next(batches)
    until(lambda: queue.qsize() == 2 and not queue.empty())
    say(indices(batches), queue.qsize(), queue.empty(), results(abs))


@parity
def test_a_profiler_can_read_each_methods_name_and_source():
    list(loader(range(2)))
    for name in ("__init__", "__next__", "_shutdown_workers", "__del__"):
        method = getattr(ITERATOR, name)
        say(method.__name__, method.__qualname__, method.__module__, inspect.signature(method))
        say(inspect.getsourcelines(method)[1])
