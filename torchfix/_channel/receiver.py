"""Receives messages. It never waits: its caller does, between reads."""

import pickle
import socket
import struct
from array import array
from collections import deque
from contextlib import suppress
from typing import Deque, Dict, List, Optional, Tuple

from .._base import stdlib
from .._base.deferral import deferral
from .._base.protocols import Message
from . import failures, framing, pickling
from .failures import Failure
from .framing import HEADER, MOST_BYTES, SHORTEST, Packet
from .pickling import Descriptors

_ANCILLARY = socket.CMSG_SPACE(4 * framing.MOST_DESCRIPTORS) if framing.HAS_DESCRIPTORS else 0
# This is for `recvmsg` alone. Linux ignores MSG_CMSG_CLOEXEC in other calls, but gVisor fails them.
_FLAGS = framing.DO_NOT_WAIT | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_EMPTY = memoryview(b"")


class Receiver:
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
        if kind > framing.FAILURE:
            return None
        self.is_under_way, self._held = False, None
        if not count:
            return Packet(kind, batch, body, None)
        if held is not None and len(held.numbers) == count:
            held.message, held.maps = name, self.maps
            return Packet(kind, batch, body, held)
        packet = Packet(kind, batch, b"", None)
        packet.lost = failures.not_received()
        return packet

    def _read_start(self) -> bool:
        size = SHORTEST - len(self._start)
        if framing.HAS_DESCRIPTORS:
            part, ancillary, _, _ = self.end.recvmsg(size, _ANCILLARY, _FLAGS)
            if ancillary:
                self._held = self._held or Descriptors()
                self._held.numbers += array("i", ancillary[0][2])
        else:
            part = self.end.recv(size, framing.DO_NOT_WAIT)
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
        return bool(framing.DO_NOT_WAIT) and self._read_body()

    def _read_body(self) -> bool:
        assert self._missing is not None
        count = self.end.recv_into(self._missing[:MOST_BYTES], 0, framing.DO_NOT_WAIT)
        if not count:
            raise EOFError
        self._missing = self._missing[count:] if count < len(self._missing) else None
        return self._missing is None

    def unpickle(self, packet: Packet) -> Message:
        """The message, or the `Failure` that takes its place."""
        held = packet.descriptors
        if packet.lost is not None:
            return Failure(packet.batch, packet.lost)
        if packet.batch == framing.NO_BATCH:
            self.latest.clear()
        if held is not None:
            pickling.arrived[held.message] = held
            self.latest.append((packet.batch, held.locks))
        try:
            if packet.kind == framing.FAILURE:
                return Failure(packet.batch, failures.rebuild(*pickle.loads(packet.data)))
            message = stdlib.loads(packet.data)
            if held is not None and held.is_unclaimed():
                self._keep_unclaimed([*filter(Descriptors.is_unclaimed, self._unclaimed), held])
                held = None
            return message
        except Exception as error:
            if deferral.has_forced(error):  # A signal handler has raised it, and not this message.
                raise
            return Failure(packet.batch, failures.without_frames(error))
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
