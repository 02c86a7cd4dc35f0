"""Messages and descriptors over a socket pair inside this process."""

import gc
import os
import pickle
import socket
import sys
import threading

import pytest

from torchfix._base import stdlib, system
from torchfix._channel import pickling, transport
from torchfix._channel.pickling import Failure
from torchfix._channel.transport import Packet, Receiver, Sender
from torchfix._contract import Transfer


@pytest.fixture
def ends():
    near, far = transport.socket_pair()
    with near, far:
        yield near, Receiver(far)


def read(receiver):
    while system.readable([receiver.end], 30):
        packet = receiver.read()
        if packet is not None:
            return packet
    raise AssertionError("nothing came")


def test_a_pickle_in_a_reference_cycle_is_freed_quietly(monkeypatch):
    lost = []
    monkeypatch.setattr(sys, "unraisablehook", lost.append, raising=False)
    cycle = [stdlib.dumps("batch")]
    cycle.append(cycle)
    assert stdlib.loads(cycle[0]) == "batch"
    del cycle
    gc.collect()
    assert not lost


def test_messages_of_any_length_arrive_whole_and_in_order(ends):
    end, receiver = ends
    sizes = [0, *range(transport.SHORTEST - 80, transport.SHORTEST), 1 << 15, 3 << 20]
    messages = [(number, os.urandom(size)) for number, size in enumerate(sizes)]
    sender = Sender(Transfer(), 2, "in a test", end)
    for message in messages:
        sender.send(sender.pack(message[0], message))
    packets = [read(receiver) for _ in messages]
    assert [packet.batch for packet in packets] == list(range(len(sizes)))
    assert list(map(receiver.unpickle, packets)) == messages
    assert sender.close(30)


@pytest.mark.parametrize("size", [10, 5000])
def test_a_frame_may_be_cut_at_any_byte(ends, size):
    end, receiver = ends
    whole = b"".join(Packet(transport.MESSAGE, 3, b"x" * size, None).frame())
    for byte in whole[:-1]:
        end.send(bytes([byte]))
        assert receiver.read() is None and receiver.is_under_way
    end.send(whole[-1:])
    assert bytes(receiver.read().data) == b"x" * size and not receiver.is_under_way


def test_half_a_message_and_a_hang_up_is_the_end_of_the_file(ends):
    end, receiver = ends
    end.send(b"half")
    end.shutdown(socket.SHUT_WR)
    with pytest.raises(EOFError):
        read(receiver)


@pytest.mark.linux("descriptors in messages")
@pytest.mark.parametrize("count", [1, transport.MOST_DESCRIPTORS + 1])
def test_descriptors_come_with_their_message(ends, tmp_path, count):
    (end, receiver), collector = ends, pickling.Collector()
    references = []
    for number in range(count):
        (tmp_path / str(number)).write_text(str(number))
        with open(str(tmp_path / str(number))) as file:
            references.append(collector.add(file.fileno()))
    packet = Packet(transport.MESSAGE, 0, pickle.dumps(references), collector.found)
    writer = threading.Thread(target=transport.write, args=(end, packet, 2))
    writer.start()
    for number, reference in enumerate(receiver.unpickle(read(receiver))):
        with open(reference.detach()) as file:
            assert file.read() == str(number)
    writer.join()
    receiver.close()
    assert number == count - 1 and not pickling.arrived


def test_what_cannot_be_pickled_arrives_as_that_batchs_error(ends):
    end, receiver = ends
    sender = Sender(Transfer(), 2, "in a test", end)
    with pytest.raises(TypeError) as caught:
        sender.pack(4, (4, threading.Lock()))
    sender.send(sender.pack_failure(4, caught.value))
    failure = receiver.unpickle(read(receiver))
    assert (type(failure), failure.batch, type(failure.error)) == (Failure, 4, TypeError)
    assert str(failure.error).startswith("Caught TypeError in a test.")
