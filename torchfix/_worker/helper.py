"""A worker's helper thread. It sleeps until it is asked, or until the main process has gone."""

import _thread
import faulthandler
import os
import sys
from contextlib import suppress
from multiprocessing import connection
from typing import Optional

from .._base import frames, processes, signals
from .._channel import control, requests
from .._channel.link import Link
from .._channel.status import Status
from . import handlers


def start(link: Link, words: Status) -> None:
    pipe = None
    if link.config.fixes.stall_report:
        file, pipe = link.slot.rewind(), requests.pipe()
        words.pipe = requests.inode(pipe)
        # If the program has enabled it, a crash's stack belongs in the program's own file.
        if not faulthandler.is_enabled():
            with suppress(OSError):  # A sandbox may refuse its alternate stack.
                faulthandler.enable(file, all_threads=True)
        signals.register_dump(signals.DUMP, file, all_threads=True)
    started = _thread.allocate_lock()
    started.acquire()
    with signals.blocked(signals.ASYNCHRONOUS - {signals.DUMP}):
        _thread.start_new_thread(_serve, (link, words, pipe, _thread.get_ident(), started))
    # Python 3.6 can start a thread after its shutdown has cleared this module, and a spawned worker
    # with one batch to load gets there that soon. A forked one has no such shutdown.
    # From 3.14, faulthandler prints no stack for a crash while any thread has yet to begin.
    if not link.is_forked or sys.version_info >= (3, 14):
        started.acquire()


def _serve(
    link: Link,
    words: Status,
    pipe: Optional[connection.Connection],
    main: int,
    started: _thread.LockType,
) -> None:
    started.release()
    words.helper = processes.thread_id()
    lifelines = [link.lifeline] if link.config.fixes.worker else []
    with suppress(OSError, ValueError):
        while True:
            ready = connection.wait([link.control, *lifelines, *([pipe] if pipe else [])])
            if link.lifeline in ready:
                break
            if pipe and pipe in ready:
                os.read(pipe.fileno(), 4096)
                asked = control.ASK_STACK
            else:
                asked = link.control.recv(64)
            if not asked:
                break
            if control.ASK_STACK in asked:
                with suppress(OSError):  # /dev/shm may be full.
                    link.slot.write_dump(frames.dump(main))
                words.dumps += 1
            if control.ASK_UNWIND in asked:
                handlers.nudge(main)
    if lifelines and connection.wait(lifelines, 1):
        os._exit(1)
