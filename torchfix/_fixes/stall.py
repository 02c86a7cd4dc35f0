"""The stall report: who is stuck, where, and what to do about it."""

import os
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .._base import board, clock, processes, shield
from . import stacks
from .child import Child
from .crew import Crew

LONG_WAIT = 5.0  # after which a Ctrl-C says where the worker was
_GROUPS = 4  # of workers with one stack each, that a report shows in full
_LINES = 8  # of workers that were cut short
_STATES = {
    "S": "asleep",
    "D": "asleep in the kernel, likely on a disk or a network file system",
    "T": "stopped by a signal",
    "t": "stopped by a debugger",
}


def threshold(crew: Crew) -> float:
    return crew.settings.stall if "stall_report" in crew.fixes else 0.0


def prefix(crew: Crew) -> str:
    names = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
    ranks = [crew.layout.rank(), *map(os.environ.get, names)]
    rank = next((rank for rank in ranks if rank is not None and str(rank).isdigit()), None)
    return "torchfix: " if rank is None else f"torchfix: rank {rank}: "


class Watch:
    """The keeper's clock on the call that is under way. It costs that call nothing."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._threshold = crew, threshold(crew)
        self._call: Optional[Tuple[int, float]] = None
        self._looked_at = clock.now()
        self._waited = self._due = 0.0

    def interval(self) -> float:
        return min(self._threshold / 4 or 30, 1 if self._call and self._threshold else 30)

    def look(self) -> None:
        crew, call, now = self._crew, self._crew.call, clock.now()
        overslept = now - self._looked_at > self.interval() * 1.5 + 0.1  # the job was paused
        since, self._looked_at = max(self._looked_at, call[1] if call else now), now
        if call != self._call:
            self._call, self._waited, self._due = call, 0.0, self._threshold
        if call is None or not self._threshold or overslept or now - call[1] < self._threshold / 8:
            return
        if _is_paused(call[0]):
            return
        self._waited += now - since
        if self._waited >= self._due:
            self._due = 2 * self._waited
            with suppress(Exception):  # a report must never cost the run its keeper
                facts = describe(crew, patience=0.5, caller=call[0])
                if facts and crew.call is call:
                    say(
                        crew,
                        f"DataLoader has waited {_span(self._waited)}. The run goes on.",
                        facts,
                    )
            self._looked_at = clock.now()


def _span(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def say(crew: Crew, headline: str, facts: str) -> None:
    # stderr is closed, or None, or the collector has called us from inside a write to it.
    with suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"{prefix(crew)}{headline}\n{facts}\n")
        sys.stderr.flush()


def on_ctrl_c(crew: Crew) -> None:
    if threshold(crew) and crew.waited >= min(LONG_WAIT, threshold(crew)):
        with suppress(Exception):
            facts = describe(crew, patience=0.1)
            if facts:
                say(crew, f"DataLoader had waited {_span(crew.waited)} when interrupted.", facts)


def on_timeout(crew: Crew, error: BaseException) -> None:
    if "stall_report" in crew.fixes:
        with suppress(Exception):
            facts = describe(crew, patience=0.5)
            if facts:
                error.args = (f"{error}\n{prefix(crew)}the state of the loader:\n{facts}",)


def on_sigterm(crew: Crew) -> RuntimeError:
    text = (
        f"DataLoader has waited {_span(crew.waited_since_sigterm)} for a batch since SIGTERM. This "
        "error gives the program time to save; the iterator can go on."
    )
    error = RuntimeError(text)
    on_timeout(crew, error)
    return error


def note_cut_short(crew: Crew, child: Child, killed: bool) -> None:
    """The grace is over. A worker that has left its loop loses nothing until it is killed."""
    state, name = child.row[board.STATE], f"Worker {child.number} (pid {child.pid})"
    if killed and state >= board.LEAVING:
        crew.cut_short.append(f"  {name} was killed in its clean-up or its exit hooks.")
    elif not killed and state == board.LOADING:
        crew.cut_short.append(f"  {name} was loading {in_hand(crew, child)}.")
    elif not killed and state == board.INITIALIZING:
        crew.cut_short.append(f"  {name} was in its set-up.")


def on_cut_short(crew: Crew) -> None:
    lines, crew.cut_short = crew.cut_short, []
    if lines:
        more = [f"  And {len(lines) - _LINES} more."] if len(lines) > _LINES else []
        advice = "  To let such work finish, raise TORCHFIX_GRACE_SECONDS."
        headline = "DataLoader workers were stopped at the end of their grace."
        say(crew, headline, "\n".join([*lines[:_LINES], *more, advice]))


def describe(crew: Crew, patience: float, caller: Optional[int] = None) -> str:
    """The facts of a stall. Empty if a debugger is its cause."""
    if crew.starting is not None:
        lines = [f"  The main process is still starting worker {crew.starting}, by {crew.method}."]
        return "\n".join([*lines, *stacks.render(_stack_of(caller))])
    if crew.released_at is not None:
        return _describe_workers(crew, patience)
    if caller is not None and not _is_waiting(caller):
        lines = [
            "  The main process is stuck in the sampler, or in unpickling a batch; no worker is:"
        ]
        return "\n".join([*lines, *stacks.render(_stack_of(caller))])
    if crew.pin_thread is not None and (crew.pinned.busy or not crew.pinned.settled.is_set()):
        stack = _stack_of(crew.pin_thread.ident)
        lines = ["  The pin-memory thread is stuck; no worker is:", *stacks.render(stack)]
        return "" if stacks.in_debugger(stack) else "\n".join(lines)
    return _describe_workers(crew, patience)


def _describe_workers(crew: Crew, patience: float) -> str:
    children = [child for child in crew.children if child.pid and not child.gone]
    ticks = {child: processes.cpu_ticks(child.pid) for child in children}
    time.sleep(0.05)
    doing = {child: _activity(child, ticks[child]) for child in children}
    on_lock = {child for child in children if processes.waits_on_lock(child.pid)}
    busy = [child for child in children if child.row[board.STATE] != board.IDLE]
    found = stacks.collect(crew, busy, patience)
    culprit, lines = _culprit(crew, children)
    stack = found.get(culprit, ())
    if stacks.in_debugger(stack) or processes.state(culprit.pid) == "t":
        return ""
    groups: Dict[Tuple[str, stacks.Stack], List[Child]] = {}
    for child in sorted(children, key=lambda child: child is not culprit):
        groups.setdefault((doing[child], found.get(child, ())), []).append(child)
    for (activity, frames), members in list(groups.items())[:_GROUPS]:
        lines.append(f"  {_name(members)} {activity}{':' if frames else '.'}")
        lines += stacks.render(frames, limit=8 if culprit in members else 2)
    others = [child for members in list(groups.values())[_GROUPS:] for child in members]
    if others:
        lines.append(f"  {_name(others)} elsewhere.")
    return "\n".join([*lines, _advice(crew, culprit, culprit in on_lock, doing[culprit])])


def _culprit(crew: Crew, children: Sequence[Child]) -> Tuple[Child, List[str]]:
    owed = [(batch, crew.children[n], task) for batch, (n, task) in sorted(dict(crew.owed).items())]
    busy = [child for child in children if child.row[board.STATE] != board.IDLE]
    # An idle worker may owe tasks for ever: those that came after its iterable had ended.
    candidates = [entry for entry in owed if entry[1] in busy] or owed
    if not candidates or crew.released_at is not None:
        child = (busy or children)[0]
        step = "begin the epoch" if crew.released_at is None else "exit"
        return child, [f"  Worker {child.number} (pid {child.pid}) has yet to {step}."]
    batch, child, task = candidates[0]
    text = f"  Worker {child.number} (pid {child.pid}) owes batch {batch}{samples(crew, task)}."
    if child.row[board.STATE] == board.LOADING:
        text += f" It is loading {in_hand(crew, child)}."
    return child, [text]


def samples(crew: Crew, task: Any) -> str:
    indices = _as_list(crew.layout.indices(task))
    if all(index is None for index in indices):  # an iterable dataset has no indices
        return ""
    more = f", ... ({len(indices)} in all)" if len(indices) > 32 else ""
    return f", of sample indices [{', '.join(repr(i)[:80] for i in indices[:32])}{more}]"


def in_hand(crew: Crew, child: Child) -> str:
    batch, position = child.row[board.BATCH], child.row[board.POSITION]
    if batch not in crew.owed:
        return f"batch {batch}"
    task = crew.owed[batch][1]
    indices = _as_list(crew.layout.indices(task))
    if len(indices) == 1:
        position = 0
    if 0 <= position < len(indices) and indices[position] is not None:
        return f"sample {repr(indices[position])[:200]} of batch {batch}"
    return f"batch {batch}{samples(crew, task)}"


def _as_list(indices: Any) -> List[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return list(indices) if isinstance(indices, (list, tuple, range)) else [indices]


def _activity(child: Child, ticks_before: int) -> str:
    state, system = child.row[board.STATE], processes.state(child.pid)
    activity = _STATES.get(system, "busy")
    if system == "R" or processes.cpu_ticks(child.pid) > ticks_before + 1:
        activity = "using the CPU"
    if state == board.IDLE and system in ("S", "R", ""):
        return "idle"
    return f"still starting, {activity}" if state < board.INITIALIZING else activity


def _name(children: Sequence[Child]) -> str:
    if len(children) == 1:
        return f"Worker {children[0].number} (pid {children[0].pid}) is"
    runs: List[List[int]] = []
    for number in sorted(child.number for child in children):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return f"Workers {', '.join(str(a) if a == b else f'{a}-{b}' for a, b in runs)} are"


def _advice(crew: Crew, culprit: Child, on_lock: bool, activity: str) -> str:
    if activity == "idle":
        return (
            "  Likely cause: the batch is loaded, and is still being pickled. Look at its "
            "`__reduce__` or `__getstate__`."
        )
    if on_lock and crew.method == "fork":
        return (
            "  Likely cause: it waits for a lock, and one that is held at a fork stays locked in "
            "the worker. Set TORCHFIX_START_METHOD=spawn to start workers without fork."
        )
    return "  If loading is just this slow, raise TORCHFIX_STALL_SECONDS."


def _frames(thread: Optional[int]) -> List[Any]:
    frame = sys._current_frames().get(thread or 0)
    return [] if frame is None else list(traceback.walk_stack(frame))


def _stack_of(thread: Optional[int]) -> stacks.Stack:
    frames = reversed(_frames(thread))
    stack = ((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    return tuple(entry for entry in stack if not stacks.is_ours(entry[0]))


def _is_waiting(thread: int) -> bool:
    return any(frame.f_code is Crew.wait.__code__ for frame, _ in _frames(thread)[:8])


def _is_paused(thread: int) -> bool:
    in_handler = any(shield.runs_handler(frame) for frame, _ in _frames(thread))
    return in_handler or stacks.in_debugger(_stack_of(thread))
