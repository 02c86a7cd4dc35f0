"""Put the large parts of one message in segments, so that it needs only a few descriptors.

An adapter brings its tensors' storages here. NumPy's arrays and other buffers need no adapter.
"""

import os
import pickle
import sys
from typing import Any, List, Optional, Tuple

from .._base import stdlib
from .._base.protocols import Message
from .._base.transfer import ReducerTable
from . import framing, room, segments
from .pickling import OnUnpickle
from .segments import Pool, Segment

SMALL = 128 << 10  # Up to here, a segment's system calls cost more than the socket's copies.
Place = Tuple["_Opening", int, int, bool]  # a segment, a start, a size, and whether that is all


class _Opening:
    """A segment, as it is pickled. It arrives as that segment's memory."""

    def __init__(self, pool: Pool, segment: Segment, descriptor: int, is_private: bool) -> None:
        self.segment, self.descriptor, self.used = segment, descriptor, 0
        self._pool, self._is_private = pool, is_private

    def __reduce__(self) -> Tuple[Any, ...]:
        duplicate = stdlib.duplicate(self.descriptor)
        return segments.receive, (duplicate, self._pool.inodes(), self._is_private)


class Placement:
    left = framing.MOST_DESCRIPTORS - 1  # how many more parts may each have a descriptor
    _rest: Optional[_Opening] = None  # has all the parts that come after those

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._openings: List[_Opening] = []
        self._buffers: List[Place] = []

    def copy(self, data: memoryview, is_private: bool = False) -> Place:
        """The receiver copies out those that share the last segment. Otherwise one part that the
        program keeps would keep the memory of all."""
        pool = self._pool
        if self.left > 0:
            opening = self.open(*pool.take(len(data)), is_private)
        else:
            opening = self._rest = self._rest or self.open(*pool.take(max(len(data), pool.rest)))
            pool.rest = opening.used + len(data)
        start, opening.used = opening.used, opening.used + len(data)
        opening.segment.write(start, data)
        return opening, start, len(data), opening is not self._rest

    def open(self, segment: Segment, descriptor: int, is_private: bool = False) -> _Opening:
        self.left -= 1
        self._openings.append(_Opening(self._pool, segment, descriptor, is_private))
        return self._openings[-1]

    def dumps(self, message: Message) -> memoryview:
        try:
            data = stdlib.dumps(message, self._is_in_band)
            if self._buffers:
                return stdlib.dumps(OnUnpickle(_loads, bytes(data), self._buffers))
            return data
        finally:
            self._pool.count_message()
            for opening in self._openings:
                os.close(opening.descriptor)

    # On stock, arrays and buffers arrive in private memory. So they are mapped privately, or a
    # forked child that changes one would change its parent's.

    def add_to(self, table: ReducerTable) -> None:
        if hasattr(sys.modules.get("numpy"), "ndarray"):
            table.setdefault(sys.modules["numpy"].ndarray, self._reduce_array)

    def _reduce_array(self, array: Any) -> object:
        """NumPy's own way to give its buffer needs Python 3.8, and keeps an array read-only."""
        dtype = array.dtype
        is_plain = dtype.kind in "biufcmMSUV" and dtype.isnative and not dtype.hasobject
        if array.nbytes <= SMALL or not is_plain or room.lacks_descriptors(0):
            return array.__reduce__()
        order = "F" if array.flags.fnc else "C"
        flat = array.ravel(order)
        place = self.copy(segments.view(flat.ctypes.data, flat.nbytes), is_private=True)
        return type(array), (array.shape, dtype, OnUnpickle(_buffer, *place), 0, None, order)

    def _is_in_band(self, buffer: "pickle.PickleBuffer") -> bool:
        if buffer.raw().nbytes <= SMALL or room.lacks_descriptors(0):
            return True
        self._buffers.append(self.copy(buffer.raw(), is_private=True))
        return False


def _buffer(memory: memoryview, start: int, size: int, is_alone: bool) -> object:
    part = memory[start : start + size]
    return part if is_alone and not room.lacks_maps(segments.count_maps()) else bytearray(part)


def _loads(data: bytes, places: List[Any]) -> Message:
    return pickle.loads(data, buffers=[_buffer(*place) for place in places])
