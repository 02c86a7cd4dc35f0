"""The loaders of this process, as data for `status()` and `inspect`."""

from typing import Dict, List, Optional, Sequence, Tuple

from .._base import clock, naming, settings
from .._base.protocols import TypedDict
from .._channel import status
from .._group import totals
from .._group.group import WorkerGroup
from .._group.lifecycle import Phase
from . import gather, log
from .facts import Worker


class WorkerState(naming.SampleKeys):
    id: int
    pid: int
    state: str


class Totals(TypedDict):
    id: Optional[int]
    kind: str
    dataset: Optional[str]
    batches: Optional[int]
    waited_seconds: Optional[float]


class Loader(Totals):
    on: bool
    reason: Optional[str]  # why it is left stock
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
    return live + [_left_stock(kind, reason) for kind, reason in list(_stock)]


def all_totals() -> List[Totals]:
    return [_totals_of(each) for each in totals.of_all()]


def totals_as_data(number: int, kind: str, dataset: str, batches: int, waited: float) -> Totals:
    return {
        "id": number,
        "kind": kind,
        "dataset": dataset,
        "batches": batches,
        "waited_seconds": round(waited, 3),
    }


def _left_stock(kind: str, reason: str) -> Loader:
    none: Totals = {
        "id": None,
        "kind": kind,
        "dataset": None,
        "batches": None,
        "waited_seconds": None,
    }
    return {**describe(none, 0, None, []), "on": False, "reason": reason}


def _totals_of(each: totals.Totals) -> Totals:
    return totals_as_data(each.number, each.kind, each.dataset, each.batches, each.waited)


def _describe(group: WorkerGroup) -> Loader:
    workers, call = [gather.worker(group, handle) for handle in group.live_workers()], group.call
    busy = {worker.number for worker in workers if worker.state != status.IDLE}
    owed = sorted(dict(group.traffic.owed).items())
    # A worker whose iterable has ended is idle, and owes tasks for ever.
    batches = [batch for batch, (number, _) in owed if number in busy or not busy]
    awaited = batches[0] if batches and call and call.is_waiting else None
    return describe(_totals_of(group.totals), call.began_at if call else 0, awaited, workers)


def describe(
    total: Totals, since: float, batch: Optional[int], workers: Sequence[Worker]
) -> Loader:
    return {
        **total,
        "on": True,
        "reason": None,
        "waiting_seconds": round(clock.now() - since, 3) if since else None,
        "waiting_for_batch": batch,
        "workers": [worker_state(worker) for worker in workers],
    }


def worker_state(worker: Worker) -> WorkerState:
    state = status.NAMES.split()[worker.state]
    return {"id": worker.number, "pid": worker.pid, "state": state, **worker.sample_keys}
