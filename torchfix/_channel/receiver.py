"""Receives messages. It never waits: its caller does, between reads."""

import pickle
import socket
import struct
from array import array
from contextlib import suppress
from typing import List, Optional, Tuple

from .._base import stdlib
from .._base.deferral import deferral
from .._base.protocols import Message
from . import descriptors, failures, framing, room
from .failures import Failure
from .framing import HEADER, MOST_BYTES, SHORTEST, Packet

_ANCILLARY = socket.CMSG_SPACE(4 * framing.MOST_DESCRIPTORS) if framing.HAS_DESCRIPTORS else 0
# This is for `recvmsg` alone. Linux ignores MSG_CMSG_CLOEXEC in other calls, but gVisor fails them.
_FLAGS = framing.DO_NOT_WAIT | int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_EMPTY = memoryview(b"")


class Receiver:
    def __init__(self, end: socket.socket, may_copy: bool) -> None:
        self.end, self._may_copy = end, may_copy
        self.is_under_way = False  # whether part of a packet has come
        self._start = b""  # of the frame, until its shortest length has come
        self._header: Tuple[int, ...] = ()
        self._body = _EMPTY
        self._missing: Optional[memoryview] = None  # the end of that body
        self._held: Optional[descriptors.Descriptors] = None
        self._unclaimed: List[descriptors.Descriptors] = []  # ours in `descriptors.arrived`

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
            if kind == framing.CONTENTS:
                self._holder().add_contents(body)
            return None
        self.is_under_way, self._held = False, None
        if not count:
            return Packet(kind, batch, body, None)
        if held is not None and len(held.numbers) == count:
            held.message, held.uses = name, body[-4 * count :].cast("I").tolist()
            return Packet(kind, batch, body[: -4 * count], held)
        packet = Packet(kind, batch, b"", None)
        packet.lost = failures.not_received()
        return packet

    def _read_start(self) -> bool:
        size = SHORTEST - len(self._start)
        if framing.HAS_DESCRIPTORS:
            part, ancillary, _, _ = self.end.recvmsg(size, _ANCILLARY, _FLAGS)
            if ancillary:
                self._keep(array("i", ancillary[0][2]).tolist())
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

    def _keep(self, numbers: List[int]) -> None:
        held = self._holder()
        held.numbers += numbers
        # After a full frame another may come, and its descriptors are lost unless they have room.
        is_full = len(numbers) == framing.MOST_DESCRIPTORS
        if is_full and self._may_copy and room.lacks_descriptors(room.PROGRAMS):
            held.close_last(len(numbers))

    def _holder(self) -> descriptors.Descriptors:
        self._held = self._held or descriptors.Descriptors()
        return self._held

    def unpickle(self, packet: Packet) -> Message:
        """The message, or the `Failure` that takes its place."""
        held = packet.descriptors
        if packet.lost is not None:
            return Failure(packet.batch, packet.lost)
        if held is not None:
            descriptors.arrived[held.message] = held
        try:
            if packet.kind == framing.FAILURE:
                return Failure(packet.batch, failures.rebuild(*pickle.loads(packet.data)))
            message = stdlib.loads(packet.data)
            if held is not None and any(held.uses):
                self._keep_unclaimed([each for each in (*self._unclaimed, held) if any(each.uses)])
                held = None
            return message
        except Exception as error:
            if deferral.has_forced(error):  # A signal handler has raised it, and not this message.
                raise
            return Failure(packet.batch, failures.without_frames(error))
        finally:
            if held is not None:
                del descriptors.arrived[held.message]

    def close(self) -> None:
        self._held, self._body, self._missing = None, _EMPTY, None
        self._keep_unclaimed([])

    def _keep_unclaimed(self, unclaimed: List[descriptors.Descriptors]) -> None:
        for held in set(self._unclaimed).difference(unclaimed):
            descriptors.arrived.pop(held.message, None)
        self._unclaimed = unclaimed
