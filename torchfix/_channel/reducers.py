"""Give a pickler reducers of an adapter's, for one message or for one worker's start.

The reducers that the framework and the program have registered stay as they are, and so do all
picklers but those that this thread makes inside `call`.
"""

import threading
from functools import wraps
from typing import Any, Callable, Optional, TypeVar

from .._base.patch import Site
from .._base.transfer import Reducers

T = TypeVar("T")


class _Local(threading.local):
    reducers: Optional[Reducers] = None


_local = _Local()


def call(reducers: Reducers, function: Callable[..., T], *args: object) -> T:
    outer = _local.reducers
    try:
        _local.reducers = reducers
        return function(*args)
    finally:
        _local.reducers = outer


def adding(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap the constructor of multiprocessing's pickler, which makes a table for each instance."""

    @wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if _local.reducers is not None:
            _local.reducers.add_to(self.dispatch_table)

    return __init__


def wrap_pickler(site: Site) -> object:
    return adding(site.original)
