"""torchdata's `StatefulDataLoader`: torch's layout, with a worker loop and tasks of its own.

Runs anywhere, and its two methods on the caller.

Its `state_dict()` says where to resume. Each of our fixes that keeps, skips or loses a batch could
make that wrong in silence, so the two methods here correct the checkpoint, or refuse it.
"""

from typing import Any, Tuple

from .._base.protocols import Message
from .._contract import Site
from .torch import Torch13, TorchConstruction, TorchMessages

_LOST = "_torchfix_lost"  # marks the error of a batch that could not make the trip
_STATE_LOST = (
    "This StatefulDataLoader iterator cannot go on: the dataset's state was lost with a batch that "
    "could not be sent. Its state_dict() is still right, and is from before that batch."
)
_WENT_ON = (
    "This StatefulDataLoader iterator has gone on without a dead worker, and a run that resumed "
    "from its state_dict() would repeat or skip batches. Use the one from before that death."
)


class StatefulConstruction(TorchConstruction):
    def starts_workers_at_once(self) -> bool:
        return False

    def can_replace(self) -> bool:
        # A dataset's state lives in the worker, and a new one would begin with the first state.
        return super().can_replace() and not hasattr(self.dataset(), "state_dict")


class StatefulMessages(TorchMessages):
    """A task is `(indices, whether to send a state)`, and a result `(data, worker, state)`."""

    def is_resume(self, message: Message) -> bool:
        return super().is_resume(message) or type(message).__name__ == "_AckStartup"

    def failed_batch(self, batch: int, worker: int, error: BaseException) -> Message:
        vars(error)[_LOST] = True
        return batch, (super().failed_batch(batch, worker, error)[1], worker, None)

    def data_in(self, message: Message) -> Any:
        return message[1][0] if self.is_task(message) and type(message[1]) is tuple else None

    def indices(self, task: Any) -> Any:
        return task[0]

    def with_indices(self, task: Any, indices: object) -> object:
        return (indices, *task[1:])


class Stateful(Torch13):
    name = "torchdata-0.11"
    kind = "torchdata.stateful_dataloader.StatefulDataLoader"
    construction, messages = StatefulConstruction, StatefulMessages()
    patched_class = "_StatefulMultiProcessingDataLoaderIter"
    worker_loop = "_worker_loop"

    def restart_arguments(self, loader: object) -> Tuple[object, ...]:
        return loader, None


def next_data(site: Site) -> object:
    """Remember the checkpoint from before each batch, for `state_dict`.

    A batch brings only what has changed in the dataset's state. If it is lost, a later checkpoint
    could be wrong, so the iterator ends.
    """
    from .._caller.calls import SkipBatch, state_of

    def _next_data(self: Any) -> object:
        self._torchfix_before = self._snapshot, self._num_yielded, self._finished
        try:
            return site.bind(self)()
        except SkipBatch:
            self._num_yielded += 1  # A resume takes this for the number of the sampler's steps.
            raise
        except Exception as error:
            state, has_state = state_of(self), hasattr(self._dataset, "state_dict")
            if state and _LOST in vars(error) and (has_state or self._dataset_kind):
                state.group.request_stop(f"{_STATE_LOST}\n{type(error).__name__}: {error}")
            raise

    return site.method(_next_data)


def state_dict(site: Site) -> object:
    """A checkpoint must not count a batch that an interrupt has kept the program from getting."""
    from .._caller.calls import NOTHING, state_of

    def state_dict(self: Any) -> object:
        now, state = (self._snapshot, self._num_yielded, self._finished), state_of(self)
        if state is not None and state.group.traffic.abandoned and _counts_batches(self):
            raise RuntimeError(_WENT_ON)
        try:
            if state is not None and state.kept is not NOTHING:
                self._snapshot, self._num_yielded, self._finished = self._torchfix_before
            return site.bind(self)()
        finally:
            self._snapshot, self._num_yielded, self._finished = now

    return site.method(state_dict)


def _counts_batches(iterator: Any) -> bool:
    """Whether a resume finds its place by loading a number of batches again. That number leads to
    another place when one worker's batches have been left out."""
    if iterator._snapshot_interval != 1:
        return True
    state = next(iter(iterator._snapshot["_worker_snapshots"].values()))
    stream = state["fetcher_state"]
    return bool(stream) and state["dataset_state"] is None and stream["dataset_iter_state"] is None


ADAPTERS = (Stateful(),)
