"""Read the stacks that faulthandler writes, and show them."""

import linecache
import os
import re
from typing import List, Tuple

from .._base.frames import is_ours
from .facts import Stack

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(Current thread 0x|Thread 0x|Stack \()", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def parse(dump: str, has_crashed: bool = False) -> Stack:
    """The stack of the thread that loads samples, or of the one that crashed."""
    threads = _threads(dump)
    # The loading thread is the oldest, which faulthandler prints last.
    chosen = [text for text in threads if has_crashed and text.startswith("Current")]
    chosen = chosen or ([] if is_truncated(dump) else threads)
    frames: List[Tuple[str, int, str]] = []
    for file, line, function in _FRAME.findall("".join(chosen[-1:])):
        if not is_ours(_unescape(file)):
            frames.append((_unescape(file), int(line), _unescape(function)))
        elif function == "_run_loop":
            break  # The frames below our worker's entry are those that a fork has inherited.
    return tuple(reversed(frames))


def is_truncated(dump: str) -> bool:
    """faulthandler prints the newest 100 threads, and then a line of dots."""
    return "\n..." in "".join(_threads(dump)[-1:])


def _threads(dump: str) -> List[str]:
    starts = [match.start() for match in _THREAD.finditer(dump)]
    return [dump[start:end] for start, end in zip(starts, [*starts[1:], len(dump)])]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int("".join(match.groups("")), 16)), text)


def render(stack: Stack, limit: int = 8, folder: str = "") -> List[str]:
    """`folder` is the working directory, if the stack is that of another program."""
    lines = [f"    ({len(stack) - limit} outer frames left out)"] if len(stack) > limit else []
    for file, line, function in stack[-limit:]:
        lines.append(f'    File "{file}", line {line}, in {function}')
        source = linecache.getline(os.path.join(folder, file), line).strip()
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
