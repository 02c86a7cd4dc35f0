"""What a report is made from, and how it names a batch and a sample.

Runs anywhere. A worker uses it too, to say which sample a dataset's error has come from.
"""

import operator
from contextlib import suppress
from typing import Any, List, NamedTuple, Optional, Tuple, Union

from .._base.protocols import TypedDict
from .._base.stacks import Entry
from .._channel.status import State
from .._contract import EventKeys, Locate, Source

Stack = Tuple[Entry, ...]  # outermost first


class SampleKeys(TypedDict):
    batch: Optional[int]
    sample: Union[int, str, None]
    source_dataset: Optional[str]
    source_index: Union[int, str, None]
    source_parts: Optional[List[int]]


def unknown(index: object) -> Optional[Source]:
    return None


class Worker(NamedTuple):
    """One worker at one moment."""

    number: int
    pid: int
    state: int  # a `State`
    batch: int = 0
    position: int = -1
    indices: Optional[List[object]] = None  # those of that batch, until it is delivered
    locate: Locate = unknown
    # Only a stall report finds out the rest.
    system_state: str = ""  # the kernel's letter
    uses_cpu: bool = False
    is_deadlocked: bool = False  # see `probes.is_deadlocked`
    stack: Stack = ()

    @property
    def name(self) -> str:
        return f"Worker {self.number} (pid {self.pid})"

    @property
    def sample(self) -> object:
        """The index of the sample in hand, or None if that is not known."""
        indices = self.indices or []
        position = 0 if len(indices) == 1 else self.position
        return indices[position] if 0 <= position < len(indices) else None

    @property
    def in_hand(self) -> str:
        """Names the sample in hand, or the batch if that is all we know."""
        index, indices = self.sample, self.indices or []
        if index is None:
            return name_batch(self.batch, indices) + _name_sources(indices[:_SHOWN], self.locate)
        return f"sample {_plain(index)} of batch {self.batch}{_name_sources([index], self.locate)}"

    @property
    def sample_keys(self) -> SampleKeys:
        """The same, for JSON."""
        index = self.sample
        source = None if index is None else self.locate(index)
        return {
            "batch": self.batch if self.state == State.LOADING else None,
            "sample": None if index is None else _plain(index),
            "source_dataset": source.dataset if source else None,
            "source_index": _plain(source.key) if source else None,
            "source_parts": list(source.parts) if source else None,
        }

    @property
    def event_keys(self) -> EventKeys:
        with suppress(Exception):  # An index may have a `__repr__` of its own.
            return {"worker": self.number, **self.sample_keys}
        return {}


class Outstanding(NamedTuple):
    """A batch that a worker has been asked for, and that has not been delivered."""

    batch: int
    worker: int
    indices: List[object]


_SHOWN = 32  # of a batch's indices


def listed(indices: Any) -> List[object]:
    """A task's indices, whatever the sampler has made them of."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, (list, tuple, range)) else [indices]


def name_batch(batch: int, indices: List[object]) -> str:
    if all(index is None for index in indices):  # An iterable dataset has no indices.
        return f"batch {batch}"
    shown = ", ".join(repr(index)[:80] for index in indices[:_SHOWN])
    more = f", ... ({len(indices)} in all)" if len(indices) > _SHOWN else ""
    return f"batch {batch}, of sample indices [{shown}{more}]"


def name_source(source: Source) -> str:
    part = f" of part {'.'.join(map(str, source.parts))}" if source.parts else ""
    return f"{source.dataset}[{_plain(source.key)}]{part}"


def _name_sources(indices: List[object], locate: Locate) -> str:
    sources = [each for each in map(locate, indices) if each and each.is_wrapped]
    is_whole = 0 < len(sources) == len(indices)
    return f" ({', '.join(map(name_source, sources))})" if is_whole else ""


def _plain(index: Any) -> Union[int, str]:
    """NumPy's integers and a tensor's elements count as numbers too."""
    with suppress(TypeError):
        return operator.index(index)
    return repr(index)[:200]
