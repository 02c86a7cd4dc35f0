"""A worker's helper thread. It sleeps until it is asked, or until the main process has gone."""

import _thread
import faulthandler
import os
import signal
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from .._base import board, processes, shield, signals

ASK_STACK, ASK_UNWIND, PING = b"s", b"u", b"p"


def start(link: Any, row: Any) -> None:
    if "stall_report" in link.fixes:
        file = link.slot.rewind()
        faulthandler.enable(file, all_threads=True)
        if signals.DUMP:
            faulthandler.register(signals.DUMP, file, all_threads=True)
    started = _thread.allocate_lock()
    started.acquire()
    with signals.blocked(signals.ASYNCHRONOUS - {signals.DUMP}):
        _thread.start_new_thread(_help, (link, row, _thread.get_ident(), started))
    # Python 3.6 can start a thread after its shutdown has cleared this module, and a spawned worker
    # with one batch to load gets there that soon. A forked one has no such shutdown.
    if not link.forked:
        started.acquire()


def _help(link: Any, row: Any, main: int, started: _thread.LockType) -> None:
    started.release()
    row[board.HELPER] = processes.thread_id()
    watched = [link.control, link.lifeline] if "worker" in link.fixes else [link.control]
    with suppress(OSError, ValueError):
        while link.lifeline not in connection.wait(watched):
            requests = link.control.recv(64)
            if not requests:
                break
            if ASK_STACK in requests:
                # With the GIL in hand this is safe, and no system call of the sample's sees it.
                faulthandler.dump_traceback(link.slot.rewind(), all_threads=True)
                row[board.DUMPS] += 1
            if PING in requests:
                row[board.PINGS] += 1
            if ASK_UNWIND in requests:
                shield.send_to_thread(main, signal.SIGINT)
    if "worker" in link.fixes and connection.wait([link.lifeline], 1):
        os._exit(1)
