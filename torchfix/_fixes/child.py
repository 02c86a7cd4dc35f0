"""The main process's handle on one worker."""

import os
import threading
import time
from contextlib import suppress
from multiprocessing import Pipe, connection, process
from typing import Any, Callable, Dict, Optional

from .._base import board, clock, processes, signals, wakeup
from .._channel import frames
from . import worker_helper

TO_ANSWER = 0.25  # a worker that has not begun to unwind by then is stuck in native code
TO_ANSWER_IF_BUSY = 1.0  # unless it is computing or reading a disk, and so may yet return
TO_CLEAN_UP = 2.0  # for `finally` blocks that have begun, and again for exit hooks


class Child:
    def __init__(self, number: int, row: Any, wake_keeper: Callable[[], None]) -> None:
        self.number, self.row, self._wake_keeper = number, row, wake_keeper
        self.process: Any = None
        self.popen: Any = None  # kept, because `Process.close` drops it
        self.pid = 0  # until it has started
        self.retired = False  # the framework has told it to exit
        self.gone = False
        self.exit_code: Optional[int] = None
        self.ordered_at: Optional[float] = None
        self.killed_at: Optional[float] = None
        self._unwound_at: Optional[float] = None
        self.sigint_count = 0
        self.verdicts: Dict[int, bool] = {}  # signal: whether the program handled it when it came
        self.received = 0  # how many of its messages have come
        # The task that it had in hand when we last took descriptors of its: see `holds_up_fetch`.
        self.task_at_receipt: Optional[int] = None
        self.channel, self.far_channel = frames.socket_pair()
        self.control, self.far_control = wakeup.socket_pair()
        self.far_lifeline, self.lifeline = Pipe(duplex=False)
        self._parent = os.getpid()
        self._lock = threading.RLock()

    def adopt(self) -> None:
        """Take charge of the process, once it has started."""
        self.popen = popen = self.process._popen
        if os.name == "posix":
            # Not on the Process: multiprocessing's exit hook calls these on its Popen.
            popen.poll, popen.terminate = self._poll, self._terminate
            _close_parents_pipe(popen)
        self.far_channel.close()
        self.far_control.close()
        self.far_lifeline.close()
        vars(self.process).pop("_args", None)  # as Python does from 3.7
        self.pid = self.process.pid

    def has_exited(self) -> bool:
        self.exit_code = self.popen.poll()
        # A fork server reaps its children itself, and always tells the status.
        if self.exit_code is None and os.name == "posix" and self.popen.method != "forkserver":
            try:
                os.kill(self.pid, 0)
            except OSError:  # reaped behind our back: by psutil, or as SIGCHLD is ignored
                self.exit_code = self.popen.poll()
                # As `subprocess` does. Or multiprocessing would keep it, and signal it at exit.
                self.popen.returncode = self.exit_code or 0
                return True
        return self.exit_code is not None

    def order(self, order: int) -> None:
        """Tell the worker to unwind or to die. The keeper repeats that, and then kills it."""
        if self.ordered_at is None and not self.gone:
            self.row[board.ORDER], self.ordered_at = order, clock.now()

    def nudge(self) -> None:
        if self.row[board.STATE] < board.LEAVING:
            if signals.NUDGE:
                processes.send(self.pid, signals.NUDGE)
            else:
                self.ask(worker_helper.ASK_UNWIND)

    def ask(self, request: bytes) -> None:
        with suppress(OSError):
            self.control.send(request)

    def has_batch_on_its_way(self) -> bool:
        row = self.row
        return row is not None and row[board.PUT] > self.received

    def holds_up_fetch(self) -> bool:
        """Whether stock torch would still be fetching our last batch from this worker.

        That fetch waits for the worker's GIL, and `timeout=` does not count it. So on stock a
        sample that holds the GIL can outlast the time-out, and programs that work rely on that.
        """
        row = self.row
        if row[board.STATE] != board.LOADING or row[board.TAKEN] != self.task_at_receipt:
            return False
        answered, deadline = row[board.PINGS], clock.now() + TO_ANSWER
        self.ask(worker_helper.PING)
        while row[board.PINGS] == answered and clock.now() < deadline:
            time.sleep(0.001)
        return bool(row[board.PINGS] == answered)

    def is_overdue(self, now: float) -> bool:
        assert self.ordered_at is not None
        state = self.row[board.STATE]
        if state < board.INITIALIZING:  # still importing, with nothing of the dataset's to lose
            return True
        if state == board.DONE:
            self._unwound_at = self._unwound_at or now
            return now - self._unwound_at >= TO_CLEAN_UP
        if state == board.LEAVING:
            return now - self.ordered_at >= TO_CLEAN_UP
        is_busy = processes.state(self.pid) in ("R", "D")
        return now - self.ordered_at >= (TO_ANSWER_IF_BUSY if is_busy else TO_ANSWER)

    def close(self) -> None:
        """Close our ends."""
        self.channel.close()
        self.control.close()
        self.lifeline.close()

    def let_go(self) -> None:
        """Break the cycles through the process, for programs that turn the collector off."""
        self.close()
        self.far_channel.close()
        self.far_control.close()
        self.far_lifeline.close()
        self.row = self._wake_keeper = None  # type: ignore[assignment]
        if self.process is not None:
            vars(self.process).pop("start", None)
            for name in ("poll", "terminate") if self.popen else ():
                vars(self.popen).pop(name, None)
            if self.popen and self.popen.returncode is not None:
                # As `join` does, or its descriptors would stay open until the next `start`.
                vars(process)["_children"].discard(self.process)

    def _poll(self, flag: int = getattr(os, "WNOHANG", 0)) -> Optional[int]:
        # Of two threads that reap at once, the loser takes the process for alive. The keeper is
        # one, and a program that calls `join` or `is_alive` is the other.
        popen = self.popen
        while os.getpid() == self._parent:
            with self._lock:
                code: Optional[int] = type(popen).poll(popen, os.WNOHANG)
            if code is not None or flag == os.WNOHANG or self.gone:
                return code
            if connection.wait([popen.sentinel], 0.05):
                time.sleep(0.0005)  # the sentinel closes a moment before the exit is complete
        return None

    def _terminate(self) -> None:
        # SIGTERM would not do: the worker leaves that to the main process.
        wake = self._wake_keeper
        if os.getpid() == self._parent and wake is not None:
            with suppress(TypeError):  # the keeper has just let go of the row
                self.order(board.UNWIND)
            wake()


def _close_parents_pipe(popen: Any) -> None:
    """From Python 3.8 each process has a pipe that only tells it of its parent's death.

    The lifeline does that too, and takes that pipe's place in the worker. Keeping both would cost
    a loader more descriptors than jobs at their limit can spare.
    """
    finalizer = getattr(popen, "finalizer", None)
    held = getattr(finalizer, "_args", None) or ()
    if finalizer is not None and len(held) == 2 and popen.sentinel in held:
        finalizer._args = (popen.sentinel,)
        os.close(held[1 - held.index(popen.sentinel)])
