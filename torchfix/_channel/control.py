"""The control socket. A worker's signals go up it, and requests to its helper thread come down.

It is the worker's wake-up descriptor, so Python's C handler writes each signal's number to it at
once, even while the worker is inside native code.
"""

import ctypes
import socket
import struct
import sys
from contextlib import suppress
from typing import Tuple

from .._base import system

ASKING = 0x80  # Our Python handler sends the number again with this added, to ask for a verdict.
ASK_STACK, ASK_UNWIND = b"s", b"u"


def socket_pair() -> Tuple[socket.socket, socket.socket]:
    """Two ends, to read and to write the numbers of the `GROUP` signals that a process gets.

    Python writes every signal to its wake-up descriptor, a sampling profiler's ticks too. Each
    would take the main process's GIL. While native code holds that, 278 of them fill the socket,
    and then Python 3.6 prints an error for each. On Linux a socket filter drops them.
    """
    if sys.platform != "linux":
        reader, writer = system.socket_pair()
    else:
        reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with suppress(OSError):  # A sandbox may lack filters.
            reader.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, _FILTER)
    reader.setblocking(False)
    writer.setblocking(False)
    return reader, writer


def _filter_for(numbers: Tuple[int, ...]) -> "ctypes.Array[ctypes.c_uint64]":
    """A classic BPF program that passes a byte if its low 7 bits are one of these numbers."""
    load_byte, bitwise_and, jump_if_equal, pass_bytes = 0x30, 0x54, 0x15, 0x06
    steps = [(load_byte, 0, 0, 0), (bitwise_and, 0, 0, 0x7F)]
    steps += [(jump_if_equal, len(numbers) - i, 0, number) for i, number in enumerate(numbers)]
    steps += [(pass_bytes, 0, 0, 0), (pass_bytes, 0, 0, 1)]
    return (ctypes.c_uint64 * len(steps)).from_buffer_copy(
        b"".join(struct.pack("HBBI", *step) for step in steps)
    )


_SO_ATTACH_FILTER = 26
_PROGRAM = _filter_for((0, *system.GROUP))
_FILTER = struct.pack("HP", len(_PROGRAM), ctypes.addressof(_PROGRAM))
