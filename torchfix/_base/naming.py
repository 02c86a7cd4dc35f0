"""How a report names a batch and a sample. A worker does so too, for a dataset's error."""

import operator
from contextlib import suppress
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Tuple, Union

from .protocols import TypedDict

_SHOWN = 32  # of a batch's indices


class Source(NamedTuple):
    """Where a sample is stored. After `random_split`, the sampler's index leads to another file."""

    dataset: str  # the name of its class
    key: object  # the sample's index there
    parts: Tuple[int, ...] = ()  # its dataset's position in each ConcatDataset, outermost first
    is_wrapped: bool = False  # whether that is another dataset than the loader's own

    def __str__(self) -> str:
        part = f" of part {'.'.join(map(str, self.parts))}" if self.parts else ""
        return f"{self.dataset}[{_plain(self.key)}]{part}"


Locate = Callable[[object], Optional[Source]]  # from a sampler's index; None if that is not known
EventKeys = Dict[str, object]


class SampleKeys(TypedDict):
    batch: Optional[int]
    sample: Union[int, str, None]
    source_dataset: Optional[str]
    source_index: Union[int, str, None]
    source_parts: Optional[List[int]]


def unknown(index: object) -> Optional[Source]:
    return None


def listed(indices: Any) -> List[object]:
    """A task's indices, whatever the sampler has made them of."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, (list, tuple, range)) else [indices]


def sample_at(position: int, indices: List[object]) -> object:
    """The index of the sample in hand, or None if that is not known."""
    position = 0 if len(indices) == 1 else position
    return indices[position] if 0 <= position < len(indices) else None


def sample_keys(batch: Optional[int], index: object, locate: Locate) -> SampleKeys:
    """The sample in hand, for JSON."""
    source = None if index is None else locate(index)
    return {
        "batch": batch,
        "sample": None if index is None else _plain(index),
        "source_dataset": source.dataset if source else None,
        "source_index": _plain(source.key) if source else None,
        "source_parts": list(source.parts) if source else None,
    }


def name_sample(batch: int, position: int, indices: List[object], locate: Locate) -> str:
    """The sample in hand, or the batch if that is all we know."""
    index = sample_at(position, indices)
    if index is None:
        return name_batch(batch, indices) + _name_sources(indices[:_SHOWN], locate)
    return f"sample {_plain(index)} of batch {batch}{_name_sources([index], locate)}"


def name_batch(batch: int, indices: List[object]) -> str:
    if all(index is None for index in indices):  # An iterable dataset has no indices.
        return f"batch {batch}"
    shown = ", ".join(repr(index)[:80] for index in indices[:_SHOWN])
    more = f", ... ({len(indices)} in all)" if len(indices) > _SHOWN else ""
    return f"batch {batch}, of sample indices [{shown}{more}]"


def _name_sources(indices: List[object], locate: Locate) -> str:
    sources = [each for each in map(locate, indices) if each and each.is_wrapped]
    return f" ({', '.join(map(str, sources))})" if 0 < len(sources) == len(indices) else ""


def _plain(index: Any) -> Union[int, str]:
    """NumPy's integers and a tensor's elements count as numbers too."""
    with suppress(TypeError):
        return operator.index(index)
    return repr(index)[:200]
