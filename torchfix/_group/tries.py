"""Count the deaths in one worker's place, and say what each one costs.

A death in the middle of a batch counts against that batch, since a sample that crashes one worker
will likely crash the next. Any other counts against the place, until a batch arrives from there. So
workers that die while they start are not replaced for ever.
"""

import weakref
from enum import Enum
from typing import MutableMapping, Optional, Tuple

# Two deaths in a row can be chance: a kill, and then the OOM killer while the new worker starts. So
# a program that goes on after its errors can have that many, and lose no batch.
_ERRORS_WITHOUT_LOSS = 2


class Verdict(Enum):
    RETRY = "a new worker goes on, with no error"
    ERROR = "the program gets an error, and loses the batch in hand if there is one"
    GIVE_UP = "it gets an error, and more new workers would only die as well"


class Tries:
    def __init__(self) -> None:
        # The key is the task, and not its number, which a persistent loader uses in each epoch.
        self._by_task: MutableMapping[object, int] = weakref.WeakKeyDictionary()
        self._in_a_row = self._answers = 0

    def count(self, task: Optional[object], answers: int, retries: int) -> Tuple[Verdict, int]:
        """Count a death with that task in hand, when that many answers have come from the place.

        Also gives the number of deaths that the verdict rests on.
        """
        if answers != self._answers:
            self._in_a_row, self._answers = 0, answers
        if task is not None:
            self._in_a_row = 0  # This worker has got through its start.
            deaths = self._by_task[task] = self._by_task.get(task, 0) + 1
        else:
            deaths = self._in_a_row = self._in_a_row + 1
            if deaths > retries + _ERRORS_WITHOUT_LOSS:
                return Verdict.GIVE_UP, deaths
        return Verdict.RETRY if deaths <= retries else Verdict.ERROR, deaths
