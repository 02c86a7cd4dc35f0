"""What has been sent to the workers, and what has come back. Only the caller's queues write it."""

from typing import Dict, Set, Tuple

from .._base.layout import Layout
from .._base.protocols import Message


class Traffic:
    def __init__(self, layout: Layout, workers: int) -> None:
        self._layout = layout
        self.owed: Dict[int, Tuple[int, object]] = {}  # by batch, its worker and its task
        self.acknowledgements = 0  # how many the workers owe for a persistent loader's reset
        self.retired: Set[int] = set()  # the workers that the framework has told to exit
        self.sent, self.received = [0] * workers, [0] * workers  # counts of messages

    def note_sent(self, worker: int, message: Message) -> None:
        self.sent[worker] += 1
        if self._layout.is_task(message):
            self.owed[message[0]] = worker, message[1]
        elif message is None:
            self.retired.add(worker)
        elif self._layout.is_resume(message):
            self.acknowledgements += 1

    def note_arrived(self, worker: int) -> None:
        """A message has come off that worker's socket."""
        self.received[worker] += 1

    def note_delivered(self, message: Message) -> None:
        """The framework's iterator has got this message."""
        key = message[0] if type(message) is tuple and message else message
        if type(key) is int:
            self.owed.pop(key, None)
        elif self._layout.is_resume(key):
            self.acknowledgements -= 1
            if not self.acknowledgements:
                self.owed.clear()  # An exhausted iterable's worker never answers its last tasks.

    def close(self) -> None:
        self.owed = {}  # Tasks can hold tensors.
