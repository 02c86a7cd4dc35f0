"""Which report is given when.

Runs on the supervisor or the caller, whichever sees the event. A report reads the program's own
objects, and those can fail at anything. So each step is guarded: a report that fails never costs
the run.
"""

import json
from contextlib import suppress
from threading import main_thread
from typing import Optional, Sequence, Tuple, Type

from .._base import clock, stacks, system
from .._channel import pickling, requests
from .._channel.status import State
from .._contract import EventKeys
from .._group.group import Call, Loss, WorkerGroup, WorkerHandle
from . import gather, log, texts
from .facts import Worker
from .texts import Report

LONG_WAIT = 5.0  # After a wait this long, a Ctrl-C or a SIGTERM says where the worker was.
_TERM = system.TERM.name


def is_long(group: WorkerGroup, waited: float) -> bool:
    return bool(group.config.stall) and waited >= min(LONG_WAIT, group.config.stall)


def on_stall(group: WorkerGroup, call: Call, waited: float) -> None:
    report = _describe(group, patience=0.5, call=call, limit="TORCHFIX_STALL_SECONDS")
    if report.lines and group.call is call:
        call.has_stall_report = True
        _report("stall", f"DataLoader has waited {_span(waited)}. The run goes on.", report, waited)


def on_recovery(call: Call) -> None:
    waited = clock.now() - call.began_at
    log.emit("recovery", f"DataLoader has gone on after {_span(waited)}.", seconds=round(waited, 1))
    log.flush()  # The program may end next.


def on_ctrl_c(group: WorkerGroup, waited: float) -> None:
    if is_long(group, waited):
        headline = f"DataLoader had waited {_span(waited)} when interrupted."
        _report("interrupt", headline, _describe(group, patience=0.1), waited)


def on_sigterm(group: WorkerGroup) -> None:
    """The program handles a SIGTERM. The supervisor calls this, and so does a caller that waits."""
    with group.reporting:
        call = group.call
        if call is None or call.has_sigterm_report:
            return
        is_waiting = call.is_waiting
        waited = call.waited if is_waiting else clock.now() - call.began_at
        if is_long(group, waited):
            call.has_sigterm_report = True
            report = _describe(group, patience=0.2, call=None if is_waiting else call)
            _report("sigterm", f"DataLoader had waited {_span(waited)} at {_TERM}.", report, waited)


def on_timeout(group: WorkerGroup, error: BaseException, waited: float) -> None:
    text, keys = _explain_timeout(group, str(error))
    error.args = (text,)
    _log_timeout(text, waited, keys)


def on_last_try(group: WorkerGroup, error: BaseException, waited: float) -> None:
    """A batch has timed out in each of its tries, and the latest worker has been killed for it."""
    killed = (worker.timeout for worker in group.workers if worker.timeout)
    keys = next((each.keys for each in killed if str(error).startswith(each.error)), {})
    _log_timeout(str(error), waited, keys)


def _log_timeout(text: str, waited: float, keys: EventKeys) -> None:
    log.emit("timeout", text, seconds=round(waited, 1), **keys)


def timeout_text(group: WorkerGroup, seconds: float) -> str:
    """For a time-out that we raise. It begins with torch's text, which programs match."""
    return _explain_timeout(group, f"DataLoader timed out after {seconds} seconds")[0]


def on_stuck(group: WorkerGroup, worker: WorkerHandle, seconds: float) -> Loss:
    """This worker is about to be killed for a time-out."""
    error = timeout_text(group, seconds)
    text = f"DataLoader worker {worker.number} (pid {worker.pid}) is stuck, and is killed."
    loss = _loss(group, worker, worker.pid, error, f"timed out after {seconds:g} s")
    log.emit("worker_kill", f"{text} {error}", worker_pid=worker.pid, **loss.keys)
    return loss


def _explain_timeout(group: WorkerGroup, text: str) -> Tuple[str, EventKeys]:
    if not group.config.timeout:
        return _with_state(group, text, "the loader's `timeout=`")
    limit = "TORCHFIX_TIMEOUT_SECONDS"
    return _with_state(group, f"{text}\n{log.prefix()}that limit is {limit}.", limit)


def sigterm_error(group: WorkerGroup, waited: float) -> RuntimeError:
    text, keys = _with_state(
        group,
        f"DataLoader has waited {_span(waited)} for a batch since {_TERM}. This error gives the "
        "program time to save; the iterator can go on.",
        "TORCHFIX_GRACE_SECONDS",
    )
    _log_timeout(text, waited, keys)
    return RuntimeError(text)


def _with_state(group: WorkerGroup, text: str, limit: str) -> Tuple[str, EventKeys]:
    """Add the stall report to an error's text."""
    is_on = group.config.fixes.stall_report
    lines, culprit = _describe(group, patience=0.5, limit=limit) if is_on else Report([])
    if lines:
        text = "\n".join([text, f"{log.prefix()}the state of the loader:", *lines])
    return text, _keys(culprit)


def on_slow_stop(workers: Sequence[Worker], waited: float, grace: float) -> None:
    limit = f", and gives them up to {_span(grace)}" if grace < float("inf") else ""
    headline = f"DataLoader has waited {_span(waited)} for its workers to stop{limit}."
    lines = texts.list_workers([(texts.stopping_line(worker), ()) for worker in workers])
    report = Report([*lines, "  Ctrl-C skips the wait."], _first_loading(workers))
    _report("slow_stop", headline, report, waited)


def on_stopped(losses: Sequence[Worker], method: str) -> None:
    if losses:
        headline = "DataLoader workers were stopped at the end of their grace."
        lines = texts.list_workers(
            [(texts.stopping_line(worker), worker.stack) for worker in losses]
        )
        text = "\n".join([headline, *lines, texts.stop_advice(losses, method)])
        log.emit("cut_short", text, **_keys(_first_loading(losses)))


def _first_loading(workers: Sequence[Worker]) -> Worker:
    return min(workers, key=lambda worker: worker.state != State.LOADING)


def on_kill(group: WorkerGroup, worker: WorkerHandle) -> None:
    text = f"DataLoader worker {worker.number} (pid {worker.pid}) did not stop, and was killed."
    keys: EventKeys = {}
    with suppress(Exception):  # A task may be of a kind that the adapter does not expect.
        keys = gather.worker(group, worker).event_keys
    log.emit("worker_kill", text, worker_pid=worker.pid, **keys)


def on_death(group: WorkerGroup, worker: WorkerHandle, pid: int, code: Optional[int]) -> Loss:
    facts = texts.Death(pid, code, worker.status.order, has_started=worker.popen is not None)
    text = texts.death_headline(facts)
    kind: Type[Exception] = RuntimeError
    if worker.status.has_raised and worker.status.state == State.UNPICKLING:
        kind, traceback = pickling.error_from_text(gather.dump_of(worker))
        cause = texts.unpickling_error(worker.number, group.config.method, traceback)
        text += f"\n{log.prefix()}{cause}"
    elif group.config.fixes.stall_report:
        with suppress(Exception):
            lines = texts.explain_death(
                facts, gather.worker(group, worker), gather.evidence(group, worker)
            )
            text += f"\n{log.prefix()}" + "\n".join(lines)
    loss = _loss(group, worker, pid, text, texts.manner_of_death(facts))._replace(kind=kind)
    log.emit("worker_death", text, worker_pid=pid, **loss.keys)
    return loss


def _loss(group: WorkerGroup, worker: WorkerHandle, pid: int, error: str, how: str) -> Loss:
    keys: EventKeys = {}
    with suppress(Exception):  # An index may have a `__repr__` of its own.
        facts = gather.worker(group, worker)
        how, keys = f"{how}. It {texts.doing(facts)}", _keys(facts)
    return Loss(pid, error, " ".join(how.split()), keys=keys)  # That may have several lines.


def _keys(worker: Optional[Worker]) -> EventKeys:
    return worker.event_keys if worker else {}


def on_replacement(old: WorkerHandle, new: WorkerHandle, outcome: str) -> None:
    assert old.loss is not None
    pid, new_pid = old.loss.pid, new.loss.pid if new.loss else new.pid
    text = f"DataLoader worker {old.number} (pid {pid}) {old.loss.summary}. {outcome}".strip()
    text += f" Its replacement has pid {new_pid}."
    log.emit("worker_replaced", text, worker_pid=pid, **old.loss.keys)
    log.flush()  # The program may end next.


def on_dataset_error(kind: str, origin: str, traceback: str, keys: EventKeys) -> None:
    lines = [f"  {line}" for line in traceback.splitlines()]
    log.emit("dataset_error", "\n".join([f"{kind} was raised in {origin}.", *lines]), **keys)


def on_inspect(groups: Sequence[WorkerGroup]) -> None:
    """The answer is the main thread's stack, and then one line of JSON."""
    text = stacks.dump(stacks.snapshot(main_thread().ident))
    with suppress(Exception):  # An index may have a `__repr__` of its own.
        facts = {"rank": log.rank(), "loaders": gather.all_loaders(groups)}
        text += json.dumps(facts).encode() + b"\n"
    with suppress(OSError):
        requests.answer(text)


def _describe(
    group: WorkerGroup, patience: float, call: Optional[Call] = None, limit: str = ""
) -> Report:
    """A stall report. With a call, its thread is one of the suspects."""
    is_stopping, method = group.lifecycle.is_stop_requested, group.config.method
    with suppress(Exception):
        if call and call.starting is not None:
            line = f"  The main process is still starting worker {call.starting}, by {method}."
            return Report([line, *texts.render_stack(gather.stack_of(call.thread))])
        if call and not call.is_waiting and not is_stopping:
            where = "in the sampler, or in unpickling a batch"
            line = f"  The main process is stuck {where}; no worker is:"
            return Report([line, *texts.render_stack(gather.stack_of(call.thread))])
        if group.pin.thread and group.pin.is_busy() and not is_stopping:
            stack = gather.stack_of(group.pin.thread.ident)
            line = "  The pin-memory thread is stuck; no worker is:"
            return Report([] if texts.in_debugger(stack) else [line, *texts.render_stack(stack)])
        workers = gather.stuck_workers(group, patience)
        return texts.stall_report(workers, gather.outstanding(group), is_stopping, method, limit)
    return Report([])


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _report(event: str, headline: str, report: Report, waited: float) -> None:
    if report.lines:
        text = "\n".join([headline, *report.lines])
        log.emit(event, text, seconds=round(waited, 1), **_keys(report.culprit))
