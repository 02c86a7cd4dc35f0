"""A file that was opened before the fork."""

import os
import struct
import zipfile

import pytest
import torch
from support import (
    Iterable,
    dies_at,
    fcntl,
    first,
    fix,
    iterable,
    job,
    linux,
    parity,
    print_no_events,
    results,
    said,
    until,
)

from torchfix._doctor.parts import Samples, loader, say

pytestmark = [linux("/proc")]
FORK = {"start_method": "fork"}
RECORD = struct.Struct("q")


def records(count, buffering=0):
    with open("records", "wb") as file:
        file.write(b"".join(map(RECORD.pack, range(count))))
    return open("records", "rb", buffering)


def read(file):
    return RECORD.unpack(file.read(RECORD.size))[0]


class Seeking(Samples):
    def __getitem__(self, index):
        self.file.seek(index * RECORD.size)
        say("sought")
        until(lambda: said("sought") >= 2)  # Each worker has moved before either reads.
        return read(self.file)


@fix("file_positions")
@job(**FORK)
@pytest.mark.parametrize("is_removed", [False, True])
def test_one_workers_seek_does_not_move_anothers_read(is_removed):
    dataset = Seeking(2)
    dataset.file = records(3)
    if is_removed:
        os.remove("records")
    assert list(loader(dataset, collate_fn=first)) == [0, 1]
    assert dataset.file.tell() == 0


@fix("file_positions")
@job(**FORK, TORCHFIX_RETRIES="1")
def test_a_buffered_file_goes_on_from_its_buffer_in_each_epoch_and_in_a_new_worker():
    print_no_events()
    file = records(64, buffering=32)
    assert read(file) == 0

    def load(index):
        dies_at(1)(index)
        file.seek(index * RECORD.size)  # Within the buffer, this makes no system call.
        return [read(file) for _ in range(20)], os.get_inheritable(file.fileno())

    expected = [(list(range(index, index + 20)), False) for index in range(4)]
    assert [results(load, 4, num_workers=2) for _ in range(2)] == [expected] * 2


class Members(Iterable):
    def __iter__(self):
        os.lseek(self.archive.fp.fileno(), 1, os.SEEK_SET)
        yield 0


@iterable
@fix("file_positions")
@job(**FORK)
def test_a_streams_zip_archive_is_not_shared_either():
    zipfile.ZipFile("samples.ZIP", "w").close()
    dataset = Members()
    dataset.archive = zipfile.ZipFile("samples.ZIP")
    position = os.lseek(dataset.archive.fp.fileno(), 0, os.SEEK_CUR)
    assert len(list(loader(dataset, num_workers=1))) == 1
    assert os.lseek(dataset.archive.fp.fileno(), 0, os.SEEK_CUR) == position != 1


class InTurn(Samples):
    def __getitem__(self, index):
        self.index = read(self.file)
        return self.index


class Streamed(Iterable):
    def __iter__(self):
        return (read(self.file) for _ in range(3))


@parity(**FORK)
@pytest.mark.parametrize("kind", [pytest.param("stream", marks=iterable), "map", "wrapped"])
def test_workers_that_split_a_file_by_its_position(kind):
    dataset = Streamed() if kind == "stream" else InTurn(6)
    dataset.file = records(6)
    if kind == "wrapped":
        dataset = torch.utils.data.Subset(torch.utils.data.ConcatDataset([dataset]), range(6))
    say(sorted(loader(dataset, collate_fn=first)))


@parity(**FORK)
def test_one_worker_goes_on_where_the_last_epoch_has_stopped():
    file = records(4)
    say([results(lambda index: read(file), 2) for _ in range(2)])


@parity(**FORK)
def test_workers_that_write_to_one_file():
    with open("log", "w+b", 0) as log:
        results(lambda index: log.write(b"x"), 4, num_workers=2)
        say(log.tell())


@parity(**FORK)
def test_a_worker_takes_the_lock_that_the_program_holds():
    file = records(1)

    def lock(index):
        return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    say(lock(0), results(lock, 2, num_workers=2))
