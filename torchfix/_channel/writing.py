"""Write a packet. A write blocks in the kernel, so it goes on while a sample holds the GIL.

Linux limits the descriptors that one *user* has in flight, over all processes, to the sender's
limit on open files. Beyond that it refuses everyone's, stock torch's too. So a packet with many
stays in its sender until the receiver wants it. Padding that overfills the socket goes first, which
makes the sender wait until the receiver reads, with no request and no reply.
"""

import errno
import os
import select
import socket
import stat
import sys
from array import array
from typing import List, Optional, Sequence, Tuple

from . import files, framing
from .framing import MOST_BYTES, MOST_DESCRIPTORS, SHORTEST, Bytes, Packet

_SHARE = 16  # This many loaders of one user fit under the limit on descriptors in flight.
_SMALL = 1 << 15
_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))  # The program may have SIGPIPE at its default.
_FLAGS_FOR_NOW = _FLAGS | framing.DO_NOT_WAIT


def write_now(end: socket.socket, packet: Packet, prefetched: int) -> Optional[bytes]:
    """Begin to send a small packet, if that needs no wait. Gives the bytes that are left over."""
    if len(packet.data) > _SMALL or sys.platform != "linux":  # Others would wait all the same.
        return None
    held, whole = packet.descriptors, b"".join(packet.frame()).ljust(SHORTEST)
    try:
        if held is None:
            return whole[end.send(whole, _FLAGS_FOR_NOW) :]
        if len(held.numbers) <= min(MOST_DESCRIPTORS, _allowance(prefetched)):
            return whole[end.sendmsg([whole], _rights(held.numbers), _FLAGS_FOR_NOW) :]
    except OSError:
        pass  # `write` deals with each cause.
    return None


def write_rest(end: socket.socket, rest: bytes) -> None:
    end.sendall(rest, _FLAGS)


def write(end: socket.socket, packet: Packet, prefetched: int) -> None:
    """The loader has up to `prefetched` packets on their way at a time."""
    numbers = packet.descriptors.numbers if packet.descriptors else []
    is_awaited = bool(numbers) and len(numbers) > _allowance(prefetched)
    if is_awaited:
        _await_reader(end)
    while numbers:
        is_last = len(numbers) <= MOST_DESCRIPTORS
        frame = packet.frame() if is_last else framing.frame(framing.DESCRIPTORS)
        try:
            _write_frame(end, frame, numbers[:MOST_DESCRIPTORS])
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            if is_awaited:  # Others have used up the limit, and may never give it back.
                break
            _await_reader(end)
            is_awaited = True
        else:
            if is_last:
                return
            numbers = numbers[MOST_DESCRIPTORS:]
    for number in numbers:
        _write_frame(end, framing.frame(framing.CONTENTS, _contents(number)))
    _write_frame(end, packet.frame())


def _write_frame(end: socket.socket, parts: List[Bytes], numbers: Sequence[int] = ()) -> None:
    parts.append(bytes(max(0, SHORTEST - sum(map(len, parts)))))
    if not framing.HAS_DESCRIPTORS:
        whole = memoryview(b"".join(parts))
        for start in range(0, len(whole), MOST_BYTES):
            end.sendall(whole[start : start + MOST_BYTES], _FLAGS)
        return
    while parts:
        some = parts if sum(map(len, parts)) <= MOST_BYTES else [parts[0][:MOST_BYTES]]
        sent, numbers = _send(end, some, numbers), ()
        while parts and sent >= len(parts[0]):
            sent -= len(parts.pop(0))
        if sent:
            parts[0] = memoryview(parts[0])[sent:]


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


def _allowance(prefetched: int) -> int:
    return os.sysconf("SC_OPEN_MAX") // _SHARE // prefetched


def _await_reader(end: socket.socket) -> None:
    # Linux lets a socket hold less than one and a half times its stated size.
    room = end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    _write_frame(end, framing.frame(framing.PADDING, bytes(room * 3 // 2)))


def _contents(number: int) -> bytes:
    if not stat.S_ISREG(os.fstat(number).st_mode):
        raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))
    return files.read_whole(number)
