"""Take another thread's stack, and write and read it in faulthandler's format. Runs anywhere."""

import faulthandler
import io
import re
import sys
from contextlib import suppress
from itertools import accumulate, chain, islice, repeat, takewhile
from operator import attrgetter, methodcaller
from typing import List, Optional, Tuple

from . import files, system

Entry = Tuple[str, int, str]  # a frame's file, line and function

_THREAD = re.compile(r"^(Current thread 0x|Thread 0x|Stack \()", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def snapshot(thread: Optional[int]) -> List[Entry]:
    """The stack of another thread, innermost first.

    If that thread got the GIL while we held one of its frames, that function could return and yet
    keep its variables: a file that it has written would not be closed in time. So the walk is made
    of iterators that are written in C, which run with no bytecode, and so no switch, in between.
    """
    if system.IS_FREE_THREADED:
        return _ask_faulthandler(thread)
    innermost = islice(map(methodcaller("get", thread), iter(sys._current_frames, None)), 1)
    outwards = accumulate(chain(innermost, repeat("f_back")), getattr)
    entry = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
    return list(map(entry, takewhile(bool, outwards)))


def _ask_faulthandler(thread: Optional[int]) -> List[Entry]:
    """On free-threaded Python, reading a running thread's frame can crash (cpython #118680).

    Even a frame that we have only looked at keeps its variables until our thread next runs. After a
    slow `next()`, a `break` would so leave the iterator and its workers alive. faulthandler stops
    all threads while it writes, and makes no frame objects.
    """
    with suppress(OSError), io.FileIO(files.shared_file(), "r+") as file:
        faulthandler.dump_traceback(file, all_threads=True)
        file.seek(0)
        for text in by_thread(file.readall().decode("ascii", "replace")):
            if re.match(rf"(Current t|T)hread 0x0*{thread or 0:x} ", text):
                return parse(text)
    return []


def dump(stack: List[Entry]) -> bytes:
    """A snapshot in faulthandler's format, so that one parser reads both. faulthandler itself
    prints only the newest 100 threads, and the one that loads is the oldest."""
    lines = ["Stack (most recent call first):\n"]
    for file, line, function in stack[:100]:  # faulthandler's limit on frames
        lines.append(f'  File "{file}", line {line or 0} in {function}\n')
    return "".join(lines).encode("ascii", "backslashreplace")


def by_thread(text: str) -> List[str]:
    """The parts of a dump, one for each thread, newest first."""
    starts = [match.start() for match in _THREAD.finditer(text)]
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)])]


def parse(text: str) -> List[Entry]:
    """One thread's stack, from faulthandler's format."""
    found = re.findall(r'(?m)^  File "(.*)", line (\d+) in (.*)$', text)
    return [(_unescape(file), int(line), _unescape(function)) for file, line, function in found]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int("".join(match.groups("")), 16)), text)
