"""The `inspect` command, as text and as JSON."""

import json
import signal
from typing import Dict, List, Optional

from .._base import processes
from .._base.protocols import TypedDict
from .._reports import stacks, stall
from .._reports.facts import Stack
from .._reports.loaders import Loader, WorkerState
from . import ranks


class _Frame(TypedDict):
    file: str
    line: int
    function: str


class _Condition(TypedDict):
    system_state: str
    memory_bytes: Optional[int]
    stack: Optional[List[_Frame]]


def inspect(pid: int, as_json: bool) -> None:
    found, by_pid = ranks.ask(pid)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    if as_json:
        print(json.dumps({"processes": [_as_data(rank, by_pid) for rank in found]}, indent=2))
        return
    texts = ("\n".join(map(_printable, _as_lines(rank, by_pid))) for rank in found)
    print("\n\n".join(texts))


def _as_data(rank: ranks.Rank, by_pid: Dict[int, Stack]) -> Dict[str, object]:
    loaders = [
        {**each, "workers": [{**w, **_condition(w["pid"], by_pid)} for w in each["workers"]]}
        for each in rank.loaders
    ]
    identity = {"pid": rank.pid, "rank": rank.number, "command": _command(rank.pid)}
    return {**identity, **_condition(rank.pid, by_pid), "loaders": loaders}


def _condition(pid: int, by_pid: Dict[int, Stack]) -> _Condition:
    kilobytes = processes.details(pid).get("VmRSS", "").partition(" ")[0]
    frames: List[_Frame] = [
        {"file": file, "line": line, "function": name} for file, line, name in by_pid.get(pid, ())
    ]
    return {
        "system_state": processes.state(pid),
        "memory_bytes": int(kilobytes) * 1024 if kilobytes else None,
        "stack": frames or None,
    }


def _command(pid: int) -> str:
    return processes.read(f"{processes.PROC}/{pid}/cmdline").replace("\0", " ").strip()


def _as_lines(rank: ranks.Rank, by_pid: Dict[int, Stack]) -> List[str]:
    folder, stack = f"{processes.PROC}/{rank.pid}/cwd", by_pid.get(rank.pid, ())
    number = "" if rank.number is None else f", rank {rank.number}"
    lines = [f"Process {rank.pid}{number}: {_command(rank.pid)[:200]}"]
    lines.append(f"  The main thread is {_activity(rank.pid)}{':' if stack else '.'}")
    lines += stacks.render(stack, 12, folder) or [_no_stack(rank.pid)]
    if not any(loader["on"] for loader in rank.loaders):
        lines.append("  It has no loader with workers now.")
    for loader in rank.loaders:
        lines.append(f"  {_headline(loader)}")
        shown: Dict[Stack, int] = {}
        for worker in loader["workers"]:
            stack = by_pid.get(worker["pid"], ())
            first = shown.setdefault(stack, worker["id"]) if stack else worker["id"]
            text = f"    Worker {worker['id']} (pid {worker['pid']}) is {_doing(worker)}"
            if first != worker["id"]:
                lines.append(f"{text}, where worker {first} is.")
            else:
                lines.append(f"{text}{':' if stack else '.'}")
                lines += [f"  {line}" for line in stacks.render(stack, 8, folder)]
    return lines


def _headline(loader: Loader) -> str:
    if not loader["on"]:
        return f"{loader['kind']} is left stock: {loader['reason']}."
    name = f"The loader of {loader['dataset']}" if loader["dataset"] else "A loader"
    seconds, batch = loader["waiting_seconds"], loader["waiting_for_batch"]
    if seconds is None:
        return f"{name} is not being waited for."
    return f"{name} has waited {seconds:.1f} s{'' if batch is None else f' for batch {batch}'}."


def _doing(worker: WorkerState) -> str:
    sample = "" if worker["sample"] is None else f" sample {worker['sample']} of"
    batch = "" if worker["batch"] is None else f"{sample} batch {worker['batch']}"
    return f"{worker['state']}{batch}, {_activity(worker['pid'])}"


def _activity(pid: int) -> str:
    condition = _condition(pid, {})
    state, size = condition["system_state"], condition["memory_bytes"]
    text = "using the CPU" if state == "R" else stall.SYSTEM_STATES.get(state, "gone")
    return text if size is None else f"{text}, with {size / 2**20:.0f} MiB"


def _no_stack(pid: int) -> str:
    wait = processes.waits_in(pid).strip("0")
    where = f" The kernel has it in {wait}." if wait else ""
    return f"    Its stack cannot be had without disturbing it.{where}"


def _printable(line: str) -> str:
    """A dataset's text must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
