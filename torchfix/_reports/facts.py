"""What a report is made from."""

from typing import List, NamedTuple, Optional, Tuple

from .._base import naming

Stack = Tuple[Tuple[str, int, str], ...]  # file, line and function, outermost first


class Worker(NamedTuple):
    number: int
    pid: int
    state: int  # as in `status`
    batch: int = 0
    position: int = -1
    indices: Optional[List[object]] = None  # those of that batch, while it is owed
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
        return naming.name_sample(self.batch, self.position, self.indices or [])


class Owed(NamedTuple):
    batch: int
    worker: int
    indices: List[object]
