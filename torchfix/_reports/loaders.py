"""The loaders of this process, as data for `status()` and `inspect`."""

from numbers import Integral
from typing import Dict, List, Optional, Sequence, Tuple, Union

from .._base import clock, naming, settings
from .._base.protocols import TypedDict
from .._channel import status
from .._group.group import WorkerGroup
from .._group.lifecycle import Phase
from . import gather, log
from .facts import Worker


class WorkerState(TypedDict):
    id: int
    pid: int
    state: str
    batch: Optional[int]
    sample: Union[int, str, None]


class Loader(TypedDict):
    kind: str
    on: bool
    reason: Optional[str]  # why it is left stock
    dataset: Optional[str]
    waiting_seconds: Optional[float]
    waiting_for_batch: Optional[int]
    workers: List[WorkerState]


_stock: Dict[Tuple[str, str], None] = {}  # each kind with its reason, in order


def note_stock(kind: str, reason: str) -> None:
    _stock[kind, reason], text = None, f"{kind} is left stock: {reason}."
    if settings.is_news(text):
        log.emit("stock", text)


def describe_all(groups: Sequence[WorkerGroup]) -> List[Loader]:
    live = [_describe(group) for group in groups if group.lifecycle.phase is not Phase.STOPPED]
    stock: List[Loader] = [
        {**describe(kind, None, 0, None, []), "on": False, "reason": reason}
        for kind, reason in list(_stock)
    ]
    return live + stock


def _describe(group: WorkerGroup) -> Loader:
    workers, call = [gather.worker(group, handle) for handle in group.live_workers()], group.call
    busy = {worker.number for worker in workers if worker.state != status.IDLE}
    owed = sorted(dict(group.traffic.owed).items())
    # A worker whose iterable has ended is idle, and owes tasks for ever.
    batches = [batch for batch, (number, _) in owed if number in busy or not busy]
    awaited = batches[0] if batches and call and call.is_waiting else None
    kind, began_at = group.config.layout.kind, call.began_at if call else 0
    return describe(kind, group.config.dataset or None, began_at, awaited, workers)


def describe(
    kind: str, dataset: Optional[str], since: float, batch: Optional[int], workers: Sequence[Worker]
) -> Loader:
    return {
        "kind": kind,
        "on": True,
        "reason": None,
        "dataset": dataset,
        "waiting_seconds": round(clock.now() - since, 3) if since else None,
        "waiting_for_batch": batch,
        "workers": [_worker(worker) for worker in workers],
    }


def _worker(worker: Worker) -> WorkerState:
    index = naming.sample_at(worker.position, worker.indices or [])
    text = None if index is None else repr(index)[:200]
    return {
        "id": worker.number,
        "pid": worker.pid,
        "state": status.NAMES.split()[worker.state],
        "batch": worker.batch if worker.state == status.LOADING else None,
        "sample": int(index) if isinstance(index, Integral) else text,
    }
