"""Which report is given when, and where it goes. A report that fails never costs the run."""

import sys
from contextlib import suppress
from typing import Deque, List, Optional

from .._group.group import Call, WorkerGroup
from .._group.handle import WorkerHandle
from . import death, gather, stacks, stall

LONG_WAIT = 5.0  # After a wait this long, a Ctrl-C says where the worker was.


def prefix(group: WorkerGroup) -> str:
    rank = gather.rank(group)
    return "torchfix: " if rank is None else f"torchfix: rank {rank}: "


def on_stall(group: WorkerGroup, call: Call, waited: float) -> None:
    lines = _describe(group, patience=0.5, call=call)
    if group.call is call:
        _print(group, f"DataLoader has waited {_span(waited)}. The run goes on.", lines)


def on_ctrl_c(group: WorkerGroup, waited: float) -> None:
    if group.config.stall and waited >= min(LONG_WAIT, group.config.stall):
        lines = _describe(group, patience=0.1)
        _print(group, f"DataLoader had waited {_span(waited)} when interrupted.", lines)


def on_timeout(group: WorkerGroup, error: BaseException) -> None:
    """Add the stall report to the error's text."""
    lines = _describe(group, patience=0.5) if group.config.fixes.stall_report else []
    if lines:
        error.args = ("\n".join([str(error), f"{prefix(group)}the state of the loader:", *lines]),)


def on_stopped(group: WorkerGroup, cut_short: Deque[str]) -> None:
    lines = []
    with suppress(IndexError):  # Two threads may stop the same group.
        while True:
            lines.append(cut_short.popleft())
    if lines:
        headline = "DataLoader workers were stopped at the end of their grace."
        _print(group, headline, stall.summarize_cut_short(lines))


def sigterm_error(group: WorkerGroup, waited: float) -> RuntimeError:
    error = RuntimeError(
        f"DataLoader has waited {_span(waited)} for a batch since SIGTERM. This error gives the "
        "program time to save; the iterator can go on."
    )
    on_timeout(group, error)
    return error


def death_error(group: WorkerGroup, worker: WorkerHandle, pid: int, code: Optional[int]) -> str:
    facts = death.Death(pid, code, worker.status.order, has_started=worker.popen is not None)
    text = death.headline(facts)
    if group.config.fixes.stall_report:
        with suppress(Exception):
            lines = death.explain(
                facts, gather.worker(group, worker), gather.evidence(group, worker)
            )
            text += f"\n{prefix(group)}" + "\n".join(lines)
    return text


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


def _print(group: WorkerGroup, headline: str, lines: List[str]) -> None:
    if lines:
        # stderr may be closed or None, or the collector may have called us from a write to it.
        with suppress(Exception):
            sys.stderr.write("\n".join([prefix(group) + headline, *lines, ""]))
            sys.stderr.flush()
