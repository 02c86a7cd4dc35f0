"""How many batches each loader has given, and how long its loop has waited, over all its epochs."""

import itertools
import weakref
from contextlib import suppress
from typing import Callable, Dict, List

from .._base.config import Config
from .._channel.status import Header


class Totals:
    """The callers of the loader's iterators add to it."""

    def __init__(self, config: Config, loader: object) -> None:
        self.kind, self.dataset, self.workers = config.layout.kind, config.dataset, config.size
        self.number = self.batches = self.earlier_batches = 0
        self.waited = self.earlier_waited = 0.0
        self.loader: Callable[[], object] = lambda: None
        with suppress(TypeError):  # A program's stand-in for a loader may allow no weak reference.
            self.loader = weakref.ref(loader)  # A callback would swallow a Ctrl-C that lands in it.

    def copy_to(self, header: Header) -> None:
        header.loader, header.batches, header.waited = self.number, self.batches, self.waited
        header.earlier_batches, header.earlier_waited = self.earlier_batches, self.earlier_waited
        header.set_names(self.kind, self.dataset)


_known: Dict[int, Totals] = {}  # by number
_numbers = itertools.count()


def of_all() -> List[Totals]:
    return [each for _, each in sorted(dict(_known).items()) if each.loader() is not None]


def of_loader(loader: object, config: Config) -> Totals:
    """Some programs make their loader anew for each epoch, and `profile` should see one loader and
    not many. So a new one takes the number of a like one that has gone, and notes its counts."""
    known, new = list(_known.values()), Totals(config, loader)
    for each in known:
        if each.loader() is loader:
            return each
    like = (each for each in known if (each.dataset, each.workers) == (new.dataset, new.workers))
    former = next((each for each in like if each.loader() is None), None)
    new.number = former.number if former else next(_numbers)
    if former:
        new.earlier_batches = former.earlier_batches + former.batches
        new.earlier_waited = former.earlier_waited + former.waited
    _known[new.number] = new
    return new


def forget() -> None:
    """A forked child counts for itself."""
    global _numbers
    _known.clear()
    _numbers = itertools.count()
