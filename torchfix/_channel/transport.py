"""The protocol on a worker's socket, by which tasks go down and batches come up.

Runs in both processes, on the thread that puts or gets. Only `Sender._run` has a thread of its own.

Stock torch has one queue for all workers' batches, and that has two faults. It has a lock, which a
killed worker keeps for ever. And a batch holds only a ticket for each tensor's descriptor, which
the receiver redeems over a new connection to the worker. If that worker has gone, as after a
`break` or a Ctrl-C, the result is an EOFError or a ConnectionResetError. So each worker gets a
socket of its own, and the descriptors travel in the message.

    Sender.pack        message -> Packet: a pickle, and the descriptors that it refers to
    Sender.send        Packet  -> frames on the socket, without waiting for the receiver
    Receiver.read      frames  -> Packet, one read at a time
    Receiver.unpickle  Packet  -> message

A packet is some frames, of which the last is a MESSAGE or a FAILURE and has the pickle as its body.
Most packets are that one frame. Before it can come PADDING, which `write` explains, and
DESCRIPTORS, for those that do not fit beside the last frame.
"""

import errno
import pickle
import select
import socket
import struct
import sys
from _thread import allocate_lock, start_new_thread  # A dataset may hand `threading` to gevent.
from array import array
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Callable, Deque, Dict, List, Optional, Sequence, Tuple, Union

from .._base import clock, stdlib, system
from .._base.protocols import Message
from .._base.system import LockWakeup
from .._contract import NO_BATCH, Transfer
from . import pickling
from .pickling import Descriptors, Failure

MESSAGE, FAILURE, PADDING, DESCRIPTORS = range(4)
Bytes = Union[bytes, bytearray, memoryview]

# A header has the time of sending, the frame's kind, the batch's number, the message's name, its
# count of descriptors, and the length of its body.
HEADER = struct.Struct("=dBqqIQ")
# A shorter frame is padded to this length. One read then takes in all of a small frame, but never a
# byte of the next one, whose descriptors would come with that byte.
SHORTEST = 1024
MOST_DESCRIPTORS = 16  # for one frame. The kernel drops those for which the receiver has no room.
MOST_BYTES = 1 << 30  # macOS refuses a call of 2 GB.
# Elsewhere torch shares memory by name. macOS also needs each descriptor acknowledged (bpo-14669).
HAS_DESCRIPTORS = sys.platform == "linux"
DO_NOT_WAIT = int(getattr(socket, "MSG_DONTWAIT", 0))
# The socket's buffer. It is set, and not left to the system, because `_await_reader` has to
# overfill it.
_BUFFER = 1 << 17


class Packet:
    """A pickled message."""

    lost: Optional[Exception] = None  # why its descriptors could not be received

    def __init__(self, kind: int, batch: int, data: Bytes, held: Optional[Descriptors]) -> None:
        self.kind, self.batch, self.data, self.descriptors = kind, batch, data, held

    def frame(self) -> List[Bytes]:
        held, size = self.descriptors, len(self.data)
        facts = (held.message, len(held.numbers)) if held else (0, 0)
        header = HEADER.pack(clock.now(), self.kind, self.batch, *facts, size)
        return [header, self.data, bytes(max(0, SHORTEST - HEADER.size - size))]


def socket_pair() -> Tuple[socket.socket, socket.socket]:
    ends = system.socket_pair()
    for end in ends:
        end.setblocking(True)  # The program may have set a default time-out for sockets.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
    return ends


# Writing. A write blocks in the kernel, so it goes on while a sample holds the GIL.


# The descriptors that a process's first loader may have in flight. Its nth gets an nth of that. So
# eight ranks with three loaders each have 8 x (32 + 16 + 10) = 464, and leave over half of the
# usual limit, which is 1,024.
_IN_FLIGHT = 32
# Where there is no `sendmsg`, parts of up to this many bytes in all are joined, and go in one call.
# Joining larger ones would take their memory twice.
_MOST_JOINED = 1 << 20
# A program may have put SIGPIPE back to its default action, and would die of a worker's hang-up.
_WRITE_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))
_WRITE_NOW_FLAGS = _WRITE_FLAGS | DO_NOT_WAIT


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
        return _after(parts, end.sendmsg(parts, _rights(numbers), _WRITE_NOW_FLAGS))
    except OSError:
        return None  # `write` deals with each cause.


def write(end: socket.socket, packet: Packet, allowed: int) -> None:
    """Write a packet, and wait for as long as that takes.

    Linux limits the descriptors that one *user* has in flight, over all processes, to the sender's
    limit on open files. Beyond that it refuses everyone's, stock torch's too. So a packet with more
    than are `allowed` stays in its sender until the receiver wants it. Padding that overfills the
    socket goes first, which makes the sender wait until the receiver reads, with no request and no
    reply.
    """
    numbers = packet.descriptors.numbers if packet.descriptors else []
    is_awaited = len(numbers) > allowed
    if is_awaited:
        _await_reader(end)
    while True:
        is_last = len(numbers) <= MOST_DESCRIPTORS
        part = packet if is_last else Packet(DESCRIPTORS, NO_BATCH, b"", None)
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
    """What is left of these parts when that many bytes have been sent."""
    for number, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[number + 1 :]]
        sent -= len(part)
    return []


def write_parts(end: socket.socket, parts: List[Bytes], numbers: Sequence[int] = ()) -> None:
    if not HAS_DESCRIPTORS:
        for part in parts if sum(map(len, parts)) > _MOST_JOINED else [b"".join(parts)]:
            for start in range(0, len(part), MOST_BYTES):
                end.sendall(memoryview(part)[start : start + MOST_BYTES], _WRITE_FLAGS)
        return
    while parts:
        some = parts
        if sum(map(len, parts)) > MOST_BYTES:
            some = [memoryview(parts[0])[:MOST_BYTES]]
        parts, numbers = _after(parts, _send(end, some, numbers)), ()


def _send(end: socket.socket, parts: List[Bytes], numbers: Sequence[int]) -> int:
    """gVisor drops the descriptors of a call that finds the socket full and waits, so a call with
    descriptors never waits."""
    flags = _WRITE_NOW_FLAGS if numbers else _WRITE_FLAGS
    while True:
        try:
            return end.sendmsg(parts, _rights(numbers), flags)
        except BlockingIOError:
            writable = select.poll()
            writable.register(end, select.POLLOUT)
            writable.poll()


def _rights(numbers: Sequence[int]) -> List[Tuple[int, int, bytes]]:
    rights = array("i", numbers).tobytes()
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if numbers else []


def _await_reader(end: socket.socket) -> None:
    # Linux lets a socket hold less than one and a half times its stated size.
    size = end.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    write_parts(end, Packet(PADDING, NO_BATCH, bytes(size * 3 // 2), None).frame())


# The parts for one `sendmsg`. Linux takes 1,024, and pickle writes 64 KB at a time, so this is 16
# MB for each time that our thread needs the GIL.
_MOST_PARTS = 256


class Sender:
    """Sends messages in order, and never makes its caller wait for the receiver.

    A worker has to go on to its next batch while the main process trains, and the main process must
    not hang on a worker that is stuck. So what does not fit in the socket is left to a thread,
    which starts when it is first needed.
    """

    def __init__(self, transfer: Transfer, allowed: int, where: str, end: socket.socket) -> None:
        self._end, self._transfer = end, transfer
        self._allowed = allowed  # see `allowance`
        self._where = where  # for an error's text, as in "in sending a task to ..."
        self._pending: Deque[Callable[[], None]] = deque()  # Each stays here until it is done.
        self._writing = allocate_lock()
        self._news = LockWakeup()  # for our thread, when it may have work
        self._drained = LockWakeup()  # for `wait`, when that thread may have none left
        self._running = allocate_lock()  # held for as long as that thread lives
        self._closed = False

    def pack(self, batch: int, message: Message) -> Packet:
        """Pickle on the caller's thread, and at once. Stock leaves that to a thread, by when a
        dataset may have changed what it gave: a buffer that it fills again, or its checkpoint."""
        collector, ours = pickling.Collector(), self._transfer.for_message()
        data = pickling.call(ours, collector, ours.dumps or stdlib.dumps, message)
        return Packet(MESSAGE, batch, data, collector.found)

    def pack_failure(
        self, batch: int, error: Exception, original: pickling.Original = None
    ) -> Packet:
        """For a message that `pack` has failed on. Stock drops such a one, and `next()` hangs."""
        text = pickle.dumps(pickling.describe_error(error, self._where, original))
        return Packet(FAILURE, batch, text, None)

    def send(self, packet: Packet) -> None:
        """Write as much as needs no wait. Our thread does the rest while the caller goes on."""
        if not self._pending and self._writing.acquire(False):
            try:
                rest = write_now(self._end, packet, self._allowed)
                if rest:
                    self._later(partial(write_parts, self._end, rest))
                if rest is not None:
                    return
            finally:
                self._writing.release()
        self._later(partial(self._write, packet))

    def send_bytes(self, parts: List[Bytes]) -> None:
        """Send these with no frame, for a receiver that knows their size."""
        for start in range(0, len(parts), _MOST_PARTS):
            self._later(partial(write_parts, self._end, parts[start : start + _MOST_PARTS]))

    def wait(self, seconds: float) -> bool:
        """Whether all has been sent, or dropped, within that time."""
        while self._pending:
            if not self._drained.wait(seconds):
                return False
        return True

    def close(self, seconds: float) -> bool:
        """Drop what has not been sent. True if our thread has ended within that time."""
        self._closed = True
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)  # This ends a write that is blocked.
        self._news.wake()
        has_ended = self._running.acquire(True, seconds)
        if has_ended:
            self._running.release()
        return has_ended

    def _later(self, work: Callable[[], None]) -> None:
        self._pending.append(work)
        self._news.wake()
        if self._running.acquire(False):
            try:
                start_new_thread(self._run, ())
            except RuntimeError:
                self._running.release()
                raise

    def _run(self) -> None:
        try:
            while self._pending or not self._closed:
                self._news.wait()
                while self._pending:
                    try:
                        with self._writing:
                            self._pending[0]()
                    except OSError as error:
                        # The receiver may have gone. macOS says ENOTCONN if it goes during a call.
                        if not isinstance(error, ConnectionError) and error.errno != errno.ENOTCONN:
                            raise
                    self._pending.popleft()
                self._drained.wake()
        except BaseException:
            # Closing the socket ends the worker, so `next()` reports a death and does not hang.
            self._pending.clear()
            self._end.shutdown(socket.SHUT_RDWR)
            raise
        finally:
            self._running.release()

    def _write(self, packet: Packet) -> None:
        try:
            write(self._end, packet, self._allowed)
        except OSError as error:
            if error.errno != errno.ETOOMANYREFS:
                raise
            error.strerror = pickling.IN_FLIGHT
            write(self._end, self.pack_failure(packet.batch, error), self._allowed)


# Reading.


_ANCILLARY = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS) if HAS_DESCRIPTORS else 0
# This is for `recvmsg` alone. Linux ignores MSG_CMSG_CLOEXEC in other calls, but gVisor fails them.
_READ_FLAGS = DO_NOT_WAIT | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_EMPTY = memoryview(b"")


class Receiver:
    """Receives messages. It never waits: its caller does, between reads.

    So a Ctrl-C or a time-out can end the wait for the rest of a large message, and the next call
    goes on where this one has stopped.
    """

    def __init__(self, end: socket.socket) -> None:
        self.end = end
        self.maps: Dict[int, memoryview] = {}  # by inode, of the segments that may come again
        # Each of this epoch's latest batches, with its segments. Few programs prefetch more.
        self.latest: Deque[Tuple[int, List[pickling.Lock]]] = deque(maxlen=32)
        self.is_under_way = False  # whether part of a packet has come
        self._start = b""  # of the frame, until its shortest length has come
        self._header: Tuple[int, ...] = ()
        self._body = _EMPTY
        self._missing: Optional[memoryview] = None  # the end of that body
        self._held: Optional[Descriptors] = None
        self._unclaimed: List[Descriptors] = []  # ours in `pickling.arrived`

    def sent_at(self) -> float:
        """When the next packet began to be sent. Call this when the socket is readable."""
        with suppress(OSError, struct.error):  # `read` deals with a hang-up.
            if not self.is_under_way:
                return float(HEADER.unpack(self.end.recv(HEADER.size, socket.MSG_PEEK))[0])
        return 0.0

    def read(self) -> Optional[Packet]:
        """Read once. None if that completes no packet, and EOFError if the sender has gone."""
        try:
            is_whole = self._read_start() if self._missing is None else self._read_body()
        except BlockingIOError:
            return None
        self.is_under_way = True
        if not is_whole:
            return None
        (kind, batch, name, count, _), body, held = self._header, self._body, self._held
        self._body = _EMPTY
        if kind > FAILURE:
            return None
        self.is_under_way, self._held = False, None
        if not count:
            return Packet(kind, batch, body, None)
        if held is not None and len(held.numbers) == count:
            held.message, held.maps = name, self.maps
            return Packet(kind, batch, body, held)
        packet = Packet(kind, batch, b"", None)
        packet.lost = pickling.not_received()
        return packet

    def _read_start(self) -> bool:
        """Read the first `SHORTEST` bytes of a frame, with its descriptors. True if the frame is
        whole."""
        size = SHORTEST - len(self._start)
        if HAS_DESCRIPTORS:
            part, ancillary, _, _ = self.end.recvmsg(size, _ANCILLARY, _READ_FLAGS)
            if ancillary:
                self._held = self._held or Descriptors()
                self._held.numbers += array("i", ancillary[0][2])
        else:
            part = self.end.recv(size, DO_NOT_WAIT)
        if not part:
            raise EOFError
        if len(part) < size:
            self._start += part
            return False
        start, self._start = self._start + part, b""
        self._header = HEADER.unpack_from(start)[1:]
        length = self._header[-1]
        body = memoryview(start)[HEADER.size : HEADER.size + length]
        if len(body) == length:
            self._body = body
            return True
        self._body = memoryview(bytearray(length))
        self._body[: len(body)] = body
        self._missing = self._body[len(body) :]
        self.is_under_way = True
        return bool(DO_NOT_WAIT) and self._read_body()

    def _read_body(self) -> bool:
        assert self._missing is not None
        count = self.end.recv_into(self._missing[:MOST_BYTES], 0, DO_NOT_WAIT)
        if not count:
            raise EOFError
        self._missing = self._missing[count:] if count < len(self._missing) else None
        return self._missing is None

    def unpickle(self, packet: Packet) -> Message:
        """The message, or the `Failure` that its sender has put in its place."""
        held = packet.descriptors
        if packet.lost is not None:
            return Failure(packet.batch, packet.lost)
        if packet.batch == NO_BATCH:
            self.latest.clear()
        if held is not None:
            pickling.arrived[held.message] = held
            self.latest.append((packet.batch, held.locks))
        try:
            if packet.kind == FAILURE:
                return Failure(packet.batch, pickling.rebuild_error(*pickle.loads(packet.data)))
            message = stdlib.loads(packet.data)
            # A program's own reducer may keep a `Duplicate`, and detach it only later.
            if held is not None and held.is_unclaimed():
                self._keep_unclaimed([*filter(Descriptors.is_unclaimed, self._unclaimed), held])
                held = None
            return message

        finally:
            if held is not None:
                del pickling.arrived[held.message]

    def close(self) -> None:
        self._held, self._body, self._missing = None, _EMPTY, None
        self.maps.clear()
        self._keep_unclaimed([])

    def _keep_unclaimed(self, unclaimed: List[Descriptors]) -> None:
        for held in set(self._unclaimed).difference(unclaimed):
            pickling.arrived.pop(held.message, None)
        self._unclaimed = unclaimed
