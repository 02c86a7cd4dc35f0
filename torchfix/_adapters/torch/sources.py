"""Follow a sampler's index through Subset and ConcatDataset, to the dataset that has the sample.

Runs wherever a report is made, and only then, so a batch costs nothing more.

After `random_split`, "sample 6" is some other file than the sixth, and a user would delete the
wrong one. This calls none of the program's code: it stops at a subclass that has its own way to get
an item, and names that one.
"""

import operator
import weakref
from bisect import bisect_right
from contextlib import suppress
from typing import Any, List, Optional, Tuple

from ..._contract import Locate, Source
from ..._worker import loop

# In a worker, `loop` has wrapped Subset's loop over a batch.
_HOMES = ("torch.utils.data.dataset", loop.__name__)
_ITEMS = {"Subset": "indices", "ConcatDataset": "datasets"}
_SEQUENCES = ("builtins.list", "builtins.tuple", "builtins.range", "numpy.ndarray", "torch.Tensor")


def is_wrapper(dataset: object) -> bool:
    return _wrapper(dataset) is not None


def locator(dataset: object, is_workers_own: bool) -> Locate:
    """It does not keep the dataset alive, as that may hold the iterator.

    A dead worker's sample has to be looked up in the main process's copy of the dataset. If the
    program has shuffled or replaced a Subset's indices since the workers got theirs, that would
    name an innocent file. So a few indices must still lead where they did at the start.
    """
    weak = weakref.ref(dataset)

    def probe() -> List[Optional[Source]]:
        return [] if is_workers_own else [_follow(weak(), index) for index in (0, 1, 2, -1)]

    at_start = probe()
    return lambda index: _follow(weak(), index) if probe() == at_start else None


def _follow(dataset: Any, index: Any) -> Optional[Source]:
    parts: Tuple[int, ...] = ()
    with suppress(Exception):  # The index may be out of range, and that may be the very error.
        for depth in range(100):  # A wrapper may hold itself.
            kind = _wrapper(dataset)
            if kind is None:
                name = type(dataset).__name__
                return None if dataset is None else Source(name, index, parts, depth > 0)
            if kind == "Subset":
                dataset, index = dataset.dataset, operator.index(dataset.indices[index])
            else:
                starts, index = [0, *dataset.cumulative_sizes], operator.index(index)
                if index < 0:  # Each release has its own idea of what that means.
                    return None
                part = bisect_right(starts, index) - 1
                dataset, index, parts = dataset.datasets[part], index - starts[part], (*parts, part)
    return None


def _wrapper(dataset: object) -> Optional[str]:
    """Which of the two it is, if it gets its items with torch's own code."""
    get_one = getattr(type(dataset), "__getitem__", None)
    for method in (get_one, getattr(type(dataset), "__getitems__", get_one)):
        if getattr(method, "__globals__", {}).get("__name__") not in _HOMES:
            return None
    kind = getattr(get_one, "__qualname__", "").partition(".")[0]
    items = vars(dataset).get(_ITEMS[kind]) if kind in _ITEMS else None
    is_plain = f"{type(items).__module__}.{type(items).__name__}" in _SEQUENCES
    # Reading a tensor on a GPU would wait for that device, which may be what hangs.
    return kind if is_plain and not getattr(items, "is_cuda", False) else None
