"""A job's processes on Linux and macOS: a process session. `windows` has the same names."""

import ctypes
import os
import signal
import subprocess
from contextlib import suppress
from typing import Any, Callable, Dict, List

from .._base import processes

KILL, INTERRUPTED = signal.SIGKILL, -signal.SIGINT
POPEN_OPTIONS: Dict[str, Any] = {
    "start_new_session": True,
    "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
}


class Session:
    def __init__(self) -> None:
        self._leader = 0

    def add(self, pid: int) -> None:
        self._leader = pid

    def send(self, signum: int) -> None:
        os.killpg(self._leader, signum)

    def processes(self) -> List[int]:
        if not os.path.isdir(processes.PROC):
            table = (line.split() for line in _ps("-A", "-o", "pid=", "-o", "pgid=", "-o", "stat="))
            return [int(p) for p, g, s in table if int(g) == self._leader > 0 and _is_live(s)]
        pids = (int(name) for name in os.listdir(processes.PROC) if name.isdigit())
        stats = ((pid, processes.stat(pid)) for pid in pids)
        return [p for p, s in stats if s and int(s[3]) == self._leader > 0 and _is_live(s[0])]

    def close(self) -> None:
        """Kill them all."""
        for pid in self.processes():
            with suppress(OSError):
                os.killpg(os.getpgid(pid), KILL)  # This also gets one that is being forked.


def _ps(*options: str) -> List[str]:
    done = subprocess.run(["ps", *options], stdout=subprocess.PIPE, universal_newlines=True)
    return done.stdout.splitlines()


def is_running(pid: int) -> bool:
    if os.path.isdir(processes.PROC):
        return _is_live(processes.state(pid))
    return any(map(_is_live, _ps("-o", "stat=", "-p", str(pid))))


def _is_live(state: str) -> bool:
    return state.strip()[:1] not in ("", "Z", "X")


def block_with_the_gil(announce: Callable[[], None]) -> None:
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_init(mutex, None)  # On macOS, all zeros are not a mutex.
    libc.pthread_mutex_lock(mutex)
    announce()
    libc.pthread_mutex_lock(mutex)
