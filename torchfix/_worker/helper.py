"""A worker's helper thread, which takes the loading thread's stack when it is asked.

Runs on that helper, but for `start`.

A stuck worker cannot say where it is stuck, so a second thread does. It sleeps until the
supervisor, `inspect` or `profile` asks. Where the kernel does not kill a worker with its parent, as
on macOS, this thread also ends the worker when the lifeline closes.
"""

import _thread
import faulthandler
import os
import sys
from contextlib import suppress
from multiprocessing import connection
from typing import Optional

from .._base import clock, processes, signals, stacks, system
from .._channel import requests
from .._channel.link import Link
from .._channel.status import ASK_STACK, ASK_UNWIND, Status
from . import handlers

_USUAL_SWITCH, _QUICK_SWITCH = 5000, 20  # in microseconds, as CPython keeps its switch interval


def start(link: Link, status: Status) -> None:
    pipe = None
    if link.config.fixes.stall_report:
        file, pipe = link.slot.rewind(), requests.pipe()
        status.pipe = requests.inode(pipe)
        # If the program has enabled it, a crash's stack belongs in the program's own file.
        if not faulthandler.is_enabled():
            with suppress(OSError):  # A sandbox may refuse its alternate stack.
                faulthandler.enable(file, all_threads=True)
        signals.register_dump(signals.DUMP, file, all_threads=True)
    started = _thread.allocate_lock()
    started.acquire()
    with signals.blocked(signals.ASYNCHRONOUS - {signals.DUMP}):
        _thread.start_new_thread(_serve, (link, status, pipe, _thread.get_ident(), started))
    # Python 3.6 can start a thread after its shutdown has cleared this module, and a spawned worker
    # with one batch to load gets there that soon. A forked one has no such shutdown.
    # From 3.14, faulthandler prints no stack for a crash while any thread has yet to begin.
    if not link.is_forked or sys.version_info >= (3, 14):
        started.acquire()


def _serve(
    link: Link,
    status: Status,
    pipe: Optional[connection.Connection],
    main: int,
    started: _thread.LockType,
) -> None:
    started.release()
    status.helper = processes.thread_id()
    lifelines = [link.lifeline] if link.config.fixes.worker else []
    with suppress(OSError, ValueError):
        while True:
            ready = connection.wait([link.control, *lifelines, *([pipe] if pipe else [])])
            stack = b""
            if link.lifeline in ready:
                break
            if pipe and pipe in ready:
                if os.read(pipe.fileno(), 4096).endswith(requests.EXPECT_SAMPLE):
                    stack = _sample(pipe, main)
                asked = ASK_STACK
            else:
                asked = link.control.recv(64)
            if not asked:
                break
            if ASK_STACK in asked:
                with suppress(OSError):  # /dev/shm may be full.
                    link.slot.write_dump(stack or stacks.dump(stacks.snapshot(main)))
                status.dumps += 1
            if ASK_UNWIND in asked:
                handlers.wake_main_thread(main)
    if lifelines and connection.wait(lifelines, 1):
        os._exit(1)


def _sample(pipe: connection.Connection, main: int) -> bytes:
    """`profile` has said that it will ask in a moment. Get the stack of that very instant.

    A thread that wants the GIL waits 5 ms before it interrupts the one that has it. A dataset that
    runs Python for 3 ms and then reads a file for 1 ms gives the GIL up sooner, so every sample
    would show the read. So we shorten that wait until the request comes, unless the program has
    set one of its own.
    """
    poll = system.poller(pipe)
    _swap_switch_interval(_USUAL_SWITCH, _QUICK_SWITCH)
    is_asked = poll(0.05)  # `profile` may have been killed meanwhile.
    stack, now = stacks.snapshot(main), clock.now()  # That thread soon takes the GIL back.
    _swap_switch_interval(_QUICK_SWITCH, _USUAL_SWITCH)
    if is_asked:
        os.read(pipe.fileno(), 4096)
    return stacks.dump(stack) + b"%s%f" % (requests.SAMPLED_AT, now)


def _swap_switch_interval(old: int, new: int) -> None:
    if round(sys.getswitchinterval() * 1e6) == old:
        sys.setswitchinterval((new + 0.5) / 1e6)  # CPython rounds it down.
