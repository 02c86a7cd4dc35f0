"""Which report is given when. A report that fails never costs the run."""

import json
from contextlib import suppress
from threading import main_thread
from typing import List, Optional, Sequence, Type

from .._base import clock, frames, system
from .._channel import failures, requests, status
from .._group.group import Call, WorkerGroup
from .._group.handle import Loss, WorkerHandle
from . import death, gather, loaders, log, stacks, stall
from .facts import Worker

LONG_WAIT = 5.0  # After a wait this long, a Ctrl-C or a SIGTERM says where the worker was.
_TERM = system.TERM.name


def is_long(group: WorkerGroup, waited: float) -> bool:
    return bool(group.config.stall) and waited >= min(LONG_WAIT, group.config.stall)


def on_stall(group: WorkerGroup, call: Call, waited: float) -> None:
    lines = _describe(group, patience=0.5, call=call)
    if lines and group.call is call:
        call.has_stall_report = True
        _report("stall", f"DataLoader has waited {_span(waited)}. The run goes on.", lines, waited)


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
            lines = _describe(group, patience=0.2, call=None if is_waiting else call)
            _report("sigterm", f"DataLoader had waited {_span(waited)} at {_TERM}.", lines, waited)


def on_timeout(group: WorkerGroup, error: BaseException, waited: float) -> None:
    error.args = (_with_state(group, _with_limit(group, str(error))),)
    log_timeout(str(error), waited)


def log_timeout(text: str, waited: float) -> None:
    log.emit("timeout", text, seconds=round(waited, 1))


def timeout_text(group: WorkerGroup, seconds: float) -> str:
    """For a time-out that we raise. It begins with torch's words, which programs match."""
    return _with_state(group, _with_limit(group, f"DataLoader timed out after {seconds} seconds"))


def on_stuck(group: WorkerGroup, worker: WorkerHandle, seconds: float) -> Loss:
    """This worker is about to be killed for a time-out."""
    error = timeout_text(group, seconds)
    text = f"DataLoader worker {worker.number} (pid {worker.pid}) is stuck, and is killed."
    log.emit("worker_kill", f"{text} {error}", worker_pid=worker.pid)
    return Loss(worker.pid, error, _summary(group, worker, f"timed out after {seconds:g} s"))


def _with_limit(group: WorkerGroup, text: str) -> str:
    note = f"\n{log.prefix()}that limit is TORCHFIX_TIMEOUT_SECONDS."
    return text + note if group.config.timeout else text


def sigterm_error(group: WorkerGroup, waited: float) -> RuntimeError:
    text = _with_state(
        group,
        f"DataLoader has waited {_span(waited)} for a batch since {_TERM}. This error gives the "
        "program time to save; the iterator can go on.",
    )
    log_timeout(text, waited)
    return RuntimeError(text)


def _with_state(group: WorkerGroup, text: str) -> str:
    """Add the stall report to an error's text."""
    lines = _describe(group, patience=0.5) if group.config.fixes.stall_report else []
    return "\n".join([text, f"{log.prefix()}the state of the loader:", *lines]) if lines else text


def on_slow_stop(workers: Sequence[Worker], waited: float, grace: float) -> None:
    limit = f", and gives them up to {_span(grace)}" if grace < float("inf") else ""
    headline = f"DataLoader has waited {_span(waited)} for its workers to stop{limit}."
    lines = stall.list_workers([(stall.doing(worker), ()) for worker in workers])
    _report("slow_stop", headline, [*lines, "  Ctrl-C skips the wait."], waited)


def on_stopped(losses: Sequence[Worker], method: str) -> None:
    if losses:
        headline = "DataLoader workers were stopped at the end of their grace."
        lines = stall.list_workers([(stall.doing(worker), worker.stack) for worker in losses])
        log.emit("cut_short", "\n".join([headline, *lines, stall.stop_advice(losses, method)]))


def on_kill(worker: WorkerHandle) -> None:
    text = f"DataLoader worker {worker.number} (pid {worker.pid}) did not stop, and was killed."
    log.emit("worker_kill", text, worker_pid=worker.pid)


def on_death(group: WorkerGroup, worker: WorkerHandle, pid: int, code: Optional[int]) -> Loss:
    facts = death.Death(pid, code, worker.status.order, has_started=worker.popen is not None)
    text = death.headline(facts)
    kind: Type[Exception] = RuntimeError
    if worker.status.has_raised and worker.status.state == status.UNPICKLING:
        kind, traceback = failures.read_back(gather.dump_of(worker))
        text += f"\n{log.prefix()}{death.unpickling(worker.number, group.config.method, traceback)}"
    elif group.config.fixes.stall_report:
        with suppress(Exception):
            lines = death.explain(
                facts, gather.worker(group, worker), gather.evidence(group, worker)
            )
            text += f"\n{log.prefix()}" + "\n".join(lines)
    log.emit("worker_death", text, worker_pid=pid)
    return Loss(pid, text, _summary(group, worker, death.how(facts)), kind)


def _summary(group: WorkerGroup, worker: WorkerHandle, how: str) -> str:
    with suppress(Exception):  # An index may have a `__repr__` of its own.
        how += f". It {death.doing(gather.worker(group, worker))}"
    return " ".join(how.split())  # That `__repr__` may have several lines.


def on_replacement(old: WorkerHandle, new: WorkerHandle, outcome: str) -> None:
    assert old.loss is not None
    pid, new_pid = old.loss.pid, new.loss.pid if new.loss else new.pid
    text = f"DataLoader worker {old.number} (pid {pid}) {old.loss.summary}. {outcome}".strip()
    log.emit("worker_replaced", f"{text} Its replacement has pid {new_pid}.", worker_pid=pid)
    log.flush()  # The program may end next.


def on_dataset_error(kind: str, origin: str, traceback: str) -> None:
    lines = [f"  {line}" for line in traceback.splitlines()]
    log.emit("dataset_error", "\n".join([f"{kind} was raised in {origin}.", *lines]))


def on_inspect(groups: Sequence[WorkerGroup]) -> None:
    """The answer is the main thread's stack, and then one line of JSON."""
    text = frames.dump(main_thread().ident)
    with suppress(Exception):  # An index may have a `__repr__` of its own.
        facts = {"rank": log.rank(), "loaders": loaders.describe_all(groups)}
        text += json.dumps(facts).encode() + b"\n"
    with suppress(OSError):
        requests.answer(text)


def _describe(group: WorkerGroup, patience: float, call: Optional[Call] = None) -> List[str]:
    """The lines of a stall report. With a call, its thread is one of the suspects."""
    is_stopping, method = group.lifecycle.is_stop_requested, group.config.method
    with suppress(Exception):
        if call and call.starting is not None:
            line = f"  The main process is still starting worker {call.starting}, by {method}."
            return [line, *stacks.render(gather.stack_of(call.thread))]
        if call and not call.is_waiting and not is_stopping:
            where = "in the sampler, or in unpickling a batch"
            line = f"  The main process is stuck {where}; no worker is:"
            return [line, *stacks.render(gather.stack_of(call.thread))]
        if group.pin.thread and group.pin.is_busy() and not is_stopping:
            stack = gather.stack_of(group.pin.thread.ident)
            line = "  The pin-memory thread is stuck; no worker is:"
            return [] if stacks.in_debugger(stack) else [line, *stacks.render(stack)]
        workers = gather.stuck_workers(group, patience)
        return stall.describe(workers, gather.owed(group), is_stopping, method)
    return []


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def _report(event: str, headline: str, lines: List[str], waited: float) -> None:
    if lines:
        log.emit(event, "\n".join([headline, *lines]), seconds=round(waited, 1))
