"""What the system can tell about processes. Runs anywhere.

It all comes from /proc. Where there is none, or the process has gone, the answer is empty or 0.
"""

import io
import mmap
import os
import signal
import sys
from contextlib import suppress
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Union

from . import system

PROC, CGROUPS = system.PROC, "/sys/fs/cgroup"
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
# A dataset's tests often mock `os.listdir`. This is the same function, from `posix` or `nt`.
listdir: Callable[[str], List[str]] = sys.modules[os.name].listdir


def read(path: str) -> str:
    try:
        with io.FileIO(path) as file:  # A dataset's tests may have mocked `open`.
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def stat(pid: Union[int, str]) -> List[str]:
    """The fields of /proc/PID/stat from the state on: state, parent, group, session, ..."""
    return read(f"{PROC}/{pid}/stat").rpartition(")")[2].split()


def state(pid: int) -> str:
    return "".join(stat(pid)[:1])


def cpu_ticks(pid: int, thread: int = 0) -> int:
    """Its CPU time in clock ticks: fields 14 and 15 of /proc/PID/stat, of which `stat` begins at
    3."""
    return sum(map(int, stat(f"{pid}/task/{thread}" if thread else pid)[11:13]))


def details(pid: int) -> Dict[str, str]:
    """The lines of /proc/PID/status. `pid` may be a thread's id."""
    lines = (line.partition(":") for line in read(f"{PROC}/{pid}/status").splitlines())
    return {name: value.strip() for name, _, value in lines}


def waits_in(pid: int) -> str:
    """The kernel's function in which it sleeps, or "0". `pid` may be a thread's id."""
    return read(f"{PROC}/{pid}/wchan")


def in_mask(mask: str, signum: int) -> bool:
    """For the sets of signals among the `details`."""
    return bool(int(mask, 16) >> (signum - 1) & 1)


def threads(pid: int) -> List[int]:
    try:
        return [int(name) for name in listdir(f"{PROC}/{pid}/task")]
    except OSError:
        return []


def thread_id() -> int:
    """The kernel's id of this thread, or 0. `threading.get_native_id` needs Python 3.8."""
    try:
        return int(os.readlink(f"{PROC}/thread-self").rpartition("/")[2])
    except OSError:
        return 0


def send(pid: int, signum: int) -> None:
    with suppress(OSError):
        os.kill(pid, signum)


def trees(roots: Sequence[int], across_sessions: bool) -> List[int]:
    """These processes and their descendants, each after its parent."""
    children: Dict[int, List[int]] = {}
    with suppress(OSError):
        for name in filter(str.isdigit, listdir(PROC)):
            fields = stat(int(name))
            # A process whose session has its own pid has called `setsid`.
            if fields and (across_sessions or fields[3] != name):
                children.setdefault(int(fields[1]), []).append(int(name))
    found = list(roots)
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def kill_trees(roots: Sequence[int]) -> None:
    """Kill these processes and their descendants.

    One that has a session of its own is spared. That is `torch_shm_manager`, which must live to
    remove the shared-memory files of the dead.
    """
    for pid in trees(roots, across_sessions=False):
        send(pid, KILL)


def anonymous_bytes(pid: int) -> int:
    """Its resident memory, without files and shared memory."""
    _, resident, shared = (read(f"{PROC}/{pid}/statm") or "0 0 0").split()[:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def cgroups(pid: int, controller: str) -> Iterator[str]:
    """The folders of its cgroup and of those above. A container sees its own at the root."""
    for line in read(f"{PROC}/{pid}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            root, names = f"{CGROUPS}/{controller}" if controllers else CGROUPS, path.split("/")
            yield from (root + "/".join(names[:end]) for end in range(len(names), 0, -1))


def oom_kills() -> Optional[int]:
    """How many processes the kernel has killed for memory in this process's cgroup."""
    for folder in cgroups(os.getpid(), "memory"):
        words = (read(f"{folder}/memory.events") or read(f"{folder}/memory.oom_control")).split()
        if "oom_kill" in words:
            return int(words[words.index("oom_kill") + 1])
    return None
