"""Get a worker's Python stack without harming it, even while it holds the GIL."""

import linecache
import os
import re
import time
from typing import Dict, List, Sequence, Tuple

from .._base import board, clock, processes, signals
from . import worker_helper
from .child import Child
from .crew import Crew

Stack = Tuple[Tuple[str, int, str], ...]  # file, line and function, outermost first
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_OURS = tuple(os.path.join(_PACKAGE, name) for name in ("_base", "_channel", "_fixes", "_patching"))


def collect(crew: Crew, children: Sequence[Child], patience: float) -> Dict[Child, Stack]:
    children = [c for c in children if c.row[board.STATE] >= board.INITIALIZING]
    answers = {child: child.row[board.DUMPS] for child in children}
    for child in children:
        crew.board.clear_dump(child.number)
        child.ask(worker_helper.ASK_STACK)
    silent, deadline = children, clock.now() + patience
    while silent and clock.now() < deadline:
        time.sleep(0.005)
        silent = [child for child in silent if child.row[board.DUMPS] == answers[child]]
    # These hold the GIL, so their frames stand still and faulthandler's C handler can read them.
    for child in silent if signals.DUMP else ():
        # A signal would end a sleeping thread's system call early, so the helper thread takes it.
        running = processes.state(child.pid) == "R"
        target = child.pid if running else child.row[board.HELPER] or child.pid
        if not child.gone and signals.DUMP:
            processes.send(target, signals.DUMP)
    stacks: Dict[Child, Stack] = {}
    deadline = clock.now() + patience
    while True:
        before = stacks
        stacks = {child: parse(crew.board.dump(child.number)) for child in children}
        if not silent or clock.now() > deadline or (stacks == before and all(stacks.values())):
            return stacks
        time.sleep(0.02)


def parse(dump: str, crashed: bool = False) -> Stack:
    """The stack of the thread that loads samples, or of the one that crashed."""
    threads = _threads(dump)
    chosen = [text for text in threads if crashed and text.startswith("Current")] or threads[-1:]
    frames: List[Tuple[str, int, str]] = []
    for file, line, function in _FRAME.findall("".join(chosen[-1:])):
        if is_ours(file) and function == "_run":
            break  # below it is only what a forked worker has inherited
        if not is_ours(file):
            frames.append((_unescape(file), int(line), _unescape(function)))
    return tuple(reversed(frames))


def _threads(dump: str) -> List[str]:
    """faulthandler prints the oldest thread last."""
    starts = [m.start() for m in re.finditer(r"^(Current thread|Thread) 0x", dump, re.MULTILINE)]
    return [dump[start:end] for start, end in zip(starts, [*starts[1:], len(dump)])]


def _unescape(text: str) -> str:
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda m: chr(int("".join(m.groups("")), 16)), text)


def render(stack: Stack, limit: int = 8) -> List[str]:
    lines = [f"    ({len(stack) - limit} outer frames left out)"] if len(stack) > limit else []
    for file, line, function in stack[-limit:]:
        lines.append(f'    File "{file}", line {line}, in {function}')
        source = linecache.getline(file, line).strip()
        if source:
            lines.append(f"      {source}")
    return lines


def in_debugger(stack: Stack) -> bool:
    for file, _, function in stack:
        name = os.path.basename(file)
        # Under a debugger every stack begins in it. These functions mean that it has stopped.
        if name in ("bdb.py", "pdb.py") and function in ("interaction", "trace_dispatch"):
            return True
        if "pydevd" in file and function.endswith("do_wait_suspend"):
            return True
    return False


def is_ours(file: str) -> bool:
    return _unescape(file).startswith(_OURS)
