"""Write a packet. A write blocks in the kernel, so it goes on while a sample holds the GIL.

Linux limits the descriptors that one *user* has in flight, over all processes, to the sender's
limit on open files. Beyond that it refuses everyone's, stock torch's too. So a packet with many
stays in its sender until the receiver wants it. Padding that overfills the socket goes first, which
makes the sender wait until the receiver reads, with no request and no reply.
"""

import errno
import select
import socket
import sys
from array import array
from typing import List, Optional, Sequence, Tuple

from . import framing
from .framing import MOST_BYTES, MOST_DESCRIPTORS, Bytes, Packet

# The descriptors that a process's first loader may have in flight. Its nth gets an nth of that. So
# eight ranks with three loaders each leave over half of the usual limit, which is 1,024.
_IN_FLIGHT = 32
_SMALL = 1 << 20
_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))  # The program may have SIGPIPE at its default.
_FLAGS_FOR_NOW = _FLAGS | framing.DO_NOT_WAIT


def allowance(prefetched: int, loaders: int) -> int:
    """How many descriptors a packet can have and not wait, with that many packets on their way."""
    return min(MOST_DESCRIPTORS, _IN_FLIGHT // loaders // prefetched)


def write_now(end: socket.socket, packet: Packet, allowed: int) -> Optional[List[Bytes]]:
    """Begin to send a packet, if that needs no wait. Gives the parts that are left over."""
    numbers = packet.descriptors.numbers if packet.descriptors else []
    if len(numbers) > allowed or sys.platform != "linux":  # Others would wait all the same.
        return None
    parts = packet.frame()
    try:
        return _after(parts, end.sendmsg(parts, _rights(numbers), _FLAGS_FOR_NOW))
    except OSError:
        return None  # `write` deals with each cause.


def write(end: socket.socket, packet: Packet, allowed: int) -> None:
    numbers = packet.descriptors.numbers if packet.descriptors else []
    is_awaited = len(numbers) > allowed
    if is_awaited:
        _await_reader(end)
    while True:
        is_last = len(numbers) <= MOST_DESCRIPTORS
        part = packet if is_last else Packet(framing.DESCRIPTORS, framing.NO_BATCH, b"", None)
        try:
            write_parts(end, part.frame(), numbers[:MOST_DESCRIPTORS])
        except OSError as error:
            # Others have used up the limit. They may have given some back when the reader comes.
            if error.errno != errno.ETOOMANYREFS or is_awaited:
                raise
            return write(end, packet, -1)
        if is_last:
            return
        numbers = numbers[MOST_DESCRIPTORS:]


def _after(parts: List[Bytes], sent: int) -> List[Bytes]:
    for number, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[number + 1 :]]
        sent -= len(part)
    return []


def write_parts(end: socket.socket, parts: List[Bytes], numbers: Sequence[int] = ()) -> None:
    if not framing.HAS_DESCRIPTORS:
        # Small parts go in one call. Joining large ones would take their memory twice.
        for part in parts if sum(map(len, parts)) > _SMALL else [b"".join(parts)]:
            for start in range(0, len(part), MOST_BYTES):
                end.sendall(memoryview(part)[start : start + MOST_BYTES], _FLAGS)
        return
    while parts:
        some = parts
        if sum(map(len, parts)) > MOST_BYTES:
            some = [memoryview(parts[0])[:MOST_BYTES]]
        parts, numbers = _after(parts, _send(end, some, numbers)), ()


def _send(end: socket.socket, parts: List[Bytes], numbers: Sequence[int]) -> int:
    """gVisor drops the descriptors of a call that finds the socket full and waits, so a call with
    descriptors never waits."""
    while True:
        try:
            return end.sendmsg(parts, _rights(numbers), _FLAGS_FOR_NOW if numbers else _FLAGS)
        except BlockingIOError:
            room = select.poll()
            room.register(end, select.POLLOUT)
            room.poll()


def _rights(numbers: Sequence[int]) -> List[Tuple[int, int, bytes]]:
    rights = array("i", numbers).tobytes()
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if numbers else []


def _await_reader(end: socket.socket) -> None:
    # Linux lets a socket hold less than one and a half times its stated size.
    room = end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    write_parts(end, Packet(framing.PADDING, framing.NO_BATCH, bytes(room * 3 // 2), None).frame())
