"""torchdata's `StatefulDataLoader`: torch's layout, with a worker loop and tasks of its own."""

from .torch import Torch13

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Dict, Optional, Tuple


class Stateful(Torch13):
    name = "torchdata-0.11"
    gate = "_StatefulMultiProcessingDataLoaderIter"
    worker_loop = "_worker_loop"

    @classmethod
    def restart_arguments(cls, loader: "Any") -> "Tuple[Any, ...]":
        return loader, None

    @classmethod
    def overrides(cls, keeps_batch: "Callable[[Any], bool]") -> "Dict[str, Any]":
        """A checkpoint must not count a batch that an interrupt kept the program from getting."""

        def remembering(bind: "Any") -> "Any":
            def _next_data(self: "Any") -> "Any":
                self._torchfix_before = self._snapshot, self._num_yielded, self._finished
                return bind(self)()

            return _next_data

        def rolling_back(bind: "Any") -> "Any":
            def state_dict(self: "Any") -> "Any":
                now = self._snapshot, self._num_yielded, self._finished
                try:
                    if keeps_batch(self):
                        self._snapshot, self._num_yielded, self._finished = self._torchfix_before
                    return bind(self)()
                finally:
                    self._snapshot, self._num_yielded, self._finished = now

            return state_dict

        return {"_next_data": remembering, "state_dict": rolling_back}

    @classmethod
    def starts_workers_at_once(cls, loader: "Any") -> bool:
        return False

    @classmethod
    def failed_batch(cls, batch: int, worker: int, error: Exception) -> "Any":
        return batch, (super().failed_batch(batch, worker, error)[1], worker, None)

    @classmethod
    def error_in(cls, message: "Any") -> "Optional[Tuple[type, str]]":
        has_batch = cls.is_task(message) and type(message[1]) is tuple
        return super().error_in(message[1][:1]) if has_batch else None

    @classmethod
    def indices(cls, task: "Any") -> "Any":
        return task[0]

    @classmethod
    def with_indices(cls, task: "Any", indices: "Any") -> "Any":
        return (indices, *task[1:])


ADAPTERS: "Tuple[Any, ...]" = (Stateful,)
