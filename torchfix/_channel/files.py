"""Files with no name, in memory that processes can share."""

import os
import tempfile
from typing import Optional, Union


def shared_folder() -> Optional[str]:
    # torch's own queues need /dev/shm. Asking `tempfile` for its folder would make it cache that
    # choice, and a program may set TMPDIR later.
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def read_whole(descriptor: int) -> bytes:
    """Read a file without moving its position, which every copy of the descriptor shares."""
    step = 1 << 30  # Linux reads less than 2 GB in one call.
    size = os.fstat(descriptor).st_size
    return b"".join(os.pread(descriptor, min(step, size - at), at) for at in range(0, size, step))


def shared_copy(contents: Union[bytes, memoryview]) -> int:
    with tempfile.TemporaryFile(dir=shared_folder()) as file:
        file.write(contents)
        file.seek(0)
        return os.dup(file.fileno())
