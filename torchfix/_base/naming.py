"""How a report names a batch and a sample. A worker does so too, for a dataset's error."""

from typing import Any, List


def listed(indices: Any) -> List[object]:
    """A task's indices, whatever the sampler has made them of."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, (list, tuple, range)) else [indices]


def sample_at(position: int, indices: List[object]) -> object:
    """The index of the sample in hand, or None if that is not known."""
    position = 0 if len(indices) == 1 else position
    return indices[position] if 0 <= position < len(indices) else None


def name_sample(batch: int, position: int, indices: List[object]) -> str:
    """The sample in hand, or the batch if that is all we know."""
    index = sample_at(position, indices)
    if index is None:
        return name_batch(batch, indices)
    return f"sample {repr(index)[:200]} of batch {batch}"


def name_batch(batch: int, indices: List[object]) -> str:
    if all(index is None for index in indices):  # An iterable dataset has no indices.
        return f"batch {batch}"
    shown = ", ".join(repr(index)[:80] for index in indices[:32])
    more = f", ... ({len(indices)} in all)" if len(indices) > 32 else ""
    return f"batch {batch}, of sample indices [{shown}{more}]"
