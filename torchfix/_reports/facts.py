"""What a report is made from, and the phrases that several reports share."""

from typing import List, NamedTuple, Optional, Tuple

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
        """The sample that it is loading, or the batch if that is all we know."""
        indices = self.indices or []
        position = 0 if len(indices) == 1 else self.position
        if 0 <= position < len(indices) and indices[position] is not None:
            return f"sample {repr(indices[position])[:200]} of batch {self.batch}"
        return name_batch(self.batch, indices)


class Owed(NamedTuple):
    batch: int
    worker: int
    indices: List[object]


def name_batch(batch: int, indices: List[object]) -> str:
    if all(index is None for index in indices):  # An iterable dataset has no indices.
        return f"batch {batch}"
    shown = ", ".join(repr(index)[:80] for index in indices[:32])
    more = f", ... ({len(indices)} in all)" if len(indices) > 32 else ""
    return f"batch {batch}, of sample indices [{shown}{more}]"
