"""Types for the objects that a framework or a program hands us. Runs anywhere.

`Any` in this package always stands for something of theirs, such as a message or an argument.
"""

from typing import TYPE_CHECKING, Any, Callable, Optional, Sequence, Tuple, Union

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess
    from multiprocessing.queues import Queue, SimpleQueue
    from multiprocessing.synchronize import Event
    from typing import Protocol, TypedDict
else:  # Python 3.6 and 3.7 lack both, and only the type checker needs them.
    Protocol, TypedDict = object, dict

__all__ = ["Protocol", "TypedDict"]

Message = Any  # whatever a framework puts on its queues


class HasFileno(Protocol):
    def fileno(self) -> int: ...


Readable = Union[int, HasFileno]  # of something to read
Poll = Callable[[Optional[float]], Sequence[Tuple[int, int]]]  # see `system.poller`


class Duplicate(Protocol):
    """A descriptor as it is pickled. In the other process, `detach()` returns the copy."""

    def detach(self) -> int: ...


class ProcessContext(Protocol):
    """A multiprocessing context, or a module that acts as one."""

    def get_start_method(self) -> str: ...
    def Process(self, *args: Any, **kwargs: Any) -> "BaseProcess": ...
    def Queue(self, *args: Any, **kwargs: Any) -> "Queue[Message]": ...
    def SimpleQueue(self) -> "SimpleQueue[Message]": ...
    def Event(self) -> "Event": ...
