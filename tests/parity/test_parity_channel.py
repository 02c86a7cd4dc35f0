"""The channel carries all that stock torch's queues carry, with the same meaning."""

import collections
import hashlib
import multiprocessing.context
import multiprocessing.queues
import os
import pickle
import random
import signal
import socket
import sys
import time
from multiprocessing.reduction import ForkingPickler

import numpy
import pytest
import torch
from support import (
    DEFAULT_CONTEXT,
    LONG,
    OPTIONS,
    RELEASE,
    Calls,
    allow,
    allow_pinning,
    first,
    indices,
    large,
    parity,
    posix,
    resource,
    results,
    said,
    share_by_file,
    until,
)

from torchfix._doctor import parts
from torchfix._doctor.parts import Samples, loader, say

CASES = 12  # for each seed
Pair = collections.namedtuple("Pair", "left right")
with_context = pytest.mark.skipif(
    "multiprocessing_context" not in OPTIONS, reason="needs torch 1.2"
)


class Record:
    def __init__(self, fields):
        self.fields = fields


def tensor(rng):
    dtype = rng.choice([torch.uint8, torch.int64, torch.float32, torch.float64])
    shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 3))]
    return torch.full(shape, rng.randrange(100), dtype=dtype)


def views(rng):
    whole = torch.arange(24.0).view(4, 6) + rng.randrange(100)
    return [whole[1], whole, whole.t()[::2], whole, whole[2:, 3].expand(3, 2)]


def sparse(rng):
    parts.warnings.simplefilter("ignore")  # Only a forked worker has the program's filters.
    return torch.sparse_coo_tensor(torch.tensor([[0, 2]]), torch.ones(2) * rng.random(), (4,))


LEAVES = [
    *[tensor] * 4,
    views,
    lambda rng: tensor(rng).share_memory_(),
    lambda rng: [large(rng.randrange(100)) for _ in range(rng.choice([1, 1, 18]))],
    lambda rng: torch.empty(0, 3),
    lambda rng: torch.nn.Parameter(torch.ones(2) * rng.random()),
    lambda rng: numpy.arange(rng.choice([0, 5, 20000])),
    lambda rng: bytes([rng.randrange(256)]) * rng.choice([0, 900, 1000, 33000, 600000]),
    lambda rng: "é" * rng.randint(400, 520),  # about as long as the shortest frame
    lambda rng: rng.choice([None, True, 1.5, 2**70]),
    lambda rng: [tensor(rng).share_memory_() for _ in range(rng.choice([3, 20, 253, 254]))],
    *[sparse] * (RELEASE >= (2, 2)),  # some earlier ones cannot send those
]


def nested(rng, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice(LEAVES)(rng)
    items = [nested(rng, depth - 1) for _ in range(2)]
    shapes = [list, tuple, Record, lambda items: Pair(*items), lambda items: dict(enumerate(items))]
    return rng.choice(shapes)(items)


def describe(thing, seen):
    """Values and types, and also which parts are one object or share their memory."""
    if isinstance(thing, torch.Tensor):
        facts = [type(thing), thing.dtype, thing.shape, thing.requires_grad]
        if thing.is_sparse:
            return [*facts, thing.to_dense().tolist()]
        if thing.numel():
            start = thing.data_ptr() - thing.storage_offset() * thing.element_size()
            facts += [thing.stride(), seen.setdefault(start, len(seen))]
        return [*facts, thing.tolist(), seen.setdefault(id(thing), len(seen))]
    if isinstance(thing, (Record, dict)):
        return [type(thing), describe(list(getattr(thing, "__dict__", thing).values()), seen)]
    if isinstance(thing, (list, tuple)):
        return [type(thing), *(describe(item, seen) for item in thing)]
    return [type(thing), thing.tolist() if isinstance(thing, numpy.ndarray) else thing]


class Random(Samples):
    def __init__(self, case):
        self.case, self.size = case, 5

    def __getitem__(self, index):
        return nested(random.Random(self.case * 100 + index))


@posix("resource limits")
@parity(LONG)
@pytest.mark.parametrize("seed", range(2))
def test_random_batches(seed, can_share_by_file):
    parts.warnings.simplefilter("ignore")
    allow_pinning()
    os.mkdir("tmp")  # torch leaves files there, under random names.
    os.environ["TMPDIR"] = os.path.abspath("tmp")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20000), hard))
    for case in range(seed * CASES, (seed + 1) * CASES):
        rng = random.Random(case)
        options = {
            "num_workers": rng.randint(1, 2),
            "pin_memory": rng.random() < 0.2,
            "in_order": rng.random() < 0.7,
            "prefetch_factor": rng.randint(1, 3),
            "worker_init_fn": share_by_file if rng.random() < 0.2 and can_share_by_file else None,
        }
        options = {name: value for name, value in options.items() if name in OPTIONS}
        texts = [repr(describe(b, {})) for b in loader(Random(case), collate_fn=first, **options)]
        digests = [hashlib.sha1(text.encode()).hexdigest() for text in texts]
        say(case, digests if options.get("in_order", True) else sorted(digests))


class Counters(Samples):
    def __init__(self):
        self.size, self.counts = 4, torch.zeros(4).share_memory_()

    def __getitem__(self, index):
        return self.counts[index : index + 1], torch.zeros(1)


@parity
def test_a_tensor_that_the_program_shares_is_still_its_own():
    dataset = Counters()
    for count, _ in loader(dataset, collate_fn=first):
        count += 1
    say(dataset.counts.tolist())


@parity
def test_a_queue_of_the_programs_own_carries_a_tensor_and_the_exit_is_quiet():
    queue = torch.multiprocessing.Queue()
    queue.put(torch.ones(2))
    say(queue.get().tolist())


def doubled(index):
    return int(index) * 2


@parity
@pytest.mark.parametrize("kind", ["one storage", "one each"])
def test_tensors_as_indices(kind):
    numbers = list(torch.arange(600) if kind == "one storage" else map(torch.tensor, range(600)))
    options = {"batch_sampler": [numbers[:300], numbers[300:]], "collate_fn": sum}
    say(list(loader(Calls(600, doubled), **options)))


def pipe_that_says(index):
    reader, writer = multiprocessing.Pipe(duplex=False)
    writer.send(index)
    return reader


class Lazy:
    """Unpickles its tensor when it is asked to, and not as it arrives."""

    def __init__(self, index):
        self.value = [torch.tensor([index]), large(index)]

    def __getstate__(self):
        return {"value": bytes(ForkingPickler.dumps(self.value))}


@parity
def test_other_descriptors_and_those_that_are_detached_later():
    say([reader.recv() for reader in results(pipe_that_says, 3)])
    batches = iter(loader(Calls(3, Lazy), collate_fn=first, num_workers=1))
    kept = [next(batches), next(batches)]
    say([float(each.sum()) for batch in reversed(kept) for each in pickle.loads(batch.value)])


def function_for(index):
    return lambda: index


class Called(ForkingPickler):
    """As dill would, it sends what pickle cannot."""

    @classmethod
    def dumps(cls, message):
        is_function = type(message) is tuple and callable(message[1])
        return super().dumps((message[0], message[1]()) if is_function else message)


class OwnQueue(multiprocessing.queues.Queue):
    def put(self, message, *args, **kwargs):
        super().put(pickle.loads(Called.dumps(message)), *args, **kwargs)


class OwnContext(DEFAULT_CONTEXT):
    def Queue(self):
        return OwnQueue(ctx=self)


@parity(start_method="fork")
def test_a_pickler_of_the_programs_own():
    multiprocessing.queues._ForkingPickler = Called
    say(results(function_for, 3))


@with_context
@parity
def test_a_queue_of_the_programs_own():
    say(results(function_for, 3, multiprocessing_context=OwnContext()))


def bytes_of_1_mb(index):
    return bytes(1 << 20)


@posix("SIGPIPE")
@parity
def test_settings_for_the_programs_own_sockets():
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    socket.setdefaulttimeout(0.05)
    for number, batch in enumerate(loader(Calls(9, bytes_of_1_mb), collate_fn=first)):
        time.sleep(0.1)  # longer than that time-out, while workers wait to write
        say(len(batch))
        if number == 3:
            break


def forks_and_exits(index):
    parts.warnings.simplefilter("ignore", DeprecationWarning)
    pid = os.fork()
    if not pid:
        sys.exit()
    os.waitpid(pid, 0)
    return bytes(1 << 20)


@posix("fork")
@parity
def test_a_datasets_child_that_exits_through_the_workers_loop():
    batches = iter(loader(Calls(3, forks_and_exits), collate_fn=first, num_workers=1))
    time.sleep(0.3)  # so that a batch waits in the worker when the next child is forked
    say([len(batch) for batch in batches])


def parent_is_alive(index):
    time.sleep(0.05)
    return multiprocessing.parent_process().is_alive()


@pytest.mark.skipif(not hasattr(multiprocessing, "parent_process"), reason="needs Python 3.8")
@parity
def test_a_worker_sees_its_parent_alive():
    say(results(parent_is_alive, 2))


@parity
def test_a_monitor_can_look_at_the_queues_of_tasks():
    batches = iter(loader(Samples(8, waits)))
    until(lambda: said("busy") == 2)
    queues = getattr(batches, "_index_queues", None) or batches.index_queues
    until(lambda: not any(queue.empty() for queue in queues))
    say([(q.qsize(), q.empty(), isinstance(q, multiprocessing.queues.Queue)) for q in queues])
    allow()
    say(indices(batches))


@parity
def test_a_program_can_wait_for_a_batch_on_the_queues_pipe():
    batches = iter(loader(Samples(1, waits)))
    pipe = (getattr(batches, "_worker_result_queue", None) or batches.worker_result_queue)._reader
    say(pipe.poll(), pipe.poll(0.01))
    allow()
    say(pipe.poll(timeout=None), indices([next(batches)]), pipe.poll())


def waits(index):
    say("busy")
    parts.wait_for()


def first_waits(index):
    if not index:
        parts.wait_for()


@pytest.mark.skipif("in_order" not in OPTIONS, reason="needs torch 2.6")
@parity
def test_batches_out_of_order_come_as_they_arrived():
    batches = iter(loader(Samples(4, first_waits), in_order=False))
    until(lambda: batches._data_queue.qsize() == 2 and not batches._data_queue.empty())
    time.sleep(0.2)  # no event shows that stock's feeder thread has written the second one too
    allow()
    until(lambda: batches._data_queue.qsize() == 4)
    say(indices(batches))
