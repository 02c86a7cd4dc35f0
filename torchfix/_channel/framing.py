"""How a message and its descriptors are laid out on a stream socket.

A message is some frames, of which the last is a MESSAGE or a FAILURE. That one's body is a pickle.
Most messages are that one frame.
"""

import socket
import struct
import sys
from typing import List, Optional, Tuple, Union

from .._base import clock, system
from .pickling import Descriptors

MESSAGE, FAILURE, PADDING, DESCRIPTORS = range(4)
NO_BATCH = -1  # as the batch number of any other message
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
