"""A worker's helper thread. It sleeps until it is asked, or until the main process has gone."""

import _thread
import faulthandler
import os
import signal
from contextlib import suppress
from multiprocessing import connection

from .._base import processes, signals
from .._channel import control
from .._channel.link import Link
from .._channel.status import Status


def start(link: Link, words: Status) -> None:
    if link.config.fixes.stall_report:
        file = link.slot.rewind()
        faulthandler.enable(file, all_threads=True)
        if signals.DUMP:
            faulthandler.register(signals.DUMP, file, all_threads=True)
    started = _thread.allocate_lock()
    started.acquire()
    with signals.blocked(signals.ASYNCHRONOUS - {signals.DUMP}):
        _thread.start_new_thread(_serve, (link, words, _thread.get_ident(), started))
    # Python 3.6 can start a thread after its shutdown has cleared this module, and a spawned worker
    # with one batch to load gets there that soon. A forked one has no such shutdown.
    if not link.is_forked:
        started.acquire()


def _serve(link: Link, words: Status, main: int, started: _thread.LockType) -> None:
    started.release()
    words.helper = processes.thread_id()
    lifelines = [link.lifeline] if link.config.fixes.worker else []
    with suppress(OSError, ValueError):
        while link.lifeline not in connection.wait([link.control, *lifelines]):
            requests = link.control.recv(64)
            if not requests:
                break
            if control.ASK_STACK in requests:
                # This is safe with the GIL in hand, and it interrupts no system call of a sample's.
                faulthandler.dump_traceback(link.slot.rewind(), all_threads=True)
                words.dumps += 1
            if control.PING in requests:
                words.pings += 1
            if control.ASK_UNWIND in requests:
                signals.send_to_thread(main, signal.SIGINT)
    if lifelines and connection.wait(lifelines, 1):
        os._exit(1)
