"""What a report is made from."""

from typing import List, NamedTuple, Optional, Tuple

from .._base import naming
from .._channel.status import LOADING

Stack = Tuple[Tuple[str, int, str], ...]  # file, line and function, outermost first


class Worker(NamedTuple):
    number: int
    pid: int
    state: int  # as in `status`
    batch: int = 0
    position: int = -1
    indices: Optional[List[object]] = None  # those of that batch, while it is owed
    locate: naming.Locate = naming.unknown
    # Only a stall report finds out the rest.
    system_state: str = ""  # the kernel's letter
    uses_cpu: bool = False
    is_deadlocked: bool = False  # as in `locks`
    stack: Stack = ()

    @property
    def name(self) -> str:
        return f"Worker {self.number} (pid {self.pid})"

    @property
    def in_hand(self) -> str:
        return naming.name_sample(self.batch, self.position, self.indices or [], self.locate)

    @property
    def sample_keys(self) -> naming.SampleKeys:
        index = naming.sample_at(self.position, self.indices or [])
        return naming.sample_keys(self.batch if self.state == LOADING else None, index, self.locate)


class Owed(NamedTuple):
    batch: int
    worker: int
    indices: List[object]
