"""A job's processes on Windows: a console and a job object. `posix` has the same names."""

import sys

assert sys.platform == "win32"  # for the type checker

import ctypes
import signal
import subprocess
from typing import Any, Callable, Dict, List

from .._base import windows

KILL, INTERRUPTED = signal.SIGTERM, 0xC000013A
POPEN_OPTIONS: Dict[str, Any] = {"creationflags": 0x08000000}  # a new console, with no window
_kernel = ctypes.WinDLL("kernel32")
# Only a process that is attached to a console can press its keys.
_PRESS = """
import ctypes, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGBREAK, signal.SIG_IGN)
kernel, (pid, key) = ctypes.windll.kernel32, map(int, sys.argv[1:])
kernel.FreeConsole()
kernel.AttachConsole(pid) or sys.exit(1)
sys.exit(0 if kernel.GenerateConsoleCtrlEvent(key, 0) else 2)
"""


class _Ids(ctypes.Structure):  # JOBOBJECT_BASIC_PROCESS_ID_LIST
    _fields_ = (("counts", ctypes.c_uint32 * 2), ("pids", ctypes.c_size_t * 1024))


class Session:
    def __init__(self) -> None:
        _kernel.SetConsoleCtrlHandler(None, False)  # Jobs would inherit an ignored Ctrl-C.
        self._job, self._leader = windows.Job(takes_descendants=True), 0

    def add(self, pid: int) -> None:
        self._job.add(pid)
        self._leader = pid

    def send(self, signum: int) -> None:
        key = signal.CTRL_C_EVENT if signum == signal.SIGINT else signal.CTRL_BREAK_EVENT
        command = [sys.executable, "-ISc", _PRESS, str(self._leader), str(int(key))]
        done = subprocess.run(command, input=b"", stdout=subprocess.PIPE, **POPEN_OPTIONS)
        if done.returncode == 1:
            raise ProcessLookupError("the job's console has gone")
        if done.returncode == 2:
            raise NotImplementedError("this console has no such key")  # Wine 8 lacks Ctrl-Break.

    def processes(self) -> List[int]:
        ids, process_id_list = _Ids(), 3
        _kernel.QueryInformationJobObject(
            self._job.handle, process_id_list, ctypes.byref(ids), ctypes.sizeof(ids), None
        )
        return list(filter(is_running, ids.pids[: ids.counts[1]]))

    def close(self) -> None:
        """Kill them all."""
        _kernel.TerminateJobObject(self._job.handle, 1)
        _kernel.CloseHandle(self._job.handle)
        self._job.handle.value = -1  # None would mean the job that this process is in.


def is_running(pid: int) -> bool:
    return windows.wait_for(pid, 0) is None


def block_with_the_gil(announce: Callable[[], None]) -> None:
    sleep = ctypes.PyDLL("kernel32").Sleep
    announce()
    sleep(600_000)
