"""What has been sent to the workers, and what has come back. Only the caller's code writes it.

A batch first arrives, when it comes off its worker's socket, and is later delivered to the
framework's iterator. With pinning, another thread has it in between.
"""

from typing import Dict, List, Set, Tuple

from .._base.config import Config
from .._base.protocols import Message
from .._channel.framing import NO_BATCH, Packet


class Traffic:
    def __init__(self, config: Config) -> None:
        self._layout, self._is_stream = config.layout, config.is_stream
        # Until it is delivered: by batch, its worker and its task. Reports name samples from this.
        self.owed: Dict[int, Tuple[int, object]] = {}
        # Until it has arrived: for each place, by batch, what a new worker has to be sent. That is
        # kept as it was pickled, because a sampler may go on to fill the same list again.
        self.unanswered: List[Dict[int, Packet]] = [{} for _ in range(config.size)]
        self.answers = [0] * config.size  # how many messages have arrived from each place
        self.acknowledgements = 0  # how many the workers owe for the beginning of an epoch
        self.ended: Set[int] = set()  # the places whose iterable has ended in this epoch
        self.retired: Set[int] = set()  # those whose worker the framework has told to exit
        self.abandoned: Set[int] = set()  # those that have lost their worker, and get no other

    def note_sent(self, worker: int, message: Message, packet: Packet) -> None:
        if self._layout.is_task(message):
            self.owed[message[0]] = worker, message[1]
            self.unanswered[worker][message[0]] = packet
        elif message is None:
            self.retired.add(worker)
        elif self._layout.is_resume(message):
            self.acknowledgements += 1
            self.unanswered[worker] = {NO_BATCH: packet}  # Nobody wants the last epoch's batches.

    def note_arrived(self, worker: int, batch: int, message: Message) -> None:
        self.unanswered[worker].pop(batch, None)
        self.answers[worker] += 1
        if batch == NO_BATCH:
            self.ended.discard(worker)
        elif self._is_stream and self._layout.ends_stream(message):
            self.ended.add(worker)

    def note_delivered(self, message: Message) -> None:
        key = message[0] if type(message) is tuple and message else message
        if type(key) is int:
            self.owed.pop(key, None)
        elif self._layout.is_resume(key):
            self.acknowledgements -= 1
            if not self.acknowledgements:
                self.owed.clear()  # An exhausted iterable's worker never answers its last tasks.

    def close(self) -> None:
        self.owed, self.unanswered = {}, [{} for _ in self.answers]  # Tasks can hold tensors.
