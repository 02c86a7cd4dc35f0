"""Find the processes of running jobs, and ask them. `_channel/requests.py` is the job's side."""

import json
import os
import re
import threading
from contextlib import suppress
from functools import partial
from typing import Dict, Iterable, List, NamedTuple, Optional, Tuple

from .._base import clock, processes, signals
from .._channel import requests
from .._channel.status import (
    NO_SAMPLE,
    STATUS_PREFIX,
    File,
    Header,
    Rows,
    Slot,
    State,
    Status,
    read_status,
)
from .._reports import gather, log, probes
from .._reports.facts import Stack, Worker

_STATUS_FILE = re.compile(rf"/(memfd:)?{STATUS_PREFIX}\w+ \(deleted\)$")
_ANSWER_FILE = re.compile(rf"/memfd:{requests.NAME}-(\d+)-(\d+) ")
_PATIENCE = 0.4
_FOR_MEMORY = 2.0  # Reading the size of a process with 100 GB takes about half of this.


class CannotAsk(Exception):
    pass


class Rank(NamedTuple):
    """What one process has said, or else what its status files say."""

    pid: int
    number: Optional[int]
    loaders: List[gather.Loader]

    def pids(self) -> List[int]:
        return [self.pid, *(worker["pid"] for each in self.loaders for worker in each["workers"])]


def ask(pid: int) -> Tuple[List[Rank], Dict[int, Stack]]:
    """The ranks at and beneath this process, and by pid, their stacks and their workers'."""
    found = _find(pid)
    stacks = probes.take_stacks(
        [subject for each in found for subject in each.subjects()], _PATIENCE
    )
    return [each.result() for each in found], stacks


def memory_of(pids: Iterable[int]) -> Dict[int, Optional[probes.Memory]]:
    """Each is read by a thread of its own. A node's hundred workers would take seconds in turn, and
    one that hangs on a mapped file of a network file system can hold its reader for ever."""
    found: Dict[int, Optional[probes.Memory]] = {}

    def read(pid: int) -> None:
        found[pid] = probes.memory_of(pid)

    threads = [threading.Thread(target=read, args=[pid], daemon=True) for pid in pids]
    for thread in threads:
        thread.start()
    deadline = clock.now() + _FOR_MEMORY
    for thread in threads:
        thread.join(max(0, deadline - clock.now()))
    return dict(found)


def check_system(command: str) -> None:
    if "Tgid" not in processes.details(os.getpid()):
        raise CannotAsk(f"{command} is not available here: it needs Linux's /proc.")


def jobs() -> List[int]:
    """For each job that this user can ask, the pid that covers all its ranks. Nothing is sent."""
    everything = map(int, filter(str.isdigit, os.listdir(processes.PROC)))
    pids = {each.pid for each in _open_all(everything)[0]}
    siblings: Dict[int, List[int]] = {}
    for pid in sorted(pids):
        ancestors = [_parent(pid)]
        while ancestors[-1]:
            ancestors.append(_parent(ancestors[-1]))
        if pids.isdisjoint(ancestors):
            siblings.setdefault(ancestors[0], []).append(pid)
    found = []
    for parent, children in siblings.items():
        # A launcher gives each child a rank of its own. A shell's jobs have none, or the same one.
        numbers = set(map(_rank_in_environment, children))
        is_launcher = parent and None not in numbers and len(numbers) == len(children) > 1
        found += [parent] if is_launcher else children
    return sorted(found)


def command(pid: int) -> str:
    return processes.read(f"{processes.PROC}/{pid}/cmdline").replace("\0", " ").strip()


def _parent(pid: int) -> int:
    return int("".join(processes.stat(pid)[1:2]) or 0)


def _find(pid: int) -> List["_Process"]:
    if processes.details(pid).get("Tgid") != str(pid):
        raise CannotAsk(f"there is no process {pid}.")
    found, obstacles = _open_all(processes.trees([_owner(pid)], across_sessions=True))
    if not found:
        raise CannotAsk(
            obstacles[0]
            if obstacles
            else f"neither process {pid} nor one beneath it has torch imported and torchfix's "
            "stall_report on. Nothing was sent to it."
        )
    return found


def _open_all(pids: Iterable[int]) -> Tuple[List["_Process"], List[str]]:
    """Those that can answer and are not workers, and why others cannot."""
    found, obstacles = [], []
    for each in pids:
        try:
            found.append(_Process(each))
        except CannotAsk as error:
            obstacles.append(str(error))
        except PermissionError:
            obstacles.append(f"may not look into process {each}. Run this as its user, or as root.")
        except (OSError, LookupError):  # It has just ended, or is not ours.
            pass
    workers = {status.pid for each in found for _, rows in each.groups for _, status in rows}
    left_out = {*workers, os.getpid()}
    return [each for each in found if each.pid not in left_out], obstacles


def _owner(pid: int) -> int:
    """For a worker, the process that it serves."""
    with suppress(OSError):
        for header, rows in status_files(links_of(pid)).values():
            if any(status.pid == pid for _, status in rows):
                return header.pid
    return pid


class _Process:
    def __init__(self, pid: int) -> None:
        self.pid, links = pid, links_of(pid)
        names = (_ANSWER_FILE.match(target) for target in links)
        ours = [name for name in names if name and name.group(2) == _own_pid(pid)][0]
        if ours.group(2) != str(pid):
            raise CannotAsk(f"process {pid} is in a container. Run this inside it.")
        if int(ours.group(1)) != requests.PROTOCOL:
            raise CannotAsk(f"process {pid} has another release of torchfix. Use its command.")
        self._answers = _open(links, ours.string)
        if os.fstat(self._answers.descriptor).st_size > 1 << 18:
            os.ftruncate(self._answers.descriptor, 0)
        self._start = os.fstat(self._answers.descriptor).st_size
        self.groups = [each for each in status_files(links).values() if each[0].pid == pid]

    def subjects(self) -> List[probes.Subject]:
        # Any supervisor answers for the whole process.
        header = next((each for each, _ in self.groups if each.helper), None) or Header()
        ask = partial(_request, self.pid, header.pipe)
        is_safe = not _handles_every_signal(self.pid)
        found = [
            probes.Subject(self.pid, header.helper, ask, lambda: header.dumps, self._read, is_safe)
        ]
        rows = (row for _, rows in self.groups for row in rows)
        ready = (row for row in rows if row[1].pid and row[1].state >= State.INITIALIZING)
        return found + [_worker(*row) for row in ready]

    def _read(self) -> str:
        return os.pread(self._answers.descriptor, 1 << 24, self._start).decode(errors="replace")

    def result(self) -> Rank:
        for line in re.findall(r"(?m)^\{.*\}$", self._read()):
            with suppress(ValueError):  # Another `inspect` may have emptied the file meanwhile.
                answer = json.loads(line)
                return Rank(self.pid, answer["rank"], answer["loaders"])
        found = [loader_from(*group) for group in self.groups]
        return Rank(self.pid, _rank_in_environment(self.pid), found)


def _rank_in_environment(pid: int) -> Optional[int]:
    entries = processes.read(f"{processes.PROC}/{pid}/environ").split("\0")
    return log.rank_in(dict(entry.partition("=")[::2] for entry in entries))


def _worker(slot: Slot, status: Status) -> probes.Subject:
    ask = partial(_request, status.pid, status.pipe)
    return probes.Subject(status.pid, status.helper, ask, lambda: status.dumps, slot.read_dump)


def worker_from(number: int, status: Status) -> Worker:
    is_known = status.state == State.LOADING and status.sample != NO_SAMPLE
    return Worker(
        number, status.pid, status.state, status.batch, 0, [status.sample] if is_known else []
    )


def loader_from(header: Header, rows: Rows) -> gather.Loader:
    """What the status file alone can tell."""
    workers = [worker_from(slot.number, status) for slot, status in rows if status.pid]
    loading = [each.batch for each in workers if each.state == State.LOADING]
    batch = min(loading) if loading and header.waiting_since else None
    names = header.kind_and_dataset()
    totals = gather.totals_as_data(header.loader, *names, header.batches, header.waited)
    return gather.loader_as_data(totals, header.waiting_since, batch, workers)


def _handles_every_signal(pid: int) -> bool:
    """A program that does so has taken ours too. The one next to them gives it away."""
    return processes.in_mask(processes.details(pid).get("SigCgt", "0"), signals.FORK_ALARM - 1)


def _own_pid(pid: int) -> str:
    """What the process takes its id to be. In a container, that is another."""
    return processes.details(pid).get("NSpid", str(pid)).split()[-1]


def links_of(pid: int) -> Dict[str, str]:
    """By what each descriptor refers to, its path."""
    folder, links = f"{processes.PROC}/{pid}/fd", {}
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            links[os.readlink(f"{folder}/{name}")] = f"{folder}/{name}"
    return links


def _open(links: Dict[str, str], target: str) -> File:
    """The job may have given that number to a file of its own by now, which we must not open."""
    handle = File(os.open(links[target], os.O_PATH))
    path = f"{processes.PROC}/self/fd/{handle.descriptor}"
    if os.readlink(path) != target:
        raise FileNotFoundError(target)
    return File(os.open(path, os.O_RDWR | os.O_NONBLOCK))


def status_files(links: Dict[str, str]) -> Dict[str, Tuple[Header, Rows]]:
    found = {}
    for target in links:
        if _STATUS_FILE.search(target):
            with suppress(OSError, ValueError):  # That loader is just starting, or has ended.
                found[target] = read_status(_open(links, target))
    return found


def open_pipe(pid: int, inode: int) -> Optional[File]:
    with suppress(OSError, KeyError):
        return _open(links_of(pid), f"pipe:[{inode}]")
    return None


def send(pipe: File, request: bytes) -> None:
    with suppress(BlockingIOError):  # It is full of requests that are still unanswered.
        os.write(pipe.descriptor, request)


def _request(pid: int, inode: int) -> bool:
    pipe = open_pipe(pid, inode)
    if pipe:
        send(pipe, requests.ASK_STACK)
    return bool(pipe)
