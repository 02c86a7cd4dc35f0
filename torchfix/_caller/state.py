"""What the caller keeps on each iterator that has workers of ours. Only the caller writes it."""

import weakref
from typing import TYPE_CHECKING, Callable, List, Optional

from .._channel.by_value import Sent
from .._supervisor.supervisor import Supervisor
from .launch import Recipe

if TYPE_CHECKING:
    from .replacement import Places

ATTRIBUTE = "_torchfix"
NOTHING = object()


class IteratorState:
    def __init__(self, iterator: object, gate: type, supervisor: Supervisor, sent: Sent) -> None:
        self.iterator, self.gate = weakref.ref(iterator), gate  # `gate` is the framework's class.
        self.supervisor, self.group = supervisor, supervisor.group
        self.kept = NOTHING  # what `next()` has made and not yet handed out
        # While a reset is cut short, this is a weak reference to the loader.
        self.redo_reset: Optional[Callable[[], object]] = None
        # How to make each worker again. These hold the dataset, which may hold the iterator, so the
        # group must not have them: its thread would keep that cycle alive for good.
        self.recipes: List[Recipe] = []
        # The classes that workers have got by value. A notebook may define one anew while batches
        # with instances of the old one are still to come.
        self.sent = sent
        self.places: Optional["Places"] = None  # unless a death ends the iterator
        running.add(self)


running: "weakref.WeakSet[IteratorState]" = weakref.WeakSet()


def state_of(iterator: object) -> Optional[IteratorState]:
    return vars(iterator).get(ATTRIBUTE)
